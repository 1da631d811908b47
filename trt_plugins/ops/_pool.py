from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trt_plugins.errors import PluginError
from trt_plugins.ops._arguments import (
    Ints,
    begin_and_end,
    integer,
    is_listed,
    per_axis,
    stride_or_kernel,
)
from trt_plugins.ops._convolution import spread
from trt_plugins.ops._operator import Operator, Saved


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    (x,), attributes = saved.inputs, saved.attributes
    if attributes["mode"] == "average":
        ones = x.new_ones((1, 1, *x.shape[2:]), dtype=torch.promote_types(x.dtype, torch.float32))
        shares = _POOL(ones, **attributes) / _POOL(ones, **{**attributes, "divisor": 1}).clamp(
            min=1
        )
        return [
            spread(
                (grad * shares).to(x.dtype), x.new_ones(attributes["kernel_shape"]), attributes, x
            )
        ]
    indices = saved.outputs[0] if saved.outputs else _POOL_WITH_INDICES(x.detach(), **attributes)[1]
    # A window that lies wholly outside has index -1.
    grad, indices = grad.masked_fill(indices < 0, 0), indices.clamp(min=0)
    first = 0 if attributes["index_scope"] == "tensor" else 2
    flat = (
        x.new_zeros(x.shape)
        .flatten(first)
        .scatter_add(-1, indices.flatten(first), grad.flatten(first))
    )
    return [flat.view(x.shape)]


_OP = "PoolND"
_POOL = Operator(_OP, _gradient, fixed={"auto_pad": "NOTSET", "with_indices": 0})
_POOL_WITH_INDICES = Operator(
    _OP,
    _gradient,
    name="pool_nd_with_indices",
    fixed={"auto_pad": "NOTSET", "with_indices": 1},
    outputs=2,
    keep_output=lambda attributes: 1,
)


def is_unbatched(x: Tensor, kernel_size: Ints) -> bool:
    return is_listed(kernel_size) and len(kernel_size) == x.dim() - 1


def _pool(
    operator: Operator,
    x: Tensor,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Ints,
    dilation: Ints,
    centered: bool | Sequence[bool],
    **attributes: Any,
) -> Any:
    if is_unbatched(x, kernel_size):
        result = _pool(
            operator, x[None], kernel_size, stride, padding, dilation, centered, **attributes
        )
        return (
            tuple(part.squeeze(0) for part in result)
            if isinstance(result, tuple)
            else result.squeeze(0)
        )
    axes = max(x.dim() - 2, 1)
    return operator(
        x,
        kernel_shape=per_axis(_OP, "kernel_size", kernel_size, axes),
        strides=per_axis(_OP, "stride", stride_or_kernel(stride, kernel_size), axes),
        dilations=per_axis(_OP, "dilation", dilation, axes),
        pads=begin_and_end(_OP, padding, axes),
        centered=per_axis(_OP, "centered", centered, axes),
        **attributes,
    )


def max_pool(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    centered: bool | Sequence[bool] = False,
    keep_outside_window: bool = False,
    index_scope: str = "plane",
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Any:
    """The maximum of each window, over 1 to 6 spatial axes, and optionally where it lies.

    It is `torch.nn.functional.max_pool2d` at any rank. Unlike TensorRT's own pooling it gives the
    indices that `max_unpool` needs. Each setting of the window is one value, or one per axis.

    Args:
        input: `[N, C, spatial...]`. N may be left out if `kernel_size` has an entry per axis.
        kernel_size: The window.
        stride: The step between windows. By default, `kernel_size`.
        padding: At both ends of each axis. With two entries per axis it lists all beginnings and then
            all ends. It may be negative.
        dilation: The distance between the window's elements.
        ceil_mode: Rounds the number of windows up.
        return_indices: Also gives where each maximum lies. Of equal values the first wins.
        centered: Pads an axis as CNTK's `auto_padding` does, to give `ceil(size / stride)` outputs.
        keep_outside_window: With `ceil_mode`, keeps a last window that starts past the input, as CNTK
            does. It gives -inf and the index -1.
        index_scope: Indices count within a "plane", which is one channel of one sample, as in
            PyTorch. Or they count within the whole "tensor", as in ONNX.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `input`.

    Returns:
        `[N, C, spatial...]`, which has a gradient for `input`. With `return_indices`, a pair of that
        and int64 indices of the same shape.
    """
    return _pool(
        _POOL_WITH_INDICES if return_indices else _POOL,
        *(input, kernel_size, stride, padding, dilation, centered),
        ceil_mode=int(ceil_mode),
        keep_outside_window=int(keep_outside_window),
        index_scope=index_scope,
        memory_format=memory_format,
    )


def avg_pool(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Ints = 1,
    centered: bool | Sequence[bool] = False,
    keep_outside_window: bool = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """The average of each window, over 1 to 6 spatial axes.

    It is `torch.nn.functional.avg_pool2d` at any rank, and with dilation. Each setting of the window
    is one value, or one per axis.

    Args:
        input: `[N, C, spatial...]`. N may be left out if `kernel_size` has an entry per axis.
        kernel_size: The window.
        stride: The step between windows. By default, `kernel_size`.
        padding: As in `max_pool`.
        ceil_mode: Rounds the number of windows up.
        count_include_pad: Whether padding counts in the divisor.
        divisor_override: A positive number to divide by, in place of the count.
        dilation: The distance between the window's elements.
        centered: As in `max_pool`.
        keep_outside_window: As in `max_pool`. Such a window gives 0.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `input`.

    Returns:
        `[N, C, spatial...]`, which has a gradient for `input`.
    """
    if divisor_override == 0:
        raise PluginError(f"{_OP}: divisor_override is 0, expected a positive divisor or None")
    return _pool(
        _POOL,
        *(input, kernel_size, stride, padding, dilation, centered),
        mode="average",
        ceil_mode=int(ceil_mode),
        keep_outside_window=int(keep_outside_window),
        count_include_pad=int(count_include_pad),
        divisor=integer(_OP, "divisor_override", divisor_override or 0),
        memory_format=memory_format,
    )
