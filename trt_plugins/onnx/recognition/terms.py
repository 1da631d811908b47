"""Follows one element of a region's result back to the two tensors that it comes of.

The element's index is a variable, and so is each index that is summed over. The way back forks at
every border, so the terms that come out cover every element at every size.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import elements, indexing, movement, norms, shape_rules
from trt_plugins.onnx.recognition.cases import Case
from trt_plugins.onnx.recognition.indexing import Indices
from trt_plugins.onnx.recognition.operators import (
    ACTIVATIONS,
    CASTS,
    attribute,
    diagonal_offset,
    maker_of,
    op_of,
    pattern_weights,
    sums_by_convolution,
)
from trt_plugins.onnx.recognition.pieces import Piece, inside_or_zero, unstretch, unstretch_axes
from trt_plugins.onnx.recognition.polynomials import Expr, Index, Number, Polynomial, exact_ratio
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, Keep
from trt_plugins.onnx.recognition.regions import Region
from trt_plugins.onnx.recognition.sizes import Sizes
from trt_plugins.onnx.recognition.tables import exact

# Enough for 64×64 shifts, each with its four borders.
_MOST_TERMS = 64 * 64 * 5
_NOT_UNDERSTOOD = "it rearranges its data in a way that is not understood"


class Variables:
    """The index of each axis, as digits that are split until every reshape divides them evenly."""

    def __init__(self) -> None:
        self._digits: dict[Hashable, list[Index]] = {}
        self._indices: dict[Hashable, Expr] = {}

    def index(self, name: Hashable, size: Expr) -> Expr:
        if (key := (name, size)) not in self._indices:
            digits = self._digits.setdefault(key, [] if size == 1 else [Index(size)])
            self._indices[key] = indexing.flatten(
                [x.expr for x in digits], [x.size for x in digits]
            )
        return self._indices[key]

    def digits(self, name: Hashable, size: Expr) -> list[Index]:
        """The slowest first."""
        self.index(name, size)
        return self._digits[name, size]

    def split(self, variable: Index, factor: Expr) -> None:
        self._indices.clear()
        for digits in self._digits.values():
            if variable in digits and (high := exact_ratio(variable.size, factor)) is not None:
                at = digits.index(variable)
                digits[at : at + 1] = Index(high), Index(factor)
                return
        raise Keep(_NOT_UNDERSTOOD)


class Normalised(NamedTuple):
    norm: norms.Norm
    #: The index and the size of the axis along which the norm is taken.
    along: Expr
    size: Expr


@dataclass(frozen=True)
class Read:
    """An element of one of the two sources."""

    index: Indices
    normalised: Normalised | None


class Activation(NamedTuple):
    op: str
    attributes: tuple[tuple[str, Any], ...]
    #: What its result is multiplied by.
    factor: Number


@dataclass(frozen=True)
class Term:
    """In its case, the element is `activation(factor / divisor * sum(reads[0] * reads[1]))`."""

    case: Case
    factor: Number = 1
    divisor: Expr = 1
    #: The size of each axis that is summed over.
    summed: tuple[Expr, ...] = ()
    activation: Activation | None = None
    #: None is a zero.
    reads: tuple[Read | None, Read | None] = (None, None)


def is_difference(region: Region) -> bool:
    return next(iter(region.products)).op_type == "Abs"


class Tracer:
    def __init__(
        self, sizes: Sizes, region: Region, sources: Sequence[ir.Value], variables: Variables
    ) -> None:
        self._sizes = sizes
        self._region = region
        self._sources = sources
        self._variables = variables

    def terms(self, index: Indices, case: Case) -> list[Term]:
        return indexing.few(self._terms(index, case), _MOST_TERMS)

    def _terms(self, index: Indices, case: Case) -> Iterator[Term]:
        waiting = [(Term(case), Piece(case, self._region.result, index))]
        while waiting:
            term, (case, value, index) = waiting.pop()
            if value is None or self._is_zero(value):
                yield replace(term, case=case)
            elif maker_of(value) in self._region.products:
                yield from self._product(term, maker_of(value), index, case)
            else:
                waiting += self._step_above(term, value, index, case)

    def _is_zero(self, value: ir.Value) -> bool:
        if value not in self._sizes.fixed:
            return False
        check = functools.partial(elements.is_all_zero, self._sizes, value)
        if not self._sizes.remember(("zero", value), check):
            raise Keep("it fills or adds another number than zero")
        return True

    def _summing(self, term: Term, size: Expr, case: Case) -> tuple[Term, Expr]:
        """The term with one more sum, and that sum's index."""
        if size == 1:
            return term, 0
        (_, (size,)), *others = case.resolve(size)
        if others or not case.proves(size - 1):
            raise Keep(OWN_SIZE)
        index = self._variables.index(("sum", len(term.summed)), size)
        return replace(term, summed=(*term.summed, size)), index

    def _step_above(
        self, term: Term, value: ir.Value, index: Indices, case: Case
    ) -> list[tuple[Term, Piece]]:
        """One node back, between the result and the products."""
        node = maker_of(value)
        op, first = op_of(node), graphs.inputs_of(node)[0]
        if op in ("ReduceSum", "ReduceMean"):
            return self._diagonal(term, node, index, case) or [
                self._reduction(term, node, index, case)
            ]
        if op in ("Add", "Sum"):
            return self._addition(term, node, index, case)
        if op == "AveragePool" or sums_by_convolution(node):
            return self._window(term, node, index, case)
        if op in ACTIVATIONS and not term.summed and not term.activation and term.divisor == 1:
            activation = Activation(op, tuple(graphs.attributes_of(node).items()), term.factor)
            return [(replace(term, factor=1, activation=activation), Piece(case, first, index))]
        return self._step(term, value, index, case, None)

    def _step(
        self, term: Term, value: ir.Value, index: Indices, case: Case, stop: ir.Value | None
    ) -> list[tuple[Term, Piece]]:
        """One node back, if it moves, casts or scales."""
        node = maker_of(value)
        op, first = op_of(node), graphs.inputs_of(node)[0]
        if movement.moves(node):
            return [(term, piece) for piece in movement.step(self._sizes, value, index, case, stop)]
        exact_types = (ir.DataType.FLOAT, ir.DataType.DOUBLE, self._region.result.dtype)
        if (
            op in CASTS
            and value.dtype in exact_types
            and first.dtype
            and first.dtype.is_floating_point()
        ):
            return [(term, Piece(case, first, index))]
        if op == "Neg":
            return [(replace(term, factor=-term.factor), Piece(case, first, index))]
        second = graphs.inputs_of(node)[-1]
        if op in ("Mul", "Div") and second in self._sizes.fixed:
            return self._scaling(term, node, first, second, index, case)
        if op == "Mul" and first in self._sizes.fixed:
            return self._scaling(term, node, second, first, index, case)
        raise Keep(f"{graphs.label(node)} is inside it")

    def _scaling(
        self, term: Term, node: ir.Node, data: ir.Value, scale: ir.Value, index: Indices, case: Case
    ) -> list[tuple[Term, Piece]]:
        found = []
        options = [
            (innermost, number)
            for piece in unstretch(self._sizes, node, scale, index, case)
            for outer, element in elements.read(self._sizes, scale, piece.index, piece.case)
            for inner, (plain,) in outer.resolve(element)
            for innermost, number in (
                indexing.all_values(plain, inner)
                if indexing.variables_of(plain)
                else [(inner, plain)]
            )
        ]
        for inner, number in options:
            if node.op_type == "Mul" and number == 0:
                found.append((term, Piece(inner, None)))
                continue
            if node.op_type == "Div" and number != 0:
                scaled = _divided(term, number)
            elif node.op_type == "Mul" and not isinstance(number, Polynomial):
                scaled = replace(term, factor=term.factor * number)
            else:
                raise Keep(
                    f"the factor in {graphs.label(node)} depends on the sizes, or is infinite"
                )
            found += [(scaled, x) for x in unstretch(self._sizes, node, data, index, inner)]
        return found

    def _reduction(
        self, term: Term, node: ir.Node, index: Indices, case: Case
    ) -> tuple[Term, Piece]:
        source, places = graphs.inputs_of(node)[0], list(index)
        for axis in shape_rules.reduced_axes(self._sizes, node):
            size = self._sizes.shape(source)[axis]
            term, at = self._summing(term, size, case)
            places[axis : axis + attribute(node, "keepdims", 1)] = [at]
            if node.op_type == "ReduceMean" and size != 1:
                term = _divided(term, term.summed[-1])
        return term, Piece(case, source, tuple(places))

    def _diagonal(
        self, term: Term, node: ir.Node, index: Indices, case: Case
    ) -> list[tuple[Term, Piece]]:
        """`torch.diagonal` comes as the column sums of a matrix times an identity matrix."""
        product = graphs.inputs_of(node)[0].producer()
        if product is None or op_of(product) != "Mul" or node.op_type != "ReduceSum":
            return []
        matrices, mask = graphs.inputs_of(product)
        offset, shape = diagonal_offset(mask), self._sizes.shape(matrices)
        if offset is None or self._sizes.shape(mask) != shape[-2:]:
            return []
        if list(shape_rules.reduced_axes(self._sizes, node)) != [len(shape) - 2]:
            return []
        place = *index[: len(shape) - 2], index[-1] - offset, index[-1]
        pieces = inside_or_zero(self._sizes, matrices, place, [len(shape) - 2], case)
        return [(term, piece) for piece in pieces]

    def _addition(
        self, term: Term, node: ir.Node, index: Indices, case: Case
    ) -> list[tuple[Term, Piece]]:
        """A chain of additions is one sum, whose index picks the operand."""
        operands, waiting = [], list(node.outputs)
        while waiting:
            value = waiting.pop()
            if self._is_zero(value):
                continue
            if op_of(value.producer()) in ("Add", "Sum"):
                waiting += graphs.inputs_of(maker_of(value))[::-1]
            else:
                operands.append(value)
        term, at = self._summing(term, len(operands), case)
        return [
            (term, piece)
            for inner, number in indexing.all_values(at, case)
            for piece in unstretch(self._sizes, node, operands[int(number)], index, inner)
        ]

    def _window(
        self, term: Term, node: ir.Node, index: Indices, case: Case
    ) -> list[tuple[Term, Piece]]:
        """An AveragePool, or a Conv whose weights are all equal."""
        source, windows = graphs.inputs_of(node)[0], shape_rules.windows(self._sizes, node)
        channels = [(case, index[1])]
        if (weights := pattern_weights(node)) is not None:
            term, at = self._summing(term, weights.shape[1], case)
            term = replace(term, factor=term.factor * exact(weights.flat[0]))
            groups = indexing.divide(index[1], len(weights) // attribute(node, "group", 1), case)
            channels = [(inner, group * weights.shape[1] + at) for inner, group, _ in groups]
        elif attribute(node, "count_include_pad") or not any(attribute(node, "pads", ())):
            term = _divided(term, indexing.count([window.taps for window in windows]))
        else:
            raise Keep(f"{graphs.label(node)} leaves the border out of its mean")
        # ONNX Runtime gives a result for a map that is smaller than the pool, and our node does not.
        for window, size in zip(windows, self._sizes.shape(source)[2:], strict=True):
            spare = size + window.before + window.after - window.span
            if weights is None and not all(fits for _, fits in case.ask(spare)):
                raise Keep(f"a map may be smaller than the window of {graphs.label(node)}")
        pixel = []
        for window, place in zip(windows, index[2:], strict=True):
            term, tap = self._summing(term, window.taps, case)
            pixel.append(window.position(place, tap))
        return [
            (term, piece)
            for inner, channel in channels
            for piece in inside_or_zero(
                self._sizes, source, (index[0], channel, *pixel), range(2, len(index)), inner
            )
        ]

    def _product(self, term: Term, node: ir.Node, index: Indices, case: Case) -> Iterator[Term]:
        if node.op_type == "Pow":
            raise Keep(
                "it sums powers of differences, and ours sums products or absolute differences"
            )
        if (node.op_type == "Abs") != is_difference(self._region):
            raise Keep("it mixes products with differences")
        places: dict[str, Expr] = {}
        if node.op_type in ("MatMul", "Einsum"):
            places = dict(zip(shape_rules.equation(self._sizes, node)[1], index, strict=True))
            for letter, size in shape_rules.letter_sizes(self._sizes, node).items():
                if letter not in places:
                    term, places[letter] = self._summing(term, size, case)
        first, second = self._region.products[node]
        for outer, a in self._reads(0, term, self._operand(node, first, index, places, case)):
            if a is None and node.op_type != "Abs":
                yield outer
                continue
            pieces = self._operand(node, second, index, places, outer.case)
            for inner, b in self._reads(1, outer, pieces):
                if node.op_type == "Abs":
                    # |c * a - c * b| is c * |a - b|.
                    scale = Fraction(outer.factor) / term.factor
                    if (
                        scale < 0
                        or inner.factor != outer.factor * scale
                        or inner.divisor != term.divisor
                    ):
                        raise Keep("it scales its maps unequally before it takes their difference")
                    inner = replace(inner, factor=outer.factor)
                yield replace(inner, reads=(a, b))

    def _operand(
        self, node: ir.Node, operand: ir.Value, index: Indices, places: dict[str, Expr], case: Case
    ) -> list[Piece]:
        if node.op_type in ("Mul", "Abs"):
            maker = node if node.op_type == "Mul" else maker_of(graphs.inputs_of(node)[0])
            return unstretch(self._sizes, maker, operand, index, case)
        at, operands = node.inputs.index(operand), shape_rules.equation(self._sizes, node)[0]
        whole = shape_rules.letter_sizes(self._sizes, node)
        other_shape = self._sizes.shape(graphs.inputs_of(node)[1 - at])
        other = dict(zip(operands[1 - at], other_shape, strict=True))
        found = unstretch_axes(
            self._sizes.shape(operand),
            [whole[letter] for letter in operands[at]],
            [other.get(letter, 1) for letter in operands[at]],
            tuple(places[letter] for letter in operands[at]),
            case,
        )
        return [Piece(inner, operand, place) for inner, place in found]

    def _reads(
        self, side: int, term: Term, pieces: list[Piece]
    ) -> Iterator[tuple[Term, Read | None]]:
        """From an operand of a product back to that side's source."""
        source = self._sources[side]
        waiting: list[tuple[Term, Piece, Normalised | None]] = [(term, x, None) for x in pieces]
        while waiting:
            term, (case, value, index), normalised = waiting.pop()
            if value is source:
                yield replace(term, case=case), Read(index, normalised)
            elif value is None or self._is_zero(value):
                if normalised and not normalised.norm.keeps_zeros():
                    raise Keep("it divides the border's zeros by their norm of zero")
                yield replace(term, case=case), None
            elif value.producer() is None:
                raise Keep(_NOT_UNDERSTOOD)
            elif not normalised and (chain := norms.chain_of(maker_of(value), self._sizes.fixed)):
                norm = self._sizes.remember(
                    ("norm", value), functools.partial(norms.read, self._sizes, chain)
                )
                vectors = graphs.inputs_of(chain[-1])[0]
                length = self._sizes.shape(vectors)[norm.axis]
                for piece in unstretch(self._sizes, chain[-1], vectors, index, case):
                    along, *others = (
                        set(indexing.variables_of(x))
                        for x in (
                            piece.index[norm.axis],
                            *piece.index[: norm.axis],
                            *piece.index[norm.axis + 1 :],
                        )
                    )
                    if along & set().union(*others):
                        raise shape_rules.not_understood(chain[-1])
                    for inner, (size,) in piece.case.resolve(length):
                        normalised = Normalised(norm, piece.index[norm.axis], size)
                        waiting.append((term, piece._replace(case=inner), normalised))
            else:
                for scaled, piece in self._step(term, value, index, case, source):
                    if normalised and scaled is not term:
                        raise Keep("it scales a map between its shift and its norm")
                    waiting.append((scaled, piece, normalised))


def _divided(term: Term, divisor: Expr) -> Term:
    if isinstance(divisor, Polynomial):
        return replace(term, divisor=term.divisor * divisor)
    return replace(term, factor=Fraction(term.factor) / divisor)
