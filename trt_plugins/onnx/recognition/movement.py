"""Where an element of a node's output came from, for nodes that only move data."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import elements, indexing, polynomials, sampling, shape_rules
from trt_plugins.onnx.recognition.cases import ALWAYS, Case
from trt_plugins.onnx.recognition.indexing import AssumeEqual, Indices, SplitIndex
from trt_plugins.onnx.recognition.operators import (
    RESHAPING,
    attribute,
    copies_by_convolution,
    maker_of,
    op_of,
)
from trt_plugins.onnx.recognition.polynomials import Expr, Polynomial
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, Keep
from trt_plugins.onnx.recognition.shape_rules import Shape, axis_of, not_understood

if TYPE_CHECKING:
    from trt_plugins.onnx.recognition.sizes import Sizes

_BORDERS = {"reflect": "reflects", "edge": "repeats", "wrap": "wraps around"}


class Piece(NamedTuple):
    """In this case, the element is `value[index]`, or zero if the value is None."""

    case: Case
    value: ir.Value | None
    index: Indices = ()  # type: ignore[assignment]


def _replaced(index: Indices, axis: int, *new: Expr) -> Indices:
    return *index[:axis], *new, *index[axis + 1 :]


def unstretch_axes(
    shape: Shape, result: Shape, other: Shape, index: Indices, case: Case
) -> list[tuple[Case, Indices]]:
    """The index in an operand of `shape` that was broadcast against `other`, to give `result`."""
    found: list[tuple[Case, Indices]] = [(case, ())]
    for axis in range(-len(shape), 0):
        size, rival = shape[axis], other[axis] if -axis <= len(other) else 1
        if size in (1, result[axis]):
            found = [(x, (*given, 0 if size == 1 else index[axis])) for x, given in found]
            continue
        rival = result[axis] if rival in (1, size) else rival
        options = []
        for outer, given in found:
            for inner, (own, whole) in outer.resolve(size, result[axis]):
                if inner.is_zero(own - whole) or inner.is_zero(own - 1):
                    options.append(
                        (inner, (*given, index[axis] if inner.is_zero(own - whole) else 0))
                    )
                elif not inner.proves(-whole) and not inner.proves(-own):
                    raise AssumeEqual(size, rival)
        found = options
    return found


def unstretch(
    sizes: "Sizes", node: ir.Node, operand: ir.Value, index: Indices, case: Case
) -> list[Piece]:
    """The element of an operand of a broadcasting node."""
    shape, result = sizes.shape(operand), sizes.shape(node.outputs[0])
    if shape == result:
        return [Piece(case, operand, index)]
    if len(shape) > len(result):
        raise not_understood(node)
    others = [sizes.shape(x) for x in graphs.inputs_of(node) if x is not operand] or [()]
    other = sizes.numbers(graphs.inputs_of(node)[1]) if node.op_type == "Expand" else others[0]
    return [Piece(x, operand, at) for x, at in unstretch_axes(shape, result, other, index, case)]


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
    while source is not stop and op_of(source.producer()) in RESHAPING:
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
        index = _replaced(index, axis, span.start + index[axis] * span.step)
    return [Piece(inner, node.inputs[0], at) for inner, at in case.resolve(*index)]


def _split(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    axis = axis_of(node, len(index))
    start = sum(sizes.shape(earlier)[axis] for earlier in node.outputs[: value.index()])
    index = _replaced(index, axis, index[axis] + start)
    return [Piece(inner, node.inputs[0], at) for inner, at in case.resolve(*index)]


def inside_or_zero(
    sizes: "Sizes", value: ir.Value, index: Indices, axes: Sequence[int], case: Case
) -> list[Piece]:
    """`value[index]`, or zero where that is past either end of one of these axes."""
    shape = sizes.shape(value)
    inside, outside = case.sort(x for at in axes for x in (index[at], shape[at] - 1 - index[at]))
    pieces = [Piece(inner, value, at) for outer in inside for inner, at in outer.resolve(*index)]
    return pieces + [Piece(inner, None) for inner in outside]


def _pad(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    added = shape_rules.paddings(sizes, node)
    for axis, (before, _) in added.items():
        index = _replaced(index, axis, index[axis] - before)
    pieces = inside_or_zero(sizes, graphs.inputs_of(node)[0], index, list(added), case)
    if any(piece.value is None for piece in pieces):
        if (mode := attribute(node, "mode", "constant")) != "constant":
            raise Keep(
                f"{graphs.label(node)} {_BORDERS.get(mode, mode)} the border, and ours has zeros there"
            )
        if any(fill != 0 for fill in sizes.setting(node, "value", 2) or []):
            raise Keep(f"{graphs.label(node)} fills the border with another number than zero")
    return pieces


def _concat(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    parts, axis = graphs.inputs_of(node), axis_of(node, len(index))
    lengths = sizes.remember(("lengths", node), lambda: [sizes.shape(x)[axis] for x in parts])
    at = case.simplify(index[axis])
    starts: list[Expr] = [0, *itertools.accumulate(lengths)]
    if isinstance(at, int) and isinstance(starts[-1], int):
        which = bisect.bisect(starts, at) - 1  # type: ignore[type-var]
        is_inside = 0 <= which < len(parts)
        return (
            [Piece(case, parts[which], _replaced(index, axis, at - starts[which]))]
            if is_inside
            else []
        )
    is_stack = len(set(lengths)) == 1 and isinstance(lengths[0], int)
    if is_stack and (lengths[0] == 1 or not any(part in sizes.fixed for part in parts)):
        pieces = []
        sliding = sizes.remember(("sliding", node), lambda: _sliding_parts(sizes, parts))
        for outer, number, rest in indexing.divide(at, lengths[0], case):
            within = _replaced(index, axis, rest)
            if sliding:
                pieces.append(Piece(outer, sliding.source, sliding.index_of(number, within)))
                continue
            numbers = [x for x in indexing.all_values(number, outer) if 0 <= x[1] < len(parts)]
            pieces += [Piece(inner, parts[int(x)], within) for inner, x in numbers]
        return pieces
    pieces, remaining = [], [case]
    for part, start, end in zip(parts, starts, starts[1:], strict=False):
        answers = [answer for outer in remaining for answer in outer.ask(at - end)]
        remaining = [outer for outer, is_later in answers if is_later]
        for outer in (outer for outer, is_later in answers if not is_later):
            pieces += [
                Piece(x, part, y) for x, y in outer.resolve(*_replaced(index, axis, at - start))
            ]
    return pieces


class _SlidingParts(NamedTuple):
    """Parts of a Concat that are one view of one tensor, each a step further than the last."""

    source: ir.Value
    variables: Indices
    first: Indices
    steps: Indices

    def index_of(self, number: Expr, within: Indices) -> Indices:
        pairs = zip(self.variables, within, strict=True)
        values = {x.last_atom(): at for x, at in pairs if isinstance(x, Polynomial)}
        moved = zip(self.first, self.steps, strict=True)
        return tuple(polynomials.substitute(at, values) + number * step for at, step in moved)


def _sliding_parts(sizes: "Sizes", parts: list[ir.Value]) -> _SlidingParts | None:
    """`Tensor.unfold` may come as one Slice for each pixel of a row, which must not be a case each."""
    shape = sizes.shape(parts[0])
    variables, views = tuple(map(polynomials.index, shape)), []
    for part in parts:
        piece, is_cut = Piece(ALWAYS, part, variables), False
        while not is_cut:
            op = op_of(piece.value.producer()) if piece.value else ""
            if op not in ("Slice", "Transpose", "Unsqueeze") or sizes.shape(part) != shape:
                return None
            node = maker_of(piece.value)  # type: ignore[arg-type]
            try:
                pieces = step(sizes, node.outputs[0], piece.index, ALWAYS, node.inputs[0])
            except (SplitIndex, AssumeEqual):
                return None
            if len(pieces) != 1:
                return None
            piece, is_cut = pieces[0], op == "Slice"
        views.append(piece)
    if (
        len(views) < 2
        or views[0].value is None
        or any(x.value is not views[0].value for x in views)
    ):
        return None
    steps = tuple(b - a for a, b in zip(views[0].index, views[1].index, strict=True))
    sliding = _SlidingParts(views[0].value, variables, views[0].index, steps)
    is_even = all(x.index == sliding.index_of(at, variables) for at, x in enumerate(views))
    return sliding if is_even and all(isinstance(x, int) for x in steps) else None


def _positions(
    sizes: "Sizes", node: ir.Node, index: Indices, axis: int, case: Case
) -> list[tuple[Case, Expr]]:
    """An element of a node's indices, counted from the start of an axis of its data."""
    data, indices = graphs.inputs_of(node)[:2]
    if indices not in sizes.fixed:
        raise Keep(f"the indices of {graphs.label(node)} depend on the data")
    return [
        (innermost, position)
        for outer, at in elements.read(sizes, indices, index, case)
        for inner, is_from_start in outer.ask(at)
        for innermost, (position,) in inner.resolve(
            at if is_from_start else at + sizes.shape(data)[axis]
        )
    ]


