"""What is known of the sizes and indices in one case of a proof, and what follows from it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction

from trt_plugins.onnx.recognition import polynomials
from trt_plugins.onnx.recognition.polynomials import (
    Atom,
    Choice,
    Expr,
    Index,
    Polynomial,
    atoms_of,
    separate,
)


@dataclass(frozen=True)
class Case:
    """Bounds on atoms, each in terms of earlier atoms.

    A proof may fail where the claim is true, but never succeeds where it is false.
    """

    lower: dict[Atom, tuple[Expr, ...]] = field(default_factory=dict)
    upper: dict[Atom, tuple[Expr, ...]] = field(default_factory=dict)
    #: Choices that count as plain unknowns, since they were made before the region.
    settled: frozenset[Atom] = frozenset()

    def proves(self, expr: Expr) -> bool:
        """Whether `expr`, a whole number, is surely not negative."""
        return self._exceeds(expr, -1)

    def is_zero(self, expr: Expr) -> bool:
        return expr == 0 or (self.proves(expr) and self.proves(-expr))

    def is_within(self, index: Expr, size: Expr) -> bool:
        return self.proves(index) and self.proves(size - 1 - index)

    def _exceeds(self, expr: Expr, limit: int) -> bool:
        """Replaces one atom after another by the bound that makes `expr` smallest."""
        if not isinstance(expr, Polynomial):
            return expr > limit
        atom = expr.last_atom()
        slope, rest = separate(expr, atom)
        if isinstance(slope, Polynomial):
            whole = slope * polynomials.denominator_of(slope)
            grows = self.proves(whole)
            if not grows and not self.proves(-whole):
                return False
        else:
            grows = slope > 0
        bounds = self.lower.get(atom, atom.lower) if grows else self.upper.get(atom, atom.upper)
        return any(self._exceeds(slope * bound + rest, limit) for bound in bounds)

    def assume(self, expr: Expr) -> "Case | None":
        """This case with `expr >= 0`, or None if that cannot be."""
        if not isinstance(expr, Polynomial):
            return self if expr >= 0 else None
        atom = expr.last_atom()
        slope, rest = separate(expr, atom)
        if isinstance(slope, Polynomial):
            return self
        bound = rest * (-slope if abs(slope) == 1 else Fraction(-1) / slope)
        sign = 1 if slope > 0 else -1
        if not isinstance(bound, Polynomial):
            bound = sign * math.ceil(sign * bound)
        lower, upper = self.lower.get(atom, atom.lower), self.upper.get(atom, atom.upper)
        same_side, other_side = (lower, upper) if sign > 0 else (upper, lower)
        kept: list[Expr] = [bound]
        for other in same_side:
            gain = (bound - other) * sign
            if isinstance(gain, Polynomial):
                kept.append(other)
            elif gain <= 0:
                return self
        case: Case | None
        if sign > 0:
            case = replace(self, lower=self.lower | {atom: tuple(kept)})
        else:
            case = replace(self, upper=self.upper | {atom: tuple(kept)})
        for other in other_side:
            case = case and case.assume((other - bound) * sign)
        return case

    def resolve(self, *exprs: Expr) -> list[tuple["Case", tuple[Expr, ...]]]:
        """The expressions without their choices, in as many cases as that takes."""
        atoms = (atom for expr in exprs if isinstance(expr, Polynomial) for atom in atoms_of(expr))
        atom = next((atom for atom in atoms if not atom.choices <= self.settled), None)
        if atom is None:
            return [(self, exprs)]
        if isinstance(atom, Choice):
            condition, then, otherwise = atom.parts
            options = [(case, then if holds else otherwise) for case, holds in self.ask(condition)]
        else:
            options = [
                (case, polynomials.quotient(*parts))
                for case, parts in self.resolve(*atom.parts)
                if parts[1] != 0
            ]
        return [
            found
            for case, value in options
            for found in case.resolve(*(polynomials.substitute(x, {atom: value}) for x in exprs))
        ]

    def ask(self, expr: Expr) -> list[tuple["Case", bool]]:
        """Divides this case by whether `expr >= 0`."""
        if not isinstance(expr, Polynomial):
            return [(self, expr >= 0)]
        answers: list[tuple[Case | None, bool]] = []
        for case, (plain,) in self.resolve(expr):
            if case.proves(plain):
                answers.append((case, True))
            elif case.proves(-1 - plain):
                answers.append((case, False))
            else:
                answers += [(case.assume(plain), True), (case.assume(-1 - plain), False)]
        return [(case, holds) for case, holds in answers if case]

    def sort(self, conditions: Iterable[Expr]) -> tuple[list["Case"], list["Case"]]:
        """The cases in which no condition is negative, and those in which one is."""
        passed, failed = [self], []
        for condition in conditions:
            answers = [answer for case in passed for answer in case.ask(condition)]
            passed = [case for case, holds in answers if holds]
            failed += [case for case, holds in answers if not holds]
        return passed, failed

    def fix(self, atom: Index, value: int) -> "Case | None":
        case = self.assume(atom.expr - value)
        return case and case.assume(value - atom.expr)

    def fixed_value(self, atom: Atom) -> int | None:
        """The value of an index that has only one in this case."""
        if atom not in self.lower and atom not in self.upper:
            return None
        lower, upper = (
            [self.simplify(x) if isinstance(x, Polynomial) else x for x in bounds]
            for bounds in (self.lower.get(atom, atom.lower), self.upper.get(atom, atom.upper))
        )
        return next((x for x in lower if isinstance(x, int) and x in upper), None)

    def simplify(self, expr: Expr) -> Expr:
        """With the values of the indices that have only one."""
        values = {atom: self.fixed_value(atom) for atom in atoms_of(expr) if atom.varies}
        return polynomials.substitute(expr, {x: v for x, v in values.items() if v is not None})


ALWAYS = Case()


def choice(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """`then if condition >= 0 else otherwise`."""
    if then == otherwise or ALWAYS.proves(condition):
        return then
    if ALWAYS.proves(-1 - condition):
        return otherwise
    return polynomials.shared(Choice, condition, then, otherwise)


def larger(a: Expr, b: Expr) -> Expr:
    return b if ALWAYS.proves(b - a) else choice(a - b, a, b)


def smaller(a: Expr, b: Expr) -> Expr:
    return a if ALWAYS.proves(b - a) else choice(a - b, b, a)
