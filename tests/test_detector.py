"""`detector` on torchvision's R-CNNs, against their own prediction. MMDetection's are in full/."""

import numpy as np
import pytest
import torch
from support import detectors
from torch import nn

import trt_plugins
from trt_plugins import PluginError
from trt_plugins.detection import candidates, keypoints, matching

torchvision = pytest.importorskip("torchvision")
KINDS = ["faster", "mask", "keypoint"]
UNSEEN = ["chelsea", "rocket"]


def own_prediction(model, images):
    with torch.no_grad():
        results = model(list(images))
    for result in results:
        if "masks" in result:
            result["masks"] = result["masks"][:, 0]
        if "keypoints" in result:
            result["keypoint_scores"] = result.pop("keypoints_scores")
    return results


def assert_agrees(model, images):
    actual = detectors.as_arrays(trt_plugins.detector(model, paste_masks=True)(images))
    detectors.assert_same_detections(actual, own_prediction(model, images))
    return actual["count"]


@pytest.mark.parametrize("kind", KINDS)
def test_same_detections_on_mixed_sizes(kind):
    images = [detectors.photo("chelsea", 75, 140), detectors.photo("rocket", 131, 90)]
    count = assert_agrees(detectors.torchvision_rcnn(kind), images)
    assert 0 < count.min() < 30


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_found(kind):
    model = detectors.torchvision_rcnn(kind)
    model.roi_heads.score_thresh = 1.0
    assert not assert_agrees(model, detectors.photos(UNSEEN, 96, 128)).any()


@pytest.mark.parametrize(
    "settings",
    [
        # Few proposals pass, and the empty rows must not turn into detections.
        {"rpn_score_thresh": 0.9, "box_score_thresh": 0.0, "box_detections_per_img": 200},
        {"box_detections_per_img": 3, "box_score_thresh": 0.1},
        {"box_nms_thresh": 0.1, "rpn_nms_thresh": 0.3, "bbox_reg_weights": (1, 2, 0.1, 0.2)},
        {"fixed_size": (120, 70), "size_divisible": 16, "image_mean": [0.1, 0.5, 0.3]},
    ],
)
def test_settings_are_the_models(settings):
    model = detectors.torchvision_rcnn("faster", **settings)
    assert assert_agrees(model, detectors.photos(UNSEEN, 80, 100)).any()


def test_keypoints_of_boxes_larger_than_the_grid():
    maps = nn.functional.interpolate(torch.randn(6, 4, 7, 7), scale_factor=2, mode="bilinear")
    sides = torch.tensor([[0.2, 0.5], [9, 28], [29, 5.5], [200.3, 77], [64, 310.9], [320, 320]])
    boxes = torch.cat([torch.full((6, 2), 3.25), 3.25 + sides], 1)
    points, scores = keypoints.from_heat_maps(maps, boxes, 320)
    expected = torchvision.models.detection.roi_heads.heatmaps_to_keypoints(maps, boxes)
    torch.testing.assert_close((points, scores), (expected[0][..., :2], expected[1]))


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_goes_to_or_from_the_host(kind):
    model, images = detectors.torchvision_rcnn(kind), detectors.photos(UNSEEN, 80, 100)
    wrapped = trt_plugins.detector(model, paste_masks=True)
    with detectors.HostTraffic() as ours:
        wrapped(images)
    with detectors.HostTraffic() as theirs:
        own_prediction(model, images)
    assert theirs.seen and not ours.seen


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_in_a_cuda_graph(kind):
    model = detectors.torchvision_rcnn(kind).cuda()
    wrapped, images = (
        trt_plugins.detector(model, paste_masks=True),
        torch.rand(2, 3, 96, 128).cuda(),
    )
    wrapped(images)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = wrapped(images)
    images.copy_(detectors.photos(UNSEEN, 96, 128))
    graph.replay()
    detectors.assert_same_detections(detectors.as_arrays(outputs), own_prediction(model, images))


def test_a_model_in_training_stays_so():
    model, images = detectors.torchvision_rcnn("faster"), detectors.photos(UNSEEN, 96, 128)
    model.rpn._post_nms_top_n["training"] = 1
    expected, keys = trt_plugins.detector(model)(images), list(model.state_dict())
    torch.testing.assert_close(trt_plugins.detector(model.train())(images), expected)
    assert all(module.training for module in model.modules()) and list(model.state_dict()) == keys


