"""Small detectors with weights that find things, and their frameworks' results in our form."""

import numpy as np
import onnx
import skimage
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import trt_plugins
from models.calibration import calibrating
from trt_plugins.detection import matching

SIZED_BY_DATA = {"NonZero", "NonMaxSuppression", "Compress", "Unique", "If", "Loop"}


def photo(name, height, width):
    """[3, height, width], RGB from 0 to 1."""
    image = torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255
    return functional.interpolate(image, (height, width), mode="area")[0]


def pixels(name, height, width):
    """[height, width, 3], RGB bytes."""
    return (255 * photo(name, height, width)).round().byte().permute(1, 2, 0).contiguous().numpy()


def photos(names, height, width):
    return torch.stack([photo(name, height, width) for name in names])


def torchvision_rcnn(kind, **settings):
    """Three levels and four classes. `kind` is "faster", "mask" or "keypoint"."""
    from torchvision.models import detection
    from torchvision.models.detection import faster_rcnn, keypoint_rcnn, mask_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    torch.manual_seed(0)
    sizes = [(3, 4), (8, 2), (8, 2)]
    stages = [
        nn.Sequential(nn.Conv2d(channels, 8, 5, step, 2), nn.ReLU()) for channels, step in sizes
    ]
    layers = {name: name for name in "012"}
    backbone = detection.backbone_utils.BackboneWithFPN(nn.Sequential(*stages), layers, [8] * 3, 8)

    def pooler(size):
        return MultiScaleRoIAlign(list(layers), size, 2, canonical_scale=48)

    parts = {
        "rpn_anchor_generator": detection.rpn.AnchorGenerator(
            [[12], [28], [56], [90]], [[0.5, 1, 2]] * 4
        ),
        "box_roi_pool": pooler(3),
        "box_head": faster_rcnn.TwoMLPHead(8 * 9, 32),
        "box_predictor": faster_rcnn.FastRCNNPredictor(32, 5),
        "min_size": 96,
        "max_size": 150,
        "rpn_pre_nms_top_n_test": 60,
        "rpn_post_nms_top_n_test": 40,
        "box_detections_per_img": 30,
        "box_score_thresh": 0.8,
    }
    if kind == "mask":
        parts["mask_roi_pool"], parts["mask_head"] = pooler(7), mask_rcnn.MaskRCNNHeads(8, [8], 1)
        parts["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(8, 8, 5)
    if kind == "keypoint":
        parts["keypoint_roi_pool"] = pooler(5)
        parts["keypoint_head"] = keypoint_rcnn.KeypointRCNNHeads(8, [8])
        parts["keypoint_predictor"] = keypoint_rcnn.KeypointRCNNPredictor(8, 3)
    model = getattr(detection, f"{kind.title()}RCNN")(backbone, **parts | settings).eval()
    with calibrating(model):
        model(photos(["astronaut", "coffee"], 96, 128))
    return model


def as_arrays(outputs):
    return {name: y.numpy(force=True) for name, y in outputs.items()}


def run_file(path, device="cpu", **inputs):
    if device == "cuda":
        # A shape has earned its CUDA graph by the second call.
        model = trt_plugins.load_onnx(path, device=device, tf32=False)
        results = [model(as_arrays(inputs)) for _ in range(2)]
        assert model.captured_shapes and not model.why_not, model.why_not
        return results[-1]
    session = trt_plugins.ort_session(path, ["CPUExecutionProvider"])
    results = session.run(None, as_arrays(inputs))
    return dict(zip([output.name for output in session.get_outputs()], results, strict=True))


def from_json(result):
    """What `detect` wrote for one photo, as a batch of one."""

    def decoded(size, counts):
        return np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(size, order="F")

    entries = result["detections"]
    keys = {"boxes": "box", "scores": "score", "labels": "label"}
    found = {name: np.array([[entry[key] for entry in entries]]) for name, key in keys.items()}
    if "mask" in entries[0]:
        found["masks"] = np.array([[decoded(**entry["mask"]) for entry in entries]])
    return found | {"count": np.array([len(entries)])}


def assert_same_detections(actual, expected, box_error=5e-3):
    """`expected` has a dict of ragged tensors for each image. Masks may be smaller than ours."""
    assert actual["count"].tolist() == [len(image["boxes"]) for image in expected]
    for at, image in enumerate(map(as_arrays, expected)):
        count = len(image["boxes"])
        ours = {name: y[at : at + 1] for name, y in actual.items()}
        theirs = {name: y[None] for name, y in image.items()} | {"count": ours["count"]}
        pairs = matching.pairs(ours, theirs, 0)
        assert len(pairs) == count
        rows, others = np.array(pairs, int).reshape(-1, 2).T
        for name, wanted in image.items():
            got = actual[name][at, rows][tuple(map(slice, wanted.shape))]
            assert np.count_nonzero(got) == np.count_nonzero(actual[name][at, :count])
            if wanted.dtype == bool:
                assert (got != wanted[others]).sum() <= 1e-4 * wanted.size
            else:
                error = box_error if name in ("boxes", "keypoints") else 5e-4
                np.testing.assert_allclose(got, wanted[others], 0, error, err_msg=name)
        assert (np.diff(actual["scores"][at]) <= 0).all()
        for name in actual.keys() - {"count"}:
            assert (actual[name][at, count:] == (-1 if name == "labels" else 0)).all()


def assert_sizes_are_fixed(path):
    assert not SIZED_BY_DATA & {node.op_type for node in onnx.load(path).graph.node}


class HostTraffic(TorchDispatchMode):
    """Notes what a CUDA graph could not record: tensors made from host data, and reads of values."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        by_mask = name.startswith("index") and any(
            getattr(index, "dtype", None) == torch.bool
            for index in (args[1] if isinstance(args[1], list | tuple) else [])
        )
        if by_mask or name in ("lift_fresh", "_local_scalar_dense", "nonzero", "masked_select"):
            self.seen.append(name)
        return func(*args, **(kwargs or {}))
