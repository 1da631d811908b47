"""PyTorch's own layers, as the one call of a function that each of them makes.

Taking that call directly costs less than watching for it, and `torch.compile` can follow it inside a
checkpoint.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

# A function and its arguments.
FunctionCall = tuple[Callable[..., Any], tuple[Any, ...]]


def _deconvolution(layer: Any, input: Tensor, output_size: Any = None) -> FunctionCall:
    axes = len(layer.kernel_size)
    extra = layer._output_padding(
        input, output_size, layer.stride, layer.padding, layer.kernel_size, axes, layer.dilation
    )
    geometry = layer.stride, layer.padding, extra, layer.groups, layer.dilation
    function = getattr(functional, f"conv_transpose{axes}d")
    return function, (input, layer.weight, layer.bias, *geometry)


def _max_pool(layer: Any, input: Tensor) -> FunctionCall:
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    suffix = "_with_indices" if layer.return_indices else ""
    return getattr(functional, f"max_pool{_axes(layer)}d{suffix}"), (input, *window)


def _max_unpool(
    layer: Any, input: Tensor, indices: Tensor, output_size: Any = None
) -> FunctionCall:
    window = layer.kernel_size, layer.stride, layer.padding
    return getattr(functional, f"max_unpool{_axes(layer)}d"), (input, indices, *window, output_size)


def _axes(layer: nn.Module) -> str:
    return type(layer).__name__[-2]


#: By the exact class, since a subclass may do more.
CALLS: dict[type, Callable[..., FunctionCall]] = {
    getattr(nn, f"{name}{axes}d"): call
    for name, call in (
        ("ConvTranspose", _deconvolution),
        ("MaxPool", _max_pool),
        ("MaxUnpool", _max_unpool),
    )
    for axes in (1, 2, 3)
}
