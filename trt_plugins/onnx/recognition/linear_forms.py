"""An element of a sampling grid, as a linear form of values that have one number per sample."""

import contextlib
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import elements, indexing, movement, polynomials
from trt_plugins.onnx.recognition.cases import ALWAYS, Case
from trt_plugins.onnx.recognition.indexing import AssumeEqual, Indices, SplitIndex
from trt_plugins.onnx.recognition.operators import CASTS, maker_of, op_of
from trt_plugins.onnx.recognition.pieces import unstretch, unstretch_axes
from trt_plugins.onnx.recognition.polynomials import Atom, Expr, Index
from trt_plugins.onnx.recognition.refusals import Keep
from trt_plugins.onnx.recognition.sizes import Sizes
from trt_plugins.onnx.recognition.tables import exact

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal")
_MOST_CASES = 1024


class NotLinear(Keep):
    """The grid may be any kind of warp."""


class Column(NamedTuple):
    """Column `position` of `source`, when that is reshaped to `[samples, width]`."""

    #: A value of the graph, or the bytes of a float32 constant.
    source: ir.Value | bytes
    width: int
    position: int


@dataclass(frozen=True)
class Form:
    """`(constant + the sum of weight * column) / divisor`."""

    constant: Expr
    weights: dict[Column, Expr] = field(default_factory=dict)
    divisor: Expr = 1

    def scaled(self, factor: Expr, divisor: Expr = 1) -> "Form":
        weights = {column: weight * factor for column, weight in self.weights.items()}
        return Form(self.constant * factor, weights, self.divisor * divisor)

    def __add__(self, other: "Form") -> "Form":
        a, b = self, other
        if a.divisor != b.divisor:
            a, b = a.scaled(b.divisor, b.divisor), b.scaled(a.divisor, a.divisor)
        weights = {x: a.weights.get(x, 0) + b.weights.get(x, 0) for x in a.weights | b.weights}
        return Form(a.constant + b.constant, weights, a.divisor)


def _compute(node: ir.Node, a: Form, b: Form | None = None) -> Form:
    if b is None:
        if node.op_type != "Reciprocal":
            return a.scaled(-1) if node.op_type == "Neg" else a
        a, b = Form(1), a
    if node.op_type in ("Add", "Sub"):
        return a + (b if node.op_type == "Add" else b.scaled(-1))
    if node.op_type == "Mul" and not a.weights:
        a, b = b, a
    if b.weights:
        raise NotLinear(
            f"{graphs.label(node)} scales its grid by a number that depends on the data"
        )
    if node.op_type == "Mul":
        return a.scaled(b.constant, b.divisor)
    if b.constant == 0:
        raise Keep(f"{graphs.label(node)} divides by zero, since the map is one pixel high or wide")
    return a.scaled(b.divisor, b.constant)


def _variables_in(*exprs: Expr) -> set[Atom]:
    return {atom for expr in exprs for atom in polynomials.atoms_of(expr) if atom.varies}


