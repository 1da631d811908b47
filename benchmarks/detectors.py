"""Whole detectors in float16 through `load_onnx`, against their dense layers alone.

The dense layers are the backbone and the heads, without the selection and pooling between them. No
way of running the detector can leave them out.
"""

import copy
import functools
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import skimage
import torch
import torchvision
from torch import Tensor, nn

import trt_plugins
from benchmarks import networks, timing
from models.calibration import calibrating
from trt_plugins.detection import matching
from trt_plugins.detection.mmdetection import loading

HEIGHT, WIDTH, PROPOSALS, DETECTIONS, CHANNELS = 800, 1344, 1000, 100, 256
PEER = "dense layers"
Found = dict[str, Tensor]


def _photo() -> Tensor:
    """[1, 3, HEIGHT, WIDTH], RGB from 0 to 1."""
    image = torch.tensor(skimage.data.coffee()).permute(2, 0, 1)[None] / 255
    return nn.functional.interpolate(image, (HEIGHT, WIDTH), mode="bilinear")


class Torchvision:
    #: The most time allowed, as a multiple of the dense layers'.
    target: float | None = 1.4

    def __init__(self, name: str) -> None:
        self.model: Any = torchvision.models.get_model(name, weights_backbone=None, max_size=WIDTH)
        self.images, self.canvas_height = _photo(), HEIGHT
        # As with trained weights, where torchvision freezes the norms.
        for block in list(self.model.modules()):
            for key, layer in block.named_children():
                if isinstance(layer, nn.BatchNorm2d):
                    setattr(block, key, torchvision.ops.FrozenBatchNorm2d(layer.num_features))

    @staticmethod
    def predict(model: Any, images: Tensor) -> Found:
        return model(images)[0]

    @staticmethod
    def dense_layers(model: Any, canvas: Tensor, proposals: Tensor, detections: Tensor) -> None:
        heads = model.roi_heads
        model.rpn.head(list(model.backbone(canvas).values()))
        heads.box_predictor(heads.box_head(proposals))
        if heads.has_mask():
            heads.mask_predictor(heads.mask_head(detections))


class MMDetection:
    target: float | None = None

    def __init__(self, config: str) -> None:
        self.model: Any = loading.build(loading.read_config(config))
        multiple = self.model.data_preprocessor.pad_size_divisor
        self.images, self.canvas_height = 255 * _photo().flip(1), HEIGHT + -HEIGHT % multiple

    @staticmethod
    def predict(model: Any, images: Tensor) -> Found:
        from mmdet.structures import DetDataSample

        size = (HEIGHT, WIDTH)
        sample = DetDataSample(
            metainfo={"img_shape": size, "ori_shape": size, "scale_factor": (1.0, 1.0)}
        )
        found = model.test_step({"inputs": list(images), "data_samples": [sample]})[
            0
        ].pred_instances
        return {"boxes": found.bboxes, "scores": found.scores, "labels": found.labels}

    @staticmethod
    def dense_layers(model: Any, canvas: Tensor, proposals: Tensor, detections: Tensor) -> None:
        model.rpn_head(model.extract_feat(canvas))
        model.roi_head.bbox_head(proposals)
        model.roi_head.mask_head(detections)


DETECTORS: dict[str, Callable[[], Torchvision | MMDetection]] = {
    "faster_rcnn": functools.partial(Torchvision, "fasterrcnn_resnet50_fpn"),
    "mask_rcnn": functools.partial(Torchvision, "maskrcnn_resnet50_fpn"),
    "carafe_mask_rcnn": functools.partial(
        MMDetection, "carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py"
    ),
}


def _as_batch(found: Found) -> dict[str, np.ndarray]:
    rows = {
        name: found[name][None].float().numpy(force=True) for name in ("boxes", "scores", "labels")
    }
    return rows | {"count": np.array([len(found["boxes"])])}


