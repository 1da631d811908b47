"""Each op in stock PyTorch: the tests' references and the benchmarks' peers. No kernel of ours."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Pair = Sequence[int]


def carafe(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int = 1, scale_factor: int = 2
) -> Tensor:
    """Gathers the windows, then takes a batched matrix product."""
    batch, channels, height, width = features.shape
    windows = functional.unfold(features, kernel_size, padding=kernel_size // 2)
    windows = windows.view(batch, group_size, -1, kernel_size**2, height, width)
    weights = masks.reshape(batch, group_size, -1, height, scale_factor, width, scale_factor)
    output = torch.einsum("ngcthw,ngthawb->ngchawb", windows, weights)
    return output.reshape(batch, channels, height * scale_factor, width * scale_factor)


def carafe_by_taps(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int = 1, scale_factor: int = 2
) -> Tensor:
    """Adds one shifted product per tap, which `torch.compile` fuses into one kernel."""
    batch, channels, height, width = features.shape
    padded = functional.pad(features, [kernel_size // 2] * 4).unflatten(1, (group_size, -1))
    weights = masks.reshape(batch, group_size, -1, height, scale_factor, width, scale_factor)
    terms = [
        padded[:, :, :, i : i + height, None, j : j + width, None]
        * weights[:, :, None, i * kernel_size + j]
        for i, j in itertools.product(range(kernel_size), repeat=2)
    ]
    return sum(terms[1:], terms[0]).reshape(
        batch, channels, height * scale_factor, width * scale_factor
    )


def carafe_masks(logits: Tensor, kernel_size: int, scale_factor: int) -> Tensor:
    shuffled = functional.pixel_shuffle(logits, scale_factor)
    return shuffled.unflatten(1, (-1, kernel_size**2)).softmax(2).flatten(1, 2)


def carafe_logits(
    features: Tensor, logits: Tensor, kernel_size: int, group_size: int = 1, scale_factor: int = 2
) -> Tensor:
    return carafe(
        features,
        carafe_masks(logits, kernel_size, scale_factor),
        kernel_size,
        group_size,
        scale_factor,
    )


def correlation(
    a: Tensor,
    b: Tensor,
    patch_size: Pair,
    *,
    kernel_size: Pair = (1, 1),
    stride: Pair = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Pair = (1, 1),
    dilation_patch: Pair = (1, 1),
    groups: int = 1,
    reduction: str = "mean",
    first_shift: Pair | None = None,
    metric: str = "product",
) -> Tensor:
    """One slice of b, one product and one sum per shift."""
    first = first_shift or [
        -((patch_size[axis] - 1) // 2) * dilation_patch[axis] for axis in (0, 1)
    ]
    shifts = [
        [first[axis] + at * dilation_patch[axis] for at in range(patch_size[axis])]
        for axis in (0, 1)
    ]
    margin = max(map(abs, [*shifts[0], *shifts[1]])) + max(map(abs, padding))
    height, width = a.shape[2] + padding[0] + padding[2], a.shape[3] + padding[1] + padding[3]

    def window(padded: Tensor, dy: int, dx: int) -> Tensor:
        top, left = margin - padding[0] + dy, margin - padding[1] + dx
        return padded[:, :, top : top + height, left : left + width]

    a = window(functional.pad(a, [margin] * 4), 0, 0) if any(padding) else a
    b = functional.pad(b, [margin] * 4)
    planes = []
    for dy, dx in itertools.product(*shifts):
        terms = a * window(b, dy, dx) if metric == "product" else (a - window(b, dy, dx)).abs()
        planes.append(terms.unflatten(1, (groups, -1)).sum(2))
    volume = torch.stack(planes, 2).flatten(1, 2)
    if math.prod(kernel_size) * math.prod(stride) > 1:
        ones = volume.new_ones(volume.shape[1], 1, *kernel_size)
        volume = functional.conv2d(volume, ones, None, stride, 0, dilation, volume.shape[1])
    return (
        volume / (a.shape[1] // groups * math.prod(kernel_size)) if reduction == "mean" else volume
    )


def correlation_by_view(
    a: Tensor,
    b: Tensor,
    patch_size: Pair,
    dilation_patch: Pair = (1, 1),
    groups: int = 1,
    first_shift: Pair | None = None,
) -> Tensor:
    """The mean, from a strided view of every shift at once, which `torch.compile` fuses."""
    reach = [(patch_size[axis] - 1) * abs(dilation_patch[axis]) for axis in (0, 1)]
    backwards = first_shift is not None and dilation_patch[1] < 0
    left = reach[1] if backwards else reach[1] // 2
    padded = functional.pad(b, [left, reach[1] - left, reach[0] // 2, reach[0] // 2])
    shifted = padded.unfold(2, a.shape[2], dilation_patch[0]).unfold(
        3, a.shape[3], abs(dilation_patch[1])
    )
    products = a[:, :, None, None] * (shifted.flip(3) if backwards else shifted)
    return products.unflatten(1, (groups, -1)).mean(2).flatten(1, 3)


class AllPairs:
    """RAFT's lookup, from the pooled all-pairs volume. RAFT-Stereo's if `along_x`."""

    def __init__(
        self, fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int, along_x: bool = False
    ) -> None:
        pairs = "nchw,nchx->nhwx" if along_x else "nchw,ncyx->nhwyx"
        volume = torch.einsum(pairs, fmap1 / math.sqrt(fmap1.shape[1]), fmap2)
        self.levels = [volume.reshape(-1, 1, 1 if along_x else fmap2.shape[2], fmap2.shape[3])]
        for _ in range(num_levels - 1):
            self.levels.append(functional.avg_pool2d(self.levels[-1], (1 if along_x else 2, 2)))
        self.steps = torch.arange(-radius, radius + 1, device=fmap1.device, dtype=fmap1.dtype)
        self.along_x = along_x

    def __call__(self, coords: Tensor) -> Tensor:
        planes = []
        for at, level in enumerate(self.levels):
            centres = (coords.to(level.dtype) / 2**at).transpose(0, 1).flatten(1)[..., None, None]
            x = centres[0] + self.steps[:, None]
            y = torch.zeros_like(x) if self.along_x else centres[1] + self.steps
            grid = torch.broadcast_tensors(
                (2 * x + 1) / level.shape[3] - 1, (2 * y + 1) / level.shape[2] - 1
            )
            sampled = functional.grid_sample(level, torch.stack(grid, -1), align_corners=False)
            planes.append(sampled.view(coords.shape[0], *coords.shape[2:], -1))
        return torch.cat(planes, -1).permute(0, 3, 1, 2).contiguous()


def _bins(
    first: np.float32, second: np.float32, scale: float, size: int, count: int, convention: str
) -> list[slice]:
    def rounded(value: np.float32) -> int:
        return int(math.copysign(math.floor(abs(float(value)) + 0.5), value))

    factor, one = np.float32(size if convention == "cntk_relative" else scale), np.float32(1)
    if convention == "mmcv":
        origin, start, extent = 0, first * factor, (second + one) * factor - first * factor
    else:
        origin, start = rounded(first * factor), np.float32(0)
        extent = np.float32(
            max(rounded(second * factor) + (0 if convention == "cntk_relative" else 1 - origin), 1)
        )
    edges = np.arange(count + 1, dtype=np.float32) * (extent / np.float32(count)) + start
    lows, highs = (
        np.clip(origin + edge.astype(int), 0, size)
        for edge in (np.floor(edges[:-1]), np.ceil(edges[1:]))
    )
    return [slice(low, high if extent > 0 else low) for low, high in zip(lows, highs, strict=True)]


def roi_pool(
    x: Tensor,
    rois: Tensor,
    output_size: Pair,
    spatial_scale: float = 1.0,
    convention: str = "torchvision",
) -> Tensor:
    """A loop over boxes and bins."""
    values = []
    for image, x1, y1, x2, y2 in rois.detach().cpu().numpy():
        rows = _bins(y1, y2, spatial_scale, x.shape[2], output_size[0], convention)
        columns = _bins(x1, x2, spatial_scale, x.shape[3], output_size[1], convention)
        for row, column in itertools.product(rows, columns):
            cells = x[int(image), :, row, column].flatten(1)
            values.append(cells.max(1).values if cells.numel() else cells.sum(1))
    return torch.stack(values).view(len(rois), *output_size, -1).permute(0, 3, 1, 2)


def corner_pool(x: Tensor, mode: str) -> Tensor:
    axis = 2 if mode in ("top", "bottom") else 3
    if mode in ("bottom", "right"):
        return x.cummax(axis).values
    return x.flip(axis).cummax(axis).values.flip(axis)


def conv_by_loop(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A 4-D convolution with "same" padding: one batched 3-D convolution per tap of the first axis."""
    batch, _, depth = x.shape[:3]
    reach = [size // 2 for size in weight.shape[2:]]
    padded = functional.pad(x.movedim(2, 0), [0] * 10 + [reach[0]] * 2).contiguous()
    total = functional.conv3d(
        padded[:depth].flatten(0, 1), weight[:, :, 0], bias, padding=reach[1:]
    )
    for tap in range(1, weight.shape[2]):
        total += functional.conv3d(
            padded[tap : tap + depth].flatten(0, 1), weight[:, :, tap], padding=reach[1:]
        )
    return total.unflatten(0, (depth, batch)).movedim(0, 2).contiguous()
