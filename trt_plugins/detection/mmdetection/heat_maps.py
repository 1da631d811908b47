"""Heads that find objects as peaks: CornerNet, CentripetalNet and CenterNet."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_plugins.detection import candidates, known
from trt_plugins.detection.candidates import Candidates
from trt_plugins.detection.mmdetection import settings
from trt_plugins.detection.mmdetection.settings import Geometry

_DECODING = ("predict", "predict_by_feat", "_predict_by_feat_single", "_decode_heatmap")
# These are fixed in CornerHead's code. A box's middle is a larger share of it above an area.
_MOST_PAIRS = 1000
_LARGE_AREA, _MIDDLE_OF_LARGE, _MIDDLE_OF_SMALL = 3500, 1 / 2.1, 1 / 2.4


class _Peaks(NamedTuple):
    """Each is [N, K], but points are [N, K, 2]: x and y in cells, with their offsets."""

    scores: Tensor
    labels: Tensor
    cells: Tensor
    points: Tensor

    @classmethod
    def of(cls, heat: Tensor, offsets: Tensor, count: int, kernel: int) -> "_Peaks":
        height, width = heat.shape[2:]
        is_peak = heat == functional.max_pool2d(heat, kernel, 1, (kernel - 1) // 2)
        scores, places = torch.where(is_peak, heat, 0).flatten(1).topk(count)
        labels, cells = candidates.divided(places, height * width)
        rows, columns = candidates.divided(cells, width)
        points = torch.stack([columns, rows], -1).float() + _read(offsets, cells)
        return cls(scores, labels, cells, points)


def _read(layer: Tensor, cells: Tensor) -> Tensor:
    return candidates.take(candidates.rows_of(layer, layer.shape[1]), cells)


def _every_pair(first: Tensor, second: Tensor) -> Tensor:
    """From two [N, K, D], [N, K * K, 2 * D]."""
    count = first.shape[1]
    both = first[:, :, None].expand(-1, -1, count, -1), second[:, None].expand(-1, count, -1, -1)
    return torch.cat(both, -1).flatten(1, 2)


def _areas(boxes: Tensor) -> Tensor:
    return ((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])).abs()


def _point_to_the_middle(boxes: Tensor, targets: Tensor, threshold: float) -> Tensor:
    """Whether both corners' centripetal shifts end near each other, in the middle of their box."""
    first, last = boxes.split(2, -1)
    share = torch.where(_areas(boxes) > _LARGE_AREA, _MIDDLE_OF_LARGE, _MIDDLE_OF_SMALL)
    centres, halves = (first + last) / 2, share[..., None] * (last - first) / 2
    low, high = centres - halves, centres + halves
    margins = torch.minimum(targets - low.repeat(1, 1, 2), high.repeat(1, 1, 2) - targets)
    distances = _areas(targets) / _areas(torch.cat([low, high], -1))
    return (margins.amin(-1) > 0) & (distances <= threshold)


class Corners(nn.Module):
    def __init__(self, head: Any) -> None:
        super().__init__()
        self.is_centripetal = known.inherits(head, "mmdet", "CentripetalHead")
        name = "CentripetalHead" if self.is_centripetal else "CornerHead"
        settings.require(head, name, *_DECODING, "_bboxes_nms")
        settings.check_nms(head)
        if not (self.is_centripetal or head.with_corner_emb):
            raise known.refusal(head, "it has no embeddings by which to pair its corners")

    def forward(self, model: Any, features: Sequence[Tensor], geometry: Geometry) -> Candidates:
        head = model.bbox_head
        config = head.test_cfg
        # The maps come in pairs, for the top left and bottom right. Only the last stack's count.
        maps = [stacks[-1].float() for stacks in head(features)]
        heats = maps[:2]
        offsets, cues = (maps[2:4], maps[6:]) if self.is_centripetal else (maps[4:], maps[2:4])
        first, last = (
            _Peaks.of(heat.sigmoid(), offset, config.corner_topk, config.local_maximum_kernel)
            for heat, offset in zip(heats, offsets, strict=True)
        )
        first_cues, last_cues = _read(cues[0], first.cells), _read(cues[1], last.cells)

        def paired(top_left: Tensor, bottom_right: Tensor) -> Tensor:
            return geometry.from_cells(_every_pair(top_left, bottom_right), heats[0]).clamp(min=0)

        boxes = paired(first.points, last.points)
        if self.is_centripetal:
            targets = paired(first.points + first_cues.exp(), last.points - last_cues.exp())
            belong = _point_to_the_middle(boxes, targets, config.distance_threshold)
        else:
            distances = (first_cues - last_cues.transpose(1, 2)).abs().flatten(1)
            belong = distances <= config.distance_threshold
        is_one_class = (first.labels[:, :, None] == last.labels[:, None]).flatten(1)
        wanted = belong & is_one_class & (candidates.shorter_sides(boxes) > 0)
        scores = ((first.scores[:, :, None] + last.scores[:, None]) / 2).flatten(1)
        scores, pairs = candidates.best(torch.where(wanted, scores, candidates.ABSENT), _MOST_PAIRS)
        labels = candidates.take(first.labels, pairs // config.corner_topk)
        boxes = geometry.unscaled(candidates.take(boxes, pairs))
        return settings.suppressed(head, Candidates(boxes, scores, labels))


class Centres(nn.Module):
    def __init__(self, head: Any) -> None:
        super().__init__()
        settings.require(head, "CenterNetHead", *_DECODING)

    def forward(self, model: Any, features: Sequence[Tensor], geometry: Geometry) -> Candidates:
        config = model.bbox_head.test_cfg
        heat, sides, offsets = (levels[0].float() for levels in model.bbox_head(features))
        peaks = _Peaks.of(heat, offsets, config.topk, config.local_maximum_kernel)
        halves = _read(sides, peaks.cells) / 2
        boxes = torch.cat([peaks.points - halves, peaks.points + halves], -1)
        return Candidates(
            geometry.unscaled(geometry.from_cells(boxes, heat)), peaks.scores, peaks.labels
        )
