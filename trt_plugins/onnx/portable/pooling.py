"""Corner pooling, pooling and unpooling."""

import math
from typing import Any

import numpy as np
from onnx_ir import DataType

from trt_plugins.onnx.builder import END, Builder, Value, product
from trt_plugins.onnx.portable.windows import Axis, axes_of

_MOST_DOUBLINGS = 31


def corner_pool(g: Builder, x: Value, *, mode: str) -> Value:
    """Maxima of doubling shifts: as many as the size needs, in a Loop if the size is dynamic."""
    axis = 2 if mode in ("top", "bottom") else 3

    def doubled(y: Value, shift: int) -> Value:
        if mode in ("bottom", "right"):
            parts = y.slice([axis], [0], [shift]), y.slice([axis], [0], [-shift])
        else:
            parts = y.slice([axis], [shift], [END]), y.slice([axis], [-shift], [END])
        return y.apply("Max", y.graph.op("Concat", *parts, axis=axis))

    size = x.shape[axis]
    if isinstance(size, int):
        for step in range(max(size - 1, 0).bit_length()):
            x = doubled(x, 2**step)
        return x
    # TensorRT cannot slice by a value that a Loop carries, but it can gather by one.
    positions, body = g.range(size), Builder(g.opset)
    step_number, going = body.argument(DataType.INT64, 0), body.argument(DataType.BOOL, 0)
    y, shift = body.argument(x.type, 4), body.argument(DataType.INT64, 1)
    if mode in ("bottom", "right"):
        shifted = (0 - shift + positions).apply("Max", 0)
    else:
        shifted = (shift + positions).apply("Min", size - 1)
    maxima = y.apply("Max", y.apply("Gather", shifted, axis=axis))
    graph = body.subgraph(
        [step_number, going, y, shift], [going.apply("Identity"), maxima, shift * 2]
    )
    steps = (
        (g.constant(2 ** np.arange(_MOST_DOUBLINGS)) < size)
        .cast(DataType.INT64)
        .apply("ReduceSum", keepdims=0)
    )
    return g.op(
        "Loop",
        steps,
        g.constant(True, DataType.BOOL),
        x,
        [1],
        body=graph,
        outputs=2,
        result=x.type,
    )[0]


def _window_table(g: Builder, axes: list[Axis]) -> tuple[Value, Value, Value]:
    """For each window and tap: its place in the plane, whether it is in the input, and in the padding."""
    place = g.constant(0)
    inside = g.constant(True, DataType.BOOL)
    padded = g.constant(True, DataType.BOOL)
    taps = np.indices([axis.kernel for axis in axes]).reshape(len(axes), -1)
    for at, axis in enumerate(axes):
        starts = (g.range(axis.count) * axis.stride - axis.begin).reshape(
            axis.count, *[1] * (len(axes) - at)
        )
        position = starts + g.constant(taps[at] * axis.dilation)
        place = place * axis.size + position
        inside = inside & (position >= 0) & (position < axis.size)
        padded = padded & (position < (END if axis.limit is None else axis.limit))
    return g.op("Where", inside, place, 0), inside, padded


def _is_native(given: dict[str, Any], rank: int) -> bool:
    """Whether MaxPool and AveragePool mean the same in every runtime. TensorRT's gives no indices."""
    pads_fit = all(
        0 <= pad < size
        for pad, size in zip(given["pads"], [*given["kernel_shape"]] * 2, strict=False)
    )
    unusual = (
        any(given["centered"])
        or given["ceil_mode"]
        or given["divisor"]
        or given["with_indices"]
        or set(given["dilations"]) - {1}
    )
    return rank <= 3 and pads_fit and not unusual and given["auto_pad"] == "NOTSET"


def _reduce_windows(
    planes: Value, place: Value, inside: Value, padded: Value, given: dict[str, Any]
) -> list[Value]:
    """From `[N, C, cells]` and the tables `[windows, taps]`, each result as `[N, C, windows]`."""
    g, is_average = planes.graph, given["mode"] == "average"
    gathered = planes.apply("Gather", place, axis=2)
    cells = g.op("Where", inside, gathered, 0 if is_average else -math.inf)
    if is_average:
        is_counted = padded if given["count_include_pad"] else inside
        counted = is_counted.cast(planes.type).apply("ReduceSum", [-1], keepdims=0)
        total = cells.apply("ReduceSum", [-1], keepdims=0)
        return [total / (given["divisor"] or counted.apply("Max", 1))]
    maxima = cells.apply("ReduceMax", [-1], keepdims=0)
    if not given["with_indices"]:
        return [maxima]
    places = g.op("Where", inside, place, -1).apply("Expand", cells.apply("Shape"))
    winners = places.apply("GatherElements", cells.apply("ArgMax", axis=-1), axis=-1)
    return [maxima, winners.apply("Squeeze", [-1])]


def pool(g: Builder, x: Value, **given: Any) -> list[Value]:
    """The standard node where it serves; else a gather of every window."""
    batch, channels, *sizes = x.shape
    rank, plane = len(sizes), product(sizes)
    if _is_native(given, rank):
        window = {name: given[name] for name in ("kernel_shape", "strides", "pads") if given[name]}
        if given["mode"] == "average":
            return [x.apply("AveragePool", count_include_pad=given["count_include_pad"], **window)]
        return [x.apply("MaxPool", **window)]

    axes = axes_of(sizes, given["kernel_shape"], given)
    counts, taps = [axis.count for axis in axes], math.prod(given["kernel_shape"])
    # With the windows along one axis, no tensor has more axes than TensorRT allows.
    place, inside, padded = (
        table.reshape(product(counts), taps) for table in _window_table(g, axes)
    )
    results = _reduce_windows(x.reshape(batch, channels, plane), place, inside, padded, given)
    if given["with_indices"] and given["index_scope"] == "tensor":
        planes = (g.range(batch * channels) * plane).reshape(batch, channels, 1)
        results[1] = g.op("Where", results[1] < 0, -1, results[1] + planes)
    return [y.reshape(batch, channels, *counts) for y in results]


def unpool(g: Builder, x: Value, indices: Value, like: Value | None = None, **given: Any) -> Value:
    """A scatter into zeros, with one spare cell for the indices out of range."""
    batch, channels, *counts = x.shape
    rank = len(counts)
    strides, pads = given["strides"] or [1] * rank, given["pads"] or [0] * 2 * rank
    margins = [given["kernel_shape"][at] - pads[at] - pads[rank + at] for at in range(rank)]
    sizes = (
        like.shape[2:]
        if like
        else [(counts[at] - 1) * strides[at] + margins[at] for at in range(rank)]
    )
    regions, planes = (
        (1, batch * channels) if given["index_scope"] == "tensor" else (batch * channels, 1)
    )
    sources, targets = planes * product(counts), planes * product(sizes)
    places = g.op("Where", (indices >= 0) & (indices < targets), indices, targets).reshape(
        regions, sources
    )
    flat = g.filled([regions, targets + 1], x.type).apply(
        "ScatterElements", places, x.reshape(regions, sources), axis=1
    )
    return flat.slice([1], [0], [-1]).reshape(batch, channels, *sizes)