def _gather(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    data, indices = graphs.inputs_of(node)
    axis = axis_of(node, len(sizes.shape(data)))
    if node.op_type == "GatherElements":
        return [Piece(inner, data, at) for inner, at in _tuples(sizes, node, index, case)]
    end = axis + len(sizes.shape(indices))
    found = _positions(sizes, node, index[axis:end], axis, case)
    return [Piece(inner, data, (*index[:axis], at, *index[end:])) for inner, at in found]


def _tuples(
    sizes: "Sizes", node: ir.Node, index: Indices, case: Case
) -> list[tuple[Case, Indices]]:
    """The place in the data that one entry of a gather's or a scatter's indices means."""
    if node.op_type.endswith("Elements"):
        axis = axis_of(node, len(index))
        return [
            (x, _replaced(index, axis, at)) for x, at in _positions(sizes, node, index, axis, case)
        ]
    depth = sizes.shape(graphs.inputs_of(node)[1])[-1]
    if not isinstance(depth, int) or attribute(node, "batch_dims"):
        raise not_understood(node)
    found: list[tuple[Case, Indices]] = [(case, ())]
    for axis in range(depth):
        found = [
            (inner, (*given, at))
            for outer, given in found
            for inner, at in _positions(sizes, node, (*index, axis), axis, outer)
        ]
    return found


def _gather_nd(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    rank = len(sizes.shape(graphs.inputs_of(node)[1])) - 1
    rows = _tuples(sizes, node, index[:rank], case)
    return [Piece(inner, node.inputs[0], (*row, *index[rank:])) for inner, row in rows]


def _scattered_shape(sizes: "Sizes", node: ir.Node) -> Shape:
    shape = sizes.shape(graphs.inputs_of(node)[1])
    return shape[:-1] if node.op_type == "ScatterND" else shape


def _box(sizes: "Sizes", node: ir.Node, case: Case) -> list[tuple[int | None, Expr]] | None:
    """The block that a ScatterND or a ScatterElements writes, or None if it is empty.

    For each leading axis of the data: the axis of the updates that runs along it, and its start.
    """
    shape, boxes = _scattered_shape(sizes, node), []
    if attribute(node, "reduction", "none") != "none":
        raise not_understood(node)
    for filled in Case(settled=case.settled).sort(size - 1 for size in shape)[0]:
        for outer, lengths in filled.resolve(*shape):
            variables = tuple(map(polynomials.index, lengths))
            moving = {
                x.last_atom(): at for at, x in enumerate(variables) if isinstance(x, Polynomial)
            }
            try:
                rows = _tuples(sizes, node, variables, outer)
            except SplitIndex:
                raise not_understood(node) from None
            for _, row in rows:
                along = [next(map(moving.get, indexing.variables_of(at)), None) for at in row]
                box = [
                    (x, at if x is None else at - variables[x])
                    for x, at in zip(along, row, strict=True)
                ]
                is_block = not any(
                    atom.varies for _, at in box for atom in polynomials.atoms_of(at)
                )
                if not is_block or sorted(x for x in along if x is not None) != sorted(
                    moving.values()
                ):
                    raise not_understood(node)
                boxes.append(box)
    if any(box != boxes[0] for box in boxes):
        raise Keep(f"where {graphs.label(node)} writes depends on the sizes")
    return boxes[0] if boxes else None


def _scatter(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    data, _, updates = graphs.inputs_of(node)
    box = sizes.remember(("box", node), lambda: _box(sizes, node, case))
    if box is None:
        return [Piece(case, data, index)]
    shape = _scattered_shape(sizes, node)
    within: list[Expr] = [0] * len(shape)
    conditions: list[Expr] = []
    # The axes on which it writes one place come first, since they settle most elements.
    for axis, (along, start) in sorted(enumerate(box), key=lambda entry: entry[1][0] is not None):
        at = (case.simplify(index[axis]) if along is None else index[axis]) - start
        if along is None and isinstance(at, int) and at != 0:
            return [Piece(case, data, index)]
        conditions += [at, -at if along is None else shape[along] - 1 - at]
        if along is not None:
            within[along] = at
    inside, outside = case.sort([*conditions, *(size - 1 for size in shape)])
    written = [Piece(inner, updates, (*within, *index[len(box) :])) for inner in inside]
    return written + [Piece(inner, data, index) for inner in outside]


def _expand(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    return unstretch(sizes, node, graphs.inputs_of(node)[0], index, case)


def _tile(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    source = graphs.inputs_of(maker_of(value))[0]
    pieces = [Piece(case, source, index)]
    for axis, (size, tiled) in enumerate(zip(sizes.shape(source), sizes.shape(value), strict=True)):
        if size != tiled:
            pieces = [
                Piece(inner, source, _replaced(piece.index, axis, rest))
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
            Piece(inner, source, _replaced(piece.index, axis, whole))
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
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    **dict.fromkeys(("ScatterND", "ScatterElements"), _scatter),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("GridSample", "Conv"), _sample),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Concat": _concat,
    "GatherND": _gather_nd,
    "Expand": _expand,
    "Tile": _tile,
    "Where": _where,
}


def moves(node: ir.Node) -> bool:
    """Whether `step` has a rule for the node."""
    op = op_of(node)
    return copies_by_convolution(node) if op == "Conv" else op in _STEPS or op in RESHAPING


def step(
    sizes: "Sizes", value: ir.Value, index: Indices, case: Case, stop: ir.Value | None = None
) -> list[Piece]:
    """Takes `value[index]` back through the node that made it. The pieces' cases cover `case`.

    Several reshapes in a row count as one node, but no step passes `stop`.
    """
    sizes.budget.check()
    if maker_of(value).op_type in RESHAPING:
        return _reshape(sizes, value, index, case, stop)
    return _STEPS[maker_of(value).op_type](sizes, value, index, case)
