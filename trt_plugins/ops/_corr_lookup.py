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
    """`fmap2`, then its repeated averages by 2. Build it once for all of a pair's lookups.

    Give it the lookups' `memory_format`, or each of them will copy it.
    """
    levels = [in_format(fmap2, memory_format, fmap2)]
    for _ in range(num_levels - 1):
        levels.append(_halved(levels[-1], along_x))
    return levels


def _halved(x: Tensor, along_x: bool) -> Tensor:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not along_x or is_traced or not x.is_cuda or x.shape[3] < 2:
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
    """RAFT's lookup, without the all-pairs volume. Gives `[N, levels * Dx * Dy, H, W]`.

    `coords [N, 2, H, W]` holds absolute (x, y) positions. With `[N, 1, H, W]` it holds x alone and
    each pixel searches its own row, as in RAFT-Stereo; pass `radius=(0, r)` for that.
    """
    return _LOOKUP(
        fmap1,
        as_coordinates(coords),
        *pyramid,
        radius=per_axis(_OP, "radius", radius, 2),
        memory_format=memory_format,
    )
