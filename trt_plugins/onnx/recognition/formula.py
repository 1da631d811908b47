"""One formula for a whole region: guessed from its terms, then proved of each of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx.recognition import indexing, polynomials
from trt_plugins.onnx.recognition.cases import Case
from trt_plugins.onnx.recognition.indexing import Indices, SplitIndex
from trt_plugins.onnx.recognition.operators import ZERO_KEEPING
from trt_plugins.onnx.recognition.polynomials import Expr, Index, Polynomial, separate
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, Keep, Unrelated, WrongSources
from trt_plugins.onnx.recognition.regions import Region
from trt_plugins.onnx.recognition.sizes import Shape, Sizes
from trt_plugins.onnx.recognition.terms import (
    Normalised,
    Read,
    Term,
    Tracer,
    Variables,
    is_difference,
)

_UNEVEN = "its shifts are not evenly spaced, or its border holds pixels of the map and not zeros"


@dataclass
class Side:
    """One of the two sources, and the element of it that the formula reads."""

    value: ir.Value
    shape: Shape
    index: Indices
    normalised: Normalised | None

    @property
    def variables(self) -> set[Index]:
        return {variable for at in self.index for variable in indexing.variables_of(at)}


@dataclass
class Formula:
    """`result[outer] = activation(factor * sum over summed of sides[0] * sides[1])`.

    An element outside its source is zero.
    """

    result: ir.Value
    #: The digits of the result's index, the slowest first.
    outer: list[Index]
    summed: list[Index]
    sides: list[Side]
    is_difference: bool
    #: A term that reads both sources. It has the factor and the activation.
    typical: Term
    terms: list[Term]

    def prove(self) -> None:
        """Raises Keep unless every term agrees with the formula."""
        for term in self.terms:
            activation = self.typical.activation
            is_spared = term.activation is None and term.reads == (None, None)
            if term.activation != activation and not (
                is_spared and activation and activation.op in ZERO_KEEPING
            ):
                raise Keep("its planes and their borders do not all get the same activation")
            if self.is_difference:
                for side, read in zip(self.sides, term.reads, strict=True):
                    if read:
                        self._prove_read(term, side, read)
                    else:
                        _prove_outside([side], term.case)
            elif term.reads[0] and term.reads[1]:
                self._prove_read(term, self.sides[0], term.reads[0])
                self._prove_read(term, self.sides[1], term.reads[1])
            else:
                _prove_outside(self.sides, term.case)

    def _prove_read(self, term: Term, side: Side, read: Read) -> None:
        typical, case = self.typical, term.case
        is_scaled_alike = (term.factor, term.divisor) == (typical.factor, typical.divisor)
        if not is_scaled_alike or term.summed != typical.summed:
            raise Keep("its planes are not all summed and scaled alike")
        if read.normalised != side.normalised:
            raise Keep("its planes are not all normalised alike")
        if not all(case.is_zero(a - b) for a, b in zip(read.index, side.index, strict=True)):
            raise Keep(_UNEVEN)


def _prove_outside(sides: Sequence[Side], case: Case) -> None:
    pairs = [pair for side in sides for pair in zip(side.index, side.shape, strict=True)]
    # The spatial axes are usually the last, and one of them settles it.
    conditions = [x for at, size in reversed(pairs) for x in (at, size - 1 - at)]
    if not any(case.proves(-1 - x) for x in conditions) and case.sort(conditions)[0]:
        raise Keep("it has zeros, at some size, where our node would have the maps' values")


def first_case(sizes: Sizes, sources: Sequence[ir.Value]) -> Case:
    """All that is known at the start: neither source is empty."""
    extents = [size for value in sources for size in sizes.shape(value)]
    atoms = [atom for size in extents for atom in polynomials.atoms_of(size)]
    case: Case | None = Case(settled=frozenset().union(*(atom.choices for atom in atoms)))
    for size in extents:
        case = case and case.assume(size - 1)
    if case is None:
        raise Unrelated
    return case


def trace(
    sizes: Sizes, region: Region, sources: Sequence[ir.Value], variables: Variables
) -> tuple[list[Index], list[Term]]:
    """The digits of the result's index, and the terms of that element."""
    case = first_case(sizes, sources)
    options = {shape for _, shape in case.resolve(*sizes.shape(region.result))}
    if len(options) != 1:
        raise Keep(OWN_SIZE)
    axes = [(("result", axis), size) for axis, size in enumerate(options.pop())]
    index = tuple(variables.index(*axis) for axis in axes)
    terms = Tracer(sizes, region, sources, variables).terms(index, case)
    return [digit for axis in axes for digit in variables.digits(*axis)], terms


