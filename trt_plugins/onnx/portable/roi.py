"""ROI pooling, as ONNX's MaxRoiPool, which has torchvision's rounding and only float32."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from trt_plugins.onnx.builder import Builder, Value

REAL = TensorProto.FLOAT


def _round_away(value: Value) -> Value:
    """ONNX's Round takes halves to even, and adding 0.5 first would itself round."""
    size = value.apply("Abs")
    whole = size.apply("Floor")
    return (whole + (size - whole >= 0.5).cast(REAL)) * value.apply("Sign")


def _box_per_bin(g: Builder, boxes: Value, bins: Sequence[int], scale: float) -> Value:
    """mmcv does not round its boxes, so each bin becomes a box of its own. An empty one lies outside."""
    count = boxes.shape[0]
    image, x1, y1, x2, y2 = (
        boxes.slice([1], [at], [at + 1]).reshape(count, 1, 1, 1) for at in range(5)
    )
    firsts, lasts = [], []
    for low, high, shape in ((x1, x2, (bins[1], 1)), (y1, y2, (bins[0], 1, 1))):
        start, position = low * scale, np.arange(shape[0]).reshape(shape)
        extent = (high + 1) * scale - start
        first = (g.constant(position, REAL) * (extent / shape[0]) + start).apply("Floor")
        last = (g.constant(position + 1, REAL) * (extent / shape[0]) + start).apply("Ceil") - 1
        filled = (0 - extent < 0) & (last >= first)
        firsts.append(g.op("Where", filled, first, -1))
        lasts.append(g.op("Where", filled, last, -1))
    fields = [field.apply("Expand", [1, *bins, 1]) for field in (image, *firsts, *lasts)]
    return g.op("Concat", *fields, axis=3).reshape(count * (bins[0] * bins[1]), 5)


def roi_max_pool(
    g: Builder,
    x: Value,
    boxes: Value,
    *,
    pooled_shape: Sequence[int],
    spatial_scale: float,
    convention: str,
) -> Value:
    features = x.cast(REAL)
    if convention == "mmcv":
        y = features.apply(
            "MaxRoiPool", _box_per_bin(g, boxes, pooled_shape, spatial_scale), pooled_shape=[1, 1]
        )
        return y.reshape(boxes.shape[0], *pooled_shape, x.shape[1]).permute(0, 3, 1, 2).cast(x.type)
    if convention == "cntk_relative":
        sizes, spatial_scale = g.op("Cast", [x.shape[3], x.shape[2]], to=REAL), 1.0
        corner, extent = (_round_away(boxes.slice([1], [at], [at + 2]) * sizes) for at in (1, 3))
        boxes = g.op("Concat", boxes.slice([1], [0], [1]), corner, corner + extent - 1, axis=1)
    return features.apply(
        "MaxRoiPool", boxes, pooled_shape=pooled_shape, spatial_scale=spatial_scale
    ).cast(x.type)
