"""What MMDetection calls in mmcv's extension. As there, most results go into the caller's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trt_plugins import ops
from trt_plugins.errors import PluginError

_SOFT_METHODS = ("naive", "linear", "gaussian")
_AVERAGE = 1


def _all_kept(boxes: Tensor, scores: Tensor, **settings: Any) -> tuple[Tensor, Tensor]:
    kept_scores, indices = ops.nms(
        boxes[None], scores[None], max_count=max(len(scores), 1), **settings
    )
    is_kept = indices >= 0
    return kept_scores[is_kept], indices[is_kept]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return _all_kept(boxes, scores, iou_threshold=iou_threshold, offset=offset)[1]


def softnms(boxes: Tensor, scores: Tensor, dets: Tensor, method: int, **settings: Any) -> Tensor:
    kept_scores, indices = _all_kept(boxes, scores, method=_SOFT_METHODS[method], **settings)
    dets[: len(indices), :4], dets[: len(indices), 4] = boxes[indices], kept_scores
    return indices


def _roi_align(
    x: Tensor, rois: Tensor, aligned_height: int, aligned_width: int, pool_mode: int, **rest: Any
) -> Tensor:
    if pool_mode != _AVERAGE:
        raise PluginError("trt_plugins' stand-in for mmcv's RoIAlign has only pool_mode='avg'")
    return ops.roi_align(x, rois, (aligned_height, aligned_width), **rest)


def roi_align_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor, **settings: Any
) -> None:
    output.copy_(_roi_align(input, rois, **settings))


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    **settings: Any,
) -> None:
    # An average is linear, so its gradient is the same at any input.
    with torch.enable_grad():
        x = grad_input.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(_roi_align(x, rois, **settings), x, grad_output)
    grad_input.copy_(gradient)


def _pairs(given: dict[str, Any], names: Sequence[str], axes: Sequence[str]) -> list[Any]:
    return [tuple(given[name + axis] for axis in axes) for name in names]


def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *buffers: Tensor, **given: Any
) -> None:
    from torchvision.ops import deform_conv2d

    window = _pairs(given, ("d", "pad", "dilation"), "HW")
    output.copy_(deform_conv2d(input, offset, weight, None, *window))


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **given: Any,
) -> None:
    from torchvision.ops import deform_conv2d

    window = _pairs(given, ("stride_", "pad_", "dilation_"), "hw")
    used_bias = bias if given["with_bias"] else None
    output.copy_(deform_conv2d(input, offset, weight, used_bias, *window, mask))