class GridReader:
    """Reads a grid at the first index `sample`. `window` has the variables of the other indices."""

    def __init__(self, sizes: Sizes, grid: ir.Value, sample: Expr, window: list[Index]) -> None:
        self._sizes, self._sample, self._window = sizes, sample, set(window)
        self._batch = sizes.shape(grid)[0]
        #: Sizes that were broadcast to the batch, so that each is either that or 1.
        self._batches = {self._batch}
        #: Any other type would round the positions more than the grid's own does.
        self._exact_types = {grid.dtype, ir.DataType.FLOAT, ir.DataType.DOUBLE}
        #: Whether a column may have one row that stands for all samples.
        self.may_broadcast = False

    def read(self, value: ir.Value, index: Indices, case: Case = ALWAYS) -> list[tuple[Case, Form]]:
        """`value[index]` in each case. Raises Keep, or SplitIndex to be asked again."""
        variables = _variables_in(*index)
        if value in self._sizes.fixed and (known := self._read_fixed(value, index, case)):
            return known
        if variables.isdisjoint(self._window) and (variables or value not in self._sizes.fixed):
            return [(case, self._column(value, index))]
        node = value.producer()
        if node is None:
            raise NotLinear(f"the offsets in '{value.name}' are not those of a fixed window")
        if op_of(node) in (*_ARITHMETIC, *CASTS) and value.dtype in self._exact_types:
            return self._read_arithmetic(node, index, case)
        if not movement.moves(node):
            raise NotLinear(f"its grid passes through {graphs.label(node)}")
        return [
            option
            for piece in movement.step(self._sizes, value, index, case)
            for option in (
                [(piece.case, Form(0))]
                if piece.value is None
                else self.read(piece.value, piece.index, piece.case)
            )
        ]

    def _read_fixed(self, value: ir.Value, index: Indices, case: Case) -> list[tuple[Case, Form]]:
        """Nothing unless it is known exactly, and is the same for every sample."""
        if (filling := self._filling(value)) is not None:
            return [(case, Form(filling))]
        is_per_sample = not _variables_in(*index) <= self._window
        # A grid of pixel positions is fixed too, but is no reason to split the samples' index.
        with contextlib.suppress(Keep, AssumeEqual, *([SplitIndex] if is_per_sample else [])):
            options = elements.read(self._sizes, value, index, case)
            is_uniform = all(
                _variables_in(element, *(x.expr for x in inner.lower | inner.upper)) <= self._window
                for inner, element in options
            )
            if is_uniform:
                return [(inner, Form(element)) for inner, element in options]
        return []

    def _filling(self, value: ir.Value) -> Expr | None:
        """The number in every element of a fixed value such as `ones`, however it was reshaped."""
        while op_of(value.producer()) in (*graphs.RESHAPING, "Expand", "Tile"):
            value = graphs.inputs_of(maker_of(value))[0]
        tensor = graphs.constant_tensor(value)
        if tensor is not None and tensor.size == 1:
            return exact(tensor.numpy().item())
        if op_of(value.producer()) == "ConstantOfShape":
            return elements.read(self._sizes, value, (), ALWAYS)[0][1]
        return None

    def _read_arithmetic(
        self, node: ir.Node, index: Indices, case: Case
    ) -> list[tuple[Case, Form]]:
        found: list[tuple[Case, tuple[Form, ...]]] = [(case, ())]
        for operand in graphs.inputs_of(node)[: 1 if node.op_type in CASTS else None]:
            found = [
                (inner, (*given, form))
                for outer, given in found
                for middle, at in self._index_in(node, operand, index, outer)
                for inner, form in self.read(operand, at, middle)
            ]
            if len(found) > _MOST_CASES:
                raise NotLinear("its offsets follow no pattern")
        return [(inner, _compute(node, *given)) for inner, given in found]

    def _index_in(
        self, node: ir.Node, operand: ir.Value, index: Indices, case: Case
    ) -> list[tuple[Case, Indices]]:
        try:
            pieces = unstretch(self._sizes, node, operand, index, case)
            return [(piece.case, piece.index) for piece in pieces]
        except AssumeEqual:
            # As where a model repeats its offsets for a batch that it has worked out another way.
            shape, result = self._sizes.shape(operand), self._sizes.shape(node.outputs[0])
            if (
                len(shape) != len(result)
                or index[0] != self._sample
                or result[0] not in self._batches
            ):
                raise
            self._batches.add(shape[0])
            rest = unstretch_axes(shape[1:], result[1:], (), index[1:], case)
            return [(inner, (self._sample, *at)) for inner, at in rest]

    def _column(self, value: ir.Value, index: Indices) -> Form:
        shape = self._sizes.shape(value)
        split = max((axis + 1 for axis, at in enumerate(index) if _variables_in(at)), default=0)
        rows, width = indexing.count(shape[:split]), indexing.count(shape[split:])
        position = indexing.flatten(index[split:], shape[split:])
        is_in_order = indexing.flatten(index[:split], shape[:split]) == self._sample
        is_per_sample = is_in_order and rows in self._batches
        if not (is_per_sample and isinstance(width, int) and isinstance(position, int)):
            raise NotLinear(f"'{value.name}' does not hold one position for each sample, in order")
        self.may_broadcast |= rows != self._batch
        source, factor = _origin(value)
        return Form(0, {Column(source, width, position): factor})


def _is_real(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _origin(value: ir.Value) -> tuple[ir.Value, Expr]:
    """The earliest value that has these elements in this order, and the factor that they lack.

    Each level of a pyramid scales the same positions, and this shows that they are the same.
    """
    factor: Expr = 1
    while (op := op_of(value.producer())) in (*graphs.RESHAPING, "Mul", "Div"):
        operands = graphs.inputs_of(maker_of(value))
        if op in ("Mul", "Div"):
            tensor = graphs.constant_tensor(operands[1])
            if not _is_real(value) or tensor is None or tensor.size != 1:
                break
            if (number := exact(tensor.numpy().item())) == 0:
                break
            factor *= number if op == "Mul" else 1 / Fraction(number)
        value = operands[0]
    return value, factor
