"""From MMDetection's config and checkpoint to detections in a photo, against its own pipeline."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import detectors, mmdetection

from trt_plugins import cli
from trt_plugins.detection import preparing
from trt_plugins.detection.mmdetection import loading, pipeline

pytestmark = pytest.mark.full


def through_own_pipeline(config, path):
    from mmengine import init_default_scope
    from mmengine.dataset import Compose

    init_default_scope("mmdet")
    steps = [
        step for step in config.test_dataloader.dataset.pipeline if step.type != "LoadAnnotations"
    ]
    return Compose(steps)({"img_path": str(path), "img_id": 0})


@pytest.mark.parametrize(
    "name",
    [
        "faster",
        "cornernet",
        "centernet",
        "ssd/ssd300_coco.py",
        "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
    ],
)
@pytest.mark.parametrize("size", [(120, 334), (256, 150)])
def test_photos_are_prepared_as_by_the_pipeline(name, size, tmp_path):
    model, rgb = torch.nn.Module(), detectors.pixels("coffee", *size)
    model.cfg = loading.read_config(mmdetection.CONFIGS.get(name, name))
    Image.fromarray(rgb).save(tmp_path / "photo.png")
    expected, description = (
        through_own_pipeline(model.cfg, tmp_path / "photo.png"),
        pipeline.describe(model),
    )
    given, facts = preparing.prepare(rgb, description).inputs(description), expected["data_samples"]
    # OpenCV resizes bytes in fixed point.
    np.testing.assert_allclose(given["images"][0], expected["inputs"], 0, 1)
    assert tuple(given["sizes"][0]) == facts.img_shape
    np.testing.assert_allclose(given["scales"][0], facts.get("scale_factor", (1, 1)), 1e-6)
    np.testing.assert_array_equal(given["border"][0], facts.get("border", given["border"][0]))


@pytest.mark.parametrize("name", ["carafe_mask", "cornernet"])
def test_export_and_detect(name, tmp_path, monkeypatch, capsys):
    from mmengine import MessageHub

    monkeypatch.chdir(tmp_path)
    model, log = mmdetection.build(name), MessageHub("training")
    steps = model.cfg.test_dataloader.dataset.pipeline
    steps[0].to_float32 = True
    if name == "carafe_mask":
        steps[1].scale = (200, 120)
    model.cfg.dump("config.py")
    log.update_scalar("train/loss", 0.5)
    saved = {"state_dict": model.state_dict(), "message_hub": log.state_dict()}
    torch.save(saved | {"meta": {"dataset_meta": {"classes": tuple("abc")}}}, "epoch_1.pth")
    Image.fromarray(detectors.pixels("astronaut", 100, 140)).save("example.png")
    Image.fromarray(detectors.pixels("rocket", 210, 110)).save("photo.png")

    command = "export-detector config.py model.onnx --weights epoch_1.pth --image example.png"
    assert cli.main(command.split()) == 0
    assert "WRONG" not in (said := capsys.readouterr().out) and "a second size" in said
    assert cli.main(["detect", "model.onnx", "photo.png", "--threshold", "0"]) == 0
    result = json.loads(Path("detections/photo.png.json").read_text())
    with torch.no_grad(), mmdetection.plain_kernels():
        data = through_own_pipeline(model.cfg, "photo.png")
        (sample,) = model.test_step({key: [value] for key, value in data.items()})
    expected = mmdetection.as_dict(sample.pred_instances)
    expected["boxes"] = expected["boxes"].minimum(torch.tensor([110, 210] * 2))
    detectors.assert_same_detections(detectors.from_json(result), [expected], box_error=0.02)
    assert result["detections"][0]["name"] == "abc"[result["detections"][0]["label"]]
    assert cli.main(["export-detector", "config.py", "config.py"]) == 2
