"""One small node per op, with inputs, on shapes that the tuned kernels take."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trt_plugins import native
from trt_plugins.onnx import graphs
from trt_plugins.runtime import inputs
from trt_plugins.runtime.runtimes import Arrays

_MAP = (1, 4, 12, 16)
_HALVING = {"kernel_shape": [2, 2], "strides": [2, 2]}
_SAMPLES: dict[str, tuple[dict[str, Any], list[tuple[int, ...]]]] = {
    "Carafe": ({"kernel_size": 3, "from_logits": 1}, [_MAP, (1, 36, 12, 16)]),
    "Correlation": ({"shifts": [3, 5], "shift_step": [2, 2]}, [_MAP, _MAP]),
    "CorrLookup": ({"radius": [1, 1]}, [_MAP, (1, 2, 12, 16), _MAP, (1, 4, 6, 8)]),
    "VolumeLookup": ({"radius": [1, 1]}, [(1, 2, 6, 8), (1, 6, 8, 6, 8), (1, 6, 8, 3, 4)]),
    "Deconv": (
        {"strides": [2, 2], "pads": [1] * 4, "group": 4, "activation": "relu6"},
        [_MAP, (4, 1, 4, 4), (4,)],
    ),
    "ConvND": ({"pads": [1] * 8}, [(1, 2, 4, 4, 4, 5), (3, 2, 3, 3, 3, 3)]),
    "RoiMaxPool": (
        {"pooled_shape": [3, 4], "spatial_scale": 0.25, "convention": "mmcv"},
        [_MAP, (6, 5)],
    ),
    "RoiPyramid": (
        {"pooled_shape": [3, 4], "spatial_scales": [0.25, 0.125], "area_thresholds": [200.0]},
        [(6, 5), _MAP, (1, 4, 6, 8)],
    ),
    "Nms": ({"max_count": 50, "iou_threshold": 0.2}, [(2, 60, 4), (2, 60), (2, 60)]),
    "TopScores": ({"count": 50}, [(2, 3000)]),
    "CornerPool": ({"mode": "left"}, [_MAP]),
    "PoolND": ({**_HALVING, "with_indices": 1}, [_MAP]),
    "UnpoolND": (_HALVING, [(1, 4, 6, 8), (1, 4, 6, 8)]),
}


def sample(op: str, dtype: str = "float32") -> tuple[ir.Node, Arrays]:
    (attributes, shapes), rng = _SAMPLES[op], np.random.default_rng(0)
    names = [f"{native.op_table()[op].input(at).name}{at}" for at in range(len(shapes))]
    operands = [ir.Value(name=name) for name in names]
    has_indices = op in ("Nms", "TopScores") or "with_indices" in attributes
    node = graphs.plugin_node(op, operands, 1 + has_indices, op, **attributes)
    for output, name in zip(node.outputs, ("y", "indices"), strict=False):
        output.name = name
    feed, sizes = {}, dict.fromkeys(inputs.first_names(node), _MAP)
    for at, (name, shape) in enumerate(zip(names, shapes, strict=True)):
        role = native.op_table()[op].input(at).role
        values = (
            rng.standard_normal(shape)
            if role == "features"
            else inputs.meaningful(shape, node, sizes, rng)
        )
        feed[name] = values.astype(
            {"features": dtype, "coordinates": "float32", "indices": "int64"}[role]
        )
    return node, feed
