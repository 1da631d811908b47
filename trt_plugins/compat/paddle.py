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
    """Caffe's layer with its window `kernel_size // 2` further up and left.

    Like upstream, it ignores `corr_type_multiply`. Where upstream reads outside its buffer, we read 0.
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
    """`boxes [R, 4]` are listed image by image, and `boxes_num [N]` counts each image's."""
    position = torch.arange(boxes.shape[0], device=boxes.device)
    image = (position[:, None] >= boxes_num.to(boxes.device).cumsum(0)).sum(1, keepdim=True)
    return ops.roi_pool(x, torch.cat([image.float(), boxes.float()], 1), output_size, spatial_scale)


def top_pool(input: Tensor) -> Tensor:
    return ops.corner_pool(input, "top")


def bottom_pool(input: Tensor) -> Tensor:
    return ops.corner_pool(input, "bottom")


def left_pool(input: Tensor) -> Tensor:
    return ops.corner_pool(input, "left")


def right_pool(input: Tensor) -> Tensor:
    return ops.corner_pool(input, "right")
