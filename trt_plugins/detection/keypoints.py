"""Finds keypoints as torchvision does: the highest pixel of a heat map, enlarged to its box.

The size of that enlargement depends on the data. So it is evaluated at a fixed number of its pixels:
first on a grid, which for a small box has them all, and then around the grid's highest peaks.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

# The grid has this many pixels for each cell of a heat map.
_DENSITY = 2
_PEAKS = 4
# The coefficient of PyTorch's bicubic kernel.
_CUBIC = -0.75


def _bicubic_weights(pixels: Tensor, size: Tensor, cells: int) -> Tensor:
    """[..., pixels, cells]: the share of each cell in these pixels of an enlargement to `size`."""
    positions = (pixels + 0.5) * (cells / size) - 0.5
    # The kernel reaches two cells past each end, where it reads the last one again.
    taps = torch.arange(-2, cells + 2, device=pixels.device).float()
    distance = (positions[..., None] - taps).abs().clamp(max=2)
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    far = _CUBIC * (distance - 1) * (distance - 2) * (distance - 2)
    first, middle, last = torch.where(distance <= 1, near, far).split([3, cells - 2, 3], -1)
    return torch.cat([first.sum(-1, keepdim=True), middle, last.sum(-1, keepdim=True)], -1)


def _enlarged(maps: Tensor, rows: Tensor, columns: Tensor, height: Tensor, width: Tensor) -> Tensor:
    down = _bicubic_weights(rows, height, maps.shape[-2])
    across = _bicubic_weights(columns, width, maps.shape[-1])
    return down @ maps @ across.transpose(-1, -2)


def from_heat_maps(maps: Tensor, boxes: Tensor, longest_side: int) -> tuple[Tensor, Tensor]:
    """Points [R, P, 2] and their scores [R, P], from maps [R, P, h, w] and boxes [R, 4]."""
    sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
    sizes = sides.ceil()
    # From here on the axes are: box, point, peak, and then pixels.
    width, height = sizes[:, 0, None, None, None], sizes[:, 1, None, None, None]
    maps, count = maps[:, :, None], _DENSITY * max(maps.shape[-2:])

    def on_grid(steps: Tensor, size: Tensor) -> Tensor:
        return (steps * (size - 1) / (count - 1)).round()

    steps = torch.arange(count, device=maps.device).float()
    coarse = _enlarged(maps, on_grid(steps, height), on_grid(steps, width), height, width)[:, :, 0]
    is_peak = coarse == functional.max_pool2d(coarse, 3, 1, 1)
    peaks = torch.where(is_peak, coarse, -math.inf).flatten(2).topk(_PEAKS).indices[..., None]

    reach = math.ceil(longest_side / (count - 1))
    around = torch.arange(-reach, reach + 1, device=maps.device).float()

    def window(steps: Tensor, size: Tensor) -> Tensor:
        return torch.minimum((on_grid(steps.float(), size) + around).clamp(min=0), size - 1)

    rows, columns = window(peaks // count, height), window(peaks % count, width)
    fine = _enlarged(maps, rows, columns, height, width)
    scores, highest = fine.flatten(2).topk(1)
    x = columns[..., None, :].expand_as(fine).flatten(2).gather(2, highest)
    y = rows[..., None].expand_as(fine).flatten(2).gather(2, highest)
    points = (torch.cat([x, y], -1) + 0.5) * (sides / sizes)[:, None] + boxes[:, None, :2]
    return points, scores[..., 0]
