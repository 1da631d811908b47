"""Convolution and transposed convolution."""

from typing import Any

from onnx_ir import DataType

from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import Builder, Size, Value, larger
from trt_plugins.onnx.portable.windows import Axis, axes_of

MOST_AXES = 3


def _finish(y: Value, bias: Value | None, rank: int, given: dict[str, Any]) -> Value:
    if bias is not None:
        y = y + bias.apply("Unsqueeze", range(1, rank + 1))
    y = y.leaky_relu(given.get("negative_slope", 1))
    if given["activation"] == "none":
        return y
    return y.apply("Relu") if given["activation"] == "relu" else y.apply("Clip", 0, 6)


def _crops(x: Value, weight: Value, given: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """How much each axis loses at its two ends, of all that the kernel reaches. Less than 0 adds."""
    rank = len(graphs.sizes_of(x.raw)) - 2
    pads, extra = given["pads"] or [0] * 2 * rank, given["output_padding"] or [0] * rank
    if not given["output_shape"] and not graphs.is_same_padded(given):
        return pads[:rank], [pads[rank + at] - extra[at] for at in range(rank)]
    strides, dilations = (given[name] or [1] * rank for name in ("strides", "dilations"))
    begins, ends = [], []
    for at, kernel in enumerate(given["kernel_shape"] or weight.shape[2:]):
        surplus = (kernel - 1) * dilations[at] + 1 - strides[at]
        if given["output_shape"]:
            surplus = surplus + x.shape[2 + at] * strides[at] - given["output_shape"][at]
        odd_cell_first = int(given["auto_pad"] != "SAME_UPPER")
        begins.append((larger(surplus + extra[at], 0) + odd_cell_first) // 2)
        ends.append(surplus - begins[-1])
    return begins, ends


def deconv(g: Builder, x: Value, weight: Value, bias: Value | None = None, **given: Any) -> Value:
    """Spells out all padding, since the runtimes differ on `auto_pad` and `output_shape`."""
    rank = len(graphs.sizes_of(x.raw)) - 2
    if rank > MOST_AXES:
        raise NotImplementedError("ConvTranspose takes at most three spatial axes")
    begins, ends = _crops(x, weight, given)
    # Neither TensorRT nor ONNX Runtime has a bfloat16 ConvTranspose.
    working = DataType.FLOAT if x.type == DataType.BFLOAT16 else x.type
    own_type = x.type
    x, weight, bias = x.cast(working), weight.cast(working), bias and bias.cast(working)
    settings = {name: given[name] for name in ("strides", "dilations", "group") if given[name]}
    strides = given["strides"] or [1] * rank
    if all(
        isinstance(begin, int) and begin >= 0 and -end < stride
        for begin, end, stride in zip(begins, ends, strides, strict=True)
    ):
        y = x.apply(
            "ConvTranspose",
            *([weight] if bias is None else [weight, bias]),
            pads=[*begins, *(max(end, 0) for end in ends)],
            output_padding=[max(-end, 0) for end in ends],
            **settings,
        )
        return _finish(y, None, rank, given).cast(own_type)
    y = x.apply("ConvTranspose", weight, **settings)
    y = y.pad([0 - begin for begin in begins], [0 - end for end in ends])
    return _finish(y, bias, rank, given).cast(own_type)


def _convolve(
    x: Value, batch: Size, channels: tuple[Size, Size], weight: Value, axes: list[Axis], groups: int
) -> Value:
    """Without padding. Beyond three axes, the first joins the batch once for each of its taps."""
    if len(axes) <= MOST_AXES:
        return x.apply(
            "Conv",
            weight,
            strides=[axis.stride for axis in axes],
            dilations=[axis.dilation for axis in axes],
            group=groups,
        )
    first, *rest = axes
    swapped, folded = (0, 2, 1, *range(3, len(axes) + 2)), batch * first.count
    x, parts = x.permute(*swapped), []
    for tap in range(first.kernel):
        start = tap * first.dilation
        met = x.slice(
            [1], [start], [(first.count - 1) * first.stride + (start + 1)], [first.stride]
        )
        met = met.reshape(
            folded, channels[0], *(axis.begin + axis.size + axis.end for axis in rest)
        )
        parts.append(
            _convolve(
                met,
                folded,
                channels,
                weight.apply("Gather", x.graph.constant(tap), axis=2),
                rest,
                groups,
            )
        )
    return (
        sum(parts[1:], parts[0])
        .reshape(batch, first.count, channels[1], *(axis.count for axis in rest))
        .permute(*swapped)
    )


def conv(g: Builder, x: Value, weight: Value, bias: Value | None = None, **given: Any) -> Value:
    kernel: Any = given["kernel_shape"] or graphs.sizes_of(weight.raw)[2:]
    if None in kernel:
        raise NotImplementedError("the size of its kernel is not fixed")
    axes = axes_of(x.shape[2:], list(kernel), given)
    padded = x.pad([axis.begin for axis in axes], [axis.end for axis in axes])
    y = _convolve(padded, x.shape[0], (x.shape[1], weight.shape[0]), weight, axes, given["group"])
    return _finish(y, bias, len(axes), given)
