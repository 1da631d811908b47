"""Where an element of a node's output came from, for nodes that only move data."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import (
    elements,
    gathering,
    indexing,
    joining,
    polynomials,
    sampling,
    shape_rules,
)
from trt_plugins.onnx.recognition.cases import Case
from trt_plugins.onnx.recognition.indexing import AssumeEqual, Indices
from trt_plugins.onnx.recognition.operators import (
    attribute,
    copies_by_convolution,
    maker_of,
    op_of,
)
from trt_plugins.onnx.recognition.pieces import Piece, inside_or_zero, replaced, unstretch
from trt_plugins.onnx.recognition.polynomials import Expr, Polynomial
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, Keep
from trt_plugins.onnx.recognition.shape_rules import Shape, axis_of

if TYPE_CHECKING:
    from trt_plugins.onnx.recognition.sizes import Sizes

_BORDERS = {"reflect": "reflects", "edge": "repeats", "wrap": "wraps around"}


def _reindex(index: Indices, shape: Shape, source: Shape, case: Case) -> list[tuple[Case, Indices]]:
    """The index of the same element in another shape. Equal axes at either end keep theirs."""
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    have, places = [shape[axis] for axis in kept], [index[axis] for axis in kept]
    wanted = [size for size in source if size != 1]
    head: list[Expr] = []
    tail: list[Expr] = []
    while have and wanted and have[0] == wanted[0]:
        head.append(places.pop(0))
        del have[0], wanted[0]
    while have and wanted and have[-1] == wanted[-1]:
        tail.insert(0, places.pop())
        del have[-1], wanted[-1]
    found = []
    for outer, plain in case.resolve(*have, *wanted):
        if any(outer.proves(-size) for size in plain):
            continue
        before, after = plain[: len(have)], plain[len(have) :]
        if plain != (*have, *wanted):
            middles = _reindex(tuple(places), before, after, outer)
        else:
            _demand_same_count(before, after, outer)
            middles = indexing.unflatten(indexing.flatten(places, before), after, outer)
        for inner, middle in middles:
            whole = iter([*head, *middle, *tail])
            found.append((inner, tuple(0 if size == 1 else next(whole) for size in source)))
    return found


def _demand_same_count(first: Shape, second: Shape, case: Case) -> None:
    if case.is_zero(indexing.count(first) - indexing.count(second)):
        return
    free = [[size for size in shape if isinstance(size, Polynomial)] for shape in (first, second)]
    if len(free[0]) != len(free[1]):
        if not all(free):
            raise Keep(OWN_SIZE)
        return
    for a, b in zip(*free, strict=True):
        if polynomials.exact_ratio(a, b) is None and polynomials.exact_ratio(b, a) is None:
            raise AssumeEqual(a, b)


def _reshape(
    sizes: "Sizes", value: ir.Value, index: Indices, case: Case, stop: ir.Value | None
) -> list[Piece]:
    source = graphs.inputs_of(maker_of(value))[0]
    while source is not stop and op_of(source.producer()) in graphs.RESHAPING:
        source = graphs.inputs_of(maker_of(source))[0]
    found = _reindex(index, sizes.shape(value), sizes.shape(source), case)
    return [Piece(inner, source, at) for inner, at in found]


def _transpose(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    source, (view, order) = graphs.inputs_of(node)[0], shape_rules.transposition(sizes, node)
    inverse = sorted(range(len(order)), key=order.__getitem__)
    if node.op_type == "Transpose":
        return [Piece(case, source, tuple(index[axis] for axis in inverse))]
    return [
        Piece(inner, source, at)
        for outer, moved in _reindex(index, sizes.shape(value), [view[x] for x in order], case)
        for inner, at in _reindex(
            tuple(moved[x] for x in inverse), view, sizes.shape(source), outer
        )
    ]


def _slice(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    spans = sizes.remember(("spans", node), lambda: shape_rules.spans(sizes, node))
    for axis, span in spans.items():
        index = replaced(index, axis, span.start + index[axis] * span.step)
    return [Piece(inner, node.inputs[0], at) for inner, at in case.resolve(*index)]


def _split(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    axis = axis_of(node, len(index))
    start = sum(sizes.shape(earlier)[axis] for earlier in node.outputs[: value.index()])
    index = replaced(index, axis, index[axis] + start)
    return [Piece(inner, node.inputs[0], at) for inner, at in case.resolve(*index)]


def _pad(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    added = shape_rules.paddings(sizes, node)
    for axis, (before, _) in added.items():
        index = replaced(index, axis, index[axis] - before)
    pieces = inside_or_zero(sizes, graphs.inputs_of(node)[0], index, list(added), case)
    if any(piece.value is None for piece in pieces):
        if (mode := attribute(node, "mode", "constant")) != "constant":
            raise Keep(
                f"{graphs.label(node)} {_BORDERS.get(mode, mode)} the border, and ours has zeros there"
            )
        if any(fill != 0 for fill in sizes.setting(node, "value", 2) or []):
            raise Keep(f"{graphs.label(node)} fills the border with another number than zero")
    return pieces


def _expand(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    return unstretch(sizes, node, graphs.inputs_of(node)[0], index, case)


def _tile(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    source = graphs.inputs_of(maker_of(value))[0]
    pieces = [Piece(case, source, index)]
    for axis, (size, tiled) in enumerate(zip(sizes.shape(source), sizes.shape(value), strict=True)):
        if size != tiled:
            pieces = [
                Piece(inner, source, replaced(piece.index, axis, rest))
                for piece in pieces
                for inner, _, rest in indexing.divide(index[axis], size, piece.case)
            ]
    return pieces


def _where(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    condition, then, otherwise = graphs.inputs_of(node)
    if condition not in sizes.fixed:
        raise Keep(f"the condition of {graphs.label(node)} depends on the data")
    return [
        chosen
        for piece in unstretch(sizes, node, condition, index, case)
        for outer, flag in elements.read(sizes, condition, piece.index, piece.case)
        for inner, holds in outer.ask(flag - 1)
        for chosen in unstretch(sizes, node, then if holds else otherwise, index, inner)
    ]


def _resize(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    source = graphs.inputs_of(maker_of(value))[0]
    pieces = [Piece(case, source, index)]
    for axis, factor in enumerate(sampling.repeats(sizes, maker_of(value))):
        pieces = [
            Piece(inner, source, replaced(piece.index, axis, whole))
            for piece in pieces
            for inner, whole, _ in indexing.divide(index[axis], factor, piece.case)
        ]
    return pieces


def _sample(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    """A GridSample on whole pixels, or a Conv whose filters pick one pixel each."""
    node = maker_of(value)
    find = sampling.grid_pixels if node.op_type == "GridSample" else sampling.filter_pixels
    return [
        piece
        for inner, at in find(sizes, node, index, case)
        for piece in inside_or_zero(sizes, graphs.inputs_of(node)[0], at, range(2, len(at)), inner)
    ]


_STEPS: dict[str, Callable[["Sizes", ir.Value, Indices, Case], list[Piece]]] = {
    **dict.fromkeys(("Transpose", "DepthToSpace", "SpaceToDepth"), _transpose),
    **dict.fromkeys(("Gather", "GatherElements"), gathering.gather),
    **dict.fromkeys(("ScatterND", "ScatterElements"), gathering.scatter),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("GridSample", "Conv"), _sample),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Concat": joining.concat,
    "GatherND": gathering.gather_nd,
    "Expand": _expand,
    "Tile": _tile,
    "Where": _where,
}


def moves(node: ir.Node) -> bool:
    """Whether `step` has a rule for the node."""
    op = op_of(node)
    return copies_by_convolution(node) if op == "Conv" else op in _STEPS or op in graphs.RESHAPING


def step(
    sizes: "Sizes", value: ir.Value, index: Indices, case: Case, stop: ir.Value | None = None
) -> list[Piece]:
    """Takes `value[index]` back through the node that made it. The pieces' cases cover `case`.

    Several reshapes in a row count as one node, but no step passes `stop`.
    """
    sizes.budget.check()
    if maker_of(value).op_type in graphs.RESHAPING:
        return _reshape(sizes, value, index, case, stop)
    return _STEPS[maker_of(value).op_type](sizes, value, index, case)
