from typing import Any

from trt_plugins.onnx.builder import Builder, Size, Value
from trt_plugins.onnx.portable.windows import Axis, axes_of

MOST_AXES = 3


def _finish(y: Value, bias: Value | None, rank: int, activation: str) -> Value:
    y = y if bias is None else y + bias.apply("Unsqueeze", range(1, rank + 1))
    return (
        y
        if activation == "none"
        else y.apply("Relu")
        if activation == "relu"
        else y.apply("Clip", 0, 6)
    )


def deconv(g: Builder, x: Value, weight: Value, bias: Value | None = None, **given: Any) -> Value:
    rank = len(g.facts.shapes[x.name]) - 2
    if rank > MOST_AXES:
        raise NotImplementedError("ConvTranspose takes at most three spatial axes")
    settings = {
        name: given[name]
        for name in ("strides", "dilations", "group", "output_shape")
        if given[name]
    }
    pads, extra = given["pads"] or [0] * 2 * rank, given["output_padding"] or [0] * rank
    begins, ends = pads[:rank], [end - more for end, more in zip(pads[rank:], extra, strict=True)]
    operands = [weight] if bias is None else [weight, bias]
    if given["auto_pad"] != "NOTSET" or given["output_shape"]:
        y, bias = (
            x.apply(
                "ConvTranspose",
                *operands,
                auto_pad=given["auto_pad"],
                output_padding=extra,
                **settings,
            ),
            None,
        )
    elif min(begins) >= 0 and all(
        -end < stride for end, stride in zip(ends, given["strides"] or [1] * rank, strict=True)
    ):
        crops, extra = [*begins, *(max(end, 0) for end in ends)], [max(-end, 0) for end in ends]
        y, bias = (
            x.apply("ConvTranspose", *operands, pads=crops, output_padding=extra, **settings),
            None,
        )
    else:
        y = x.apply("ConvTranspose", weight, **settings).pad(
            [-begin for begin in begins], [-end for end in ends]
        )
    return _finish(y, bias, rank, given["activation"])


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
    kernel: Any = given["kernel_shape"] or g.facts.shapes[weight.name][2:]
    if None in kernel:
        raise NotImplementedError("the size of its kernel is not fixed")
    axes = axes_of(x.shape[2:], list(kernel), given)
    padded = x.pad([axis.begin for axis in axes], [axis.end for axis in axes])
    y = _convolve(padded, x.shape[0], (x.shape[1], weight.shape[0]), weight, axes, given["group"])
    return _finish(y, bias, len(axes), given["activation"])
