"""Inputs for a file that came without any. Boxes, coordinates and indices get meaningful values."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from trt_plugins import files, native
from trt_plugins.errors import PluginError, first_line
from trt_plugins.onnx import graphs
from trt_plugins.runtime import profiles
from trt_plugins.runtime.engine import native_array
from trt_plugins.runtime.runtimes import Arrays

# Sizes for dynamic axes that the caller leaves open.
BATCH, BOXES, SPATIAL = 1, 16, 64
_TAKES_ROIS = ("RoiMaxPool", "RoiPyramid", "MaxRoiPool")
_MOVES_DATA = ("Cast", "Concat", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def read_inputs(model: ir.Model, path: files.PathLike) -> Arrays:
    """The arrays of a .npz file, checked against the model's names and types."""
    try:
        with np.load(path) as archive:
            given = {name: native_array(archive[name]) for name in archive}
    except Exception as error:  # A damaged archive raises whatever its decoders do.
        raise PluginError(
            f"cannot read {path} as a .npz file of inputs: {first_line(error)}"
        ) from None
    profiles.check_names(model, given)
    for value in graphs.graph_inputs(model):
        array, dtype = given.get(graphs.name_of(value)), numpy_type(value)
        if array is not None and array.dtype != dtype and dtype.kind != "O":
            raise PluginError(f"input '{value.name}' in {path} is {array.dtype}, expected {dtype}")
    return given


def numpy_type(value: ir.Value) -> np.dtype:
    if not isinstance(value.type, ir.TensorType):
        raise PluginError(f"input '{value.name}' is not a tensor")
    return value.type.dtype.numpy()


def special_use(value: ir.Value) -> ir.Node | None:
    """The node that takes this value, rearranged at most, as its boxes, coordinates or indices."""
    for node, position in value.uses():
        if node.graph is not value.graph:
            continue
        if graphs.is_ours(node) and node.op_type in native.op_table():
            if native.op_table()[node.op_type].input(position).role != "features":
                return node
        elif graphs.is_standard(node, "MaxRoiPool", "MaxUnpool") and position == 1:
            return node
        elif graphs.is_standard(node, *_MOVES_DATA) and (found := special_use(node.outputs[0])):
            return found
    return None


def first_names(node: ir.Node) -> tuple[str, str]:
    """The names of the node's first input, after any boxes, and of its first output."""
    first = graphs.inputs_of(node)[node.op_type == "RoiPyramid"]
    return graphs.name_of(first), graphs.name_of(node.outputs[0])


def _boxes(
    shape: tuple[int, ...],
    node: ir.Node,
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
            / given.get("spatial_scale", given.get("spatial_scales", [1])[0])
        )
    images = rng.integers(features[0], size=(*rows, 1))
    return np.concatenate([images, fields], -1)[..., -shape[-1] :]


def _indices(
    shape: tuple[int, ...], node: ir.Node, target: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """One cell of each value's own window."""
    given, axes = graphs.attributes_of(node), len(shape) - 2
    strides = given.get("strides", [1] * axes)
    pads = given.get("pads", [0] * axes)
    place = np.indices(shape)
    cells = [
        place[2 + at] * strides[at] - pads[at] + rng.integers(given["kernel_shape"][at], size=shape)
        for at in range(axes)
    ]
    within_plane = np.ravel_multi_index(tuple(cells), target[2:], mode="clip")
    whole = given.get("index_scope", "plane" if graphs.is_ours(node) else "tensor") == "tensor"
    return within_plane + whole * (place[0] * shape[1] + place[1]) * math.prod(target[2:])


def meaningful(
    shape: tuple[int, ...],
    node: ir.Node,
    sizes: Mapping[str, tuple[int, ...]],
    rng: np.random.Generator,
) -> np.ndarray:
    """`sizes` has the shapes of the node's first input and first output."""
    features, result = (sizes[name] for name in first_names(node))
    if 0 in (*shape, *features):
        return np.zeros(shape)
    if not graphs.attributes_of(node).get("channels_last"):
        return _row_major(shape, node, features, result, rng)
    features, result = _channels_first(features), _channels_first(result)
    if node.op_type in _TAKES_ROIS or len(shape) < 3:
        return _row_major(shape, node, features, result, rng)
    values = _row_major(_channels_first(shape), node, features, result, rng)
    return np.ascontiguousarray(np.moveaxis(values, 1, -1))


def _channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], shape[-1], *shape[1:-1])


def _row_major(
    shape: tuple[int, ...],
    node: ir.Node,
    features: tuple[int, ...],
    result: tuple[int, ...],
    rng: np.random.Generator,
) -> np.ndarray:
    if node.op_type in _TAKES_ROIS and shape[-1:] in ((4,), (5,)):
        return _boxes(shape, node, features, rng)
    if node.op_type == "Nms" and len(shape) == 3 and shape[-1] == 4:
        return _boxes(shape, node, (1, 1, SPATIAL, SPATIAL), rng)
    if node.op_type in ("Nms", "TopScores"):
        # As scores these are distinct, and as groups they are 0, 1 or 2.
        return rng.uniform(0, 3, shape)
    if node.op_type in ("CorrLookup", "VolumeLookup") and len(shape) == 4 and shape[1] <= 2:
        return np.indices(shape[2:])[::-1][: shape[1]] + 2 * rng.standard_normal(shape)
    if node.op_type in ("UnpoolND", "MaxUnpool") and len(shape) == len(result):
        return _indices(shape, node, result, rng)
    return np.zeros(shape)


def input_shapes(
    model: ir.Model, shapes: Mapping[str, profiles.Shape]
) -> dict[str, profiles.Shape]:
    """A shape for every input. Axes that share a name in the file share a size."""
    profiles.check_shapes(model, shapes)
    values = {graphs.name_of(value): value for value in graphs.graph_inputs(model)}
    named = {
        axis.value: size
        for name, shape in shapes.items()
        for axis, size in zip(values[name].shape or (), shape, strict=False)
        if isinstance(axis, ir.SymbolicDim)
    }
    result = dict(shapes)
    for name, value in values.items():
        if name in shapes:
            continue
        sizes, boxes = [], len(value.shape or ()) == 2 and special_use(value) is not None
        for at, axis in enumerate(value.shape or ()):
            usual = SPATIAL if at else BOXES if boxes else BATCH
            if isinstance(axis, int):
                sizes.append(axis if axis >= 0 else usual)
            else:
                sizes.append(named.setdefault(axis.value, usual) if axis.value else usual)
        result[name] = tuple(sizes)
    return result
