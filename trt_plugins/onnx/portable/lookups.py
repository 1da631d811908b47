"""The two lookups. Both sample stored volumes, in float32."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from trt_plugins.onnx.builder import Builder, Size, Value

_REAL = DataType.FLOAT


def _is_along_x(coords: Value) -> bool:
    """Whether each pixel has one coordinate, as in stereo. If the file does not say, it has two."""
    return isinstance(coords.shape[1], int) and coords.shape[1] == 1


def _sample(
    g: Builder,
    coords: Value,
    volumes: Sequence[tuple[Value, Size, Size]],
    channels: Size,
    radius: Sequence[int],
) -> Value:
    """Each volume is `[pixels, channels, rows, columns]`, and comes with its rows and columns."""
    batch, _, height, width = coords.shape
    # With the number written out, a run on the other kind of coordinates fails here.
    axes = 1 if _is_along_x(coords) else 2
    centres = coords.permute(0, 2, 3, 1).reshape(batch * height * width, 1, 1, axes)
    if axes == 1:
        # y is 0. A product with [1, 0] would give that too, but TensorRT-RTX 1.7 fails to build it.
        centres = centres.apply("Pad", [0, 0, 0, 0, 0, 0, 0, 1])
    steps = np.stack(
        np.meshgrid(*(np.arange(-reach, reach + 1) for reach in radius[::-1]), indexing="ij"), -1
    )
    planes = []
    for at, (volume, rows, columns) in enumerate(volumes):
        doubled = centres * 2 ** (1 - at) + g.constant(2 * steps + 1, _REAL)
        sampled = volume.apply("GridSample", doubled / g.op("Cast", [columns, rows], to=_REAL) - 1)
        planes.append(sampled.reshape(batch, height, width, channels * (steps.size // 2)))
    return g.op("Concat", *planes, axis=3).permute(0, 3, 1, 2)


def corr_lookup(
    g: Builder, fmap1: Value, coords: Value, *levels: Value, radius: Sequence[int]
) -> Value:
    """Builds the all-pairs volume, which the lookups of one pyramid share."""
    batch, channels, height, width = fmap1.shape
    along_x, volumes = _is_along_x(coords), []
    for level in levels:
        rows, columns = 1 if along_x else level.shape[2], level.shape[3]
        key = fmap1.raw, level.raw, along_x
        if key not in g.shared:
            norm = g.op("Cast", [channels], to=_REAL).apply("Sqrt")
            left, right = (fmap1.cast(_REAL) / norm).permute(0, 2, 3, 1), level.cast(_REAL)
            if along_x:
                right = right.permute(0, 2, 1, 3)
            else:
                left = left.reshape(batch, height * width, channels)
                right = right.reshape(batch, channels, rows * columns)
            g.shared[key] = (left @ right).reshape(batch * height * width, 1, rows, columns)
        volumes.append((g.shared[key], rows, columns))
    return _sample(g, coords, volumes, 1, radius).cast(fmap1.type)


def volume_lookup(g: Builder, coords: Value, *levels: Value, radius: Sequence[int]) -> Value:
    batch, _, height, width = coords.shape
    along_x, volumes = _is_along_x(coords), []
    channels = levels[0].shape[3] if along_x or len(levels[0].shape) == 6 else 1
    for level in levels:
        rows, columns = 1 if along_x else level.shape[-2], level.shape[-1]
        key = "planes", level.raw, along_x
        if key not in g.shared:
            pixels = batch * height * width
            g.shared[key] = level.cast(_REAL).reshape(pixels, channels, rows, columns)
        volumes.append((g.shared[key], rows, columns))
    return _sample(g, coords, volumes, channels, radius).cast(levels[0].type)
