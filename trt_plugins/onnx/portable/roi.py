"""Pooling from boxes.

Each step of a Loop gathers one pixel for every bin of every box. So only the number of steps depends
on the boxes, and no shape does, which TensorRT demands. It has no MaxRoiPool.
"""

from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import DataType

from trt_plugins.onnx.builder import Builder, Size, Value

REAL, INDEX = DataType.FLOAT, DataType.INT64
#: From this opset on, ONNX Runtime runs neither MaxRoiPool nor RoiAlign.
FIRST_OPSET_WITHOUT_KERNEL = 22
_LARGEST_COORDINATE = 2**24


def _fields(boxes: Value) -> list[Value]:
    """Each box's image, x1, y1, x2 and y2, as `[boxes, 1, 1]`."""
    return [boxes.slice([1], [at], [at + 1]).apply("Unsqueeze", [2]) for at in range(5)]


def _bin_numbers(g: Builder, bins: Sequence[int]) -> tuple[Value, Value]:
    """As a column and as a row, so that with `_fields` they give `[boxes, bins down, bins across]`."""
    return g.constant(np.arange(bins[0])[:, None], REAL), g.constant(np.arange(bins[1]), REAL)


def _real(g: Builder, size: Size) -> Value:
    return g.op("Cast", [size], to=REAL)


def _largest(counts: Value) -> Value:
    """At least 1, also of no boxes."""
    padded = counts.apply("Reshape", [-1]).apply("Pad", [0, 1], 1)
    return padded.apply("ReduceMax", keepdims=0).cast(INDEX)


class _Pixels:
    """Reads a map at one pixel for each bin."""

    def __init__(self, x: Value, images: Value) -> None:
        batch, channels, height, self._width = x.shape
        self._table = (
            x.cast(REAL).permute(0, 2, 3, 1).reshape(batch * height * self._width, channels)
        )
        self._first_rows = images.cast(INDEX) * height

    def at(self, rows: Value, columns: Value) -> Value:
        """`[boxes, bins down, bins across, channels]`, from whole numbers that lie in the map."""
        places = (rows.cast(INDEX) + self._first_rows) * self._width + columns.cast(INDEX)
        return places.graph.op("Gather", self._table, places)


def _over_offsets(
    counts: Sequence[Value], start: Value, step: Callable[[Value, Value, Value], Value]
) -> Value:
    """A Loop that calls step(result, down, across) for each offset below the two counts."""
    g, body = start.graph, Builder(start.graph.opset)
    number, going = body.argument(INDEX, 0), body.argument(DataType.BOOL, 0)
    result, down = body.argument(REAL, 4), number // counts[1]
    stepped = step(result, down.cast(REAL), (number - down * counts[1]).cast(REAL))
    graph = body.subgraph([number, going, result], [going.apply("Identity"), stepped])
    always = g.constant(True, DataType.BOOL)
    return g.op("Loop", counts[0] * counts[1], always, start, body=graph, result=REAL)


def _round_away(value: Value) -> Value:
    """ONNX's Round takes halves to even, and adding 0.5 first would itself round."""
    size = value.apply("Abs")
    whole = size.apply("Floor")
    return (whole + (size - whole >= 0.5).cast(REAL)) * value.apply("Sign")


def _bin_edges(
    low: Value, high: Value, numbers: Value, bins: int, scale: float, convention: str
) -> tuple[Value, Value]:
    """Where each bin starts and stops along one axis. mmcv alone does not round the corners."""
    if convention == "mmcv":
        start = low * scale
        step = ((high + 1) * scale - start) / bins
        starts = (numbers * step + start).apply("Floor")
        stops = ((numbers + 1) * step + start).apply("Ceil")
        return starts, low.graph.op("Where", step > 0, stops, starts)
    start = _round_away(low * scale)
    step = (_round_away(high * scale) - start + 1).apply("Max", 1) / bins
    return (numbers * step).apply("Floor") + start, ((numbers + 1) * step).apply("Ceil") + start


def _maxima(x: Value, boxes: Value, bins: Sequence[int], scale: float, convention: str) -> Value:
    g, (images, x1, y1, x2, y2) = x.graph, _fields(boxes)
    axes = zip((y1, x1), (y2, x2), _bin_numbers(g, bins), bins, x.shape[2:], strict=True)
    top, bottom, left, right = (
        edge.apply("Max", 0).apply("Min", _real(g, size))
        for low, high, numbers, count, size in axes
        for edge in _bin_edges(low, high, numbers, count, scale, convention)
    )
    last_row, last_column = ((edge - 1).apply("Max", 0) for edge in (bottom, right))
    pixels = _Pixels(x, images)

    def step(best: Value, down: Value, across: Value) -> Value:
        # A smaller bin repeats its last pixel.
        rows = (down + top).apply("Min", last_row)
        columns = (across + left).apply("Min", last_column)
        return best.apply("Max", pixels.at(rows, columns))

    counts = _largest(bottom - top), _largest(right - left)
    maxima = _over_offsets(counts, pixels.at(last_row, last_column), step)
    is_filled = ((top < bottom) & (left < right)).apply("Unsqueeze", [3])
    return g.op("Where", is_filled, maxima, 0).permute(0, 3, 1, 2)


