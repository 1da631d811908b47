from collections.abc import Sequence

import torch
from torch import Tensor

from trt_plugins.ops._arguments import Ints, as_rois, per_axis, refuse_if_deterministic
from trt_plugins.ops._layouts import format_of
from trt_plugins.ops._operator import Operator, Saved

# These upstreams round boxes exactly as torchvision does.
_ALIASES = dict.fromkeys(("caffe", "cntk", "mxnet", "onnx", "paddle"), "torchvision")


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    if not saved.wanted[0]:
        return [None, None]
    refuse_if_deterministic(_OP, grad)
    sums = _OF_X(*saved.inputs, grad, memory_format=format_of(grad), **saved.attributes)
    return [sums.to(grad.dtype), None]


_OP = "RoiMaxPool"
_POOL = Operator(_OP, _gradient)
_OF_X = Operator("RoiMaxPoolGradient")


def roi_pool(
    x: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: Ints,
    spatial_scale: float = 1.0,
    convention: str = "torchvision",
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Fast R-CNN's ROI pooling: cuts each box from a map, as a small map of a fixed size.

    A box is divided into bins, and each bin gives its maximum, or 0 if it is empty.

    Args:
        x: `[N, C, H, W]`.
        rois: `[R, 5]` as (batch index, x1, y1, x2, y2), or a list of each image's `[K, 4]` boxes.
            A box whose index names no image, such as -1, gives zeros.
        output_size: The number of bins, or a pair as (height, width).
        spatial_scale: From the boxes' units to the map's cells: 1 / 16 for a map of stride 16.
        convention: How boxes are rounded. "torchvision" also goes by "caffe", "cntk", "mxnet", "onnx"
            and "paddle". The others are "mmcv", and "cntk_relative", whose boxes are (batch index,
            x, y, width, height) as fractions of the map.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `x`.

    Returns:
        `[R, C, height, width]`, which has a gradient for `x`.
    """
    return _POOL(
        x,
        as_rois(_OP, rois, x),
        pooled_shape=per_axis(_OP, "output_size", output_size, 2),
        spatial_scale=float(spatial_scale),
        convention=_ALIASES.get(convention, convention),
        memory_format=memory_format,
    )
