"""Resize, GridSample and Conv, where they only copy pixels."""

from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import polynomials, running, shape_rules
from trt_plugins.onnx.recognition.cases import Case
from trt_plugins.onnx.recognition.indexing import Indices
from trt_plugins.onnx.recognition.operators import attribute, pattern_weights
from trt_plugins.onnx.recognition.refusals import Keep
from trt_plugins.onnx.recognition.tables import Table

if TYPE_CHECKING:
    from trt_plugins.onnx.recognition.sizes import Sizes

# Pairs of `coordinate_transformation_mode` and `nearest_mode` that repeat each pixel.
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (transformation, rounding)
        for transformation in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}
# How far float32 rounding moves a grid's point from its pixel, as a share of the map's size.
_GRID_ROUNDING = 4 * float(np.finfo(np.float32).eps)


def repeats(sizes: "Sizes", node: ir.Node) -> list[int]:
    """How often a Resize repeats each element along each axis."""
    before, after = sizes.shape(graphs.inputs_of(node)[0]), sizes.shape(node.outputs[0])
    ratios = list(map(polynomials.exact_ratio, after, before))
    factors = [ratio for ratio in ratios if isinstance(ratio, int) and ratio > 0]
    modes = (
        attribute(node, "coordinate_transformation_mode", "half_pixel"),
        attribute(node, "nearest_mode", "round_prefer_floor"),
    )
    has_modes = graphs.opset(sizes.model) >= 11
    if attribute(node, "mode", "nearest") != "nearest" or (has_modes and modes not in _REPEATING):
        raise Keep(f"{graphs.label(node)} does not repeat each pixel")
    scales = sizes.setting(node, "scales", 2 if has_modes else 1) or []
    if len(factors) < len(ratios) or any(Fraction(x).denominator > 1 for x in scales):
        raise Keep(f"{graphs.label(node)} is not shown to scale by a whole number at every size")
    return factors


def _read_all(tables: list[Table], index: Indices, case: Case) -> list[tuple[Case, Indices]]:
    found: list[tuple[Case, Indices]] = [(case, ())]
    for table in tables:
        found = [
            (inner, (*given, x)) for outer, given in found for inner, x in table.read(index, outer)
        ]
    return found


def _grid_tables(sizes: "Sizes", node: ir.Node) -> list[Table]:
    """The row and the column of each point."""
    image, grid = graphs.inputs_of(node)
    label, extents = graphs.label(node), sizes.shape(image)[2:]
    if attribute(node, "padding_mode", "zeros") != "zeros":
        raise Keep(f"{label} repeats or reflects the border, and ours has zeros there")
    if grid not in sizes.fixed or len(extents) != 2:
        raise shape_rules.not_understood(node)
    if not all(isinstance(size, int) for size in (*extents, *sizes.shape(grid))):
        raise Keep(f"the grid of {label} is not shown to hit whole pixels at every size")
    points, tables = running.fixed_array(sizes, grid).astype(np.float64), []
    for size, along in zip(extents, (points[..., 1], points[..., 0]), strict=True):
        assert isinstance(size, int)
        reach = size - 1 if attribute(node, "align_corners") else size
        pixels = (along * reach + size - 1) / 2
        nearest = np.rint(pixels)
        with np.errstate(invalid="ignore"):
            if not (abs(pixels - nearest) <= _GRID_ROUNDING * (size + abs(nearest))).all():
                raise Keep(f"{label} samples between pixels")
        tables.append(Table(nearest))
    return tables


def grid_pixels(
    sizes: "Sizes", node: ir.Node, index: Indices, case: Case
) -> list[tuple[Case, Indices]]:
    """What a GridSample reads, which may lie outside its map."""
    tables = sizes.remember(("grid", node), lambda: _grid_tables(sizes, node))
    found = _read_all(tables, (index[0], *index[2:]), case)
    return [(inner, (*index[:2], *pixel)) for inner, pixel in found]


def _filter_tables(node: ir.Node) -> list[Table]:
    """The channel and the tap at which each filter has its 1."""
    weights = pattern_weights(node)
    assert weights is not None
    filters, channels, *taps = np.nonzero(weights)
    groups = filters // (len(weights) // attribute(node, "group", 1))
    return list(map(Table, [groups * weights.shape[1] + channels, *taps]))


def filter_pixels(
    sizes: "Sizes", node: ir.Node, index: Indices, case: Case
) -> list[tuple[Case, Indices]]:
    """What a Conv reads whose filters are a single 1 each, which may lie outside its map."""
    tables = sizes.remember(("filters", node), lambda: _filter_tables(node))
    windows = shape_rules.windows(sizes, node)
    return [
        (inner, (index[0], channel, *map(shape_rules.Window.position, windows, index[2:], taps)))
        for inner, (channel, *taps) in _read_all(tables, index[1:2], case)
    ]
