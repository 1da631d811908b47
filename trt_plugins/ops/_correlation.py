import functools

import torch
from torch import Tensor

from trt_plugins.ops import _layouts
from trt_plugins.ops._arguments import Ints, begin_and_end, integer, per_axis
from trt_plugins.ops._operator import Operator, Saved, refuse_second_derivative


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    """Both gradients take the layout of `grad`, which is usually the largest of the tensors."""
    is_channels_last = _layouts.wants_channels_last(torch.preserve_format, grad)
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    operands = [x.contiguous(memory_format=layout) for x in (*saved.inputs, grad)]
    return [
        operator(*operands, memory_format=layout, **saved.attributes) if wanted else None
        for operator, wanted in zip(_GRADIENTS, saved.wanted, strict=True)
    ]


def _second_gradient(side: int, saved: Saved, grad: Tensor) -> list[Tensor | None]:
    """The product is linear in each map, so `grad` takes the place of the map on that side."""
    if saved.attributes["metric"] != "product":
        refuse_second_derivative(_OP)
    *maps, first_grad = saved.inputs
    maps[side] = grad
    of_other = _GRADIENTS[1 - side](*maps, first_grad, **saved.attributes)
    of_maps = [None, of_other] if side == 0 else [of_other, None]
    return [*of_maps, _CORRELATION(*maps, **saved.attributes)]


_OP = "Correlation"
_CORRELATION = Operator(_OP, _gradient, autocast=True)
_GRADIENTS = (
    Operator("CorrelationAGradient", functools.partial(_second_gradient, 0)),
    Operator("CorrelationBGradient", functools.partial(_second_gradient, 1)),
)


def correlation(
    a: Tensor,
    b: Tensor,
    patch_size: Ints,
    *,
    kernel_size: Ints = 1,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    dilation_patch: Ints = 1,
    groups: int = 1,
    reduction: str = "mean",
    first_shift: Ints | None = None,
    metric: str = "product",
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Builds a cost volume: how well each pixel of `a` matches each nearby pixel of `b`.

    Optical flow and stereo networks use it. Each output channel compares `a` with one shifted copy of
    `b`, which is 0 outside its map. Each setting of the geometry is one integer, or a pair as (y, x).

    Args:
        a: `[N, C, H, W]`.
        b: `[N, C, H, W]`.
        patch_size: Ph and Pw, the number of shifts along each axis. 9 searches from -4 to 4.
        kernel_size: The window of pixels that one comparison covers.
        stride: The step between the pixels of `a` that are compared.
        padding: Zeros around both maps. It may be negative, and may be (top, left, bottom, right).
        dilation: The distance between the window's pixels.
        dilation_patch: The distance between shifts. A negative one goes backwards.
        groups: Into how many groups the channels are split. Each gives a volume of its own.
        reduction: "mean" or "sum", over a group's channels and the window.
        first_shift: Where the shifts start. By default they are centred on 0.
        metric: "product" or "absolute_difference".
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `a`.

    Returns:
        `[N, groups * Ph * Pw, Ho, Wo]`, which has a gradient for `a` and `b`. Ho and Wo are those of a
        convolution with this window, stride and padding, so by default they are H and W.
    """
    return _CORRELATION(
        a,
        b,
        shifts=per_axis(_OP, "patch_size", patch_size, 2),
        first_shift=() if first_shift is None else per_axis(_OP, "first_shift", first_shift, 2),
        shift_step=per_axis(_OP, "dilation_patch", dilation_patch, 2),
        kernel_shape=per_axis(_OP, "kernel_size", kernel_size, 2),
        strides=per_axis(_OP, "stride", stride, 2),
        dilations=per_axis(_OP, "dilation", dilation, 2),
        pads=begin_and_end(_OP, padding, 2),
        group=integer(_OP, "groups", groups),
        metric=metric,
        reduction=reduction,
        memory_format=memory_format,
    )
