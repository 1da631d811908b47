"""An element of a tensor in one case of a proof, and the ways back that many operators share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition.cases import Case
from trt_plugins.onnx.recognition.indexing import AssumeEqual, Indices
from trt_plugins.onnx.recognition.polynomials import Expr
from trt_plugins.onnx.recognition.shape_rules import Shape, not_understood

if TYPE_CHECKING:
    from trt_plugins.onnx.recognition.sizes import Sizes


class Piece(NamedTuple):
    """In this case, the element is `value[index]`, or zero if the value is None."""

    case: Case
    value: ir.Value | None
    index: Indices = ()  # type: ignore[assignment]


def replaced(index: Indices, axis: int, *new: Expr) -> Indices:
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


def inside_or_zero(
    sizes: "Sizes", value: ir.Value, index: Indices, axes: Sequence[int], case: Case
) -> list[Piece]:
    """`value[index]`, or zero where that is past either end of one of these axes."""
    shape = sizes.shape(value)
    inside, outside = case.sort(x for at in axes for x in (index[at], shape[at] - 1 - index[at]))
    pieces = [Piece(inner, value, at) for outer in inside for inner, at in outer.resolve(*index)]
    return pieces + [Piece(inner, None) for inner in outside]
