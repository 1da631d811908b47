"""Where an element of a Concat came from."""

import bisect
import itertools
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import (
    indexing,
    movement,
    polynomials,
)
from trt_plugins.onnx.recognition.cases import ALWAYS, Case
from trt_plugins.onnx.recognition.indexing import AssumeEqual, Indices, SplitIndex
from trt_plugins.onnx.recognition.operators import (
    maker_of,
    op_of,
)
from trt_plugins.onnx.recognition.pieces import Piece, replaced
from trt_plugins.onnx.recognition.polynomials import Expr, Polynomial
from trt_plugins.onnx.recognition.shape_rules import axis_of

if TYPE_CHECKING:
    from trt_plugins.onnx.recognition.sizes import Sizes


def concat(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
    node = maker_of(value)
    parts, axis = graphs.inputs_of(node), axis_of(node, len(index))
    lengths = sizes.remember(("lengths", node), lambda: [sizes.shape(x)[axis] for x in parts])
    at = case.simplify(index[axis])
    starts: list[Expr] = [0, *itertools.accumulate(lengths)]
    if isinstance(at, int) and isinstance(starts[-1], int):
        which = bisect.bisect(starts, at) - 1  # type: ignore[type-var]
        is_inside = 0 <= which < len(parts)
        return (
            [Piece(case, parts[which], replaced(index, axis, at - starts[which]))]
            if is_inside
            else []
        )
    is_stack = len(set(lengths)) == 1 and isinstance(lengths[0], int)
    if is_stack and (lengths[0] == 1 or not any(part in sizes.fixed for part in parts)):
        pieces = []
        sliding = sizes.remember(("sliding", node), lambda: _sliding_parts(sizes, parts))
        for outer, number, rest in indexing.divide(at, lengths[0], case):
            within = replaced(index, axis, rest)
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
                Piece(x, part, y) for x, y in outer.resolve(*replaced(index, axis, at - start))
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
                pieces = movement.step(sizes, node.outputs[0], piece.index, ALWAYS, node.inputs[0])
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
