from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trt_plugins.errors import PluginError
from trt_plugins.ops import _layouts, _windows
from trt_plugins.ops._arguments import Ints, begin_and_end, integer, per_axis
from trt_plugins.ops._operator import Operator, Saved

_ACTIVATIONS = {"none": lambda x: x, "relu": functional.relu, "relu6": functional.relu6}


def _output_if_activated(attributes: dict[str, Any]) -> int | None:
    return None if attributes["activation"] == "none" else 0


def _before_activation(saved: Saved, grad: Tensor) -> tuple[Tensor, list[Tensor | None]]:
    """The gradient at the sums, and the bias's if there is a bias."""
    activation = saved.attributes["activation"]
    if activation != "none":
        (y,) = saved.outputs
        grad = grad.masked_fill((y <= 0) | (y >= 6) if activation == "relu6" else y <= 0, 0)
    return grad, [
        grad.sum([0, *range(2, grad.dim())]) if wanted else None for wanted in saved.wanted[2:]
    ]


def _conv_gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    (x, weight), attributes = saved.inputs[:2], saved.attributes
    grad, of_bias = _before_activation(saved, grad)
    margins = _windows.margins(attributes, weight.shape[2:], x, grad)
    geometry = attributes["strides"], attributes["dilations"], attributes["group"]
    of_x, of_weight = _windows.convolution_gradients(
        grad, _windows.pad(x, margins), weight, *geometry, saved.wanted[:2]
    )
    return [None if of_x is None else _windows.pad(of_x, margins, -1), of_weight, *of_bias]


def _deconv_gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    (x, weight), attributes = saved.inputs[:2], saved.attributes
    grad, of_bias = _before_activation(saved, grad)
    grad = _windows.pad(grad, _windows.margins(attributes, weight.shape[2:], grad, x))
    strides, dilations, groups = attributes["strides"], attributes["dilations"], attributes["group"]
    of_x = conv(grad, weight, None, strides, 0, dilations, groups) if saved.wanted[0] else None
    _, of_weight = _windows.convolution_gradients(
        x, grad, weight, strides, dilations, groups, [False, saved.wanted[1]]
    )
    return [of_x, of_weight, *of_bias]


