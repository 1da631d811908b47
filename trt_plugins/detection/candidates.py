"""Batches of boxes in tensors of a fixed size. A score of -inf marks a row that holds no box.

Nothing here reads a tensor on the host or copies one from it, so a CUDA graph can record it all.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trt_plugins import ops

ABSENT = -math.inf


def constant(values: Sequence[float], like: Tensor) -> Tensor:
    """A float32 vector that is filled on the device. `torch.tensor` would copy from the host."""
    return torch.cat([like.new_full((1,), value, dtype=torch.float32) for value in values])


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Rows [N, K] of values [N, M] or [N, M, D]."""
    if values.dim() == 3:
        indices = indices[..., None].expand(-1, -1, values.shape[2])
    return values.gather(1, indices)


def take_shared(rows: Tensor, indices: Tensor) -> Tensor:
    """Rows [N, K] of a table [M, D] that all images share. It exports as one plain Gather."""
    return functional.embedding(indices, rows)


def divided(indices: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Quotients and remainders. The exporter cannot write `%` of a size that is free."""
    quotients = indices // indices.new_full((), size)
    return quotients, indices - quotients * size


def rows_of(layer: Tensor, width: int) -> Tensor:
    """A head's map [N, A * width, H, W], as one float32 row per anchor: [N, H * W * A, width]."""
    return layer.permute(0, 2, 3, 1).reshape(layer.shape[0], -1, width).float()


def best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest of scores [N, M] and their indices. A count below 1 means all."""
    size = scores.shape[1]
    if count < 1 or (isinstance(size, int) and size <= count):
        return scores, torch.arange(size, device=scores.device).expand_as(scores)
    if isinstance(size, int):
        return scores.topk(count)
    # The size is free, and a file's top-k must not ask for more than there is.
    scores, indices = functional.pad(scores, (0, count), value=ABSENT).topk(count)
    return scores, divided(indices, size)[1]


def grid_priors(cell: Tensor, layer: Tensor, stride_x: int, stride_y: int) -> Tensor:
    """One cell's anchors [A, 4] or points [A, 2], moved to each cell of a map, in the order of `rows_of`."""
    height, width = layer.shape[2:]
    xs = torch.arange(width, device=layer.device).float() * stride_x
    ys = torch.arange(height, device=layer.device).float() * stride_y
    is_x = constant([1, 0] * (cell.shape[1] // 2), layer)
    shifts = xs[None, :, None, None] * is_x + ys[:, None, None, None] * (1 - is_x)
    return (shifts + cell.to(shifts)).reshape(-1, cell.shape[1])


def moved(boxes: Tensor, shifts: Tensor, log_scales: Tensor, most_shift: Any = None) -> Tensor:
    """Boxes whose centres move by shares of their sides, and whose sides are scaled."""
    first, last = boxes.split(2, -1)
    sides = last - first
    shifts = shifts * sides
    if most_shift is not None:
        shifts = shifts.clamp(-most_shift, most_shift)
    centres, halves = (first + last) * 0.5 + shifts, sides * 0.5 * log_scales.exp()
    return torch.cat([centres - halves, centres + halves], -1)


def clipped(boxes: Tensor, limits: Tensor) -> Tensor:
    """`limits` is [N, 1, 4]: each image's width, height, width and height."""
    return torch.minimum(boxes.clamp(min=0), limits)


def shorter_sides(boxes: Tensor) -> Tensor:
    left, top, right, bottom = boxes.split(1, -1)
    return torch.minimum(right - left, bottom - top).squeeze(-1)


class Candidates(NamedTuple):
    """Boxes [N, M, 4], scores [N, M], and labels [N, M]: classes, or the levels of proposals."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    @classmethod
    def per_class(cls, boxes: Tensor, scores: Tensor, first_label: int) -> "Candidates":
        """From boxes [N, P * C, 4] and scores [N, P, C]."""
        labels = torch.arange(first_label, first_label + scores.shape[2], device=scores.device)
        return cls(boxes, scores.flatten(1), labels.expand_as(scores).flatten(1))

    def present(self) -> Tensor:
        return self.scores > ABSENT

    def where(self, wanted: Tensor) -> "Candidates":
        return self._replace(scores=torch.where(wanted, self.scores, ABSENT))

    def suppressed(self, count: int, across_labels: bool = False, **settings: Any) -> "Candidates":
        """The best `count` that non-maximum suppression leaves. `settings` go to `ops.nms`."""
        groups = None if across_labels else self.labels
        scores, indices = ops.nms(self.boxes, self.scores, groups, max_count=count, **settings)
        indices = indices.clamp(min=0)
        return Candidates(take(self.boxes, indices), scores, take(self.labels, indices))

    def rois(self) -> Tensor:
        """[N * M, 5] for pooling. An empty row names no image, so it costs nothing."""
        images = torch.arange(self.boxes.shape[0], device=self.boxes.device).float()
        images = torch.where(self.present(), images[:, None], -1.0)
        return torch.cat([images[..., None], self.boxes], -1).flatten(0, 1)

    def by_image(self, rows: Tensor) -> Tensor:
        """A head's result for `rois()`, as float32 [N, M, ...]."""
        return rows.reshape(-1, self.scores.shape[1], *rows.shape[1:]).float()

    def of_own_class(self, maps: Tensor) -> Tensor:
        """Of a head's maps [N * M, C, H, W], each box's own, as [N, M, H, W]."""
        labels = self.labels.reshape(-1, 1, 1, 1).expand(-1, 1, *maps.shape[2:])
        return self.by_image(maps.gather(1, labels)[:, 0])

    def outputs(self, **extras: Tensor) -> dict[str, Tensor]:
        """A detector's result. Empty rows hold zeros, and the label -1."""
        present = self.present()

        def blanked(values: Tensor) -> Tensor:
            wanted = present.reshape(*present.shape, *[1] * (values.dim() - 2))
            return values & wanted if values.dtype == torch.bool else torch.where(wanted, values, 0)

        return {
            "count": present.long().sum(1),
            "boxes": blanked(self.boxes),
            "scores": blanked(self.scores),
            "labels": torch.where(present, self.labels, -1),
            **{name: blanked(values) for name, values in extras.items()},
        }
