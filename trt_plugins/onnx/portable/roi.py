"""ROI pooling, as ONNX's MaxRoiPool, which has torchvision's rounding and only float32.

From opset 22 on, ONNX Runtime has no kernel for that operator, and a Loop over the boxes serves.
"""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from trt_plugins.onnx.builder import END, Builder, Size, Value

REAL = DataType.FLOAT
FIRST_OPSET_WITHOUT_KERNEL = 22


def _round_away(value: Value) -> Value:
    """ONNX's Round takes halves to even, and adding 0.5 first would itself round."""
    size = value.apply("Abs")
    whole = size.apply("Floor")
    return (whole + (size - whole >= 0.5).cast(REAL)) * value.apply("Sign")


def _box_per_bin(g: Builder, boxes: Value, bins: Sequence[int], scale: float) -> Value:
    """mmcv does not round its boxes, so each bin becomes a box of its own. An empty one lies outside."""
    count = boxes.shape[0]
    image, x1, y1, x2, y2 = (
        boxes.slice([1], [at], [at + 1]).reshape(count, 1, 1, 1) for at in range(5)
    )
    firsts, lasts = [], []
    for low, high, shape in ((x1, x2, (bins[1], 1)), (y1, y2, (bins[0], 1, 1))):
        start, position = low * scale, np.arange(shape[0]).reshape(shape)
        extent = (high + 1) * scale - start
        first = (g.constant(position, REAL) * (extent / shape[0]) + start).apply("Floor")
        last = (g.constant(position + 1, REAL) * (extent / shape[0]) + start).apply("Ceil") - 1
        filled = (0 - extent < 0) & (last >= first)
        firsts.append(g.op("Where", filled, first, -1))
        lasts.append(g.op("Where", filled, last, -1))
    fields = [field.apply("Expand", [1, *bins, 1]) for field in (image, *firsts, *lasts)]
    return g.op("Concat", *fields, axis=3).reshape(count * (bins[0] * bins[1]), 5)


def _bin_edges(low: Value, high: Value, bins: int, size: Size) -> tuple[Value, Value]:
    """Where each bin starts and stops along one axis, as `[boxes, bins]`, from rounded corners."""
    g = low.graph
    step = (high - low + 1).apply("Max", 1) / bins
    starts = (g.constant(np.arange(bins), REAL) * step).apply("Floor") + low
    stops = (g.constant(np.arange(bins) + 1, REAL) * step).apply("Ceil") + low
    limit = g.op("Cast", [size], to=REAL)
    starts, stops = (
        edge.apply("Max", 0).apply("Min", limit).cast(DataType.INT64) for edge in (starts, stops)
    )
    return starts, stops


def _maxima_along(window: Value, axis: int, starts: Value, stops: Value) -> Value:
    """Replaces one axis of a `[C, H, W]` window by its bins. An empty bin is not yet 0."""
    g = window.graph
    widest = (stops - starts).apply("ReduceMax", keepdims=0).apply("Max", 1)
    # A narrower bin repeats its last cell.
    cells = starts.apply("Unsqueeze", [1]) + g.op("Range", 0, widest, 1)
    cells = cells.apply("Min", (stops - 1).apply("Unsqueeze", [1])).apply("Max", 0)
    return window.apply("Gather", cells, axis=axis).apply("ReduceMax", [axis + 1], keepdims=0)


def _pool_in_a_loop(x: Value, boxes: Value, bins: Sequence[int], scale: float) -> Value:
    g, (_, channels, height, width) = x.graph, x.shape
    features, images = x.cast(REAL), boxes.slice([1], [0], [1]).cast(DataType.INT64)
    x1, y1, x2, y2 = (_round_away(boxes.slice([1], [at], [at + 1]) * scale) for at in range(1, 5))
    edges = [*_bin_edges(y1, y2, bins[0], height), *_bin_edges(x1, x2, bins[1], width)]

    body = Builder(g.opset)
    box, going = body.argument(DataType.INT64, 0), body.argument(DataType.BOOL, 0)
    image, top, bottom, left, right = (body.op("Gather", table, box) for table in [images, *edges])
    # The window reaches one cell further each way, so that it has cells even for a box outside.
    row, column = ((edge.slice([0], [0], [1]) - 1).apply("Max", 0) for edge in (top, left))
    last_row, last_column = (edge.slice([0], [-1], [END]) + 1 for edge in (bottom, right))
    window = body.op(
        "Slice", features, [image, row, column], [image + 1, last_row, last_column], [0, 2, 3]
    ).apply("Squeeze", [0])
    rows = _maxima_along(window, 1, top - row, bottom - row)
    maxima = _maxima_along(rows, 2, left - column, right - column)
    filled = (top < bottom).apply("Unsqueeze", [1]) & (left < right)
    graph = body.subgraph(
        [box, going], [going.apply("Identity"), body.op("Where", filled, maxima, 0)]
    )
    count = g.op("Shape", boxes, end=1)
    pooled = g.op(
        "Loop", count.apply("Squeeze"), g.constant(True, DataType.BOOL), body=graph, result=REAL
    )
    return pooled.reshape(count, channels, *bins)


def _pool(x: Value, boxes: Value, bins: Sequence[int], scale: float) -> Value:
    """With torchvision's rounding, in float32."""
    if x.graph.opset >= FIRST_OPSET_WITHOUT_KERNEL:
        return _pool_in_a_loop(x, boxes, bins, scale)
    return x.cast(REAL).apply("MaxRoiPool", boxes, pooled_shape=bins, spatial_scale=scale)


def roi_max_pool(
    g: Builder,
    x: Value,
    boxes: Value,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float,
    convention: str,
) -> Value:
    if convention == "mmcv":
        y = _pool(x, _box_per_bin(g, boxes, pooled_shape, spatial_scale), [1, 1], 1.0)
        return y.reshape(boxes.shape[0], *pooled_shape, x.shape[1]).permute(0, 3, 1, 2).cast(x.type)
    if convention == "cntk_relative":
        sizes, spatial_scale = g.op("Cast", [x.shape[3], x.shape[2]], to=REAL), 1.0
        corner, extent = (_round_away(boxes.slice([1], [at], [at + 2]) * sizes) for at in (1, 3))
        boxes = g.op("Concat", boxes.slice([1], [0], [1]), corner, corner + extent - 1, axis=1)
    return _pool(x, boxes, pooled_shape, spatial_scale).cast(x.type)