def _standard_conv(attributes: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Centred windows are ONNX's SAME_LOWER for odd kernels and SAME_UPPER for even ones."""
    kernel, strides = attributes["kernel_shape"], attributes["strides"]
    same = (
        len(kernel) <= _windows.MOST_TORCH_AXES
        and attributes["activation"] == "none"
        and set(attributes["centered"]) == set(attributes["dilations"]) == {1}
        and len({size % 2 for size in kernel}) == 1
        and all(size >= stride for size, stride in zip(kernel, strides, strict=True))
    )
    kept = {name: attributes[name] for name in ("kernel_shape", "strides", "group")}
    return (
        ("Conv", kept | {"auto_pad": "SAME_LOWER" if kernel[0] % 2 else "SAME_UPPER"})
        if same
        else None
    )


_CONV = Operator(
    "ConvND",
    _conv_gradient,
    fixed={"auto_pad": "NOTSET"},
    autocast=True,
    keep_output=_output_if_activated,
    standard_node=_standard_conv,
)
_DECONV = Operator(
    "Deconv",
    _deconv_gradient,
    fixed={"auto_pad": "NOTSET", "output_shape": (), "kernel_shape": ()},
    autocast=True,
    keep_output=_output_if_activated,
)


@torch.compiler.assume_constant_result
def allows_tf32() -> int:
    """`torch.backends.cudnn.conv.fp32_precision`, at a tenth of its cost."""
    return int(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    activation: str | None = None,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Transposed convolution, or deconvolution, over 1 to 6 spatial axes: learned upsampling.

    It is `torch.nn.functional.conv_transpose2d` at any rank, with an optional activation. The rank
    of `weight` sets the number of axes. Each setting is one integer, or one per axis.

    Args:
        x: `[N, Cin, spatial...]`, or the same without N.
        weight: `[Cin, Cout / groups, kernel...]`.
        bias: `[Cout]`.
        stride: How far apart neighbouring inputs land in the output.
        padding: How much is cut from both ends of each axis. With two entries per axis it lists all
            beginnings and then all ends. It may be negative.
        output_padding: How much is added at the end of each axis.
        groups: Into how many independent groups the channels are split.
        dilation: The distance between the kernel's elements.
        activation: "relu" or "relu6", applied after the bias.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `x`.

    Returns:
        `[N, Cout, spatial...]`, which has a gradient for `x`, `weight` and `bias`. An axis of size L
        becomes `(L - 1) * stride + dilation * (kernel - 1) + 1 + output_padding`, less its padding.
    """
    op, axes = "Deconv", weight.ndim - 2
    unbatched = x.ndim == axes + 1
    y = _DECONV(
        x[None] if unbatched else x,
        weight,
        bias,
        strides=per_axis(op, "stride", stride, axes),
        dilations=per_axis(op, "dilation", dilation, axes),
        pads=begin_and_end(op, padding, axes),
        output_padding=per_axis(op, "output_padding", output_padding, axes),
        group=integer(op, "groups", groups),
        activation=activation or "none",
        allow_tf32=allows_tf32(),
        memory_format=memory_format,
    )
    return y.squeeze(0) if unbatched else y


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    centered: bool | Sequence[bool] = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Convolution over 1 to 6 spatial axes, such as the 4-D one that filters a volume of matches.

    It is `torch.nn.functional.conv2d` at any rank. Up to three axes it calls PyTorch's own
    convolution, and exports as ONNX's `Conv`, wherever those mean the same. The rank of `weight`
    sets the number of axes. Each setting is one value, or one per axis.

    Args:
        input: `[N, Cin, spatial...]`, or the same without N.
        weight: `[Cout, Cin / groups, kernel...]`.
        bias: `[Cout]`.
        stride: The step between windows.
        padding: Zeros at both ends of each axis, or "valid", or "same" at stride 1. With two entries
            per axis it lists all beginnings and then all ends. It may be negative.
        dilation: The distance between the kernel's elements.
        groups: Into how many independent groups the channels are split.
        activation: "relu" or "relu6", applied after the bias.
        centered: Pads an axis as CNTK does, to give `ceil(size / stride)` outputs.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `input`.

    Returns:
        `[N, Cout, spatial...]`, which has a gradient for `input`, `weight` and `bias`.
    """
    op, axes, activation = "ConvND", weight.dim() - 2, activation or "none"
    if input.dim() == weight.dim() - 1:
        arguments = weight, bias, stride, padding, dilation, groups
        return conv(
            input[None],
            *arguments,
            activation=activation,
            centered=centered,
            memory_format=memory_format,
        ).squeeze(0)
    kernel = tuple(int(size) for size in weight.shape[2:])
    strides, dilations = (
        per_axis(op, "stride", stride, axes),
        per_axis(op, "dilation", dilation, axes),
    )
    if isinstance(padding, str):
        if padding != "valid" and (padding != "same" or set(strides) != {1}):
            raise PluginError(
                f"{op}: padding is {padding!r}, expected 'valid', or 'same' at stride 1"
            )
        padding, centered = 0, padding == "same"
    pads, floating = (
        list(begin_and_end(op, padding, axes)),
        list(per_axis(op, "centered", centered, axes)),
    )
    for axis in range(axes):
        # At stride 1 the padding of a centred axis depends on no size.
        if floating[axis] and strides[axis] == 1 and not pads[axis] and not pads[axes + axis]:
            total = (kernel[axis] - 1) * dilations[axis]
            pads[axis], pads[axes + axis], floating[axis] = total // 2, total - total // 2, 0

    if (
        1 <= axes <= _windows.MOST_TORCH_AXES
        and not any(floating)
        and min(pads) >= 0
        and activation in _ACTIVATIONS
    ):
        shared = [min(pads[axis], pads[axes + axis]) for axis in range(axes)]
        rest = [
            (pads[axis] - shared[axis], pads[axes + axis] - shared[axis]) for axis in range(axes)
        ]
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[axes - 1]
        y = convolve(_windows.pad(input, rest), weight, bias, strides, shared, dilations, groups)
        return _layouts.in_format(_ACTIVATIONS[activation](y), memory_format, input)
    return _CONV(
        input,
        weight,
        bias,
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        pads=tuple(pads),
        centered=tuple(floating),
        group=integer(op, "groups", groups),
        activation=activation,
        allow_tf32=allows_tf32(),
        memory_format=memory_format,
    )


def spread(grad: Tensor, kernel: Tensor, attributes: dict[str, Any], like: Tensor) -> Tensor:
    """The transpose of sliding one kernel over every plane of `like`."""
    planes = grad.flatten(0, 1)[:, None]
    whole = _DECONV(
        planes,
        kernel[None, None],
        strides=attributes["strides"],
        dilations=attributes["dilations"],
        pads=(0,) * 2 * kernel.dim(),
    )
    return _windows.pad(whole, _windows.margins(attributes, kernel.shape, like, grad), -1).reshape(
        like.shape
    )