def roi_max_pool(
    g: Builder,
    x: Value,
    boxes: Value,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float,
    convention: str,
) -> Value:
    if convention == "cntk_relative":
        sizes, spatial_scale = g.op("Cast", [x.shape[3], x.shape[2]], to=REAL), 1.0
        corner, extent = (_round_away(boxes.slice([1], [at], [at + 2]) * sizes) for at in (1, 3))
        boxes = g.op("Concat", boxes.slice([1], [0], [1]), corner, corner + extent - 1, axis=1)
    return _maxima(x, boxes, pooled_shape, spatial_scale, convention).cast(x.type)


class _Samples:
    """Where RoIAlign samples each bin along one axis."""

    def __init__(
        self, start: Value, extent: Value, numbers: Value, bins: int, ratio: int, size: Size
    ) -> None:
        g, bin_size = start.graph, extent / bins
        self.count = g.constant(ratio, REAL) if ratio else bin_size.apply("Ceil").apply("Max", 1)
        self._bin_starts, self._spacing = start + numbers * bin_size, bin_size / self.count
        self._size = _real(g, size)
        self._last = self._size - 1

    def neighbours(self, number: Value) -> list[tuple[Value, Value]]:
        """The two cells around each bin's sample of this number, and their shares of the average."""
        positions = (number + 0.5) * self._spacing + self._bin_starts
        is_counted = (positions >= -1) & (positions <= self._size) & (number < self.count)
        share = is_counted.cast(REAL) / self.count
        clamped = positions.apply("Max", 0).apply("Min", self._last)
        before = clamped.apply("Floor")
        after, fraction = (before + 1).apply("Min", self._last), clamped - before
        return [(before, share * (1 - fraction)), (after, share * fraction)]


def _averages_in_a_loop(
    x: Value, boxes: Value, bins: Sequence[int], scale: float, ratio: int, aligned: int
) -> Value:
    g, (images, *corners) = x.graph, _fields(boxes)
    x1, y1, x2, y2 = (corner * scale - 0.5 * aligned for corner in corners)
    extents = [side if aligned else side.apply("Max", 1) for side in (y2 - y1, x2 - x1)]
    down, across = _bin_numbers(g, bins)
    rows = _Samples(y1, extents[0], down, bins[0], ratio, x.shape[2])
    columns = _Samples(x1, extents[1], across, bins[1], ratio, x.shape[3])
    pixels = _Pixels(x, images)

    def step(total: Value, down: Value, across: Value) -> Value:
        in_rows, in_columns = rows.neighbours(down), columns.neighbours(across)
        for row, row_share in in_rows:
            for column, column_share in in_columns:
                share = (row_share * column_share).apply("Unsqueeze", [3])
                total = total + share * pixels.at(row, column)
        return total

    zeros = g.filled([boxes.shape[0], *bins, x.shape[1]], REAL)
    counts = _largest(rows.count), _largest(columns.count)
    return _over_offsets(counts, zeros, step).permute(0, 3, 1, 2)


def _averages(
    x: Value, boxes: Value, bins: Sequence[int], scale: float, ratio: int, aligned: int
) -> Value:
    if x.graph.opset >= FIRST_OPSET_WITHOUT_KERNEL:
        return _averages_in_a_loop(x, boxes, bins, scale, ratio, aligned)
    return x.cast(REAL).apply(
        "RoiAlign",
        boxes.slice([1], [1], [5]),
        boxes.apply("Gather", x.graph.constant(0), axis=1).cast(INDEX),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=bins[0],
        output_width=bins[1],
        sampling_ratio=ratio,
        spatial_scale=scale,
    )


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
        own.shape = boxes.shape
        if mode == "max":
            pooled = _maxima(level, own, pooled_shape, scale, convention)
        else:
            pooled = _averages(level, own, pooled_shape, scale, sampling_ratio, aligned)
        result = g.op("Where", is_own.apply("Unsqueeze", [2, 3]), pooled, result)
    return result.cast(levels[0].type)
