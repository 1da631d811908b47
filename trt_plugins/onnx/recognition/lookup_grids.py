"""Proves that a GridSample reads a window of whole offsets around one centre per sample."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import polynomials, running
from trt_plugins.onnx.recognition.cases import Case
from trt_plugins.onnx.recognition.indexing import AssumeEqual, SplitIndex, variables_of
from trt_plugins.onnx.recognition.linear_forms import Column, Form, GridReader, NotLinear
from trt_plugins.onnx.recognition.operators import attribute
from trt_plugins.onnx.recognition.polynomials import Expr, Index, Number
from trt_plugins.onnx.recognition.refusals import Keep, Unrelated
from trt_plugins.onnx.recognition.sizes import Sizes

# The volume's axes that a grid's first and second coordinate search.
_AXES = X_AXIS, Y_AXIS = 3, 2
# How far rounding to float32 moves a factor, or a position as a share of the map's size.
_ROUNDING = 4 * float(np.finfo(np.float32).eps)
_MOST_SPLITS = 4
_OTHER_SIZE = "its grid is not normalised by the size of the map that it samples"
_OTHER_OFFSETS = "its offsets are not a window of steps of one pixel, in rising order"


class Coordinate(NamedTuple):
    """A centre's position along one axis, in pixels: `shift` plus the sum of weight * column."""

    weights: dict[Column, Number]
    shift: Number = 0

    def halved(self, times: int) -> "Coordinate":
        share = Fraction(1, 2**times)
        return Coordinate({x: w * share for x, w in self.weights.items()}, self.shift * share)


@dataclass
class Window:
    #: By the volume's axis, x first. An axis of one pixel, which is read only there, is left out.
    centre: dict[int, Coordinate]
    #: By axis too.
    spans: dict[int, int]
    #: Whether the y offset is the slow index of the result. In our op it is the x offset.
    is_transposed: bool
    #: Whether one centre may stand for all samples, at some sizes.
    may_broadcast: bool = False


def window_of(sizes: Sizes, node: ir.Node) -> Window:
    """Of a GridSample whose grid is `[samples, rows, columns, 2]`, with fixed rows and columns."""
    volume, grid = graphs.inputs_of(node)
    is_static = all(isinstance(size, int) for x in (volume, grid) for size in sizes.shape(x))
    window = (_measure if is_static and grid in sizes.fixed else _prove)(sizes, node)
    for axis in _AXES:
        is_unmoved = window.centre[axis] == Coordinate({}) and window.spans[axis] == 1
        if is_unmoved and sizes.shape(volume)[axis] == 1:
            del window.centre[axis]
    if not any(coordinate.weights for coordinate in window.centre.values()):
        raise Unrelated
    if any(span % 2 == 0 for span in window.spans.values()):
        if grid in sizes.fixed:
            raise Unrelated
        raise Keep("its window has an even side, and so no centre")
    return window


def _in_pixels(node: ir.Node, normalised: Form, size: Expr) -> Form:
    extent = size - 1 if attribute(node, "align_corners") else size
    return (normalised.scaled(extent) + Form(size - 1)).scaled(1, 2)


def _prove(sizes: Sizes, node: ir.Node) -> Window:
    volume, grid = graphs.inputs_of(node)
    index = tuple(map(polynomials.index, sizes.shape(grid)[:3]))
    variables = [x for at in index[1:] for x in variables_of(at)]
    for _ in range(_MOST_SPLITS):
        reader = GridReader(sizes, grid, index[0], variables)
        try:
            positions = {
                axis: [
                    (case, _in_pixels(node, form, sizes.shape(volume)[axis]))
                    for case, form in reader.read(grid, (*index, coordinate))
                ]
                for coordinate, axis in enumerate(_AXES)
            }
        except AssumeEqual:
            raise NotLinear("its grid combines sizes that are not shown to be equal") from None
        except Keep as reason:
            raise NotLinear(*reason.args) from None
        except SplitIndex as split:
            whole = split.variable
            high = polynomials.index(polynomials.quotient(whole.size, split.factor))
            low = polynomials.index(split.factor)
            index = tuple(
                polynomials.substitute(x, {whole: high * split.factor + low}) for x in index
            )
            if whole in variables:
                at = variables.index(whole)
                variables[at : at + 1] = [*variables_of(high), *variables_of(low)]
        else:
            window = _fit(positions, variables, sizes.shape(volume))
            window.may_broadcast = reader.may_broadcast
            return window
    raise NotLinear(_OTHER_OFFSETS)


