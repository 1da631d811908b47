"""CNTK's convolution, pooling and ROI pooling, on tensors with a leading batch axis.

As upstream, `strides`, `auto_padding` and `output_shape` may start with an entry for the channels.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from trt_plugins import ops
from trt_plugins.errors import PluginError

MAX_POOLING = MAX_UNPOOLING = 0
AVG_POOLING = 1

T = TypeVar("T")


def _spatial(entries: Sequence[T], operand: Tensor) -> list[T]:
    axes = operand.dim() - 2
    if len(entries) not in (1, axes, axes + 1):
        raise PluginError(
            f"{list(entries)} has {len(entries)} entries, expected 1, {axes} or {axes + 1}"
        )
    return list(entries) * axes if len(entries) == 1 else list(entries[-axes:])


def _require_max(name: str, kind: int) -> None:
    if kind != MAX_POOLING:
        raise PluginError(f"{name} is {kind!r}, but only max pooling is supported here")


def convolution(
    convolution_map: Tensor,
    operand: Tensor,
    strides: Sequence[int] = (1,),
    *,
    auto_padding: Sequence[bool] = (True,),
) -> Tensor:
    """CNTK's `convolution`, without dilation, groups or unshared weights.

    Args:
        convolution_map: The weights, `[Cout, Cin, kernel...]`.
        operand: `[N, Cin, spatial...]`.
        strides: One entry, or one per axis.
        auto_padding: Likewise, whether an axis is padded to give `ceil(size / stride)` outputs.

    Returns:
        `[N, Cout, spatial...]`.
    """
    return ops.conv(
        operand,
        convolution_map,
        None,
        _spatial(strides, operand),
        centered=_spatial(auto_padding, operand),
    )


def convolution_transpose(
    convolution_map: Tensor,
    operand: Tensor,
    strides: Sequence[int] = (1,),
    *,
    auto_padding: Sequence[bool] = (True,),
    output_shape: Sequence[int] | None = None,
) -> Tensor:
    """CNTK's `convolution_transpose`: the adjoint of the convolution whose input has `output_shape`.

    Args:
        convolution_map: The weights, `[Cin, Cout, kernel...]`.
        operand: `[N, Cin, spatial...]`.
        strides: One entry, or one per axis.
        auto_padding: Likewise, whether that convolution pads the axis.
        output_shape: The result's spatial sizes. By default, the smallest that fit.

    Returns:
        `[N, Cout, spatial...]`.

    Raises:
        PluginError: If a convolution of `output_shape` would not give the sizes of `operand`.
    """
    steps, begins, ends = _spatial(strides, operand), [], []
    for axis, centered in enumerate(_spatial(auto_padding, operand)):
        kernel, stride = int(convolution_map.shape[2 + axis]), steps[axis]
        # Cells past the convolution's last window, which no input size but output_shape decides.
        spare = 0
        if output_shape is not None:
            size = _spatial(output_shape, operand)[axis]
            windows, spare = divmod(size - (1 if centered else kernel), stride)
            if not torch.jit.is_tracing() and windows + 1 != operand.shape[2 + axis]:
                raise PluginError(
                    f"Deconv: output_shape {list(output_shape)} does not fit an input of {list(operand.shape)}"
                )
        begins.append((kernel - 1) // 2 - spare // 2 if centered else 0)
        ends.append((kernel - 1 if centered else 0) - spare - begins[-1])
    return ops.conv_transpose(operand, convolution_map, None, steps, begins + ends)


def _window(
    operand: Tensor, shape: Sequence[int], strides: Sequence[int], auto_padding: Sequence[bool]
) -> dict[str, Any]:
    return {
        "kernel_size": _spatial(shape, operand),
        "stride": _spatial(strides, operand),
        "centered": _spatial(auto_padding, operand),
        "keep_outside_window": True,
    }


def pooling(
    operand: Tensor,
    pooling_type: int,
    pooling_window_shape: Sequence[int],
    strides: Sequence[int] = (1,),
    auto_padding: Sequence[bool] = (False,),
    ceil_out_dim: bool = False,
    include_pad: bool = False,
) -> Tensor:
    """CNTK's `pooling`: the maximum or the average of each window.

    Args:
        operand: `[N, C, spatial...]`.
        pooling_type: `MAX_POOLING` or `AVG_POOLING`.
        pooling_window_shape: One entry, or one per axis.
        strides: Likewise, the step between windows.
        auto_padding: Likewise, whether an axis is padded to give `ceil(size / stride)` outputs.
        ceil_out_dim: Rounds the number of windows up, even if the last then lies wholly outside.
        include_pad: Divides an average by the whole window, not by its cells inside the input.

    Returns:
        `[N, C, spatial...]`.
    """
    window = _window(operand, pooling_window_shape, strides, auto_padding)
    if pooling_type == AVG_POOLING:
        divisor = math.prod(window["kernel_size"]) if include_pad else None
        return ops.avg_pool(
            operand,
            ceil_mode=ceil_out_dim,
            count_include_pad=False,
            divisor_override=divisor,
            **window,
        )
    if pooling_type != MAX_POOLING:
        raise PluginError(
            f"PoolND: pooling_type is {pooling_type!r}, expected MAX_POOLING or AVG_POOLING"
        )
    return ops.max_pool(operand, ceil_mode=ceil_out_dim, **window)


def unpooling(
    operand: Tensor,
    pooling_input: Tensor,
    unpooling_type: int,
    unpooling_window_shape: Sequence[int],
    strides: Sequence[int] = (1,),
    auto_padding: Sequence[bool] = (False,),
) -> Tensor:
    """CNTK's `unpooling`: puts each value where its window of `pooling_input` has its first maximum.

    Args:
        operand: `[N, C, spatial...]`, with the shape of the pooling's result.
        pooling_input: What the pooling was given.
        unpooling_type: `MAX_UNPOOLING`, the only one.
        unpooling_window_shape: That of the pooling.
        strides: Those of the pooling.
        auto_padding: That of the pooling.

    Returns:
        A tensor with the shape of `pooling_input`, which is 0 elsewhere.
    """
    _require_max("unpooling_type", unpooling_type)
    window = _window(pooling_input, unpooling_window_shape, strides, auto_padding)
    _, indices = ops.max_pool(pooling_input.detach(), return_indices=True, **window)
    return ops.max_unpool(
        operand, indices, window["kernel_size"], window["stride"], like=pooling_input
    )


def _pool_boxes(
    operand: Tensor, rois: Tensor, size: Sequence[int], scale: float, convention: str
) -> Tensor:
    images, boxes = rois.shape[:2]
    image = torch.arange(images, device=rois.device).float().view(-1, 1, 1).expand(images, boxes, 1)
    pooled = ops.roi_pool(
        operand, torch.cat([image, rois.float()], 2).flatten(0, 1), size, scale, convention
    )
    return pooled.view(images, boxes, *pooled.shape[1:])


def roipooling(
    operand: Tensor,
    rois: Tensor,
    pooling_type: int,
    roi_output_shape: Sequence[int],
    spatial_scale: float,
) -> Tensor:
    """CNTK's `roipooling`: the maximum of each bin of each box.

    Args:
        operand: `[N, C, H, W]`.
        rois: `[N, R, 4]`, as (x1, y1, x2, y2).
        pooling_type: `MAX_POOLING`, the only one that is supported.
        roi_output_shape: The number of bins, as (height, width).
        spatial_scale: From the boxes' units to the map's cells.

    Returns:
        `[N, R, C, height, width]`.
    """
    _require_max("pooling_type", pooling_type)
    return _pool_boxes(operand, rois, roi_output_shape, spatial_scale, "cntk")


def roipooling_relative(
    conv_feature_map: Tensor, rois: Tensor, roi_output_shape: Sequence[int]
) -> Tensor:
    """`roipooling` of older CNTK, whose boxes are fractions of the map.

    Args:
        conv_feature_map: `[N, C, H, W]`.
        rois: `[N, R, 4]`, as (x, y, width, height), each from 0 to 1.
        roi_output_shape: The number of bins, as (height, width).

    Returns:
        `[N, R, C, height, width]`.
    """
    return _pool_boxes(conv_feature_map, rois, roi_output_shape, 1.0, "cntk_relative")
