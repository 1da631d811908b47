"""Faster, Mask and Cascade R-CNN."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from trt_plugins import ops
from trt_plugins.detection import known
from trt_plugins.detection.candidates import Candidates
from trt_plugins.detection.mmdetection import dense, settings
from trt_plugins.detection.mmdetection.settings import Geometry, require

_STEPS = ("predict", "predict_bbox", "predict_mask", "_bbox_forward", "_mask_forward")
_DECODING = ("predict_by_feat", "_predict_by_feat_single")
# Fixed in SingleRoIExtractor.map_roi_levels.
_LEVEL_EPSILON = 1e-6


def _is_cascade(roi_head: Any) -> bool:
    return known.inherits(roi_head, "mmdet", "CascadeRoIHead")


def _stages(roi_head: Any, kind: str) -> list[tuple[Any, Any]]:
    """The extractor and the head of each stage. `kind` is "bbox" or "mask"."""
    extractors = getattr(roi_head, f"{kind}_roi_extractor")
    heads = getattr(roi_head, f"{kind}_head")
    return (
        list(zip(extractors, heads, strict=True))
        if _is_cascade(roi_head)
        else [(extractors, heads)]
    )


def _pooling_settings(layer: Any) -> dict[str, Any]:
    if known.inherits(layer, "mmcv", "RoIPool"):
        return {"mode": "max", "convention": "mmcv"}
    if known.inherits(layer, "mmcv", "RoIAlign") and layer.pool_mode == "avg":
        return {"sampling_ratio": layer.sampling_ratio, "aligned": layer.aligned}
    raise known.refusal(layer, "expected mmcv's RoIPool, or its RoIAlign with pool_mode 'avg'")


def _check_extractor(extractor: Any) -> None:
    require(extractor, "SingleRoIExtractor", "forward", "map_roi_levels")
    for layer in extractor.roi_layers:
        name = "RoIPool" if "mode" in _pooling_settings(layer) else "RoIAlign"
        known.require(layer, "mmcv", name, ["forward"])


def _pooled(roi_head: Any, extractor: Any, features: Sequence[Tensor], found: Candidates) -> Tensor:
    maps = list(features[: extractor.num_inputs])
    layers = list(extractor.roi_layers)[: len(maps)]
    scales = [layer.spatial_scale for layer in layers]
    thresholds = [
        (extractor.finest_scale * (2**level - _LEVEL_EPSILON)) ** 2 for level in range(1, len(maps))
    ]
    pooled = ops.roi_pyramid(
        maps,
        found.rois(),
        layers[0].output_size,
        scales,
        thresholds,
        **_pooling_settings(layers[0]),
    )
    return roi_head.shared_head(pooled) if roi_head.with_shared_head else pooled


class TwoStage(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        roi_head = model.roi_head
        if _is_cascade(roi_head):
            require(roi_head, "CascadeRoIHead", *_STEPS, "_refine_roi")
        else:
            require(roi_head, "StandardRoIHead", *_STEPS)
        for extractor, head in _stages(roi_head, "bbox"):
            _check_extractor(extractor)
            require(head, "BBoxHead", *_DECODING, "regress_by_class")
            settings.check_coder(head.bbox_coder)
            if not (head.with_cls and head.with_reg):
                raise known.refusal(head, "it needs both with_cls and with_reg")
        for extractor, head in _stages(roi_head, "mask") if roi_head.with_mask else []:
            _check_extractor(extractor)
            require(head, "FCNMaskHead", *_DECODING)
        settings.check_nms(roi_head)
        if not model.with_rpn:
            raise known.refusal(model, "it has no rpn_head")
        self.proposer = dense.Dense(model.rpn_head)

    def forward(self, model: Any, features: Sequence[Tensor], geometry: Geometry) -> Candidates:
        """With masks, the boxes stay in the pixels of the canvas, where those are pooled."""
        roi_head, on_canvas = model.roi_head, geometry._replace(scales=None)
        proposals = self.proposer.detect(model.rpn_head, features, on_canvas)
        stages, all_logits = _stages(roi_head, "bbox"), []
        for stage, (extractor, head) in enumerate(stages, 1):
            logits, deltas = head(_pooled(roi_head, extractor, features, proposals))
            all_logits.append(logits.float())
            deltas = proposals.by_image(deltas).unflatten(2, (-1, 4))
            if stage < len(stages):
                proposals = self._refined(head, proposals, all_logits[-1], deltas, geometry)
        logits = sum(all_logits[1:], all_logits[0]) / len(stages)
        scores = (
            head.loss_cls.get_activation(logits) if head.custom_cls_channels else logits.softmax(-1)
        )
        # The last class is the background.
        scores = proposals.by_image(scores)[..., :-1]
        deltas = deltas.expand(-1, -1, scores.shape[2], -1)
        priors = proposals.boxes[:, :, None].expand_as(deltas)
        boxes = settings.decoded(
            head.bbox_coder, priors.flatten(1, 2), deltas.flatten(1, 2), geometry
        )
        boxes = boxes if roi_head.with_mask else geometry.unscaled(boxes)
        wanted = proposals.present()[..., None] & (scores > roi_head.test_cfg["score_thr"])
        found = Candidates.per_class(boxes, scores, first_label=0).where(wanted.flatten(1))
        return settings.suppressed(roi_head, found)

    @staticmethod
    def _refined(
        head: Any, proposals: Candidates, logits: Tensor, deltas: Tensor, geometry: Geometry
    ) -> Candidates:
        """A cascade moves each box as its likeliest class says."""
        if not head.reg_class_agnostic:
            scores = head.loss_cls.get_activation(logits) if head.custom_activation else logits
            likeliest = proposals.by_image(scores)[..., :-1].argmax(-1)
            deltas = deltas.gather(2, likeliest[..., None, None].expand(-1, -1, 1, 4))
        boxes = settings.decoded(head.bbox_coder, proposals.boxes, deltas[:, :, 0], geometry)
        return proposals._replace(boxes=boxes)

    @staticmethod
    def masks(model: Any, features: Sequence[Tensor], found: Candidates) -> Tensor:
        """Probabilities [N, K, h, w]. A cascade averages its stages."""
        masks = []
        for extractor, head in _stages(model.roi_head, "mask"):
            logits = head(_pooled(model.roi_head, extractor, features, found))
            own = (
                found.by_image(logits[:, 0]) if head.class_agnostic else found.of_own_class(logits)
            )
            masks.append(own.sigmoid())
        return sum(masks[1:], masks[0]) / len(masks)
