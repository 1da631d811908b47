"""Sizes and indices as polynomials. Two that compare equal are equal at every size.

An `Expr` without unknowns is always a plain number, so a file of fixed sizes needs little algebra.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, Union

Number = int | Fraction
Expr = Union[int, Fraction, "Polynomial"]
Monomial = tuple["Atom", ...]

_serial_numbers = itertools.count()
_atoms: "weakref.WeakValueDictionary[Any, Atom]" = weakref.WeakValueDictionary()


class Atom:
    """An unknown whole number. Its `order` is above that of every atom that it depends on."""

    def __init__(self, *parts: Expr, is_index: bool = False) -> None:
        self.parts = parts
        inner = {atom for part in parts for atom in atoms_of(part)}
        self.varies: bool = is_index or any(atom.varies for atom in inner)
        self.order = (self.varies, next(_serial_numbers))
        #: The symbols that it depends on.
        self.symbols: frozenset[Symbol] = frozenset().union(*(atom.symbols for atom in inner))
        #: The choices within it.
        self.choices: frozenset[Atom] = frozenset().union(*(atom.choices for atom in inner))
        #: Bounds that always hold.
        self.lower: tuple[Expr, ...] = ()
        self.upper: tuple[Expr, ...] = ()

    @property
    def expr(self) -> "Polynomial":
        return Polynomial({(self,): 1})

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}{self.order[1]}{list(self.parts) or ''}"


class Symbol(Atom):
    """The size of an input's axis, or one of which nothing more is known."""

    def __init__(self, is_input: bool, least: int) -> None:
        super().__init__()
        self.is_input, self.symbols, self.lower = is_input, frozenset([self]), (least,)


class Index(Atom):
    """A variable that runs from 0 to `size - 1`."""

    def __init__(self, size: Expr) -> None:
        super().__init__(size, is_index=True)
        self.size, self.lower, self.upper = size, (0,), (size - 1,)
        self.choices = frozenset()


