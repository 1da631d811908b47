"""The shape of every value, in terms of the sizes of the model's inputs.

A file's own notes on inner shapes may be stale or too narrow, so they serve only where no rule does.
"""

import ast
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import elements, polynomials, shape_rules
from trt_plugins.onnx.recognition.cases import ALWAYS, choice
from trt_plugins.onnx.recognition.indexing import count
from trt_plugins.onnx.recognition.operators import FixedValues, attribute, optional_input
from trt_plugins.onnx.recognition.polynomials import Atom, Choice, Expr, Polynomial, Symbol
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, UNREADABLE, Budget, Keep

Shape = tuple[Expr, ...]
Result = TypeVar("Result")

_MOST_NUMBERS = 4096
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}


class Sizes:
    """Infers shapes when they are first asked for."""

    def __init__(self, model: ir.Model, fixed: FixedValues, budget: Budget) -> None:
        self.model, self.fixed, self.budget = model, fixed, budget
        self._shapes: dict[ir.Value, Shape | None] = {}
        self._remembered: dict[Hashable, Any] = {}
        self._variants: dict[Expr, Sizes] = {}
        self._symbols: dict[Hashable, Symbol] = {}
        self._members: dict[Expr, frozenset[Expr]] = {}

    @functools.cached_property
    def _is_static(self) -> bool:
        return not any(None in graphs.sizes_of(value) for value in graphs.graph_inputs(self.model))

    def shape(self, value: ir.Value) -> Shape:
        """Raises Keep if not even the rank is known."""
        if value not in self._shapes:
            self._infer(value)
        if (shape := self._shapes[value]) is None:
            raise Keep(f"the rank of '{value.name}' is unknown")
        return shape

    def numbers(self, value: ir.Value) -> list[Expr]:
        """The elements of a small fixed value, in row-major order. Raises Keep if they are unknown."""
        return self.remember(("numbers", value), lambda: self._numbers(value))

    def setting(self, node: ir.Node, name: str, position: int) -> list[Any] | None:
        """A list that is an attribute in older opsets, and an input in newer ones."""
        if name in node.attributes:
            given = attribute(node, name)
            return list(given) if isinstance(given, Sequence) else [given]
        value = optional_input(node, position)
        return None if value is None else self.numbers(value)

    def axes(self, node: ir.Node, position: int, rank: int) -> list[int] | None:
        axes = self.setting(node, "axes", position)
        if axes and not all(isinstance(axis, int) and -rank <= axis < rank for axis in axes):
            raise Keep(f"the axes of {graphs.label(node)} are not fixed")
        return axes and [axis % rank for axis in axes]

    def remember(self, key: Hashable, compute: Callable[[], Result]) -> Result:
        if key not in self._remembered:
            self._remembered[key] = compute()
        return self._remembered[key]

    def unknown(self, *causes: Hashable) -> Expr:
        """A size of which nothing is known, but that these causes settle it."""
        return self._symbol(causes)

    def stretched(self, first: Expr, second: Expr) -> Expr:
        """The unknown size to which two unrelated sizes broadcast."""
        members = self.members_of(first) | self.members_of(second)
        size = self._symbol(members, least=int(all(ALWAYS.proves(x - 1) for x in members)))
        self._members[size] = members
        return size

    def equal_unless_stretched(self, first: Expr, second: Expr) -> bool:
        """Whether the sizes differ only where broadcasting has stretched an axis of size 1."""
        return bool(self.members_of(first) & self.members_of(second))

    def members_of(self, size: Expr) -> frozenset[Expr]:
        """The sizes that were broadcast to this one, or else the size itself."""
        return self._members.get(size, frozenset([size]))

    def assuming(self, first: Expr, second: Expr) -> "Sizes":
        """The sizes where two expressions are equal. The caller must have that checked at run time."""
        difference = first - second
        if difference not in self._variants:
            self._variants[difference] = self.replacing(dict([_solve(difference)]))
        return self._variants[difference]

    def replacing(self, values: dict[Atom, Expr]) -> "Sizes":
        """The sizes with these atoms replaced, all at once."""
        return _ReplacedSizes(self, values)

    def inherit(self, old: ir.Value, new: ir.Value) -> None:
        """Gives a replacement the shape that is known of the value before it."""
        if old in self._shapes:
            self._shapes[new] = self._shapes[old]

    def _numbers(self, value: ir.Value) -> list[Expr]:
        shape = [size for size in self.shape(value) if isinstance(size, int)]
        is_small = len(shape) == len(self.shape(value)) and sum(shape) <= _MOST_NUMBERS
        if value not in self.fixed or not is_small:
            raise Keep(f"'{value.name}' depends on the data")
        found = [
            elements.read(self, value, at, ALWAYS) for at in itertools.product(*map(range, shape))
        ]
        if any(len(options) != 1 for options in found):
            raise Keep(f"'{value.name}' depends on the sizes in a way that is not understood")
        return [options[0][1] for options in found]

    def _infer(self, wanted: ir.Value) -> None:
        """Without recursion, since networks are deep."""
        waiting = [wanted]
        while waiting:
            value, node = waiting[-1], waiting[-1].producer()
            if value in self._shapes:
                waiting.pop()
            elif node is None:
                self._store(value, self._declared(value))
            elif missing := [x for x in graphs.inputs_of(node) if x not in self._shapes]:
                waiting += missing
            else:
                self.budget.check()
                shapes: Sequence[Sequence[Expr]] = []
                with contextlib.suppress(Keep, *UNREADABLE):
                    shapes = shape_rules.shapes_of(self, node)
                for at, output in enumerate(node.outputs):
                    self._store(output, shapes[at] if at < len(shapes) else self._declared(output))

    def _store(self, value: ir.Value, shape: Sequence[Expr] | None) -> None:
        self._shapes[value] = None if shape is None else tuple(shape)

    def _declared(self, value: ir.Value) -> Shape | None:
        if (tensor := graphs.constant_tensor(value)) is not None:
            return tuple(tensor.shape.numpy())
        if value.shape is None:
            return None
        is_input = value.is_graph_input() and value.graph is self.model.graph
        # A file that was made dynamic by hand keeps its old notes, of which the channels still hold.
        is_trusted = value.is_graph_input() or self._is_static
        sizes: list[Expr] = []
        for axis, size in enumerate(graphs.sizes_of(value)):
            if size is not None and (is_trusted or axis == 1):
                sizes.append(size)
            elif is_input and graphs.have_same_sizes(value, value, slice(axis, axis + 1)):
                sizes.append(self._named(str(value.shape[axis])))
            else:
                sizes.append(self._symbol((value, axis), is_input, least=int(is_input)))
        return tuple(sizes)

    def _symbol(self, key: Hashable, is_input: bool = False, least: int = 0) -> Expr:
        if key not in self._symbols:
            self._symbols[key] = Symbol(is_input, least)
        return self._symbols[key].expr

    def _named(self, name: str) -> Expr:
        """PyTorch names an axis that is tied to another by a formula, such as `2*height`."""

        def evaluate(part: ast.expr) -> Expr:
            if isinstance(part, ast.Name):
                return self._symbol(part.id, is_input=True, least=1)
            if isinstance(part, ast.Constant) and type(part.value) is int:
                return part.value
            if isinstance(part, ast.BinOp) and type(part.op) in _ARITHMETIC:
                return _ARITHMETIC[type(part.op)](evaluate(part.left), evaluate(part.right))
            raise ValueError(name)

        with contextlib.suppress(SyntaxError, ValueError):
            size = evaluate(ast.parse(name, mode="eval").body)
            if isinstance(size, Polynomial) and len(size.terms) == 1 and ALWAYS.proves(size):
                return size
        return self._symbol(name, is_input=True, least=1)


