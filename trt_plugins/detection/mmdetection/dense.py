"""Heads that give a box for each anchor or point: the RPN, RetinaNet, FCOS, ATSS and their kin."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trt_plugins.detection import candidates, known
from trt_plugins.detection.candidates import Candidates
from trt_plugins.detection.mmdetection import settings
from trt_plugins.detection.mmdetection.settings import Geometry

_DECODING = ("predict", "predict_by_feat", "_predict_by_feat_single", "_bbox_post_process")


def _cells(generator: Any) -> list[Tensor]:
    """The anchors or the point of each level's first cell."""
    has_points = known.inherits(generator, "mmdet", "MlvlPointGenerator")
    name = "MlvlPointGenerator" if has_points else "AnchorGenerator"
    settings.require(generator, name, "grid_priors", "single_level_grid_priors")
    if has_points:
        return [torch.tensor([stride]).float() * generator.offset for stride in generator.strides]
    return [cell.float().clone() for cell in generator.base_anchors]


class Dense(nn.Module):
    def __init__(self, head: Any) -> None:
        super().__init__()
        self.is_rpn = known.inherits(head, "mmdet", "RPNHead")
        settings.require(head, "RPNHead" if self.is_rpn else "BaseDenseHead", *_DECODING)
        settings.check_coder(head.bbox_coder)
        settings.check_nms(head)
        for level, cell in enumerate(_cells(head.prior_generator)):
            self.register_buffer(f"cell_{level}", cell, persistent=False)

    def forward(self, model: Any, features: Sequence[Tensor], geometry: Geometry) -> Candidates:
        return self.detect(model.bbox_head, features, geometry)

    def detect(self, head: Any, features: Sequence[Tensor], geometry: Geometry) -> Candidates:
        maps = zip(*head(features), strict=True)
        levels = [self._best_of_level(head, level, *layers) for level, layers in enumerate(maps)]
        priors, deltas, scores, labels = (torch.cat(part, 1) for part in zip(*levels, strict=True))
        boxes = geometry.unscaled(settings.decoded(head.bbox_coder, priors, deltas, geometry))
        found = Candidates(boxes, scores, labels)
        if (least_side := head.test_cfg.get("min_bbox_size", -1)) >= 0:
            found = found.where(candidates.shorter_sides(boxes) > least_side)
        return settings.suppressed(head, found)

    def _best_of_level(
        self, head: Any, level: int, logits: Tensor, deltas: Tensor, factors: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Priors, deltas, scores and labels. The RPN's labels are the level."""
        cell, strides = getattr(self, f"cell_{level}"), head.prior_generator.strides[level]
        priors = candidates.grid_priors(cell, logits, *strides)
        scores = self._scores(head, candidates.rows_of(logits, head.cls_out_channels))
        classes = scores.shape[2]
        scores, places = candidates.best(scores.flatten(1), head.test_cfg.get("nms_pre", -1))
        if self.is_rpn:
            rows, labels = places, torch.full_like(places, level)
        else:
            rows, labels = places // classes, places % classes
            # The threshold comes before the centerness.
            wanted = scores > head.test_cfg.get("score_thr", 0)
            if factors is not None:
                scores = (
                    scores * candidates.take(candidates.rows_of(factors, 1)[..., 0], rows).sigmoid()
                )
            scores = torch.where(wanted, scores, candidates.ABSENT)
        priors = candidates.take_shared(priors, rows)
        return priors, candidates.take(candidates.rows_of(deltas, 4), rows), scores, labels

    def _scores(self, head: Any, logits: Tensor) -> Tensor:
        if not self.is_rpn and getattr(head.loss_cls, "custom_cls_channels", False):
            scores = head.loss_cls.get_activation(logits.flatten(0, 1))
            return scores.reshape(logits.shape[0], -1, scores.shape[1])
        return logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(-1)[..., :-1]
