"""`trt-plugins export-detector` and `detect`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from support import detectors

from trt_plugins import PluginError, cli
from trt_plugins.detection import preparing, torchvision_loading
from trt_plugins.detection.description import MMDETECTION, Description

torchvision = pytest.importorskip("torchvision")
NAMES = ["background", "cat", "café table", "{rocket}", "100%"]
SOURCE = "from support import detectors\nmodel = detectors.torchvision_rcnn('mask')\n"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    (folder / "net.py").write_text(SOURCE)
    (folder / "names.txt").write_text("\n".join(NAMES) + "\n", "utf-8-sig")
    Image.fromarray(detectors.pixels("chelsea", 192, 300)).save(folder / "cat.png")
    command = f"{folder}/net.py:model {folder}/model.onnx --classes {folder}/names.txt"
    assert cli.main(["export-detector", *command.split(), "--image", f"{folder}/cat.png"]) == 0
    return folder


@pytest.fixture
def folder(exported, tmp_path, monkeypatch):
    shutil.copytree(exported, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_detect_finds_what_torchvision_does_without_pytorch(folder):
    rgb, exif = detectors.pixels("chelsea", 192, 300), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(rgb)).save("on its side.png", exif=exif)
    script = "import sys; sys.modules['torch'] = None; from trt_plugins.cli import main; sys.exit(main())"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-c", script, "detect", "model.onnx", "on its side.png"]
    subprocess.run(command, check=True, env=environment)

    result = json.loads(Path("detections/on its side.png.json").read_text())
    with torch.no_grad():
        (expected,) = detectors.torchvision_rcnn("mask")([torch.tensor(rgb).permute(2, 0, 1) / 255])
    expected["masks"] = expected["masks"][:, 0] >= 0.5
    found = detectors.from_json(result)
    detectors.assert_same_detections(found, [expected], box_error=0.01)
    assert found["masks"].any() and (result["height"], result["width"]) == (192, 300)
    assert all(entry["name"] == NAMES[entry["label"]] for entry in result["detections"])
    changed = (np.asarray(Image.open("detections/on its side.png.png")) != rgb).any(-1)
    assert changed[found["masks"][0].any(0)].all() and not changed.all()


def test_photos_of_any_shape(folder):
    Image.fromarray(detectors.pixels("rocket", 301, 77)).convert("CMYK").save("tall.jpg")
    Image.new("L", (1, 1)).save("dot.gif")
    assert cli.main(["detect", "model.onnx", "tall.jpg", "dot.gif", "--output", "a/b"]) == 0
    boxes = detectors.from_json(json.loads(Path("a/b/tall.jpg.json").read_text()))["boxes"]
    assert boxes.min() >= 0 and boxes[..., 2].max() <= 77 and 150 < boxes[..., 3].max() <= 301
    assert cli.main(["detect", "model.onnx", "cat.png", "--threshold", "1", "--no-picture"]) == 0
    assert json.loads(Path("detections/cat.png.json").read_text())["detections"] == []
    assert not Path("detections/cat.png.png").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            "detect model.onnx cat.png cat.png.png --output .",
            "would overwrite the input cat.png.png",
        ),
        ("detect model.onnx cat.png other/cat.png", "would be written to the same place"),
        ("detect model.onnx cat.png missing.jpg", "cannot read missing.jpg"),
        ("detect model.onnx names.txt", "cannot read names.txt"),
        ("detect model.onnx cat.png --threshold nan", "--threshold is nan"),
        ("detect plain.onnx cat.png", "plain.onnx is not a detector's file"),
        ("detect fast.engine cat.png", "--onnx must name the file"),
        ("export-detector net.py:model net.py", "would overwrite the input"),
        ("export-detector net.py:model cat.png --image cat.png", "would overwrite the input"),
        ("export-detector resnet18 new.onnx", "one of fasterrcnn_"),
    ],
)
def test_bad_input_changes_nothing(command, message, folder, capsys):
    Path("other").mkdir()
    for copy in ("cat.png.png", "other/cat.png"):
        shutil.copy("cat.png", copy)
    model = onnx.load("model.onnx")
    del model.metadata_props[:]
    onnx.save(model, "plain.onnx")

    def contents():
        return {
            path: path.is_file() and path.read_bytes()
            for path in Path().glob("*")
            if path.name[0] != "_"
        }

    before = contents()
    assert cli.main(command.split()) == 2
    assert message in capsys.readouterr().err and contents() == before


def test_a_checkpoint_decides_the_number_of_classes(tmp_path):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    trained = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=4)
    torch.save({"model": trained.state_dict(), "epoch": 3}, tmp_path / "trained.pth")
    model, _ = torchvision_loading.build(name, str(tmp_path / "trained.pth"))
    torch.testing.assert_close(model.state_dict(), trained.state_dict())


def test_a_photo_is_shrunk_to_a_fixed_canvas():
    steps = [{"step": "centre", "bits": 127, "extra": 0, "colour": [1, 2, 3]}]
    description, rgb = Description(MMDETECTION, steps=steps), np.full((100, 400, 3), [10, 20, 30])
    given = preparing.prepare(rgb, description, (64, 100)).inputs(description)
    assert given["scales"].tolist() == [[0.25, 0.25]] and given["border"].tolist() == [
        [20, 45, 0, 100]
    ]
    assert given["images"][0, :, [19, 20, 44, 45], 0].tolist() == [
        [1, 2, 3],
        *[[30, 20, 10]] * 2,
        [1, 2, 3],
    ]
    steps.append({"step": "unknown", "name": "Sharpen"})
    with pytest.raises(PluginError, match="unknown step Sharpen"):
        preparing.prepare(rgb, description)
