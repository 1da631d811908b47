"""Writes the VolumeLookup nodes that take the place of GridSample nodes."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import Builder, Size, Value
from trt_plugins.onnx.recognition.linear_forms import Column
from trt_plugins.onnx.recognition.lookup_grids import X_AXIS, Y_AXIS, Coordinate, Window
from trt_plugins.onnx.recognition.operators import attribute, maker_of, op_of
from trt_plugins.onnx.recognition.polynomials import Expr
from trt_plugins.onnx.recognition.search import Search

TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = [0, 3, 1, 2], [0, 2, 3, 1]
_REAL = ir.DataType.FLOAT


def transposes(node: ir.Node | None, order: list[int]) -> bool:
    return (
        node is not None
        and op_of(node) == "Transpose"
        and list(attribute(node, "perm", ())) == order
    )


@dataclass
class Lookup:
    """A GridSample that is one level of our op."""

    node: ir.Node
    window: Window
    channels: int

    @property
    def volume(self) -> ir.Value:
        return graphs.inputs_of(self.node)[0]

    @property
    def width(self) -> int:
        """The results for each sample."""
        return self.channels * math.prod(self.window.spans.values())

    def is_level(self, number: int, first: "Lookup") -> bool:
        centre = {axis: at.halved(number) for axis, at in first.window.centre.items()}
        return (self.window.centre, self.window.spans, self.channels, self.volume.dtype) == (
            centre,
            first.window.spans,
            first.channels,
            first.volume.dtype,
        )


class Pixels(NamedTuple):
    """The batch, height and width that a Reshape gives a lookup's samples. One may be -1."""

    reshape: ir.Node | None
    sizes: tuple[Expr, ...]


_ONE_ROW = Pixels(None, (1, 1, -1))


def _described(value: Value, sizes: Sequence[object]) -> Value:
    """Later passes need the rank, and the sizes that choose the op's form."""
    stated = value.raw.shape if len(value.raw.shape or ()) == len(sizes) else None
    known = [
        size if isinstance(size, int) and size >= 0 else stated[axis] if stated else None
        for axis, size in enumerate(sizes)
    ]
    value.raw.dtype, value.raw.shape = value.type, ir.Shape(known)
    return value


