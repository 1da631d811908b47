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
    """The maximum over each bin of each box: `[R, C, height, width]`.

    `rois [R, 5]` holds (batch index, x1, y1, x2, y2), or is a list with the `[K, 4]` boxes of each
    image. `convention` says how boxes are rounded: "torchvision" (also Caffe, CNTK, MXNet, ONNX and
    Paddle), "mmcv", or "cntk_relative", whose boxes are (batch index, x, y, width, height) as
    fractions of the map.
    """
    return _POOL(
        x,
        as_rois(_OP, rois, x),
        pooled_shape=per_axis(_OP, "output_size", output_size, 2),
        spatial_scale=float(spatial_scale),
        convention=_ALIASES.get(convention, convention),
        memory_format=memory_format,
    )
