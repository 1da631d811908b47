"""The order of a tensor's elements, as digits, and the reshapes that lead to another order."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import END, Builder, Size, Value
from trt_plugins.onnx.recognition import indexing, polynomials, shape_rules
from trt_plugins.onnx.recognition.operators import REARRANGING, maker_of, op_of
from trt_plugins.onnx.recognition.polynomials import Expr, Index, Polynomial, exact_ratio, separate
from trt_plugins.onnx.recognition.refusals import Keep
from trt_plugins.onnx.recognition.shape_rules import Shape
from trt_plugins.onnx.recognition.sizes import Sizes

#: The digits of each axis, the slowest first.
Axes = list[list[Index]]


class Layout(NamedTuple):
    """A tensor, and the digits of its flat index."""

    value: ir.Value
    digits: list[Index]


def flat(axes: Axes) -> list[Index]:
    return list(itertools.chain(*axes))


def size_of(digits: Sequence[Index]) -> Expr:
    return indexing.count([digit.size for digit in digits])


def tiling(index: Expr, size: Expr) -> list[Index] | None:
    """The digits of an index that visits each place of an axis once, in order."""
    digits: list[Index] = []
    while index != 0:
        stride = size_of(digits)
        digit = next(
            (x for x in indexing.variables_of(index) if separate(index, x)[0] == stride), None
        )
        if digit is None:
            return None
        digits.insert(0, digit)
        index = separate(index, digit)[1]
    return digits if size_of(digits) == size else None


def group(digits: Sequence[Index], shape: Shape) -> Axes | None:
    """The digits of each axis, unless one would have to span two."""
    axes, rest = [], list(digits)
    for size in shape:
        axis: list[Index] = []
        while size_of(axis) != size:
            if not rest:
                return None
            axis.append(rest.pop(0))
        axes.append(axis)
    return None if rest else axes


def _across(
    sizes: Sizes, node: ir.Node, digits: list[Index], backwards: bool
) -> list[Index] | None:
    if node.op_type in graphs.RESHAPING:
        return digits
    view, order = shape_rules.transposition(sizes, node)
    if backwards:
        view, order = [view[at] for at in order], sorted(range(len(order)), key=order.__getitem__)
    axes = group(digits, view)
    return None if axes is None else flat([axes[at] for at in order])


def rearrangements(sizes: Sizes, layout: Layout, backwards: bool) -> Iterator[Layout]:
    """The layout itself, and then each tensor before or after it that holds the same elements."""
    value, digits = layout.value, layout.digits
    while True:
        try:
            if group(digits, sizes.shape(value)) is not None:
                yield Layout(value, digits)
            node = value.producer() if backwards else graphs.only_user(value, ignoring="Shape")
            if node is None or op_of(node) not in REARRANGING:
                return
            moved = _across(sizes, node, digits, backwards)
        except Keep:
            return
        if moved is None:
            return
        value, digits = graphs.inputs_of(node)[0] if backwards else node.outputs[0], moved


def best_rearrangement(sizes: Sizes, layout: Layout, wanted: Axes, backwards: bool) -> Layout:
    """The farthest of those that need the least work."""

    def fit(option: Layout) -> tuple[bool, bool]:
        is_in_order = option.digits == flat(wanted)
        return is_in_order, is_in_order and group(
            option.digits, sizes.shape(option.value)
        ) == wanted

    return max([*rearrangements(sizes, layout, backwards)][::-1], key=fit, default=layout)


def before_softmax(sizes: Sizes, layout: Layout, digits: set[Index]) -> Layout | None:
    """The logits, if the tensor is a softmax over just these digits."""
    for value, order in rearrangements(sizes, layout, backwards=True):
        if op_of(value.producer()) == "Softmax":
            node, axes = maker_of(value), group(order, sizes.shape(value)) or []
            # Before opset 13, it spans every axis from the given one on.
            is_old = graphs.opset(sizes.model) < 13
            first = shape_rules.axis_of(node, len(axes), 1 if is_old else -1)
            if set(flat(axes[first : None if is_old else first + 1])) == digits:
                return Layout(graphs.inputs_of(node)[0], order)
    return None


class Writer:
    """Writes reshapes, with sizes that it reads off known tensors at run time."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        #: Tensors with their shapes. The first that has a size supplies it.
        self.known: list[tuple[Value, Shape]] = []
        self._read: dict[tuple[ir.Value, int], Value] = {}

    def size(self, size: Expr) -> Size:
        if isinstance(size, int):
            return size
        for value, shape in self.known:
            for axis, whole in enumerate(shape):
                if not isinstance(whole, Polynomial):
                    continue
                common = math.gcd(*map(int, whole.terms.values()))
                rest = exact_ratio(size, polynomials.quotient(whole, common))
                if rest is not None:
                    part = self._axis(value, axis)
                    if isinstance(rest, int) and rest % common == 0:
                        rest, common = rest // common, 1
                    part = part if common == 1 else part // common
                    return part if rest == 1 else part * self.size(rest)
        raise Keep("other nodes need a size from inside it")

    def _axis(self, value: Value, axis: int) -> Value:
        if (value.raw, axis) not in self._read:
            self._read[value.raw, axis] = value.apply("Shape").apply("Gather", [axis])
        return self._read[value.raw, axis]

    def reshape(self, value: Value, have: Axes, wanted: Axes) -> Value:
        if have == wanted:
            return value
        return described(
            value.apply("Reshape", [self.size(size_of(axis)) for axis in wanted]), wanted
        )

    def arrange(
        self, value: Value, have: Axes, wanted: Axes, flipped: Sequence[Index] = ()
    ) -> Value:
        """Gives the tensor the wanted axes, and reverses the `flipped` digits."""
        if flipped:
            single = [[digit] for digit in flat(have)]
            axes, times = [flat(have).index(digit) for digit in flipped], len(flipped)
            value = self.reshape(value, have, single).slice(
                axes, [-1] * times, [-END] * times, [-1] * times
            )
            have = single
        if flat(have) != flat(wanted):
            is_transposition = len(have) == len(wanted) and all(x and x in have for x in wanted)
            runs = have if is_transposition else _runs(flat(have), flat(wanted))
            order = sorted(range(len(runs)), key=lambda at: flat(wanted).index(runs[at][0]))
            value = self.reshape(value, have, runs).permute(*order)
            have = [runs[at] for at in order]
        return self.reshape(described(value, have), have, wanted)


def described(value: Value, axes: Axes) -> Value:
    """Notes a new value's type and fixed sizes."""
    if value.raw.shape is None:
        value.raw.dtype = value.type
        value.raw.shape = ir.Shape([x if isinstance(x, int) else None for x in map(size_of, axes)])
    return value


def _runs(digits: list[Index], wanted: list[Index]) -> Axes:
    """Cuts the digits wherever the wanted order parts them."""
    runs = [[digits[0]]]
    for before, digit in itertools.pairwise(digits):
        if wanted.index(digit) == wanted.index(before) + 1:
            runs[-1].append(digit)
        else:
            runs.append([digit])
    return runs
