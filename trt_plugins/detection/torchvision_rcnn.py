"""torchvision's Faster, Mask and Keypoint R-CNN."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_plugins import ops
from trt_plugins.detection import candidates, keypoints, known, pasting
from trt_plugins.detection.base import Detector
from trt_plugins.detection.candidates import Candidates
from trt_plugins.detection.description import TORCHVISION, Description
from trt_plugins.errors import PluginError

# Both are fixed in torchvision's code.
_LEAST_SIDE, _LEVEL_EPSILON = 1e-2, 1e-6
Size = tuple[int, int]


def _refuse_unknown_parts(model: Any) -> None:
    def require(part: Any, name: str, *methods: str) -> None:
        known.require(part, "torchvision", name, methods)

    require(model, "GeneralizedRCNN", "forward")
    steps = ("forward", "normalize", "resize", "batch_images", "postprocess")
    require(model.transform, "GeneralizedRCNNTransform", *steps)
    require(model.rpn, "RegionProposalNetwork", "forward", "filter_proposals", "_get_top_n_idx")
    require(model.rpn.anchor_generator, "AnchorGenerator", "forward", "grid_anchors")
    heads = model.roi_heads
    require(heads, "RoIHeads", "forward", "postprocess_detections")
    for coder in (model.rpn.box_coder, heads.box_coder):
        require(coder, "BoxCoder", "decode", "decode_single")
    for pooler in (heads.box_roi_pool, heads.mask_roi_pool, heads.keypoint_roi_pool):
        if pooler is not None:
            require(pooler, "MultiScaleRoIAlign", "forward")


def _decoded(coder: Any, boxes: Tensor, deltas: Tensor) -> Tensor:
    if set(coder.weights) != {1}:
        deltas = deltas / candidates.constant(coder.weights, deltas)
    shifts, log_scales = deltas.split(2, -1)
    return candidates.moved(boxes, shifts, log_scales.clamp(max=coder.bbox_xform_clip))


def _pooled(pooler: Any, features: Mapping[str, Tensor], found: Candidates, height: int) -> Tensor:
    maps = [layer for name, layer in features.items() if name in pooler.featmap_names]
    scales = pooler.scales or [2.0 ** round(math.log2(int(x.shape[2]) / height)) for x in maps]
    first_level = int(-math.log2(scales[0]))
    thresholds = [
        (pooler.canonical_scale * 2 ** (level - pooler.canonical_level - _LEVEL_EPSILON)) ** 2
        for level in range(first_level + 1, first_level + len(maps))
    ]
    settings: dict[str, Any] = {"sampling_ratio": pooler.sampling_ratio, "aligned": False}
    return ops.roi_pyramid(maps, found.rois(), pooler.output_size, scales, thresholds, **settings)


def _per_image(sizes: Sequence[Size], like: Tensor) -> Tensor:
    """[N, 1, 4], or [1, 1, 4] for one tensor of images: width, height, width, height."""
    rows = [candidates.constant([width, height] * 2, like) for height, width in sizes]
    return torch.stack(rows)[:, None]


class TorchvisionRcnn(Detector):
    model: Any

    def __init__(self, model: Any, paste_masks: bool) -> None:
        _refuse_unknown_parts(model)
        heads = model.roi_heads
        extras = ["masks"] * heads.has_mask()
        extras += ["keypoints", "keypoint_scores"] * heads.has_keypoint()
        description = Description(
            TORCHVISION,
            background=[float(value) for value in model.transform.image_mean],
            pasted_masks=paste_masks,
        )
        super().__init__(model, extras, description)
        device = next(model.parameters()).device
        self.cell_anchors = nn.Module()
        for level, cell in enumerate(model.rpn.anchor_generator.cell_anchors):
            self.cell_anchors.register_buffer(str(level), cell.to(device, copy=True), False)

    def forward(self, images: Tensor | Sequence[Tensor]) -> dict[str, Tensor]:
        """Detects in images, and gives boxes in their pixels.

        Args:
            images: [N, 3, H, W], or a list of [3, H, W] of any sizes, in RGB from 0 to 1.

        Returns:
            `count [N]`, `boxes [N, K, 4]`, `scores [N, K]`, `labels [N, K]` and any others of
            `output_names`, by name. The first `count` rows are detections, best first.
        """
        batches = [images] if isinstance(images, Tensor) else [image[None] for image in images]
        if not batches or any(x.dim() != 4 or not x.is_floating_point() for x in batches):
            raise PluginError(
                "images must be floats from 0 to 1: [N, 3, H, W], or a list of [3, H, W]"
            )
        if any(isinstance(side, torch.SymInt) for x in batches for side in x.shape[2:]):
            raise PluginError(
                "a torchvision detector exports at one image size: only its batch may be free"
            )
        with self.predicting():
            return self._predict(batches)

    def _predict(self, batches: list[Tensor]) -> dict[str, Tensor]:
        heads = self.model.roi_heads
        given = [(int(x.shape[2]), int(x.shape[3])) for x in batches]
        sizes = [self.resized_size(*size) for size in given]
        canvas = self._canvas(batches, sizes)
        features = self.model.backbone(canvas)
        features = {"0": features} if isinstance(features, Tensor) else features
        limits, height = _per_image(sizes, canvas), max(size[0] for size in sizes)
        proposals = self._proposals(canvas, list(features.values()), limits)
        pooled = _pooled(heads.box_roi_pool, features, proposals, height)
        found = self._detections(proposals, pooled, limits)
        ratios = _per_image(given, canvas) / limits
        boxes, extras = found.boxes * ratios, {}
        if heads.has_mask():
            pooled = _pooled(heads.mask_roi_pool, features, found, height)
            masks = found.of_own_class(heads.mask_predictor(heads.mask_head(pooled))).sigmoid()
            is_pasted = self.description.pasted_masks
            extras["masks"] = self._pasted(masks, boxes, given) if is_pasted else masks
        if heads.has_keypoint():
            pooled = _pooled(heads.keypoint_roi_pool, features, found, height)
            maps = heads.keypoint_predictor(heads.keypoint_head(pooled)).float()
            longest = max(itertools.chain(*sizes))
            points, scores = keypoints.from_heat_maps(maps, found.boxes.flatten(0, 1), longest)
            points = found.by_image(points) * ratios[:, :, None, :2]
            extras["keypoints"] = functional.pad(points, (0, 1), value=1.0)
            extras["keypoint_scores"] = found.by_image(scores)
        return found._replace(boxes=boxes).outputs(**extras)

    def resized_size(self, height: int, width: int) -> Size:
        """The size to which the model brings an image."""
        transform = self.model.transform
        if transform.fixed_size is not None:
            return transform.fixed_size[1], transform.fixed_size[0]
        scale = min(
            transform.min_size[-1] / min(height, width), transform.max_size / max(height, width)
        )
        return int(height * scale), int(width * scale)

    def _canvas(self, batches: list[Tensor], sizes: list[Size]) -> Tensor:
        """What the model's transform gives. That copies its mean from the host on every call."""
        transform, padded = self.model.transform, []
        mean = candidates.constant(transform.image_mean, batches[0])[:, None, None]
        deviation = candidates.constant(transform.image_std, batches[0])[:, None, None]
        multiple = transform.size_divisible
        height, width = (
            math.ceil(max(side) / multiple) * multiple for side in zip(*sizes, strict=True)
        )
        for images, size in zip(batches, sizes, strict=True):
            x = ((images - mean) / deviation).to(images.dtype)
            if tuple(x.shape[2:]) != size:
                x = functional.interpolate(x, size, mode="bilinear")
            padded.append(functional.pad(x, (0, width - size[1], 0, height - size[0])))
        return torch.cat(padded)

    def _proposals(self, canvas: Tensor, maps: list[Tensor], limits: Tensor) -> Candidates:
        rpn, levels = self.model.rpn, []
        for level, (logits, deltas) in enumerate(zip(*rpn.head(maps), strict=True)):
            stride_y, stride_x = (canvas.shape[axis] // logits.shape[axis] for axis in (2, 3))
            cell = getattr(self.cell_anchors, str(level))
            anchors = candidates.grid_priors(cell, logits, stride_x, stride_y)
            logits, rows = candidates.best(
                candidates.rows_of(logits, 1).flatten(1), rpn.pre_nms_top_n()
            )
            deltas = candidates.take(candidates.rows_of(deltas, 4), rows)
            anchors = candidates.take_shared(anchors, rows)
            levels.append((anchors, deltas, logits, torch.full_like(rows, level)))
        anchors, deltas, logits, labels = (torch.cat(part, 1) for part in zip(*levels, strict=True))
        boxes = candidates.clipped(_decoded(rpn.box_coder, anchors, deltas), limits)
        scores = logits.sigmoid()
        wanted = (candidates.shorter_sides(boxes) >= rpn.min_size) & (scores >= rpn.score_thresh)
        proposals = Candidates(boxes, scores, labels).where(wanted)
        return proposals.suppressed(rpn.post_nms_top_n(), iou_threshold=rpn.nms_thresh)

    def _detections(self, proposals: Candidates, pooled: Tensor, limits: Tensor) -> Candidates:
        heads = self.model.roi_heads
        logits, deltas = map(proposals.by_image, heads.box_predictor(heads.box_head(pooled)))
        # The first class is the background.
        scores = logits.softmax(-1)[..., 1:]
        deltas = deltas.unflatten(2, (-1, 4))[:, :, 1:]
        boxes = _decoded(heads.box_coder, proposals.boxes[:, :, None], deltas).flatten(1, 2)
        boxes = candidates.clipped(boxes, limits)
        wanted = (proposals.present()[..., None] & (scores > heads.score_thresh)).flatten(1)
        found = Candidates.per_class(boxes, scores, first_label=1)
        found = found.where(wanted & (candidates.shorter_sides(boxes) >= _LEAST_SIDE))
        return found.suppressed(heads.detections_per_img, iou_threshold=heads.nms_thresh)

    @staticmethod
    def _pasted(masks: Tensor, boxes: Tensor, sizes: list[Size]) -> Tensor:
        """As large as the largest image. A smaller one lies at the top left."""
        rows, columns = (
            torch.arange(max(side), device=masks.device).float()
            for side in zip(*sizes, strict=True)
        )
        masks = pasting.pasted(torch, TORCHVISION, masks, boxes, rows, columns)
        if len(set(sizes)) == 1:
            return masks
        limits = _per_image(sizes, masks)[..., None, None]
        return masks * ((columns < limits[:, :, 0]) & (rows[:, None] < limits[:, :, 1]))
