"""Where an element of a gather or a scatter came from, given fixed indices."""

from typing import TYPE_CHECKING

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import elements, indexing, polynomials
from trt_plugins.onnx.recognition.cases import Case
from trt_plugins.onnx.recognition.indexing import Indices, SplitIndex
from trt_plugins.onnx.recognition.operators import (
    attribute,
    maker_of,
)
from trt_plugins.onnx.recognition.pieces import Piece, replaced
from trt_plugins.onnx.recognition.polynomials import Expr, Polynomial
from trt_plugins.onnx.recognition.refusals import Keep
from trt_plugins.onnx.recognition.shape_rules import Shape, axis_of, not_understood

if TYPE_CHECKING:
    from trt_plugins.onnx.recognition.sizes import Sizes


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


def gather(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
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
            (x, replaced(index, axis, at)) for x, at in _positions(sizes, node, index, axis, case)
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


def gather_nd(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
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


def scatter(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> list[Piece]:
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