class _ReplacedSizes(Sizes):
    """Other sizes, with some atoms replaced wherever they occur."""

    def __init__(self, before: Sizes, values: dict[Atom, Expr]) -> None:
        super().__init__(before.model, before.fixed, before.budget)
        self._before, self._symbols, self._members = before, before._symbols, before._members
        self._values = dict(values)

    def _infer(self, wanted: ir.Value) -> None:
        self._store(wanted, list(map(self._rewritten, self._before.shape(wanted))))

    def _rewritten(self, size: Expr) -> Expr:
        terms = polynomials.terms_of(size).items()
        return sum(c * count(list(map(self._value, monomial))) for monomial, c in terms)

    def _value(self, atom: Atom) -> Expr:
        if atom not in self._values:
            parts = tuple(map(self._rewritten, atom.parts))
            value: Expr = atom.expr
            if members := self._members.get(value):
                (value,) = shape_rules.broadcast(self, *([self._rewritten(x)] for x in members))
            elif parts != atom.parts:
                value = choice(*parts) if isinstance(atom, Choice) else polynomials.quotient(*parts)
            self._values[atom] = value
        return self._values[atom]


def _solve(difference: Expr) -> tuple[Atom, Expr]:
    """An atom, and the value that makes `difference` zero. An input's size is taken last."""

    def preference(atom: Atom) -> tuple[bool, object]:
        return not all(symbol.is_input for symbol in atom.symbols), atom.order

    for atom in sorted(set(polynomials.atoms_of(difference)), key=preference, reverse=True):
        slope, rest = polynomials.separate(difference, atom)
        value = polynomials.exact_ratio(-rest, slope) if isinstance(slope, int) else None
        if isinstance(value, Polynomial):
            return atom, value
    raise Keep(OWN_SIZE)