class Trial:
    """One detector with random weights, and its framework's float32 detections."""

    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        self.name, self.family = name, DETECTORS[name]()
        self.model, self.images = self.family.model.eval().cuda(), self.family.images.cuda()
        for key, tensor in self.model.state_dict().items():
            # As trained, a residual block changes its input only a little.
            if key.endswith("bn3.weight"):
                tensor.fill_(0.2)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            with calibrating(self.model):
                self.family.predict(self.model, self.images)
            self.expected = _as_batch(self.family.predict(self.model, self.images))
        if self.expected["count"] != DETECTIONS:
            raise timing.WrongResult(f"{name} finds only {self.expected['count']} things")

    def in_framework(self) -> Found:
        with torch.no_grad(), torch.autocast("cuda", torch.float16):
            return self.family.predict(self.model, self.images)

    def export(self, path: Path) -> None:
        detector = trt_plugins.detector(copy.deepcopy(self.model).cpu())
        trt_plugins.export(detector, self.images.cpu(), path, dtype=torch.float16, check=False)

    def loaded(self, path: Path) -> Callable[[], Any]:
        model = trt_plugins.load_onnx(path, device="cuda")
        model(images=self.images)
        if model.why_not:
            raise timing.WrongResult(f"{self.name} runs without {model.why_not}")
        return functools.partial(model, images=self.images)

    def dense_layers(self) -> Callable[[], Any]:
        """One CUDA graph from PyTorch, channels-last, with the norms folded away."""
        layout = torch.channels_last
        model: Any = networks.with_norms_folded(self.model, nn.Conv2d)
        model.half().to(memory_format=layout)
        shapes = [
            (1, 3, self.family.canvas_height, WIDTH),
            (PROPOSALS, CHANNELS, 7, 7),
            (DETECTIONS, CHANNELS, 14, 14),
        ]
        canvas, proposals, detections = (torch.randn(x, device="cuda").half() for x in shapes)
        # The box head flattens its input, which costs nothing in row-major order.
        inputs = canvas.to(memory_format=layout), proposals, detections.to(memory_format=layout)
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            self.family.dense_layers(model, *inputs)
            with torch.cuda.graph(graph):
                self.family.dense_layers(model, *inputs)
        # The graph points to these.
        self._held = model, inputs
        return graph.replay

    def _same_detections(self, found: matching.Outputs) -> int:
        return len(matching.pairs(found, self.expected, 0))

    def measure(self, ours: Callable[[], Any], dense_layers: Callable[[], Any]) -> dict[str, Any]:
        """Raises WrongResult if the file loses twice as many detections as autocast does, and 5 more."""
        same = self._same_detections({name: y.numpy(force=True) for name, y in ours().items()})
        stock_same = self._same_detections(_as_batch(self.in_framework()))
        if DETECTIONS - same > min(2 * (DETECTIONS - stock_same) + 5, DETECTIONS / 2):
            raise timing.WrongResult(
                f"{same} detections are float32's, and {stock_same} of autocast's"
            )
        return {
            "row": self.name,
            "type": "float16",
            "us": networks.call_time(ours),
            "target": self.family.target,
            "target_of": "peer",
            "peers": {PEER: networks.call_time(dense_layers)},
            "framework_us": networks.call_time(self.in_framework),
            "same_detections": same,
            "framework_same_detections": stock_same,
            "kernels": networks.by_kind(networks.kernel_times(ours)),
        }


def measure(only: list[str] | None) -> Iterator[dict[str, Any]]:
    for name in (name for name in DETECTORS if not only or any(part in name for part in only)):
        if name.startswith("carafe") and not importlib.util.find_spec("mmdet"):
            print(f"{name} is skipped: it needs the packages in export/requirements.txt")
            continue
        trial = Trial(name)
        with tempfile.TemporaryDirectory() as folder:
            trial.export(path := Path(folder, f"{name}.onnx"))
            yield trial.measure(trial.loaded(path), trial.dense_layers())
