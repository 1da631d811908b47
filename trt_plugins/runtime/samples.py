"""Small nodes of every op, with inputs. Between them they suit every tuned kernel."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trt_plugins import native
from trt_plugins.onnx import graphs
from trt_plugins.runtime import inputs
from trt_plugins.runtime.runtimes import Arrays

Shape = tuple[int, ...]

_MAP, _DEEP, _ODD = (1, 4, 12, 16), (1, 32, 12, 16), (2, 35, 9, 13)
_HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}
_OVERLAPPING = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
_DOUBLING = {"strides": [2, 2], "pads": [1] * 4}
_TF32 = {"allow_tf32": 1}
_STEREO = {"shifts": [1, 24], "first_shift": [0, 0], "shift_step": [1, -1]}
_BOXES = [(2, 60, 4), (2, 60), (2, 60)]
# Each op's attributes and input shapes.
_SAMPLES: dict[str, list[tuple[dict[str, Any], list[Shape]]]] = {
    "Carafe": [
        ({"kernel_size": 3, "from_logits": 1}, [_MAP, (1, 36, 12, 16)]),
        ({"kernel_size": 5}, [_DEEP, (1, 25, 24, 32)]),
        ({"kernel_size": 3}, [_ODD, (2, 9, 18, 26)]),
        ({"kernel_size": 3, "scale": 8}, [(1, 2, 6, 8), (1, 9, 48, 64)]),
    ],
    "Correlation": [
        ({"shifts": [3, 5], "shift_step": [2, 2]}, [_MAP, _MAP]),
        ({"shifts": [9, 9], "negative_slope": 0.1}, [_DEEP, _DEEP]),
        ({"shifts": [9, 9]}, [_ODD, _ODD]),
        ({"shifts": [21, 21], "shift_step": [2, 2]}, [_DEEP, _DEEP]),
        ({"shifts": [5, 5], "kernel_shape": [3, 3], "pads": [1] * 4}, [_DEEP, _DEEP]),
        ({**_STEREO, "group": 4}, [(1, 32, 6, 48)] * 2),
        (_STEREO, [(1, 64, 6, 48)] * 2),
    ],
    "CorrLookup": [
        ({"radius": [1, 1]}, [_MAP, (1, 2, 12, 16), _MAP, (1, 4, 6, 8)]),
        ({"radius": [4, 4]}, [_DEEP, (1, 2, 12, 16), _DEEP]),
    ],
    "VolumeLookup": [({"radius": [1, 1]}, [(1, 2, 6, 8), (1, 6, 8, 6, 8), (1, 6, 8, 3, 4)])],
    "Deconv": [
        ({**_DOUBLING, "group": 4, "activation": "relu6"}, [_MAP, (4, 1, 4, 4), (4,)]),
        ({"strides": [3, 3], "group": 35}, [_ODD, (35, 1, 7, 7)]),
        ({**_DOUBLING, **_TF32}, [_DEEP, (32, 2, 4, 4), (2,)]),
        ({**_DOUBLING, **_TF32}, [(2, 64, 24, 32), (64, 64, 4, 4), (64,)]),
        ({"strides": [2, 2], **_TF32}, [(1, 64, 16, 32), (64, 32, 2, 2)]),
        (_DOUBLING, [_ODD, (35, 10, 3, 3)]),
        ({"strides": [64]}, [(1, 33, 20), (33, 1, 256)]),
    ],
    "ConvND": [
        ({"pads": [1] * 8}, [(1, 2, 4, 4, 4, 5), (3, 2, 3, 3, 3, 3)]),
        ({"pads": [1] * 8, **_TF32}, [(1, 16, 6, 6, 6, 8), (1, 16, 3, 3, 3, 3)]),
        ({"pads": [1] * 4, **_TF32}, [(2, 64, 24, 32), (64, 64, 3, 3), (64,)]),
    ],
    "RoiMaxPool": [
        ({"pooled_shape": [3, 4], "spatial_scale": 0.25, "convention": "mmcv"}, [_MAP, (6, 5)]),
        ({"pooled_shape": [7, 7]}, [_ODD, (40, 5)]),
        ({"pooled_shape": [7, 7]}, [(1, 8, 100, 120), (20, 5)]),
    ],
    "RoiPyramid": [
        (
            {"pooled_shape": [3, 4], "spatial_scales": [0.25, 0.125], "area_thresholds": [200.0]},
            [(6, 5), _MAP, (1, 4, 6, 8)],
        ),
        ({"pooled_shape": [7, 7], "spatial_scales": [0.25], "sampling_ratio": 2}, [(40, 5), _ODD]),
    ],
    "Nms": [
        ({"max_count": 50, "iou_threshold": 0.2}, _BOXES),
        ({"max_count": 50, "iou_threshold": 0.2, "method": "linear"}, _BOXES),
    ],
    "TopScores": [({"count": 50}, [(2, 3000)])],
    "CornerPool": [({"mode": "left"}, [_MAP]), ({"mode": "top"}, [_ODD])],
    "PoolND": [
        ({**_HALVING, "with_indices": 1}, [_MAP]),
        ({**_OVERLAPPING, "with_indices": 1}, [_ODD]),
        ({"kernel_shape": [12, 16], "mode": "average"}, [_DEEP]),
    ],
    "UnpoolND": [(_HALVING, [(1, 4, 6, 8)] * 2), (_OVERLAPPING, [_ODD] * 2)],
}


def sample(op: str, dtype: str = "float32") -> tuple[ir.Node, Arrays]:
    """The op's smallest sample."""
    return _node(op, *_SAMPLES[op][0], dtype)


def all_samples(op: str, dtype: str) -> list[tuple[ir.Node, Arrays]]:
    return [_node(op, attributes, shapes, dtype) for attributes, shapes in _SAMPLES[op]]


def _node(
    op: str, attributes: dict[str, Any], shapes: list[Shape], dtype: str
) -> tuple[ir.Node, Arrays]:
    ports, rng = (
        list(map(native.op_table()[op].input, range(len(shapes)))),
        np.random.default_rng(0),
    )
    names = [f"{port.name}{at}" for at, port in enumerate(ports)]
    operands = [ir.Value(name=name) for name in names]
    has_indices = op in ("Nms", "TopScores") or "with_indices" in attributes
    node = graphs.plugin_node(op, operands, 1 + has_indices, op, **attributes)
    for output, name in zip(node.outputs, ("y", "indices"), strict=False):
        output.name = name

    types = {"features": dtype, "coordinates": "float32", "indices": "int64"}
    described = [
        native.TensorType(types[port.role], shape)
        for port, shape in zip(ports, shapes, strict=True)
    ]
    result = native.Node(op, attributes).infer(described)[0]
    sizes = dict(zip(names, shapes, strict=True)) | {"y": result.shape}
    feed = {}
    for name, port, (kind, shape) in zip(names, ports, described, strict=True):
        values = (
            rng.standard_normal(shape)
            if port.role == "features"
            else inputs.meaningful(shape, node, sizes, rng)
        )
        feed[name] = values.astype(kind)
    return node, feed
