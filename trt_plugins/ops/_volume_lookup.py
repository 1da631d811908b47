from collections.abc import Sequence

import torch
from torch import Tensor

from trt_plugins.errors import PluginError
from trt_plugins.ops._arguments import Ints, as_coordinates, per_axis
from trt_plugins.ops._corr_lookup import corr_pyramid, is_traced
from trt_plugins.ops._operator import Operator, Saved
from trt_plugins.ops._pool import avg_pool


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    coords, *levels = saved.inputs
    of_coords = torch.zeros_like(coords) if saved.wanted[0] else None
    of_levels: list[Tensor | None] = []
    for at, (level, planes) in enumerate(zip(levels, grad.chunk(len(levels), 1), strict=True)):
        inputs = coords / 2**at, level, planes.contiguous()
        if of_coords is not None:
            of_coords = of_coords + _OF_COORDS(*inputs, **saved.attributes).float() / 2**at
        of_levels.append(_OF_LEVEL(*inputs, **saved.attributes) if saved.wanted[1 + at] else None)
    return [of_coords, *of_levels]


_OP = "VolumeLookup"
# Under autocast the levels keep their type, since casting them costs far more than the lookup.
_LOOKUP = Operator(_OP, _gradient)
_OF_COORDS = Operator("VolumeLookupCoordsGradient")
_OF_LEVEL = Operator("VolumeLookupLevelGradient")


def volume_pyramid(
    fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, *, along_x: bool = False
) -> list[Tensor]:
    """RAFT's all-pairs volumes: the products of `fmap1` with each level of `corr_pyramid`.

    Args:
        fmap1: `[N, C, H, W]`, in either layout.
        fmap2: `[N, C, H2, W2]`, likewise.
        num_levels: How many volumes to build.
        along_x: Pairs each pixel with its own row only, and pools along x only, as RAFT-Stereo does.

    Returns:
        For `volume_lookup`, one `[N, H, W, Hl, Wl]` per level, or `[N, H, W, 1, Wl]` with `along_x`.
        The products are divided by the root of C.
    """
    # Without tensor cores, averaging a volume is faster than another product. A traced graph keeps
    # the products, since its runtime usually has TF32.
    if fmap1.dtype == torch.float32 and not along_x and not is_traced():
        volumes = all_pairs(fmap1, [fmap2], along_x)
        for _ in range(num_levels - 1):
            halved = avg_pool(volumes[-1].flatten(1, 2), 2, memory_format=torch.preserve_format)
            volumes.append(halved.unflatten(1, fmap1.shape[2:]))
        return volumes
    levels = corr_pyramid(fmap2, num_levels, along_x=along_x, memory_format=torch.preserve_format)
    return all_pairs(fmap1, levels, along_x)


def all_pairs(fmap1: Tensor, levels: Sequence[Tensor], along_x: bool) -> list[Tensor]:
    batch, channels, height, width = fmap1.shape
    # Scaling first keeps float16 products in range, and spares a pass over the volume.
    scaled = fmap1 * channels**-0.5
    if along_x:
        rows = scaled.permute(0, 2, 3, 1)
        return [(rows @ level.transpose(1, 2)).unsqueeze(3) for level in levels]
    if scaled.dtype == torch.float32:
        # Without tensor cores, cuBLAS takes a fifth longer over channels-last maps.
        scaled, levels = scaled.contiguous(), [level.contiguous() for level in levels]
    pixels = scaled.flatten(2).transpose(1, 2)
    return [
        (pixels @ level.flatten(2)).view(batch, height, width, *level.shape[2:]) for level in levels
    ]


def volume_lookup(
    volumes: Sequence[Tensor],
    coords: Tensor,
    radius: Ints = 4,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Samples a window around each pixel's position in its own part of each stored volume.

    Args:
        volumes: One per level, each searched at half the position of the one before. For flow they
            are `[N, H, W, Hl, Wl]` or `[N, H, W, C, Hl, Wl]`, and for stereo `[N, H, W, C, Wl]`.
        coords: `[N, 2, H, W]` as absolute (x, y) for flow, or `[N, 1, H, W]` as x for stereo.
        radius: Of the window, or a pair as (y, x). For stereo, pass `(0, r)`.
        memory_format: Of the result. `torch.preserve_format` follows `coords`.

    Returns:
        `[N, levels * C * Dx * Dy, H, W]`, where `D = 2 * radius + 1`, in the type of the volumes.
        It has a gradient for them and for `coords`.
    """
    if isinstance(volumes, Tensor) or len(volumes) == 0:
        raise PluginError(f"{_OP}: volumes must be a list with a tensor for each level")
    return _LOOKUP(
        as_coordinates(coords),
        *volumes,
        radius=per_axis(_OP, "radius", radius, 2),
        memory_format=memory_format,
    )
