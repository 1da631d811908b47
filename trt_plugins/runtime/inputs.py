"""Inputs for a file that came without any. Boxes, coordinates and indices get meaningful values."""

import math
import zipfile
from collections.abc import Mapping

import numpy as np
import onnx

from trt_plugins import files, native
from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs
from trt_plugins.runtime import profiles
from trt_plugins.runtime.runtimes import Arrays

# Sizes for dynamic axes that the caller leaves open.
BATCH, BOXES, SPATIAL = 1, 16, 64
_MOVES_DATA = ("Cast", "Concat", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def read_inputs(model: onnx.ModelProto, path: files.PathLike) -> Arrays:
    try:
        with np.load(path) as archive:
            given = dict(archive)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise PluginError(f"cannot read {path} as a .npz file of inputs: {error}") from None
    profiles.check_names(model, given)
    return given


def special_use(name: str, facts: graphs.Facts) -> onnx.NodeProto | None:
    """The node that takes this value, rearranged at most, as its boxes, coordinates or indices."""
    for node in facts.consumers[name]:
        if graphs.is_ours(node) and node.op_type in native.op_table():
            if (
                native.op_table()[node.op_type].input(list(node.input).index(name)).role
                != "features"
            ):
                return node
        elif graphs.is_standard(node, "MaxRoiPool", "MaxUnpool") and node.input[1] == name:
            return node
        elif graphs.is_standard(node, *_MOVES_DATA) and (
            found := special_use(node.output[0], facts)
        ):
            return found
    return None


def _boxes(
    shape: tuple[int, ...],
    node: onnx.NodeProto,
    features: tuple[int, ...],
    rng: np.random.Generator,
) -> np.ndarray:
    """Boxes over 5 to 50% of each side of the image."""
    given, rows = graphs.attributes_of(node), shape[:-1]
    extents = rng.uniform(0.05, 0.5, (*rows, 2))
    corners = rng.uniform(0, 1 - extents)
    if given.get("convention") == "cntk_relative":
        fields = np.concatenate([corners, extents], -1)
    else:
        fields = (
            np.concatenate([corners, corners + extents], -1)
            * (features[:1:-1] * 2)
            / given.get("spatial_scale", 1)
        )
    return np.concatenate([rng.integers(features[0], size=(*rows, 1)), fields], -1)[
        ..., -shape[-1] :
    ]


def _indices(
    shape: tuple[int, ...], node: onnx.NodeProto, target: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """One cell of each value's own window."""
    given, axes = graphs.attributes_of(node), len(shape) - 2
    strides, pads, place = (
        given.get("strides", [1] * axes),
        given.get("pads", [0] * axes),
        np.indices(shape),
    )
    cells = [
        place[2 + at] * strides[at] - pads[at] + rng.integers(given["kernel_shape"][at], size=shape)
        for at in range(axes)
    ]
    within_plane = np.ravel_multi_index(tuple(cells), target[2:], mode="clip")
    whole = given.get("index_scope", "plane" if graphs.is_ours(node) else "tensor") == "tensor"
    return within_plane + whole * (place[0] * shape[1] + place[1]) * math.prod(target[2:])


def meaningful(
    shape: tuple[int, ...],
    node: onnx.NodeProto,
    sizes: Mapping[str, tuple[int, ...]],
    rng: np.random.Generator,
) -> np.ndarray:
    """`sizes` has the shapes of the node's first input and first output."""
    if node.op_type in ("RoiMaxPool", "MaxRoiPool") and shape[-1:] in ((4,), (5,)):
        return _boxes(shape, node, sizes[node.input[0]], rng)
    if node.op_type == "CorrLookup" and len(shape) == 4 and shape[1] <= 2:
        return np.indices(shape[2:])[::-1][: shape[1]] + 2 * rng.standard_normal(shape)
    if node.op_type in ("UnpoolND", "MaxUnpool") and len(shape) == len(sizes[node.output[0]]):
        return _indices(shape, node, sizes[node.output[0]], rng)
    return np.zeros(shape)


def input_shapes(
    model: onnx.ModelProto, shapes: Mapping[str, profiles.Shape], facts: graphs.Facts
) -> dict[str, profiles.Shape]:
    """Axes that share a name in the file share a size."""
    profiles.check_names(model, shapes)
    infos = graphs.graph_inputs(model)
    named = {
        dim.dim_param: size
        for info in infos
        for dim, size in zip(
            info.type.tensor_type.shape.dim, shapes.get(info.name, ()), strict=False
        )
    }
    result = dict(shapes)
    for info in (info for info in infos if info.name not in shapes):
        sizes, dims = list(graphs.sizes_of(info)), info.type.tensor_type.shape.dim
        boxes = len(sizes) == 2 and special_use(info.name, facts) is not None
        for axis in (axis for axis, size in enumerate(sizes) if size is None):
            usual = SPATIAL if axis else BOXES if boxes else BATCH
            sizes[axis] = (
                named.setdefault(dims[axis].dim_param, usual) if dims[axis].dim_param else usual
            )
        result[info.name] = tuple(size or 0 for size in sizes)
    return result
