"""Non-maximum suppression, the best scores, and pooling from a pyramid."""

import math
from collections.abc import Sequence

from onnx_ir import DataType

from trt_plugins.onnx.builder import Builder, Size, Value
from trt_plugins.onnx.portable.roi import FIRST_OPSET_WITHOUT_KERNEL, REAL, roi_max_pool

_GONE = -math.inf
_LARGEST_COORDINATE = 2**24


def _equal(a: Value, b: Value) -> Value:
    return a.graph.op("Equal", a, b, result=DataType.BOOL)


def _above(value: Value, limit: float) -> Value:
    return value.graph.op("Greater", value, limit, result=DataType.BOOL)


def _suppressed(scores: Value, iou: Value, method: str, threshold: float, sigma: float) -> Value:
    g = scores.graph
    if method == "hard":
        return g.op("Where", _above(iou, threshold), _GONE, scores)
    if method == "gaussian":
        return scores * (iou * iou / -sigma).apply("Exp")
    return g.op("Where", iou < threshold, scores, scores * (1 - iou if method == "linear" else 0))


def nms(
    g: Builder,
    boxes: Value,
    scores: Value,
    groups: Value | None = None,
    *,
    max_count: int,
    iou_threshold: float,
    offset: int,
    method: str,
    sigma: float,
    min_score: float,
) -> list[Value]:
    """A Loop with a step for each kept box.

    ONNX's NonMaxSuppression has no soft methods and leaves ties open, and the size of its result
    depends on the data.
    """
    # One more candidate, which takes no part, gives ArgMax something to look at in an empty image.
    live = g.op("Where", _above(scores, _GONE), scores, _GONE).apply("Pad", [0, 0, 0, 1], _GONE)
    corners = boxes.apply("Pad", [0, 0, 0, 0, 1, 0])
    x1, y1, x2, y2 = (corners.apply("Gather", g.constant(at), axis=2) for at in range(4))
    areas = (x2 - x1 + offset) * (y2 - y1 + offset)
    positions = g.range(scores.shape[1] + 1)
    groups = groups and groups.apply("Pad", [0, 0, 0, 1])

    body = Builder(g.opset)
    step, going = body.argument(DataType.INT64, 0), body.argument(DataType.BOOL, 0)
    before = body.argument(REAL, 2)
    winner = before.apply("ArgMax", axis=1)

    def of_winner(values: Value) -> Value:
        return body.op("GatherElements", values, winner, axis=1)

    def shared_side(low: Value, high: Value) -> Value:
        side = of_winner(high).apply("Min", high) - of_winner(low).apply("Max", low) + offset
        return side.apply("Max", 0)

    shared = shared_side(x1, x2) * shared_side(y1, y2)
    iou = shared / (of_winner(areas) + areas - shared)
    iou = body.op("Where", _above(iou, 0), iou, 0)
    after = _suppressed(before, iou, method, iou_threshold, sigma)
    if groups:
        after = body.op("Where", _equal(of_winner(groups), groups), after, before)
    if method != "hard":
        after = body.op("Where", after >= min_score, after, _GONE)
    after = body.op("Where", _equal(winner, positions), _GONE, after)
    best = of_winner(before)
    index = body.op("Where", _above(best, _GONE), winner, -1)
    graph = body.subgraph([step, going, before], [going.apply("Identity"), after, best, index])

    steps, always = g.constant(max_count), g.constant(True, DataType.BOOL)
    _, *by_step = g.op("Loop", steps, always, live, body=graph, outputs=3)
    by_step[0].type = REAL
    return [values.apply("Squeeze", [2]).permute(1, 0) for values in by_step]


def top_scores(g: Builder, scores: Value, *, count: int) -> list[Value]:
    return list(g.op("TopK", scores, g.constant([count]), outputs=2))


def _cell_weights(start: Value, extent: Value, bins: int, samples: int, size: Size) -> Value:
    """Along one axis of one box, each cell's share of each bin's average: `[bins, size]`."""
    g, bin_size = start.graph, extent / bins
    count = g.constant(samples, REAL) if samples else bin_size.apply("Ceil").apply("Max", 1)
    numbers = g.op("Range", 0, count, 1).apply("Unsqueeze", [1])
    bin_starts = start + g.constant(range(bins), REAL).apply("Unsqueeze", [1, 2]) * bin_size
    positions, limit = (
        bin_starts + (numbers + 0.5) * bin_size / count,
        g.op("Cast", [size], to=REAL),
    )
    clamped = positions.apply("Max", 0).apply("Min", limit - 1)
    cells = g.op("Range", 0, limit.apply("Squeeze"), 1)
    weights = (1 - (clamped - cells).apply("Abs")).apply("Relu")
    inside = g.op("Where", (positions >= -1) & (limit >= positions), weights, 0)
    return inside.apply("ReduceMean", [1], keepdims=0)


