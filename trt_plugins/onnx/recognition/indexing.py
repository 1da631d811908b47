"""Divides a flat index into the indices of several axes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

from trt_plugins.onnx.recognition import polynomials
from trt_plugins.onnx.recognition.cases import Case
from trt_plugins.onnx.recognition.polynomials import (
    Expr,
    Index,
    Number,
    Polynomial,
    atoms_of,
    exact_ratio,
    separate,
)
from trt_plugins.onnx.recognition.refusals import Keep

Indices = tuple[Expr, ...]
# A variable of up to this many values may be taken one value at a time.
_MOST_VALUES = 1024
# One step may give this many cases. More would be one for each pixel.
_MOST_CASES = 8192
_IRREGULAR = "it rearranges its data in a way that follows no simple pattern"

Found = TypeVar("Found")


class SplitIndex(Exception):
    """The proof must start again, with `variable` written as `high * factor + low`."""

    def __init__(self, variable: Index, factor: Expr) -> None:
        self.variable, self.factor = variable, factor


class AssumeEqual(Exception):
    """The proof must start again, taking two sizes for equal that the file leaves independent."""

    def __init__(self, first: Expr, second: Expr) -> None:
        self.sizes = first, second


def variables_of(expr: Expr) -> list[Index]:
    return [atom for atom in dict.fromkeys(atoms_of(expr)) if isinstance(atom, Index)]


def flatten(index: Sequence[Expr], sizes: Sequence[Expr]) -> Expr:
    flat: Expr = 0
    for at, size in zip(index, sizes, strict=True):
        flat = flat * size + at
    return flat


def count(sizes: Sequence[Expr]) -> Expr:
    return math.prod(sizes)


def few(cases: Iterable[Found], most: int = _MOST_CASES) -> list[Found]:
    """Raises Keep as soon as there are too many, so that no one region uses up the budget."""
    found = list(itertools.islice(cases, most + 1))
    if len(found) > most:
        raise Keep(_IRREGULAR)
    return found


def _each_value(expr: Expr, case: Case) -> list[tuple[Case, Expr]]:
    """One case for each value of the expression's shortest variable."""
    expr = case.simplify(expr)
    lengths = {x: x.size for x in variables_of(expr) if isinstance(x.size, int)}
    variable = min(lengths, key=lengths.__getitem__, default=None)
    if variable is None or lengths[variable] > _MOST_VALUES:
        raise Keep(_IRREGULAR)
    fixed = [(case.fix(variable, value), value) for value in range(lengths[variable])]
    return [(x, polynomials.substitute(expr, {variable: value})) for x, value in fixed if x]


def all_values(expr: Expr, case: Case) -> list[tuple[Case, Number]]:
    """One case for each value of the expression."""
    expr = case.simplify(expr)
    if not isinstance(expr, Polynomial):
        return [(case, expr)]
    return few(
        found for inner, simpler in _each_value(expr, case) for found in all_values(simpler, inner)
    )


def divide(index: Expr, size: Expr, case: Case) -> list[tuple[Case, Expr, Expr]]:
    """The quotient and the remainder, in each case. The index is not negative."""
    if size == 1:
        return [(case, index, 0)]
    if size == 0:
        return []
    index = case.simplify(index)
    if isinstance(index, int) and isinstance(size, int):
        return [(case, *divmod(index, size))]
    multiple, rest = polynomials.long_division(index, size)
    for whole, part in (multiple, rest), _nearest_multiples(multiple, rest, size):
        constant = polynomials.terms_of(part).get((), 0)
        guess = constant // size if isinstance(size, int) else 0
        for carry in guess, guess - 1, guess + 1:
            if case.is_within(part - carry * size, size):
                return [(case, whole + carry, part - carry * size)]
    if case.is_within(index, size):
        return [(case, 0, index)]
    for variable in variables_of(rest):
        factor = exact_ratio(size, separate(rest, variable)[0])
        if isinstance(factor, int):
            factor = abs(factor)
        if factor not in (None, 1) and exact_ratio(variable.size, factor) not in (None, 1):
            raise SplitIndex(variable, factor)
    return few(
        (inner, multiple + whole, part)
        for outer, simpler in _each_value(rest, case)
        for inner, whole, part in divide(simpler, size, outer)
    )


def _nearest_multiples(multiple: Expr, rest: Expr, size: Expr) -> tuple[Expr, Expr]:
    """For a diagonal, whose step is one more than a row."""
    if not isinstance(size, int):
        return multiple, rest
    terms = polynomials.terms_of(rest)
    nearest = polynomials.from_terms({key: round(c / size) for key, c in terms.items() if key})
    return multiple + nearest, rest - nearest * size


def unflatten(flat: Expr, sizes: Sequence[Expr], case: Case) -> list[tuple[Case, Indices]]:
    """The index on each axis, in each case."""
    if all(size == 1 for size in sizes[1:]):
        return [(case, (flat, *[0] * len(sizes))[: len(sizes)])]
    if all(size == 1 for size in sizes[:-1]):
        return [(case, (*[0] * (len(sizes) - 1), flat))]
    return few(
        (inner, (*leading, last))
        for outer, rest, last in divide(flat, sizes[-1], case)
        for inner, leading in unflatten(rest, sizes[:-1], outer)
    )
