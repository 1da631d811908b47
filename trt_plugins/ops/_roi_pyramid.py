from collections.abc import Sequence

import torch
from torch import Tensor

from trt_plugins.errors import PluginError
from trt_plugins.ops._arguments import Ints, as_rois, integer, per_axis, refuse_if_deterministic
from trt_plugins.ops._layouts import format_of
from trt_plugins.ops._operator import Operator, Saved


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    boxes, *levels = saved.inputs
    if any(saved.wanted[1:]):
        refuse_if_deterministic(_OP, grad)
    layout = format_of(levels[0])
    grad = grad.contiguous(memory_format=layout)
    settings = {**saved.attributes, "memory_format": layout}
    of_levels = [
        _OF_LEVEL(boxes, level, grad, **settings, level=at).to(level.dtype)
        if saved.wanted[1 + at]
        else None
        for at, level in enumerate(levels)
    ]
    return [None, *of_levels]


_OP = "RoiPyramid"
_POOL = Operator(_OP, _gradient, autocast=True)
_OF_LEVEL = Operator("RoiPyramidGradient")


def roi_pyramid(
    maps: Sequence[Tensor],
    rois: Tensor | Sequence[Tensor],
    output_size: Ints,
    spatial_scales: Sequence[float],
    area_thresholds: Sequence[float] = (),
    *,
    sampling_ratio: int = 0,
    aligned: bool = True,
    mode: str = "average",
    convention: str = "torchvision",
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Pools each box from the level of a feature pyramid that its area selects.

    It is torchvision's `MultiScaleRoIAlign` and MMDetection's `SingleRoIExtractor`, as one op whose
    sizes do not depend on the boxes.

    Args:
        maps: One `[N, C, H, W]` map per level, the finest first.
        rois: `[R, 5]` as (batch index, x1, y1, x2, y2), or a list of each image's `[K, 4]` boxes.
            A box whose index names no image, such as -1, gives zeros.
        output_size: The number of bins, or a pair as (height, width).
        spatial_scales: Of each level, from the boxes' units to its cells.
        area_thresholds: For each level after the first, the least area of its boxes.
        sampling_ratio: Samples along each side of a bin. With 0 or less, about one per cell.
        aligned: Whether boxes move by half a cell, as in MMDetection and detectron2.
        mode: "average" for RoIAlign, or "max" for `roi_pool`'s maximum.
        convention: How "max" rounds boxes: "torchvision" or "mmcv".
        memory_format: Of the result. `torch.preserve_format` follows the first map.

    Returns:
        `[R, C, height, width]`, which has a gradient for the maps.
    """
    if isinstance(maps, Tensor) or len(maps) == 0:
        raise PluginError(f"{_OP}: maps must be a list with a tensor for each level")
    return _POOL(
        as_rois(_OP, rois, maps[0]),
        *maps,
        pooled_shape=per_axis(_OP, "output_size", output_size, 2),
        spatial_scales=tuple(float(scale) for scale in spatial_scales),
        area_thresholds=tuple(float(area) for area in area_thresholds),
        sampling_ratio=max(integer(_OP, "sampling_ratio", sampling_ratio), 0),
        aligned=int(aligned),
        mode=mode,
        convention=convention,
        memory_format=memory_format,
    )


def roi_align(
    x: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Mask R-CNN's RoIAlign: cuts each box from a map, as a small map of a fixed size.

    Each bin of a box is an average of bilinear samples. This is `roi_pyramid` on one level.

    Args:
        x: `[N, C, H, W]`.
        rois: `[R, 5]` as (batch index, x1, y1, x2, y2), or a list of each image's `[K, 4]` boxes.
        output_size: The number of bins, or a pair as (height, width).
        spatial_scale: From the boxes' units to the map's cells: 1 / 16 for a map of stride 16.
        sampling_ratio: Samples along each side of a bin. With 0 or less, about one per cell.
        aligned: Whether boxes move by half a cell. The default is mmcv's; torchvision's is False.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `x`.

    Returns:
        `[R, C, height, width]`, which has a gradient for `x`.
    """
    return roi_pyramid(
        [x],
        rois,
        output_size,
        [spatial_scale],
        sampling_ratio=sampling_ratio,
        aligned=aligned,
        memory_format=memory_format,
    )
