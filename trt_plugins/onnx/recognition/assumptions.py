"""Sizes that a proof takes for equal, though the file leaves them independent.

Each is a size that the original's own broadcasting ties to another, and our node checks it at run
time. Two ways in which they may differ are common, and get a second proof and a node of their own:
one sample that meets a whole batch, and a map that is only ever read up to the other's size.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import formula, polynomials
from trt_plugins.onnx.recognition.cases import smaller
from trt_plugins.onnx.recognition.formula import Formula
from trt_plugins.onnx.recognition.indexing import AssumeEqual, SplitIndex
from trt_plugins.onnx.recognition.layouts import size_of
from trt_plugins.onnx.recognition.plans import Plan
from trt_plugins.onnx.recognition.polynomials import Atom, Expr, Polynomial, Symbol, exact_ratio
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, Keep
from trt_plugins.onnx.recognition.regions import Region
from trt_plugins.onnx.recognition.sizes import Sizes
from trt_plugins.onnx.recognition.terms import Variables

_INDEPENDENT = (
    "the file does not say that '{}' and '{}' have matching sizes: give their axes the same names"
)


class _Twins(NamedTuple):
    """An axis of each input, which our node compares, since their only dynamic digit is the same."""

    axes: tuple[int, int]
    #: The product of each axis's other digits.
    others: tuple[Expr, Expr]
    is_batch: bool


class _Assumption(NamedTuple):
    before: Sizes
    first: Expr
    second: Expr
    #: The original needs only that `first` is at least `second`.
    may_be_longer: bool


@dataclass
class Assumptions:
    """Those of one proof, about its two sources."""

    sizes: Sizes
    region: Region
    sources: Sequence[ir.Value]
    _made: list[_Assumption] = field(default_factory=list)

    def _make(self, first: Expr, second: Expr, may_be_longer: bool = False) -> None:
        self._made.append(_Assumption(self.sizes, first, second, may_be_longer))
        if may_be_longer:
            self.sizes = self.sizes.replacing(_solved(first, second))
        else:
            self.sizes = self.sizes.assuming(first, second)

    def _free_sizes(self) -> list[list[Expr]]:
        shapes = map(self.sizes.shape, self.sources)
        return [[size for size in shape if isinstance(size, Polynomial)] for shape in shapes]

    def match_stretched_sizes(self) -> None:
        """A warped map has the size of its flow plus a grid, which is the other map's in all but name."""
        for at in itertools.count():
            first, second = self._free_sizes()
            if len(first) != len(second) or at >= len(first):
                return
            if first[at] != second[at] and self.sizes.equal_unless_stretched(first[at], second[at]):
                self._make(first[at], second[at])

    def grant(self, request: AssumeEqual) -> None:
        """Raises Keep if the two sizes cannot be made equal."""
        case = formula.first_case(self.sizes, self.sources)
        of_first, of_second = self._free_sizes()
        pair = request.sizes
        # Sizes that were broadcast inside the region are what must agree.
        for size in pair:
            if len(members := self.sizes.members_of(size)) > 1 and size not in of_first + of_second:
                first, second, *_ = sorted(members, key=repr)
                pair = first, second
        for cut, size in itertools.permutations(pair):
            for longer in of_second if size in of_first else of_first if size in of_second else []:
                options = case.resolve(cut - smaller(size, longer))
                if longer not in (size, cut) and all(x.is_zero(rest) for x, (rest,) in options):
                    return self._make(longer, size, may_be_longer=True)
        self._make(*pair)

    def settle(self, plan: Plan, found: Formula, variables: Variables) -> None:
        """Raises Keep unless our node refuses all other inputs on which an assumption fails."""
        for made in self._made:
            shapes = [made.before.shape(value) for value in plan.sources]
            for twins in _twins_of(plan, self.sizes):
                sizes = [shape[axis] for shape, axis in zip(shapes, twins.axes, strict=True)]
                compared = sizes[0] * twins.others[1] - sizes[1] * twins.others[0]
                if _proportional(compared, made.first - made.second):
                    break
            else:
                symbols = [set().union(*map(polynomials.symbols_of, shape)) for shape in shapes]
                names = [value.name for value in plan.sources]
                raise Keep(OWN_SIZE if symbols[0] == symbols[1] else _INDEPENDENT.format(*names))
            if made.may_be_longer:
                longer = _solved(made.first, made.second + 1 + Symbol(False, least=0).expr)
                can_crop = twins.others == (1, 1) and graphs.opset(self.sizes.model) >= 10
                if not (
                    can_crop and made.first in sizes and self._holds(made, longer, found, variables)
                ):
                    raise Keep(_INDEPENDENT.format(*(value.name for value in plan.sources)))
                at = sizes.index(made.first)
                plan.inputs[at].cropped[twins.axes[at]] = twins.axes[1 - at]
            elif twins.is_batch and twins.others == (1, 1) and all(map(_is_symbol, sizes)):
                whole = size_of(plan.inputs[0].axes[0])
                for port, own, other in zip(plan.inputs, sizes, sizes[::-1], strict=True):
                    single = _solved(own, 1) | _solved(other, whole)
                    port.is_stretched = whole in sizes and self._holds(
                        made, single, found, variables
                    )
        plan.refuses_broadcasts = bool(self._made)

    def _holds(
        self, broken: _Assumption, values: dict[Atom, Expr], found: Formula, variables: Variables
    ) -> bool:
        """Whether the formula is also right with these values in the place of one assumption."""
        sizes = broken.before.replacing(values)
        own = polynomials.symbols_of(broken.first - broken.second)
        try:
            for later in self._made[self._made.index(broken) + 1 :]:
                if own & polynomials.symbols_of(later.first - later.second):
                    return False
                sizes = Assumptions(sizes, self.region, self.sources)._after(later)
            outer, terms = formula.trace(sizes, self.region, self.sources, variables)
            sides = [
                replace(
                    side,
                    index=tuple(
                        0 if x == 1 else at
                        for at, x in zip(side.index, sizes.shape(side.value), strict=True)
                    ),
                )
                for side in found.sides
            ]
            replace(found, sides=sides, terms=terms).prove()
        except (Keep, SplitIndex, AssumeEqual):
            return False
        return outer == found.outer and all(
            term.case.is_within(at, size)
            for term in terms
            for side, read in zip(sides, term.reads, strict=True)
            if read
            for at, size, actual in zip(
                read.index, side.shape, sizes.shape(side.value), strict=True
            )
            if size != actual
        )

    def _after(self, made: _Assumption) -> Sizes:
        self._make(made.first, made.second, made.may_be_longer)
        return self.sizes


