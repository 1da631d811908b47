"""Finds the GridSample nodes that look up a stored volume, and joins the levels of one pyramid."""

import collections
import re

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import indexing, lookup_grids
from trt_plugins.onnx.recognition.linear_forms import NotLinear
from trt_plugins.onnx.recognition.lookup_nodes import (
    TO_CHANNELS_FIRST,
    Lookup,
    Pixels,
    Writer,
    transposes,
)
from trt_plugins.onnx.recognition.operators import attribute, maker_of, op_of
from trt_plugins.onnx.recognition.polynomials import Choice, Expr, atoms_of
from trt_plugins.onnx.recognition.refusals import UNREADABLE, Keep, Unrelated
from trt_plugins.onnx.recognition.search import Search

# A GridSample with fewer samples or a larger grid is a warp of whole images.
_FEWEST_SAMPLES, _MOST_POINTS = 4, 19 * 19
_MOST_LEVELS = 15


def find(search: Search) -> None:
    """Replaces them in `search.graph`. The report gets a line for each kind, not for each node."""
    finder = _Finder(search)
    try:
        for node in [node for node in search.graph if op_of(node) == "GridSample"]:
            if node.graph is not None and (lookup := finder.lookup_of(node)):
                finder.replace(lookup)
    finally:
        finder.describe()


def _check_settings(node: ir.Node) -> None:
    if (mode := attribute(node, "mode", "linear")) not in ("linear", "bilinear"):
        raise Keep(f"its mode is {mode}, and ours is linear")
    if (padding := attribute(node, "padding_mode", "zeros")) != "zeros":
        raise Keep(f"its padding is {padding}, and ours is zeros")
    if node.outputs[0].dtype not in graphs.FEATURE_TYPES:
        raise Keep("its volume is not float32, float16 or bfloat16")


def _is_size(size: Expr, wanted: Expr) -> bool:
    """Unless both are zero, which a Reshape may take to mean another size."""
    return size == wanted or any(
        size == atom.expr and atom.parts[:2] == (wanted - 1, wanted)
        for atom in atoms_of(size)
        if isinstance(atom, Choice)
    )


def _pyramids(parts: list[Lookup | ir.Value]) -> list[list[Lookup] | ir.Value]:
    """Puts neighbouring lookups together where they are successive levels."""
    runs: list[list[Lookup] | ir.Value] = []
    for part in parts:
        last = runs[-1] if runs else None
        if not isinstance(part, Lookup):
            runs.append(part)
        elif (
            isinstance(last, list)
            and len(last) < _MOST_LEVELS
            and part.is_level(len(last), last[0])
        ):
            last.append(part)
        else:
            runs.append([part])
    return runs


class _Finder:
    def __init__(self, search: Search) -> None:
        self._search, self._writer = search, Writer(search)
        self._refused: set[ir.Node] = set()
        # The labels of the nodes that each line of the report stands for, and the first reason.
        self._replaced: dict[str, list[str]] = collections.defaultdict(list)
        self._kept: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)

    def lookup_of(self, node: ir.Node) -> Lookup | None:
        if node in self._refused:
            return None
        try:
            return self._analyse(node)
        except (Unrelated, *UNREADABLE):
            pass
        except Keep as reason:
            without_names = re.sub("'[^']*'", "", str(reason))
            self._kept[without_names].append((graphs.label(node), str(reason)))
        self._refused.add(node)
        return None

    def _analyse(self, node: ir.Node) -> Lookup:
        sizes = self._search.sizes
        try:
            volume, (batch, *sides, _) = map(sizes.shape, graphs.inputs_of(node))
        except Keep:
            raise Unrelated from None
        points = indexing.count(sides)
        if len(sides) != 2 or not isinstance(points, int) or not 1 < points <= _MOST_POINTS:
            raise Unrelated
        if any(isinstance(size, int) and size < _FEWEST_SAMPLES for size in (batch, volume[0])):
            raise Unrelated
        try:
            window = lookup_grids.window_of(sizes, node)
        except NotLinear:
            # Only a grid with a centre is a near miss.
            if points % 2 == 0:
                raise Unrelated from None
            raise
        _check_settings(node)
        if not isinstance(volume[1], int):
            raise Keep("the number of its volume's channels is not fixed")
        return Lookup(node, window, volume[1])

    def _pixels_of(self, lookup: Lookup) -> Pixels | None:
        """If the model next reshapes the result to `[N, H, W, channels]`, and reads it no other way."""
        sizes, reshape = self._search.sizes, graphs.only_user(lookup.node.outputs[0])
        if reshape is None or op_of(reshape) != "Reshape" or lookup.window.is_transposed:
            return None
        try:
            *leading, last = sizes.numbers(graphs.inputs_of(reshape)[1])
        except (Keep, *UNREADABLE):
            return None
        if len(leading) != 3 or 0 in leading:
            return None
        batches = [sizes.shape(value)[0] for value in graphs.inputs_of(lookup.node)]
        has_every_sample = any(_is_size(batch, indexing.count(leading)) for batch in batches)
        if last == lookup.width or (last == -1 and has_every_sample):
            return Pixels(reshape, tuple(leading))
        return None

    def _part(self, value: ir.Value, concat: ir.Node) -> Lookup | ir.Value:
        """The lookup that gives this input of a Concat, and nothing else, if one does."""
        if op_of(value.producer()) != "Reshape" or graphs.only_user(value) is not concat:
            return value
        node = graphs.inputs_of(maker_of(value))[0].producer()
        lookup = self.lookup_of(node) if node and op_of(node) == "GridSample" else None
        return lookup if lookup and self._pixels_of(lookup) else value

    def replace(self, lookup: Lookup) -> None:
        pixels = self._pixels_of(lookup)
        if pixels is None or pixels.reshape is None:
            self._note([lookup])
            self._writer.replace_alone(lookup)
            return
        result, runs = pixels.reshape.outputs[0], _pyramids([lookup])
        concat = graphs.only_user(result)
        if concat and op_of(concat) == "Concat" and attribute(concat, "axis") in (3, -1):
            result = concat.outputs[0]
            runs = _pyramids([self._part(value, concat) for value in graphs.inputs_of(concat)])
        pyramids = [run for run in runs if isinstance(run, list)]
        for levels in pyramids:
            self._note(levels)
        last = graphs.only_user(result)
        if last and transposes(last, TO_CHANNELS_FIRST) and len(pyramids) == len(runs):
            self._writer.replace(last.outputs[0], runs, pixels, channels_last=False)
        else:
            self._writer.replace(result, runs, pixels, channels_last=True)

    def _note(self, levels: list[Lookup]) -> None:
        spans = levels[0].window.spans
        window = f"{spans[lookup_grids.Y_AXIS]}x{spans[lookup_grids.X_AXIS]}"
        count = "one level" if len(levels) == 1 else f"{len(levels)} levels"
        self._replaced[f"{window} in {count}"].append(graphs.label(levels[0].node))

    def describe(self) -> None:
        for kind, labels in self._replaced.items():
            self._search.report.replaced.append(
                f"{len(labels)} x a lookup of {kind}, first at {labels[0]}, by VolumeLookup, "
                "proved from the grid's arithmetic"
            )
        for (label, reason), *others in self._kept.values():
            subject = f"{label} and {len(others)} more like it" if others else label
            with self._search.attempt(subject, "trt_plugins.ops.volume_lookup"):
                raise Keep(reason)