def derive(
    sizes: Sizes, region: Region, sources: Sequence[ir.Value], variables: Variables
) -> Formula:
    """The formula that the region seems to have. It is not proved yet."""
    outer, terms = trace(sizes, region, sources, variables)
    full = [
        (term, term.reads[0], term.reads[1]) for term in terms if term.reads[0] and term.reads[1]
    ]
    if not full:
        raise Unrelated
    typical = full[0][0]
    summed = [
        x for at, size in enumerate(typical.summed) for x in variables.digits(("sum", at), size)
    ]
    sides = []
    for at, value in enumerate(sources):
        shape = sizes.shape(value)
        reads = [(term.case, pair[at]) for term, *pair in full]
        fitted = [
            _fit([(x, read.index[axis]) for x, read in reads], outer + summed)
            for axis in range(len(shape))
        ]
        sides.append(Side(value, shape, tuple(fitted), reads[0][1].normalised))
    return Formula(region.result, outer, summed, sides, is_difference(region), typical, terms)


def _fit(samples: list[tuple[Case, Expr]], digits: list[Index]) -> Expr:
    """One linear function of the digits for all the samples. Each case may fix some digits."""
    if len({at for _, at in samples}) == 1:
        return samples[0][1]
    known: Expr = 0
    fixed = []
    for digit in digits:
        free = next((at for case, at in samples if case.fixed_value(digit) is None), None)
        if free is None:
            fixed.append(digit)
        else:
            known += separate(free, digit)[0] * digit.expr
    rests = [case.simplify(at - known) for case, at in samples]
    offsets = [rest - rests[0] for rest in rests]
    if any(isinstance(offset, Polynomial) for offset in offsets) or indexing.variables_of(rests[0]):
        raise WrongSources(_UNEVEN) if _slides(samples) else Unrelated
    values = np.array([[case.fixed_value(digit) for digit in fixed] for case, _ in samples], int)
    if (slopes := _slopes(values, offsets)) is not None:
        moves = zip(fixed, values[0].tolist(), slopes, strict=True)
        return sum(
            ((digit.expr - start) * slope for digit, start, slope in moves), known + rests[0]
        )
    for at, digit in enumerate(fixed):
        length = digit.size if isinstance(digit.size, int) else 0
        for factor in (x for x in range(2, length) if length % x == 0):
            if _slopes(np.column_stack([values, values[:, at] // factor]), offsets) is not None:
                raise SplitIndex(digit, factor)
    raise WrongSources(_UNEVEN) if _slides(samples) else Unrelated


def _slopes(values: np.ndarray, offsets: Sequence[Expr]) -> list[int] | None:
    moves, wanted = values - values[0], np.array(offsets, float)
    slopes = np.rint(np.linalg.lstsq(moves, wanted, rcond=None)[0]).astype(int)
    return slopes.tolist() if np.array_equal(moves @ slopes, wanted) else None


def _slides(samples: list[tuple[Case, Expr]]) -> bool:
    """Whether the samples read overlapping stretches of an axis, as windows do and heads do not."""
    starts: dict[Index, set[Expr]] = {}
    for _, at in samples:
        for variable in indexing.variables_of(at):
            starts.setdefault(variable, set()).add(separate(at, variable)[1])
    return any(
        polynomials.exact_ratio(start - next(iter(found)), variable.size) is None
        for variable, found in starts.items()
        for start in found
    )
