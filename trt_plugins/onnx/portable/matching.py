"""CARAFE and correlation."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from trt_plugins.onnx.builder import END, Builder, Value


def carafe(
    g: Builder,
    x: Value,
    masks: Value,
    residual: Value | None = None,
    *,
    kernel_size: int,
    group: int,
    scale: int,
    from_logits: int,
) -> Value:
    """Gathers each pixel's window with channels last, then takes a batched matrix product."""
    batch, channels, height, width = x.shape
    reach = kernel_size // 2
    taps = kernel_size**2
    all_groups = batch * group
    per_group = channels // group
    pitch, pixels = width + 2 * reach, height * width
    padded = (
        x.pad([reach] * 2, [reach] * 2)
        .reshape(all_groups, per_group, (height + 2 * reach) * pitch)
        .permute(0, 2, 1)
    )
    corners = (g.range(height).reshape(height, 1) * pitch + g.range(width)).reshape(pixels, 1)
    tap_rows, tap_columns = np.divmod(np.arange(taps), kernel_size)
    offsets = g.constant(tap_rows) * pitch + g.constant(tap_columns)
    windows = padded.apply("Gather", corners + offsets, axis=1)
    if from_logits:
        weights = (
            masks.reshape(all_groups, taps, scale**2, pixels)
            .permute(0, 3, 2, 1)
            .apply("Softmax", axis=3)
        )
    else:
        weights = (
            masks.reshape(all_groups, taps, height, scale, width, scale)
            .permute(0, 2, 4, 3, 5, 1)
            .reshape(all_groups, pixels, scale**2, taps)
        )
    y = (
        (weights @ windows)
        .reshape(all_groups, height, width, scale, scale, per_group)
        .permute(0, 5, 1, 3, 2, 4)
    )
    y = y.reshape(batch, channels, height * scale, width * scale)
    return y if residual is None else y.slice([2, 3], [0, 0], residual.shape[2:]) + residual


def correlation(
    g: Builder,
    a: Value,
    b: Value,
    *,
    shifts: Sequence[int],
    first_shift: Sequence[int],
    shift_step: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    group: int,
    metric: str,
    reduction: str,
    output_scale: float = 1,
    negative_slope: float = 1,
    channel_multiple: int = 1,
) -> Value:
    """One slice of b, one product and one sum per shift; then one convolution for the window."""
    steps = shift_step or [1, 1]
    kernel = kernel_shape or [1, 1]
    strides = strides or [1, 1]
    pads = pads or [0] * 4
    first = first_shift or [-((shifts[axis] - 1) // 2) * steps[axis] for axis in (0, 1)]
    offsets = [[first[axis] + at * steps[axis] for at in range(shifts[axis])] for axis in (0, 1)]
    batch, channels = a.shape[:2]
    sizes = [a.shape[2 + axis] + (pads[axis] + pads[2 + axis]) for axis in (0, 1)]
    low, high = [min(along) for along in offsets], [max(along) for along in offsets]
    b = b.pad(
        [pads[axis] - low[axis] for axis in (0, 1)],
        [pads[2 + axis] + high[axis] for axis in (0, 1)],
    )
    a = a.pad(pads[:2], pads[2:])
    if reduction == "mean":
        # ReduceSum is faster than ReduceMean, and scaling first keeps float16 sums in range.
        share = (
            g.op("Cast", [channels // group], to=DataType.FLOAT).apply("Reciprocal").cast(a.type)
        )
        a, b = a * share, b if metric == "product" else b * share

    planes = []
    for shift in itertools.product(*offsets):
        ends = [shift[axis] - high[axis] or END for axis in (0, 1)]
        shifted = b.slice([2, 3], [shift[axis] - low[axis] for axis in (0, 1)], ends)
        terms = a * shifted if metric == "product" else (a - shifted).apply("Abs")
        grouped = terms.reshape(batch * group, channels // group, *sizes) if group > 1 else terms
        planes.append(grouped.apply("ReduceSum", [1]))
    count = group * len(planes)
    volume = g.concatenated(planes, axis=1).reshape(batch, count, *sizes)
    if math.prod(kernel) * math.prod(strides) > 1:
        weight = 1 / math.prod(kernel) if reduction == "mean" else 1
        window = g.constant(np.full((count, 1, *kernel), weight), a.type)
        volume = volume.apply(
            "Conv", window, group=count, strides=strides, dilations=dilations or [1, 1]
        )
    if output_scale != 1:
        volume = volume * output_scale
    volume = volume.leaky_relu(negative_slope)
    spare = -count % channel_multiple
    return volume.apply("Pad", [0, 0, 0, 0, 0, spare, 0, 0]) if spare else volume
