"""FlowNet's and DispNet's Caffe layers, and Fast R-CNN's, with the argument names of MXNet's port."""

from collections.abc import Sequence

from torch import Tensor

from trt_plugins import ops
from trt_plugins.compat import _flownet
from trt_plugins.errors import PluginError


def correlation(
    input1: Tensor,
    input2: Tensor,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
) -> Tensor:
    """Gives means, as `[N, P * P, Ho, Wo]`; of |a - b| unless `is_multiply`."""
    return ops.correlation(
        input1,
        input2,
        2 * _flownet.radius(kernel_size, max_displacement, stride2) + 1,
        kernel_size=kernel_size,
        stride=stride1,
        padding=pad_size - max_displacement,
        dilation_patch=stride2,
        metric="product" if is_multiply else "absolute_difference",
    )


def correlation1d(
    input1: Tensor,
    input2: Tensor,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
    single_direction: int = 0,
) -> Tensor:
    """DispNet's form, which pads and shifts along x only: both ways (0), right (1) or left (-1)."""
    if single_direction not in (-1, 0, 1):
        raise PluginError(
            f"Correlation: single_direction is {single_direction}, expected -1, 0 or 1"
        )
    radius = _flownet.radius(kernel_size, max_displacement, stride2)
    first = {-1: -radius - 1, 0: -radius, 1: 0}[single_direction]
    return ops.correlation(
        input1,
        input2,
        (1, radius + 1 if single_direction else 2 * radius + 1),
        kernel_size=kernel_size,
        stride=stride1,
        padding=(0, pad_size - max_displacement),
        dilation_patch=stride2,
        first_shift=(0, first * stride2),
        metric="product" if is_multiply else "absolute_difference",
    )


def roi_pooling(
    data: Tensor, rois: Tensor, pooled_size: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    return ops.roi_pool(data, rois, pooled_size, spatial_scale)