class Quotient(Atom):
    """`parts[0] / parts[1]`, rounded down. The divisor is positive."""

    def __init__(self, dividend: Expr, divisor: Expr) -> None:
        super().__init__(dividend, divisor)
        least = least_of(dividend)
        if isinstance(divisor, int):
            share = Fraction(1, divisor)
            self.lower, self.upper = ((dividend - divisor + 1) * share,), (dividend * share,)
            if least is not None:
                self.lower = (least // divisor, *self.lower)
        elif least is not None and least >= 0:
            self.lower = (0,)


class Choice(Atom):
    """`parts[1]` if `parts[0] >= 0`, else `parts[2]`."""

    def __init__(self, condition: Expr, then: Expr, otherwise: Expr) -> None:
        super().__init__(condition, then, otherwise)
        self.choices |= {self}
        first, second = 0 if then == condition else least_of(then), least_of(otherwise)
        if first is not None and second is not None:
            self.lower = (min(first, second),)


class Polynomial:
    """A sum of products of atoms, with rational coefficients. It is never a constant."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, Number]) -> None:
        self.terms = terms
        self._hash: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __add__(self, other: Expr) -> Expr:
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return from_terms(terms)

    def __mul__(self, other: Expr) -> Expr:
        if not isinstance(other, Polynomial):
            return from_terms({monomial: c * other for monomial, c in self.terms.items()})
        terms: dict[Monomial, Number] = {}
        for (first, a), (second, b) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(first + second, key=_order))
            terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Polynomial":
        return Polynomial({monomial: -c for monomial, c in self.terms.items()})

    def __sub__(self, other: Expr) -> Expr:
        return self + -other

    def __rsub__(self, other: Expr) -> Expr:
        return -self + other

    def __repr__(self) -> str:
        return " + ".join("*".join(map(str, [c, *atoms])) for atoms, c in self.terms.items())

    def last_atom(self) -> Atom:
        """The one on which none of the others depends."""
        return max((monomial[-1] for monomial in self.terms if monomial), key=_order)


def _order(atom: Atom) -> tuple[bool, int]:
    return atom.order


def simplest(number: Number) -> Number:
    return number.numerator if number.denominator == 1 else number


def terms_of(expr: Expr) -> Mapping[Monomial, Number]:
    return expr.terms if isinstance(expr, Polynomial) else {(): expr}


def from_terms(terms: Mapping[Monomial, Number]) -> Expr:
    kept = {key: c if type(c) is int else simplest(c) for key, c in terms.items() if c}
    return Polynomial(kept) if len(kept) > (() in kept) else kept.get((), 0)


def atoms_of(expr: Expr) -> Iterator[Atom]:
    """Those at the top level, with repeats."""
    return itertools.chain.from_iterable(terms_of(expr))


def symbols_of(expr: Expr) -> frozenset[Symbol]:
    return frozenset().union(*(atom.symbols for atom in atoms_of(expr)))


def denominator_of(expr: Expr) -> int:
    return math.lcm(*(c.denominator for c in terms_of(expr).values()))


def least_of(expr: Expr) -> Number | None:
    """A quick lower bound, where the expression only grows with its atoms."""
    total: Number = 0
    for monomial, coefficient in terms_of(expr).items():
        if monomial and coefficient < 0:
            return None
        for atom in monomial:
            least = next(iter(atom.lower), None)
            if not isinstance(least, int) or (least < 0 and len(monomial) > 1):
                return None
            coefficient *= least
        total += coefficient
    return total


def separate(expr: Expr, atom: Atom) -> tuple[Expr, Expr]:
    """`slope` and `rest`, such that `expr` is `slope * atom + rest` and `rest` lacks the atom."""
    slope, rest = {}, {}
    for monomial, coefficient in terms_of(expr).items():
        if atom in monomial:
            at = monomial.index(atom)
            slope[monomial[:at] + monomial[at + 1 :]] = coefficient
        else:
            rest[monomial] = coefficient
    return (from_terms(slope), from_terms(rest)) if slope else (0, expr)


def substitute(expr: Expr, values: Mapping[Any, Expr]) -> Expr:
    """Replaces atoms at the top level."""
    for atom in values.keys() & atoms_of(expr):
        slope, rest = separate(expr, atom)
        expr = substitute(slope, {atom: values[atom]}) * values[atom] + rest
    return expr


def _weight(monomial: Monomial) -> tuple[int, list[tuple[bool, int]]]:
    return len(monomial), [atom.order for atom in reversed(monomial)]


def long_division(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Takes whole multiples of the divisor out, term by term. The rest may have any value."""
    leading = max(terms_of(divisor), key=_weight)
    unit = terms_of(divisor)[leading]
    multiple: Expr = 0
    while True:
        for monomial in sorted(terms_of(dividend), key=_weight, reverse=True):
            coefficient, others = terms_of(dividend)[monomial], list(monomial)
            holds = all(monomial.count(atom) >= leading.count(atom) for atom in leading)
            if holds and coefficient and coefficient % unit == 0:
                for atom in leading:
                    others.remove(atom)
                part = from_terms({tuple(others): coefficient // unit})
                multiple, dividend = multiple + part, dividend - part * divisor
                break
        else:
            return multiple, dividend


def exact_ratio(dividend: Expr, divisor: Expr) -> Expr | None:
    if divisor == 0:
        return None
    multiple, rest = long_division(dividend, divisor)
    return multiple if rest == 0 else None


def shared(kind: type[Atom], *parts: Expr) -> Expr:
    """The one atom of that kind and those parts."""
    atom = _atoms.get((kind, parts))
    if atom is None:
        atom = _atoms[kind, parts] = kind(*parts)
    return atom.expr


def quotient(dividend: Expr, divisor: Expr) -> Expr:
    """Rounded down, for a positive divisor. Equal quotients come out alike where that is easy."""
    if (exact := exact_ratio(dividend, divisor)) is not None:
        return exact
    if not isinstance(divisor, int):
        return shared(Quotient, dividend, divisor)
    multiple, rest = long_division(dividend, divisor)
    carry = terms_of(rest).get((), 0) // divisor
    multiple, rest = multiple + carry, rest - carry * divisor
    if not isinstance(rest, Polynomial):
        return multiple
    atom = rest.last_atom()
    slope, constant = separate(rest, atom)
    if isinstance(slope, int) and isinstance(constant, int):
        if slope > 1 and divisor % slope == 0:
            return multiple + quotient(atom.expr + constant // slope, divisor // slope)
        if slope == 1 and isinstance(atom, Quotient) and isinstance(inner := atom.parts[1], int):
            return multiple + quotient(atom.parts[0] + constant * inner, divisor * inner)
    return multiple + shared(Quotient, rest, divisor)


def evaluate(expr: Expr, value_of: Callable[[Symbol], int]) -> Number:
    """At given sizes. The expression holds no index."""

    def of_atom(atom: Atom) -> Number:
        if isinstance(atom, Symbol):
            return value_of(atom)
        first, *others = atom.parts
        if isinstance(atom, Choice):
            return evaluate(others[evaluate(first, value_of) < 0], value_of)
        return evaluate(first, value_of) // (evaluate(others[0], value_of) or 1)

    return sum(c * math.prod(map(of_atom, monomial)) for monomial, c in terms_of(expr).items())


def index(size: Expr) -> Expr:
    """A new variable for an axis."""
    return 0 if size == 1 else Index(size).expr