def _align_in_a_loop(
    x: Value, boxes: Value, bins: Sequence[int], scale: float, samples: int, aligned: int
) -> Value:
    """Bilinear sampling is separable, so each box takes two matrix products."""
    g, (_, channels, height, width), features = x.graph, x.shape, x.cast(REAL)
    body = Builder(g.opset)
    number, going = body.argument(DataType.INT64, 0), body.argument(DataType.BOOL, 0)
    box = body.op("Gather", boxes, number)
    image, *corners = (box.apply("Gather", body.constant(at)) for at in range(5))
    x1, y1, x2, y2 = (corner * scale - 0.5 * aligned for corner in corners)
    rows, columns = (
        _cell_weights(start, extent if aligned else extent.apply("Max", 1), count, samples, size)
        for start, extent, count, size in (
            (y1, y2 - y1, bins[0], height),
            (x1, x2 - x1, bins[1], width),
        )
    )
    pooled = rows @ body.op("Gather", features, image.cast(DataType.INT64)) @ columns.permute(1, 0)
    graph = body.subgraph([number, going], [going.apply("Identity"), pooled])
    box_count, always = g.op("Shape", boxes, end=1), g.constant(True, DataType.BOOL)
    stacked = g.op("Loop", box_count.apply("Squeeze"), always, body=graph, result=REAL)
    return stacked.reshape(box_count, channels, *bins)


def roi_pyramid(
    g: Builder,
    boxes: Value,
    *levels: Value,
    pooled_shape: Sequence[int],
    spatial_scales: Sequence[float],
    area_thresholds: Sequence[float],
    sampling_ratio: int,
    aligned: int,
    mode: str,
    convention: str,
) -> Value:
    """Every level pools every box. Those that are not its own shrink to a point, and are masked."""
    image, x1, y1, x2, y2 = (boxes.slice([1], [at], [at + 1]) for at in range(5))
    area = (x2 - x1) * (y2 - y1)
    is_pooled = (image >= 0) & (image < g.op("Cast", [levels[0].shape[0]], to=REAL))
    if mode == "average" and aligned and sampling_ratio == 0:
        # Such a box has no samples, which runtimes do not expect.
        is_pooled &= (x1 < x2) & (y1 < y2)
    result = g.constant(0, REAL)
    for at, (level, scale) in enumerate(zip(levels, spatial_scales, strict=True)):
        is_own = is_pooled
        for corner in (x1, y1, x2, y2):
            is_own &= (corner * scale).apply("Abs") < _LARGEST_COORDINATE
        if at > 0:
            is_own &= area >= area_thresholds[at - 1]
        if at < len(area_thresholds):
            is_own &= area < area_thresholds[at]
        own = g.op("Where", is_own, boxes, g.constant([0, 0, 0, 1, 1], REAL))
        if mode == "max":
            own.shape = boxes.shape
            pooled = roi_max_pool(
                g, level, own, pooled_shape=pooled_shape, spatial_scale=scale, convention=convention
            )
        elif g.opset >= FIRST_OPSET_WITHOUT_KERNEL:
            # ONNX Runtime's RoiAlign ends at the same opset as its MaxRoiPool.
            pooled = _align_in_a_loop(level, own, pooled_shape, scale, sampling_ratio, aligned)
        else:
            pooled = level.cast(REAL).apply(
                "RoiAlign",
                own.slice([1], [1], [5]),
                own.apply("Gather", g.constant(0), axis=1).cast(DataType.INT64),
                coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
                output_height=pooled_shape[0],
                output_width=pooled_shape[1],
                sampling_ratio=sampling_ratio,
                spatial_scale=scale,
            )
        result = g.op("Where", is_own.apply("Unsqueeze", [2, 3]), pooled.cast(REAL), result)
    return result.cast(levels[0].type)