def test_an_accelerated_model_is_known_and_a_patched_one_is_not():
    model = trt_plugins.accelerate(detectors.torchvision_rcnn("mask"), deconv="always")
    images = detectors.photos(UNSEEN, 96, 128)
    own_prediction(model, images)
    assert assert_agrees(model, images).all()
    model.rpn.filter_proposals = lambda *args: args
    with pytest.raises(PluginError, match="its filter_proposals was replaced"):
        trt_plugins.detector(model)


def test_unknown_parts_are_refused_by_name():
    with pytest.raises(PluginError, match="Linear is not a detector"):
        trt_plugins.detector(nn.Linear(1, 1))
    model = detectors.torchvision_rcnn("faster")

    class Harmless(type(model.roi_heads)):
        pass

    class Rescoring(Harmless):
        def postprocess_detections(self, *args):
            return super().postprocess_detections(*args)

    model.roi_heads.__class__ = Harmless
    with pytest.raises(PluginError, match="images must be floats"):
        trt_plugins.detector(model)(torch.zeros(3, 32, 32))
    model.roi_heads.__class__ = Rescoring
    with pytest.raises(PluginError, match=r"Rescoring overrides RoIHeads\.postprocess_detections"):
        trt_plugins.detector(model)


@pytest.mark.parametrize("kind", ["mask", "keypoint"])
def test_file_finds_the_same_in_unseen_images(kind, device, tmp_path):
    model, path = detectors.torchvision_rcnn(kind), tmp_path / "model.onnx"
    wrapped = trt_plugins.detector(model, paste_masks=True)
    example = detectors.photos(["astronaut", "coffee"], 80, 100)
    free = {"dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},)} if kind == "mask" else {}
    report = trt_plugins.export(wrapped, example, path, **free)
    assert report.plugin_nodes == {"Nms": 2, "RoiPyramid": 2}
    assert len(report.checked_on) == 2 + len(free) and not report.departures + report.not_compared
    detectors.assert_sizes_are_fixed(path)
    images = detectors.photos(UNSEEN + ["coffee"] * len(free), 80, 100)
    actual = detectors.run_file(path, device, images=images)
    assert list(actual) == wrapped.output_names and actual["count"].all()
    detectors.assert_same_detections(actual, own_prediction(model, images))


def test_float16_file(tmp_path):
    wrapped, path = (
        trt_plugins.detector(detectors.torchvision_rcnn("mask")),
        tmp_path / "model.onnx",
    )
    example = detectors.photos(["astronaut", "coffee"], 96, 128)
    report = trt_plugins.export(wrapped, example, path, dtype=torch.float16)
    assert report.checked_on and not report.departures + report.not_compared
    images = detectors.photos(UNSEEN, 96, 128)
    actual = detectors.run_file(path, images=images)
    difference = matching.difference(actual, detectors.as_arrays(wrapped(images)))
    assert (
        actual["masks"].shape == (2, 30, 14, 14) and difference.unpaired <= 0.1 * difference.total
    )
    assert 1e-4 < difference.errors["scores"] < 0.02 and difference.errors["boxes"] < 0.25


def test_check_sees_a_file_that_finds_other_things(tmp_path, monkeypatch):
    outputs = candidates.Candidates.outputs

    def wrong_in_the_file(self):
        if torch.onnx.is_in_onnx_export():
            self = self._replace(boxes=self.boxes + 0.1, labels=self.labels.clamp(max=3))
        return outputs(self)

    monkeypatch.setattr(candidates.Candidates, "outputs", wrong_in_the_file)
    wrapped = trt_plugins.detector(detectors.torchvision_rcnn("faster"))
    with pytest.warns(UserWarning, match="departs"):
        report = trt_plugins.export(wrapped, detectors.photos(UNSEEN, 96, 128), tmp_path / "m.onnx")
    assert "off by up to 0.1 " in str(report) and "have no partner" in str(report)


def test_rows_are_paired_by_label_and_overlap():
    boxes = np.array([[[0, 0, 50, 50], [0, 0, 50, 50], [60, 0, 60, 40], [0, 0, 0, 0]]], np.float32)
    rows = {
        "boxes": boxes,
        "scores": np.array([[0.9, 0.8, 0.7, 0]]),
        "labels": np.array([[1, 2, 1, -1]]),
    }
    expected = rows | {"count": np.array([3])}
    shuffled = expected | {name: y[:, [2, 0, 1, 3]] for name, y in rows.items()}
    assert matching.pairs(shuffled, expected, 0) == [(0, 2), (1, 0), (2, 1)]
    assert matching.pairs(expected | {"boxes": boxes + 9}, expected, 0) == []
    assert matching.difference(expected | {"count": np.array([2])}, expected).unpaired == 1
