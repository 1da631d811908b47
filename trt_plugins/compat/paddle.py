"""PaddlePaddle's correlation and ROI pooling, and PaddleDetection's corner pools."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trt_plugins import ops
from trt_plugins.compat import _flownet


def correlation(
    x: Tensor,
    y: Tensor,
    pad_size: int,
    kernel_size: int,
    max_displacement: int,
    stride1: int,
    stride2: int,
    corr_type_multiply: int = 1,
) -> Tensor:
    """Paddle's correlation: Caffe's layer, with its window `kernel_size // 2` further up and left.

    Where upstream reads outside its buffer, this reads 0.

    Args:
        x: `[N, C, H, W]`.
        y: `[N, C, H, W]`, the map that is shifted.
        pad_size: Zeros around both maps.
        kernel_size: The side of the window that one comparison covers, an odd number.
        max_displacement: The longest shift, in pixels.
        stride1: The step between the pixels of `x` that are compared.
        stride2: The distance between shifts.
        corr_type_multiply: Ignored, as upstream.

    Returns:
        Means of products, as `[N, P * P, Ho, Wo]`, where `P = 2 * (max_displacement // stride2) + 1`.
    """
    margin, offset = pad_size - max_displacement, kernel_size // 2
    return ops.correlation(
        x,
        y,
        2 * _flownet.radius(kernel_size, max_displacement, stride2) + 1,
        kernel_size=kernel_size,
        stride=stride1,
        padding=(margin + offset, margin + offset, margin - offset, margin - offset),
        dilation_patch=stride2,
    )


def roi_pool(
    x: Tensor,
    boxes: Tensor,
    boxes_num: Tensor,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """Paddle's ROI pooling: the maximum of each bin of each box.

    Args:
        x: `[N, C, H, W]`.
        boxes: `[R, 4]` as (x1, y1, x2, y2), listed image by image.
        boxes_num: `[N]`, how many boxes each image has.
        output_size: The number of bins, or a pair as (height, width).
        spatial_scale: From the boxes' units to the map's cells.

    Returns:
        `[R, C, height, width]`.
    """
    position = torch.arange(boxes.shape[0], device=boxes.device)
    image = (position[:, None] >= boxes_num.to(boxes.device).cumsum(0)).sum(1, keepdim=True)
    return ops.roi_pool(x, torch.cat([image.float(), boxes.float()], 1), output_size, spatial_scale)


def top_pool(input: Tensor) -> Tensor:
    """Gives each pixel of `input [N, C, H, W]` the maximum of itself and all below it."""
    return ops.corner_pool(input, "top")


def bottom_pool(input: Tensor) -> Tensor:
    """Gives each pixel of `input [N, C, H, W]` the maximum of itself and all above it."""
    return ops.corner_pool(input, "bottom")


def left_pool(input: Tensor) -> Tensor:
    """Gives each pixel of `input [N, C, H, W]` the maximum of itself and all to its right."""
    return ops.corner_pool(input, "left")


def right_pool(input: Tensor) -> Tensor:
    """Gives each pixel of `input [N, C, H, W]` the maximum of itself and all to its left."""
    return ops.corner_pool(input, "right")