def _is_symbol(size: Expr) -> bool:
    return any(size == symbol.expr for symbol in polynomials.symbols_of(size))


def _solved(size: Expr, wanted: Expr) -> dict[Atom, Expr]:
    """The value of the size's one atom that gives it the wanted value."""
    if isinstance(size, Polynomial):
        slope, rest = polynomials.separate(size, size.last_atom())
        if slope == 1 and isinstance(rest, int):
            return {size.last_atom(): wanted - rest}
    raise Keep(OWN_SIZE)


def _twins_of(plan: Plan, sizes: Sizes) -> list[_Twins]:
    found = []
    by_input = [enumerate(port.own_axes(sizes)) for port in plan.inputs]
    for (first, digits), (second, others) in itertools.product(*by_input):
        free = [[x for x in axis if isinstance(x.size, Polynomial)] for axis in (digits, others)]
        if len(free[0]) == 1 and free[0] == free[1]:
            a, b = (size_of([x for x in axis if x not in free[0]]) for axis in (digits, others))
            found.append(_Twins((first, second), (a, b), free[0] == plan.inputs[0].axes[0]))
    return found


def _proportional(a: Expr, b: Expr) -> bool:
    return a != 0 and any(
        isinstance(ratio, int) for ratio in (exact_ratio(a, b), exact_ratio(b, a))
    )
