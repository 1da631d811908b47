from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trt_plugins.ops._arguments import Ints, as_coordinates, per_axis, refuse_if_deterministic
from trt_plugins.ops._layouts import in_format
from trt_plugins.ops._operator import Operator, Saved


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    fmap1, coords, *levels = saved.inputs
    of_fmap1, of_coords = [], []
    of_levels: list[Tensor | None] = []
    for at, (level, planes) in enumerate(zip(levels, grad.chunk(len(levels), 1), strict=True)):
        inputs = fmap1, coords / 2**at, level, planes.contiguous()
        if saved.wanted[0]:
            of_fmap1.append(_OF_FMAP1(*inputs, **saved.attributes))
        if saved.wanted[1]:
            of_coords.append(_OF_COORDS(*inputs, **saved.attributes) / 2**at)
        if saved.wanted[2 + at]:
            refuse_if_deterministic(_OP, level)
        of_levels.append(
            _OF_LEVEL(*inputs, **saved.attributes).to(level.dtype) if saved.wanted[2 + at] else None
        )
    return [_total(of_fmap1, fmap1.dtype), _total(of_coords, coords.dtype), *of_levels]


def _total(parts: list[Tensor], dtype: torch.dtype) -> Tensor | None:
    return sum(parts[1:], parts[0]).to(dtype) if parts else None


_OP = "CorrLookup"
_LOOKUP = Operator(_OP, _gradient, autocast=True)
_OF_FMAP1 = Operator("CorrLookupFmap1Gradient")
_OF_COORDS = Operator("CorrLookupCoordsGradient")
_OF_LEVEL = Operator("CorrLookupLevelGradient")


def corr_pyramid(
    fmap2: Tensor,
    num_levels: int = 4,
    *,
    along_x: bool = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> list[Tensor]:
    """Builds the levels that `corr_lookup` searches. Call it once for all of an image pair's lookups.

    Args:
        fmap2: `[N, C, H, W]`, the features of the second image.
        num_levels: How many levels to give, `fmap2` included.
        along_x: Halves only the width, as RAFT-Stereo does.
        memory_format: Of the levels. Give it that of the lookups, or each of them will copy the levels.

    Returns:
        `fmap2`, and then its repeated averages by 2. Level l is `[N, C, H // 2**l, W // 2**l]`, or
        `[N, C, H, W // 2**l]` with `along_x`.
    """
    levels = [in_format(fmap2, memory_format, fmap2)]
    for _ in range(num_levels - 1):
        levels.append(_halved(levels[-1], along_x))
    return levels


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _halved(x: Tensor, along_x: bool) -> Tensor:
    if not along_x or is_traced() or not x.is_cuda or x.shape[3] < 2:
        return functional.avg_pool2d(x, (1 if along_x else 2, 2))
    # PyTorch's pooling kernel is slow for so small a window.
    return torch.add(x[..., :-1:2] * 0.5, x[..., 1::2], alpha=0.5)


def corr_lookup(
    fmap1: Tensor,
    pyramid: Sequence[Tensor],
    coords: Tensor,
    radius: Ints = 4,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """RAFT's lookup: how well each pixel matches the window around its estimated position.

    It computes just the products that it needs, so the volume of all pairs of pixels is never built.
    `volume_lookup` gives the same results from a stored volume.

    Args:
        fmap1: `[N, C, H, W]`, the features of the first image.
        pyramid: Up to 14 levels `[N, C, Hl, Wl]` of the second image, from `corr_pyramid`. Each is
            searched at half the position of the one before.
        coords: `[N, 2, H, W]`, each pixel's absolute (x, y) in the first level. With `[N, 1, H, W]` it
            holds x alone, and each pixel searches its own row, as in RAFT-Stereo.
        radius: Of the window, or a pair as (y, x). With x alone, pass `(0, r)`.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `fmap1`.

    Returns:
        `[N, levels * Dx * Dy, H, W]`, where `D = 2 * radius + 1`: dot products over the channels,
        divided by the root of C. It has a gradient for `fmap1`, the levels and `coords`.
    """
    return _LOOKUP(
        fmap1,
        as_coordinates(coords),
        *pyramid,
        radius=per_axis(_OP, "radius", radius, 2),
        memory_format=memory_format,
    )
