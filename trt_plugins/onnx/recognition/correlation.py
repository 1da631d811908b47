"""Reads a formula as a Correlation: one map against shifted copies of another."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from trt_plugins.onnx import fusions, graphs
from trt_plugins.onnx.recognition import indexing, layouts
from trt_plugins.onnx.recognition.formula import Formula, Side
from trt_plugins.onnx.recognition.layouts import Layout, flat, size_of
from trt_plugins.onnx.recognition.norms import Norm
from trt_plugins.onnx.recognition.operators import op_of
from trt_plugins.onnx.recognition.plans import Plan, Port
from trt_plugins.onnx.recognition.polynomials import (
    Expr,
    Index,
    Number,
    Polynomial,
    exact_ratio,
    separate,
)
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, Keep, Unrelated, WrongSources
from trt_plugins.onnx.recognition.shape_rules import Window
from trt_plugins.onnx.recognition.sizes import Sizes

_NOT_A_LATTICE = "its shifts do not form rows and columns of one map against the other"
# A factor that was stored in float32 counts as the mean's if it is this near.
_ROUNDING = 2**-22


@dataclass
class _Axis:
    """One spatial axis. Each list holds one digit, or none where the size is 1."""

    pixel: list[Index]
    output: list[Index]
    shift: list[Index]
    window: Window
    first_shift: int = 0
    step: int = 1

    @property
    def reach(self) -> int:
        """How far from a pixel its farthest partner lies."""
        last_shift = self.first_shift + self.step * (_number(size_of(self.shift)) - 1)
        return max(abs(self.first_shift), abs(last_shift)) + _number(self.window.span)


_UNSHIFTED = Window(1, 1, 1, 0, 0)


def _number(expr: Expr) -> int:
    if not isinstance(expr, int):
        raise WrongSources(OWN_SIZE)
    return expr


def _slope(index: Expr, digits: list[Index]) -> int:
    return _number(separate(index, digits[0])[0]) if digits else 1


def _spatial_axis(formula: Formula, a: Side, b: Side, axis: int) -> tuple[_Axis, int | None]:
    """From an axis of `b`. Also gives the axis of `a` that goes with it."""
    index, size = b.index[axis], b.shape[axis]
    variables = indexing.variables_of(index)
    shift = [x for x in variables if x not in a.variables]
    tap = [x for x in variables if x in formula.summed]
    output = [x for x in variables if x not in shift + tap]
    if max(map(len, (shift, tap, output))) > 1:
        raise WrongSources(_NOT_A_LATTICE)
    # A sum along a whole axis would fit as one huge window, which our kernels are slow at.
    if tap and not output and size != 1:
        raise WrongSources("it sums along a whole row or column")
    shared = set(output + tap)
    twins = [
        at for at, x in enumerate(a.index) if shared and set(indexing.variables_of(x)) == shared
    ]
    if shared and len(twins) != 1:
        raise WrongSources(_NOT_A_LATTICE)
    place, extent = (a.index[twins[0]], a.shape[twins[0]]) if twins else (0, 1)
    if extent != size:
        raise WrongSources("its two maps are not shown to have the same size")
    stride, dilation, step = _slope(place, output), _slope(place, tap), _slope(index, shift)
    origin = _number(place - sum(x.expr * _slope(place, [x]) for x in shared))
    first = _number(index - place - sum(x.expr * step for x in shift))
    if stride < 1 or dilation < 1:
        raise WrongSources(_NOT_A_LATTICE)
    window = Window(_number(size_of(tap)), stride, dilation, -origin, -origin)
    return (
        _Axis(
            [] if size == 1 else [Index(size)],
            output,
            shift,
            _ended(window, size, size_of(output)),
            first,
            step,
        ),
        twins[0] if twins else None,
    )


def _ended(window: Window, size: Expr, wanted: Expr) -> Window:
    """With the padding at the end that gives the wanted number of outputs."""
    missing = (wanted - window.output_size(size)) * window.stride
    near = window.after + (missing if isinstance(missing, int) else 0)
    reach = (
        window.stride if isinstance(missing, int) else 4 * (window.stride + _number(window.span))
    )
    for after in sorted(
        range(near - reach, near + reach + 1), key=lambda x: abs(x - window.before)
    ):
        if (ended := window._replace(after=after)).output_size(size) == wanted:
            return ended
    raise WrongSources(OWN_SIZE)


def _untiled(side: Side) -> list[int]:
    """The axes whose places are not each read once, in order."""
    return [
        at for at, index in enumerate(side.index) if layouts.tiling(index, side.shape[at]) is None
    ]


def _windows(side: Side) -> set[Expr]:
    """The indices in which one variable slides along another."""
    indices = (side.index[at] for at in _untiled(side))
    return {index for index in indices if len(indexing.variables_of(index)) > 1}


def _digits(side: Side, spatial: dict[int | None, _Axis]) -> list[list[Index]]:
    axes = [
        spatial[at].pixel if at in spatial else layouts.tiling(index, size)
        for at, (index, size) in enumerate(zip(side.index, side.shape, strict=True))
    ]
    if None in axes:
        raise WrongSources(_NOT_A_LATTICE)
    return [axis or [] for axis in axes]


def _both_axes(shifted: list[_Axis], order: list[Index], free: list[Index]) -> list[_Axis]:
    """Where only one axis is shifted, the other is the free digit beside it, if there is one."""
    if len(shifted) == 2:
        return shifted
    at = order.index(shifted[0].pixel[0]) if shifted[0].pixel else len(order)
    after, before = (
        [x for x in part if x in free] for part in (order[at + 1 : at + 2], order[:at][-1:])
    )
    other = _Axis(after or before, after or before, [], _UNSHIFTED)
    return [*shifted, other] if after else [other, *shifted]


def _norm(
    side: Side, groups: list[Index], channels: list[Index]
) -> tuple[Norm, list[Index]] | None:
    if side.normalised is None:
        return None
    along = layouts.tiling(side.normalised.along, side.normalised.size)
    if along is None or set(along) not in (set(channels), {*groups, *channels}):
        raise Keep("it normalises over something other than a pixel's channels")
    return side.normalised.norm, along


def _scaling(formula: Formula, factor: Number, count: Expr) -> tuple[dict[str, Any], Number]:
    """The attributes that scale a sum of `count` products, and the factor that is left."""
    attributes: dict[str, Any] = {"reduction": "sum"}
    if (divisor := formula.typical.divisor) != 1:
        ratio = exact_ratio(count, divisor)
        if not isinstance(ratio, int):
            raise Keep("its factor depends on the sizes")
        attributes["reduction"], factor = "mean", factor * ratio
    elif _is_mean(factor, count):
        attributes["reduction"], factor = "mean", 1
    if factor != 1 and fusions.SMALLEST_FACTOR <= factor <= fusions.LARGEST_FACTOR:
        attributes["output_scale"], factor = float(factor), 1
    return attributes, factor


def _is_mean(factor: Number, count: Expr) -> bool:
    return isinstance(count, int) and math.isclose(factor * count, 1, rel_tol=_ROUNDING)


def _unscaled(side: Side, sizes: Sizes) -> tuple[ir.Value, Number]:
    """The tensor that a source is a multiple of, and the factor."""
    node = side.value.producer()
    if node is not None and op_of(node) == "Mul" and not side.normalised:
        value, scale = graphs.inputs_of(node)
        is_number = scale in sizes.fixed and set(sizes.shape(scale)) <= {1}
        if is_number and sizes.shape(value) == side.shape:
            with contextlib.suppress(Keep):
                if not isinstance(factor := sizes.numbers(scale)[0], Polynomial):
                    return value, factor
    return side.value, 1


def plan(formula: Formula, sizes: Sizes) -> Plan:
    """Raises Keep unless the formula is that of a Correlation."""
    a, b = (
        formula.sides
        if formula.sides[0].variables <= formula.sides[1].variables
        else formula.sides[::-1]
    )
    shifts = b.variables - a.variables
    # With a stride, the shifts may happen to visit each pixel of `b` once.
    strided = {x for at in _untiled(a) for x in indexing.variables_of(a.index[at])}
    moving = [
        at
        for at, index in enumerate(b.index)
        if at in _untiled(b) or strided & set(indexing.variables_of(index))
    ]
    if not shifts or not shifts <= {x for at in moving for x in indexing.variables_of(b.index[at])}:
        raise WrongSources(_NOT_A_LATTICE) if _windows(a) != _windows(b) else Unrelated
    if len(moving) > 2 or a.variables - b.variables or shifts & set(formula.summed):
        raise WrongSources(_NOT_A_LATTICE)
    if b.variables != {*formula.outer, *formula.summed}:
        raise WrongSources(_NOT_A_LATTICE)
    found = [_spatial_axis(formula, a, b, at) for at in moving]
    shifted = [axis for axis, _ in found]
    a_axes = _digits(a, {at: axis for axis, at in found})
    b_axes = _digits(b, dict(zip(moving, shifted, strict=True)))
    order = flat(a_axes)
    if len(set(order)) < len(order) or sorted(order, key=id) != sorted(flat(b_axes), key=id):
        raise WrongSources(_NOT_A_LATTICE)
    sliding = [x for at in moving for x in indexing.variables_of(b.index[at])]
    if len({*sliding, *order}) < len(sliding) + len(order):
        raise WrongSources(_NOT_A_LATTICE)

    channels = [x for x in order if x in formula.summed]
    if not channels and not formula.is_difference:
        raise Unrelated
    free = [x for x in order if x in formula.outer and x not in a_axes[0]]
    y, x = _both_axes(shifted, order, free)
    groups = [d for d in free if d not in y.pixel + x.pixel and isinstance(d.size, int)]
    batch = [d for d in order if d in formula.outer and d not in y.pixel + x.pixel + groups]

    count = size_of(channels) * y.window.taps * x.window.taps
    # Our portable form takes a mean by scaling `a`.
    factor, (plain, share) = formula.typical.factor, _unscaled(a, sizes)
    if (
        not formula.is_difference
        and formula.typical.divisor == 1
        and _is_mean(factor * share, count)
    ):
        a, factor = replace(a, value=plain), factor * share
    attributes, factor = _scaling(formula, factor, count)
    attributes |= _geometry(y, x) | {"group": size_of(groups)}
    if formula.is_difference:
        attributes["metric"] = "absolute_difference"
    wanted = [batch, groups + channels, y.pixel, x.pixel]
    inputs = [
        Port(
            layouts.best_rearrangement(
                sizes, Layout(side.value, flat(axes)), wanted, backwards=True
            ),
            wanted,
            norm=_norm(side, groups, channels),
        )
        for side, axes in ((a, a_axes), (b, b_axes))
    ]
    given = [batch, groups + y.shift + x.shift, y.output, x.output]
    result = layouts.best_rearrangement(
        sizes, Layout(formula.result, formula.outer), given, backwards=False
    )
    description = "{}×{} shifts".format(*attributes["shifts"])
    description += f" in {size_of(groups)} groups" if groups else ""
    return Plan(
        "Correlation",
        attributes,
        inputs,
        Port(result, given),
        factor,
        formula.typical.activation,
        description,
        [axis.reach + 2 for axis in (y, x)],
    )


def _geometry(y: _Axis, x: _Axis) -> dict[str, Any]:
    attributes = {
        "shifts": [_number(size_of(axis.shift)) for axis in (y, x)],
        "first_shift": [y.first_shift, x.first_shift],
        "shift_step": [y.step, x.step],
    }
    for name, default, values in (
        ("kernel_shape", 1, [y.window.taps, x.window.taps]),
        ("strides", 1, [y.window.stride, x.window.stride]),
        ("dilations", 1, [y.window.dilation, x.window.dilation]),
        ("pads", 0, [y.window.before, x.window.before, y.window.after, x.window.after]),
    ):
        if set(values) != {default}:
            attributes[name] = values
    return attributes