def _fit(
    positions: dict[int, list[tuple[Case, Form]]], variables: list[Index], shape: Sequence[Expr]
) -> Window:
    """`variables` number the window's points, the slow one first."""
    if len(variables) > 2:
        raise NotLinear(_OTHER_OFFSETS)
    slow, fast = [*variables, None][:2]
    for along in (slow, fast), (fast, slow):
        spans, centre = {}, {}
        for axis, variable in zip(_AXES, along, strict=True):
            span = spans[axis] = 1 if variable is None else int(variable.size)  # type: ignore[arg-type]
            offset = 0 if variable is None else variable.expr - span // 2
            found = [_centre(case, form, offset, shape[axis]) for case, form in positions[axis]]
            if found and found[0] is not None and all(other == found[0] for other in found):
                centre[axis] = found[0]
        if len(centre) == len(_AXES):
            return Window(centre, spans, is_transposed=fast is not None and along[0] is fast)
    raise Keep(_OTHER_OFFSETS)


def _centre(case: Case, position: Form, offset: Expr, size: Expr) -> Coordinate | None:
    """The position without the offset, if that leaves nothing that varies within the window."""
    divisor = case.simplify(position.divisor)
    rest = case.simplify(position.constant - offset * divisor)
    for variable in {atom for atom in polynomials.atoms_of(rest) if atom.varies}:
        slope, rest = polynomials.separate(rest, variable)
        if abs(_ratio(slope, divisor)) > _ROUNDING:
            return None
    weights = {x: _ratio(case.simplify(weight), divisor) for x, weight in position.weights.items()}
    # A fixed size may have been divided by before the file was written, and the result rounded.
    slack = _ROUNDING * (size if isinstance(size, int) else 1)
    return Coordinate(
        {x: _snapped(w, _ROUNDING * abs(w)) for x, w in weights.items() if w},
        _snapped(_ratio(rest, divisor), slack),
    )


def _ratio(dividend: Expr, divisor: Expr) -> Fraction:
    """Raises Keep unless it is the same at every size."""
    monomial, coefficient = next(iter(polynomials.terms_of(divisor).items()))
    ratio = Fraction(polynomials.terms_of(dividend).get(monomial, 0)) / coefficient
    if dividend - divisor * ratio != 0:
        raise Keep(_OTHER_SIZE)
    return ratio


def _snapped(number: Fraction, slack: float) -> Fraction:
    """The coarsest binary fraction within `slack`, if there is a fairly coarse one."""
    nearby = (Fraction(round(number * 2**bits), 2**bits) for bits in range(16))
    return next((other for other in nearby if abs(other - number) <= slack), number)


def _measure(sizes: Sizes, node: ir.Node) -> Window:
    """For a grid that is one constant, as where the first lookup starts from no motion."""
    volume, grid = graphs.inputs_of(node)
    lengths = np.array([sizes.shape(volume)[axis] for axis in _AXES])
    normalised = running.fixed_array(sizes, grid).astype(np.float64)
    extent = lengths - 1 if attribute(node, "align_corners") else lengths
    points = (normalised.reshape(len(normalised), -1, 2) * extent + lengths - 1) / 2
    if not np.isfinite(points).all():
        raise Keep("its grid is not finite, as where a map is one pixel high or wide")
    slack = _ROUNDING * max(np.abs(points).max(), *lengths)
    centres = points.mean(1)
    if np.ptp(centres, axis=0).max() <= slack:
        raise Unrelated
    spans = np.rint(np.ptp(points[0], axis=0)).astype(int) + 1
    if spans.prod() != points.shape[1]:
        raise NotLinear(_OTHER_OFFSETS)
    offsets = np.array(list(itertools.product(*map(range, spans)))) - (spans - 1) / 2
    for is_transposed in (False, True):
        if np.abs(points - centres[:, None] - offsets).max() <= slack:
            centre = _constant_centre(centres, slack)
            return Window(centre, dict(zip(_AXES, spans.tolist(), strict=True)), is_transposed)
        offsets = offsets.reshape(*spans, 2).swapaxes(0, 1).reshape(-1, 2)
    raise NotLinear(_OTHER_OFFSETS)


def _constant_centre(centres: np.ndarray, slack: float) -> dict[int, Coordinate]:
    """Scaled by a power of two to be below 1, so that all levels of a pyramid have one source."""
    nearby = (np.rint(centres * 2**bits) / 2**bits for bits in range(16))
    centres = next((x for x in nearby if np.abs(x - centres).max() <= slack), centres)
    scale = Fraction(2) ** math.frexp(np.abs(centres).max())[1]
    # Adding zero turns -0.0, which has other bytes, into 0.0.
    source = (centres / float(scale) + 0.0).astype(np.float32).tobytes()
    return {
        axis: Coordinate({Column(source, 2, at): scale} if centres[:, at].any() else {})
        for at, axis in enumerate(_AXES)
    }
