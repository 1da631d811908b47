"""Reads a formula as a Carafe: each pixel's window of features, weighted by masks."""

import math
from typing import Any

from trt_plugins.onnx.recognition import indexing, layouts
from trt_plugins.onnx.recognition.formula import Formula, Side
from trt_plugins.onnx.recognition.indexing import SplitIndex
from trt_plugins.onnx.recognition.layouts import Layout, flat, size_of
from trt_plugins.onnx.recognition.plans import Plan, Port
from trt_plugins.onnx.recognition.polynomials import Index, separate
from trt_plugins.onnx.recognition.refusals import Unrelated, WrongSources
from trt_plugins.onnx.recognition.sizes import Sizes

_NOT_CENTRED = "its window is not an odd square of adjacent pixels around each pixel of the map"
_NOT_MASKS = "its weights are not one mask for each output pixel"


def _tap_axes(side: Side, summed: list[Index]) -> list[int]:
    """The axes along which a sum slides."""
    return [
        at
        for at, index in enumerate(side.index)
        if set(indexing.variables_of(index)) & set(summed)
        and layouts.tiling(index, side.shape[at]) is None
    ]


def resembles(formula: Formula) -> bool:
    """Whether a window slides over one source only, around pixels that the other has too."""
    masks, features = sorted(formula.sides, key=lambda side: len(_tap_axes(side, formula.summed)))
    sliding = [
        set(indexing.variables_of(features.index[at])) for at in _tap_axes(features, formula.summed)
    ]
    return not _tap_axes(masks, formula.summed) and any(
        len(x) > 1 and x <= masks.variables for x in sliding
    )


def _spatial_axis(
    features: Side, axis: int, summed: list[Index]
) -> tuple[list[Index], Index, bool]:
    """The pixel's digits, the tap's, and whether the taps run backwards."""
    index = features.index[axis]
    tap, *others = (x for x in indexing.variables_of(index) if x in summed)
    slope, rest = separate(index, tap)
    if others or slope not in (1, -1) or not isinstance(tap.size, int) or tap.size % 2 == 0:
        raise WrongSources(_NOT_CENTRED)
    pixel = layouts.tiling(rest + slope * (tap.size // 2), features.shape[axis])
    if pixel is None:
        raise WrongSources(_NOT_CENTRED)
    return pixel, tap, slope == -1


def _cell(digits: list[Index]) -> tuple[int, list[Index], list[Index]]:
    """The scale, and the digits of the row and of the column within an upsampled pixel."""
    count = size_of(digits)
    scale = math.isqrt(count) if isinstance(count, int) else 0
    if scale * scale == count:
        for at in range(len(digits) + 1):
            if size_of(digits[:at]) == scale:
                return scale, digits[:at], digits[at:]
        if len(digits) == 1:
            raise SplitIndex(digits[0], scale)
    raise WrongSources("it does not upsample rows and columns by one fixed factor")


def plan(formula: Formula, sizes: Sizes) -> Plan:
    """Raises Keep unless the formula is that of a Carafe."""
    summed, outer = formula.summed, formula.outer
    masks, features = sorted(formula.sides, key=lambda side: len(_tap_axes(side, summed)))
    spatial = {at: _spatial_axis(features, at, summed) for at in _tap_axes(features, summed)}
    taps = [tap for _, tap, _ in spatial.values()]
    if len(taps) != 2 or taps[0].size != taps[1].size or taps[0] is taps[1]:
        raise WrongSources(_NOT_CENTRED)
    if set(summed) != set(taps):
        raise WrongSources("it sums over channels as well as over a window")
    if formula.is_difference or formula.typical.divisor != 1:
        raise Unrelated
    if masks.normalised or features.normalised:
        raise WrongSources("it normalises a tensor after cutting it into windows")
    mask_axes = list(map(layouts.tiling, masks.index, masks.shape))
    feature_axes = [
        spatial[at][0] if at in spatial else layouts.tiling(index, features.shape[at])
        for at, index in enumerate(features.index)
    ]
    if None in mask_axes or None in feature_axes:
        raise WrongSources(_NOT_MASKS)
    of_masks, of_features = (flat([x or [] for x in axes]) for axes in (mask_axes, feature_axes))
    y, x = (pixel for pixel, _, _ in spatial.values())
    has_repeats = any(len(set(digits)) < len(digits) for digits in (of_masks, of_features))
    if (
        has_repeats
        or not {*y, *x, *taps} <= set(of_masks)
        or not set(outer) <= {*of_masks, *of_features}
    ):
        raise WrongSources(_NOT_MASKS)

    scale, row, column = _cell([d for d in outer if d not in of_features])
    channels = [d for d in of_features if d not in of_masks]
    shared = [d for d in of_features if d in of_masks and d not in y + x]
    groups = [d for d in shared if isinstance(d.size, int) and d not in (feature_axes[0] or [])]
    batch = [d for d in shared if d not in groups]
    flipped = [tap for _, tap, is_reversed in spatial.values() if is_reversed]

    def port(layout: Layout, axes: layouts.Axes, backwards: bool = True) -> Port:
        return Port(layouts.best_rearrangement(sizes, layout, axes, backwards), axes)

    weights = port(Layout(masks.value, of_masks), [batch, groups + taps, y + row, x + column])
    attributes: dict[str, Any] = {
        "kernel_size": taps[0].size,
        "group": size_of(groups),
        "scale": scale,
    }
    if logits := layouts.before_softmax(sizes, Layout(masks.value, of_masks), set(taps)):
        fused = port(logits, [batch, groups + taps + row + column, y, x])
        if _is_in_order(fused) or not _is_in_order(weights):
            weights, attributes["from_logits"] = fused, 1
    weights.flipped = flipped
    return Plan(
        "Carafe",
        attributes,
        [port(Layout(features.value, of_features), [batch, groups + channels, y, x]), weights],
        port(Layout(formula.result, outer), [batch, groups + channels, y + row, x + column], False),
        formula.typical.factor,
        formula.typical.activation,
        f"a {taps[0].size}×{taps[0].size} window at scale {scale}"
        + ", with its softmax" * ("from_logits" in attributes),
        [attributes["kernel_size"]] * 2,
    )


def _is_in_order(port: Port) -> bool:
    return port.layout.digits == flat(port.axes)
