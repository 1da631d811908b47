"""`detector` on MMDetection's models, against their own prediction."""

import functools

import pytest
import torch
from support import detectors, mmdetection

import trt_plugins
from trt_plugins import PluginError
from trt_plugins.detection.mmdetection import loading

pytestmark = pytest.mark.full
FREE = torch.export.Dim.DYNAMIC
CENTRED = ("cornernet", "centripetalnet", "centernet")
build = functools.cache(mmdetection.build)


def unseen(name):
    sizes = [(100, 150), (127, 90), (64, 70)]
    return mmdetection.inputs(["chelsea", "rocket", "coffee"], sizes, name in CENTRED)


def assert_agrees(model, given, actual):
    expected = mmdetection.own_prediction(model, **given)
    if "masks" in actual and actual["masks"].dtype != bool:
        actual = {name: y for name, y in actual.items() if name != "masks"}
        expected = [
            {name: image[name] for name in ("boxes", "scores", "labels")} for image in expected
        ]
    detectors.assert_same_detections(actual, expected)


@pytest.mark.parametrize("name", mmdetection.CONFIGS)
def test_same_detections_on_mixed_sizes(name):
    model, given = build(name), unseen(name)
    wrapped = trt_plugins.detector(model)
    with detectors.HostTraffic() as traffic:
        actual = wrapped(**given)
    assert actual["count"].sum() > 5 and not traffic.seen
    assert_agrees(model, given, detectors.as_arrays(actual))


@pytest.mark.parametrize("name", ["carafe_mask", "cascade_mask"])
def test_pasted_masks(name):
    model, given = build(name), unseen(name) | {"scales": torch.ones(3, 2)}
    actual = detectors.as_arrays(trt_plugins.detector(model, paste_masks=True)(**given))
    assert actual["masks"].any()
    assert_agrees(model, given, actual)


@pytest.mark.parametrize("name", ["cascade_mask", "atss", "cornernet"])
def test_nothing_found(name, monkeypatch):
    model, given = build(name), unseen(name)
    settings = (model.roi_head if name == "cascade_mask" else model.bbox_head).test_cfg
    monkeypatch.setitem(settings, "score_thr", 1.0)
    monkeypatch.setitem(settings, "distance_threshold", -1)
    actual = detectors.as_arrays(trt_plugins.detector(model)(**given))
    assert not actual["count"].any()
    assert_agrees(model, given, actual)


@pytest.mark.parametrize(
    "nms",
    [
        {"type": "nms", "iou_threshold": 0.3, "class_agnostic": True, "offset": 1},
        {"type": "nms", "iou_threshold": 0.6, "score_threshold": 0.2, "max_num": 7},
    ],
)
def test_empty_proposals_and_nms_settings(nms):
    model, given = mmdetection.build("faster"), unseen("faster")
    model.rpn_head.test_cfg.update(nms_pre=3, min_bbox_size=9)
    model.roi_head.test_cfg.update(score_thr=0.0, max_per_img=100, nms=nms)
    actual = detectors.as_arrays(trt_plugins.detector(model)(**given))
    assert actual["count"].all()
    assert_agrees(model, given, actual)


@pytest.mark.parametrize("name", ["cascade_mask", "roi_pool", "atss", "centripetalnet"])
def test_file_of_one_size(name, device, tmp_path):
    model, path, given = build(name), tmp_path / "model.onnx", unseen(name)
    example = mmdetection.inputs(["astronaut"] * 3, [(127, 150)] * 3, name in CENTRED)
    report = trt_plugins.export(trt_plugins.detector(model), tuple(example.values()), path)
    assert report.checked_on and not report.departures + report.not_compared
    detectors.assert_sizes_are_fixed(path)
    assert_agrees(model, given, detectors.run_file(path, device, **given))


@pytest.mark.parametrize("name", ["carafe_mask", "fcos", "centernet"])
def test_file_with_free_batch_and_size(name, device, tmp_path):
    model, path = build(name), tmp_path / "model.onnx"
    example = mmdetection.inputs(["astronaut", "coffee"], [(128, 160), (120, 192)], name in CENTRED)
    given = unseen(name)
    free = [{0: FREE, 2: FREE, 3: FREE}, *[{0: FREE}] * (len(example) - 1)]
    report = trt_plugins.export(
        trt_plugins.detector(model), tuple(example.values()), path, dynamic_shapes=free
    )
    assert len(report.checked_on) == 3 and not report.departures + report.not_compared
    assert report.plugin_nodes.get("Carafe", 0) == (5 if name == "carafe_mask" else 0)
    detectors.assert_sizes_are_fixed(path)
    assert_agrees(model, given, detectors.run_file(path, device, **given))


def test_float16_file(tmp_path):
    example = tuple(mmdetection.inputs(["astronaut", "coffee"], [(128, 128), (100, 90)]).values())
    wrapped = trt_plugins.detector(build("carafe_mask"), paste_masks=True)
    report = trt_plugins.export(wrapped, example, tmp_path / "model.onnx", dtype=torch.float16)
    assert report.checked_on and not report.departures + report.not_compared


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("gfl/gfl_r50_fpn_1x_coco.py", "GFLHead overrides BaseDenseHead._predict_by_feat_single"),
        ("ms_rcnn/ms-rcnn_r50_fpn_1x_coco.py", "MaskScoringRoIHead overrides StandardRoIHead"),
        ("htc/htc-without-semantic_r50_fpn_1x_coco.py", "HybridTaskCascadeRoIHead overrides"),
        ("solo/solo_r50_fpn_1x_coco.py", "does not know SOLO"),
    ],
)
def test_unknown_heads_are_refused_by_name(config, message):
    with pytest.raises(PluginError, match=message):
        trt_plugins.detector(loading.build(mmdetection.config(config)))


def test_a_bare_model_is_pointed_to_detector(tmp_path):
    images, path = torch.rand(1, 3, 64, 64), tmp_path / "model.onnx"
    with pytest.raises(PluginError, match=r"trt_plugins.detector\(model\)"):
        trt_plugins.export(build("faster"), images, path)
    with pytest.warns(UserWarning, match=r"trt_plugins.detector\(model\)"):
        trt_plugins.export(build("retinanet"), images, path)
