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
    """FlowNet's correlation layer, which MXNet has as `Correlation`.

    Args:
        input1: `[N, C, H, W]`.
        input2: `[N, C, H, W]`, the map that is shifted.
        kernel_size: The side of the window that one comparison covers, an odd number.
        max_displacement: The longest shift, in pixels.
        stride1: The step between the pixels of `input1` that are compared.
        stride2: The distance between shifts.
        pad_size: Zeros around both maps. With `max_displacement`, and no window or stride, the result
            has the size of the maps.
        is_multiply: Compares by the product, or else by the absolute difference.

    Returns:
        Means over the channels and the window, as `[N, P * P, Ho, Wo]`, where
        `P = 2 * (max_displacement // stride2) + 1`.
    """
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
    """DispNet's `Correlation1D` for stereo, which pads and shifts along x only.

    Args:
        input1: `[N, C, H, W]`.
        input2: `[N, C, H, W]`, the map that is shifted.
        kernel_size: The side of the window that one comparison covers, an odd number.
        max_displacement: The longest shift, in pixels.
        stride1: The step between the pixels of `input1` that are compared.
        stride2: The distance between shifts.
        pad_size: Zeros on the left and the right of both maps.
        is_multiply: Compares by the product, or else by the absolute difference.
        single_direction: With `r = max_displacement // stride2`, 0 takes the steps from -r to r, 1 those
            from 0 to r, and -1 those from -r - 1 to -1, as upstream does.

    Returns:
        Means over the channels and the window, as `[N, shifts, Ho, Wo]`.
    """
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
    """Fast R-CNN's `ROIPooling` layer: the maximum of each bin of each box.

    Args:
        data: `[N, C, H, W]`.
        rois: `[R, 5]`, as (batch index, x1, y1, x2, y2).
        pooled_size: The number of bins, as (height, width).
        spatial_scale: From the boxes' units to the map's cells.

    Returns:
        `[R, C, height, width]`.
    """
    return ops.roi_pool(data, rois, pooled_size, spatial_scale)