class Writer:
    def __init__(self, search: Search) -> None:
        self._search, self._g = search, Builder(graphs.opset(search.model))
        # A model looks each volume up many times, and reshapes it only once.
        self._levels: dict[tuple[object, ...], Value] = {}

    def replace(
        self,
        result: ir.Value,
        parts: Sequence[list[Lookup] | ir.Value],
        pixels: Pixels,
        channels_last: bool,
    ) -> None:
        """`result` is the parts, joined along their channels. Each list of levels becomes one node."""
        g = self._g
        made = [
            self._node(part, pixels, channels_last, result)
            if isinstance(part, list)
            else g.value(part)
            for part in parts
        ]
        joined = (
            made[0] if len(made) == 1 else g.op("Concat", *made, axis=3 if channels_last else 1)
        )
        self._search.replace(result, g.take_nodes(), joined.raw)

    def replace_alone(self, lookup: Lookup) -> None:
        """Gives the GridSample's own result, for a model that rearranges it in some other way."""
        result, spans = lookup.node.outputs[0], lookup.window.spans
        y = self._node([lookup], _ONE_ROW, True, result)
        if lookup.window.is_transposed:
            y = y.reshape(-1, spans[X_AXIS], spans[Y_AXIS]).permute(0, 2, 1)
        y = y.reshape(-1, *self._search.sizes.shape(result)[1:])  # type: ignore[arg-type]
        self._search.replace(result, self._g.take_nodes(), y.raw)

    def _node(
        self, levels: list[Lookup], pixels: Pixels, channels_last: bool, result: ir.Value
    ) -> Value:
        first = levels[0]
        # Along one axis, whichever it is, the search is our op's search along x.
        reaches = [first.window.spans[axis] // 2 for axis in reversed(first.window.centre)]
        radius = [0, *reaches][-2:]
        inputs = [self._coords(first, pixels, channels_last)]
        inputs += [self._level(level, pixels, result) for level in levels]
        settings = {"radius": radius} | ({"channels_last": 1} if channels_last else {})
        node = graphs.plugin_node(
            "VolumeLookup", [x.raw for x in inputs], 1, first.node.name or "", **settings
        )
        self._g.nodes.append(node)
        batch, *sides = pixels.sizes
        width = len(levels) * first.width
        shape = (batch, *sides, width) if channels_last else (batch, width, *sides)
        return _described(Value(self._g, node.outputs[0], inputs[1].type), shape)

    def _leading(self, pixels: Pixels) -> list[Size]:
        if pixels.reshape is None or all(isinstance(size, int) for size in pixels.sizes):
            return list(pixels.sizes)  # type: ignore[arg-type]
        return [self._g.value(graphs.inputs_of(pixels.reshape)[1]).slice([0], [0], [3])]

    def _size(self, value: ir.Value, axis: int) -> Size:
        size = self._search.sizes.shape(value)[axis]
        if isinstance(size, int):
            return size
        return self._g.op("Shape", self._g.value(value), start=axis, end=axis + 1)

    def _level(self, lookup: Lookup, pixels: Pixels, result: ir.Value) -> Value:
        axes = sorted(lookup.window.centre)
        key = lookup.volume, pixels.sizes, *axes
        if key not in self._levels or not self._runs_before(self._levels[key].raw, result):
            channels = [lookup.channels] * (len(axes) == 1 or lookup.channels > 1)
            own = [*channels, *(self._size(lookup.volume, axis) for axis in axes)]
            level = self._g.value(lookup.volume).reshape(*self._leading(pixels), *own)
            self._levels[key] = _described(level, [*pixels.sizes, *own])
        return self._levels[key]

    def _runs_before(self, value: ir.Value, other: ir.Value) -> bool:
        return self._search.position(value.producer()) < self._search.position(other.producer())

    def _coords(self, lookup: Lookup, pixels: Pixels, channels_last: bool) -> Value:
        g, centre = self._g, list(lookup.window.centre.values())
        shape = (*pixels.sizes, len(centre))
        source = None if lookup.window.may_broadcast else _whole_source(centre)
        if source is None:
            columns = [self._coordinate(at, lookup) for at in centre]
            coords = g.op("Concat", *columns, axis=1) if len(columns) > 1 else columns[0]
        else:
            coords = self._weighted(*source)
        is_given = source is not None and coords.raw is source[0]
        if not is_given or self._search.sizes.shape(coords.raw) != shape:
            coords = coords.reshape(*self._leading(pixels), len(centre))
        if channels_last:
            return _described(coords, shape)
        moved = [shape[axis] for axis in TO_CHANNELS_FIRST]
        if transposes(coords.raw.producer(), _TO_CHANNELS_LAST):
            return _described(g.value(graphs.inputs_of(maker_of(coords.raw))[0]), moved)
        return _described(coords.permute(*TO_CHANNELS_FIRST), moved)

    def _weighted(self, source: ir.Value | bytes, weight: float) -> Value:
        if isinstance(source, bytes):
            return self._g.constant(np.frombuffer(source, np.float32) * weight, _REAL)
        value = self._g.value(source).cast(_REAL)
        return value if weight == 1 else value * weight

    def _coordinate(self, at: Coordinate, lookup: Lookup) -> Value:
        """`[samples, 1]`."""
        terms = [
            self._weighted(source, float(weight))
            .reshape(-1, width)
            .slice([1], [position], [position + 1])
            for (source, width, position), weight in at.weights.items()
        ]
        if at.shift or not terms:
            terms.append(self._g.constant(float(at.shift), _REAL))
        total = functools.reduce(operator.add, terms)
        if at.weights and not lookup.window.may_broadcast:
            return total
        return total.apply("Expand", [self._size(lookup.volume, 0), 1])


def _whole_source(centre: list[Coordinate]) -> tuple[ir.Value | bytes, float] | None:
    """The source and its weight, if the centre is just that source's columns, in order."""
    for (source, _, _), weight in centre[0].weights.items():
        columns = (Column(source, len(centre), at) for at in range(len(centre)))
        if centre == [Coordinate({column: weight}) for column in columns]:
            return source, float(weight)
    return None
