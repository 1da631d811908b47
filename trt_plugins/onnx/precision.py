"""Chooses the nodes of a float32 graph that may compute in half precision.

Layers, which gain from it, always do. What lies between them follows its inputs, if it is safe to.
Everything else stays in float32, and so does whatever is computed from a float32 value.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from trt_plugins import native
from trt_plugins.onnx import graphs

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_OUR_LAYERS = (
    "Carafe",
    "Correlation",
    "CorrLookup",
    "VolumeLookup",
    "Deconv",
    "ConvND",
    "RoiMaxPool",
    "RoiPyramid",
)
# These give the same result whether their input is rounded, or their output.
_COMMUTING = (
    "Concat",
    "Flatten",
    "Identity",
    "Relu",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_MOVING = (
    *_COMMUTING, "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "Pad", "Slice",
    "SpaceToDepth", "Split", "Tile",
)  # fmt: skip
_NORMS = ("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# These neither leave the type's range nor magnify its rounding. Runtimes sum the means in float32.
_FOLLOWING = (
    *_MOVING, *_NORMS, *_ARITHMETIC, "Abs", "AveragePool", "Clip", "Elu", "Erf", "Gelu",
    "GlobalAveragePool", "GlobalMaxPool", "HardSigmoid", "HardSwish", "LeakyRelu", "Max", "MaxPool", "Min",
    "Mish", "Neg", "PRelu", "ReduceMax", "ReduceMean", "ReduceMin", "Resize", "Selu", "Sigmoid", "Sign",
    "Softmax", "Softplus", "Swish", "Tanh", "Where",
)  # fmt: skip
_SUMS = ("ReduceSum", "ReduceMean", "CumSum", "AveragePool", "GlobalAveragePool")
#: These take either type as it comes.
INDIFFERENT = ("ArgMax", "ArgMin", "Cast", "Shape", "Size")
# The positions of the inputs that share the output's type, where that is not only the first.
_EVERY_INPUT = (
    *_CONVOLUTIONS,
    *_PRODUCTS,
    *_NORMS,
    *_ARITHMETIC,
    "Clip",
    "Concat",
    "Max",
    "Min",
    "PRelu",
)
_SOME_INPUTS = {"Pad": (0, 2), "Where": (1, 2)}
# The positions of boxes, coordinates and the scores that rank them.
_PLACES = {"GridSample": (1,), "MaxRoiPool": (1,), "NonMaxSuppression": (0, 1), "RoiAlign": (1,)}

_FLOAT16_LARGEST, _FLOAT16_SMALLEST = 65504, 1e-4
# Other inputs may give larger values than the example did.
_HEADROOM = 4
# A larger constant turns features into pixels, and a much smaller one undoes a sum.
_MODERATE = 8
_FEWEST_CHANNELS = 16


def data_positions(node: ir.Node) -> list[int]:
    """The inputs that change type with the node."""
    given = [at for at, value in enumerate(node.inputs) if value is not None]
    if graphs.is_ours(node):
        return [at for at in given if native.op_table()[node.op_type].input(at).role == "features"]
    if node.op_type in _EVERY_INPUT:
        return given
    return [at for at in given if at in _SOME_INPUTS.get(node.op_type, (0,))]


def half_outputs(node: ir.Node) -> list[ir.Value]:
    """The outputs that change type with the node. Later ones are indices or statistics."""
    return list(node.outputs if node.op_type == "Split" else node.outputs[:1])


def _data(node: ir.Node) -> list[ir.Value]:
    """Without an input that only lends its shape."""
    ports = native.op_table()[node.op_type].input if graphs.is_ours(node) else None
    read = [at for at in data_positions(node) if not ports or ports(at).name != "like"]
    return [value for at in read if (value := node.inputs[at]) is not None]


def constant_behind(value: ir.Value) -> np.ndarray | None:
    """The TorchScript exporter shares equal weights through Identity nodes."""
    producer = value.producer()
    if producer is not None and graphs.is_standard(producer, "Identity"):
        return constant_behind(graphs.inputs_of(producer)[0])
    return graphs.constant(value)


def _readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that compute with the value, after any that only move it."""
    for node, position in value.uses():
        if graphs.is_standard(node, *_MOVING):
            yield from (reader for result in node.outputs for reader in _readers(result))
        else:
            yield node, position


def _builds_volume(node: ir.Node) -> bool:
    """Whether only lookups read the result. They would round it anyway, in a pass of its own."""
    readers = {reader.op_type for reader, _ in _readers(node.outputs[0])}
    return readers - {"Shape"} == {"VolumeLookup"}


def _magnitude(constant: np.ndarray) -> float:
    return float(np.abs(constant[np.isfinite(constant)]).max(initial=0))


def _divisor_after(node: ir.Node) -> float:
    """The largest number that the model divides this node's result by: infinite if it varies."""
    divisors = [1.0]
    for reader, position in _readers(node.outputs[0]):
        if not graphs.is_standard(reader, "Mul", "Div"):
            continue
        other = graphs.inputs_of(reader)[1 - position]
        constant = constant_behind(other)
        if reader.op_type == "Div" and position == 0:
            divisors.append(np.inf if constant is None else _magnitude(constant))
        elif reader.op_type == "Mul" and constant is not None and constant.size == 1:
            divisors.append(1 / (_magnitude(constant) or 1))
    return max(divisors)


class _Chooser:
    def __init__(
        self, model: ir.Model, dtype: ir.DataType, largest: Mapping[ir.Value, float]
    ) -> None:
        self._graph, self._opset = model.graph, graphs.opset(model)
        self._dtype, self._largest = dtype, largest
        self._varying = self._depending_on_inputs(model)
        self.chosen: set[ir.Node] = set()

    def _depending_on_inputs(self, model: ir.Model) -> set[ir.Value]:
        varying = set(graphs.graph_inputs(model))
        for node in self._graph:
            has_body = any(
                entry.type == ir.AttributeType.GRAPH for entry in node.attributes.values()
            )
            if has_body or (node.op_type != "Shape" and not varying.isdisjoint(node.inputs)):
                varying.update(node.outputs)
        return varying

    def _is_half(self, value: ir.Value) -> bool:
        maker = value.producer()
        return maker is not None and maker in self.chosen and value in half_outputs(maker)

    def _is_possible(self, node: ir.Node) -> bool:
        """Whether the node is float32, has a half form, and meets no value outside that form's range."""
        if graphs.is_standard(node, *_CONVOLUTIONS, *_PRODUCTS, *_FOLLOWING):
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            if f"tensor({self._dtype.name.lower()})" not in schema.outputs[0].types:
                return False
        elif not graphs.is_ours(node):
            return False
        data = _data(node)
        if {value.dtype for value in data} - {None} != {ir.DataType.FLOAT}:
            return False
        if any(graphs.is_standard(maker, "DequantizeLinear") for maker in node.predecessors()):
            return False
        if self._dtype != ir.DataType.FLOAT16:
            return True
        for value in data:
            constant = constant_behind(value)
            size = 0 if constant is None else _magnitude(constant)
            is_scalar = constant is not None and constant.size == 1
            if size > _FLOAT16_LARGEST or (is_scalar and 0 < size < _FLOAT16_SMALLEST):
                return False
        seen = [self._largest.get(value, 0) for value in [*data, *node.outputs]]
        return _HEADROOM * max(seen) <= _FLOAT16_LARGEST

    def _is_layer(self, node: ir.Node) -> bool:
        if graphs.is_ours(node):
            return node.op_type in _OUR_LAYERS
        if not graphs.is_standard(node, *_CONVOLUTIONS, *_PRODUCTS):
            return False
        if _builds_volume(node):
            return True
        weights = [value for value in _data(node)[:2] if value not in self._varying]
        # A large fixed divisor marks a plain sum. A varying one is a norm, which trained layers allow.
        if not weights or _MODERATE**2 <= _divisor_after(node) < np.inf:
            return False
        # A matrix this small is a camera or a rotation, and what it multiplies is coordinates.
        sizes = graphs.sizes_of(weights[0])
        is_geometry = bool(sizes) and all(size is not None and size <= 4 for size in sizes)
        return node.op_type in _CONVOLUTIONS or not is_geometry

    def _takes_constant(self, node: ir.Node, value: ir.Value) -> bool:
        """Gains and biases are rounded with the features. Anchors, grids and strides are not."""
        if node.op_type not in (*_ARITHMETIC, "Concat"):
            return True
        constant = constant_behind(value)
        if constant is None or node.op_type == "Concat":
            return False
        size = _magnitude(constant)
        if constant.size == 1:
            return (
                size == 0
                or 1 / _MODERATE <= size <= _MODERATE
                or (node.op_type == "Mul" and 1 / _MODERATE**2 < size < 1)
            )
        is_per_channel = constant.ndim >= 3 and constant.shape[-3] == constant.size
        follows_product = any(maker.op_type == "MatMul" for maker in node.predecessors())
        is_bias = constant.ndim == 1 and follows_product
        return (is_per_channel or is_bias) and (
            constant.size >= _FEWEST_CHANNELS or size <= _MODERATE
        )

    def _follows(self, node: ir.Node) -> bool:
        # A layer's result is a feature even where its input is fixed, as RAFT's first flow is.
        varying = [v for v in _data(node) if v in self._varying or self._is_half(v)]
        fixed = [value for value in _data(node) if value not in varying]
        if node.op_type in (*_CONVOLUTIONS, *_PRODUCTS):
            # Of two varying tensors. Weights that a softmax gave lose nothing by rounding.
            rounded = [
                v
                for v in varying
                if self._is_half(v) or getattr(v.producer(), "op_type", "") == "Softmax"
            ]
            return (
                not fixed
                and rounded == varying
                and any(map(self._is_half, varying))
                and _divisor_after(node) <= 1
            )
        if not varying or not all(map(self._is_half, varying)):
            return False
        if node.op_type == "Div" and node.inputs[1] in varying:
            return False
        if node.op_type == "Mul" and not fixed:
            is_summed = any(reader.op_type in _SUMS for reader, _ in _readers(node.outputs[0]))
            is_gate = any(
                maker.op_type in ("Sigmoid", "HardSigmoid") for maker in node.predecessors()
            )
            return is_gate or not (is_summed or varying[0] is varying[1])
        return all(self._takes_constant(node, value) for value in fixed)

    def _computing_places(self) -> set[ir.Node]:
        """The nodes between the last layers and each use of boxes or coordinates."""
        waiting = []
        for node in self._graph.all_nodes():
            if graphs.is_ours(node):
                ports = native.op_table()[node.op_type].input
                positions = [
                    at for at in range(len(node.inputs)) if ports(at).role == "coordinates"
                ]
            else:
                positions = list(_PLACES.get(node.op_type, ()))
            waiting += [node.inputs[at] for at in positions]
        found: set[ir.Node] = set()
        while waiting:
            value = waiting.pop()
            maker = None if value is None else value.producer()
            if maker is None or maker in found or maker.op_type == "Shape" or self._is_layer(maker):
                continue
            found.add(maker)
            waiting += maker.inputs
        return found

    def _is_rounded_next(self, node: ir.Node) -> bool:
        uses = [use for use in node.outputs[0].uses() if use.node.op_type != "Shape"]
        is_only_data = all(user in self.chosen and at in data_positions(user) for user, at in uses)
        return bool(uses) and is_only_data and not node.outputs[0].is_graph_output()

    def choose(self, excluded: set[ir.Node]) -> set[ir.Node]:
        excluded = excluded | self._computing_places()
        possible = [
            node for node in self._graph if node not in excluded and self._is_possible(node)
        ]
        for node in possible:
            if self._is_layer(node) or self._follows(node):
                self.chosen.add(node)
        # Rounding before a Concat spares casting its half inputs up and down again.
        for node in reversed(possible):
            is_varying = node.outputs[0] in self._varying
            if node.op_type in _COMMUTING and is_varying and self._is_rounded_next(node):
                self.chosen.add(node)
        return self.chosen


def choose(
    model: ir.Model, dtype: ir.DataType, largest: Mapping[ir.Value, float], excluded: set[ir.Node]
) -> set[ir.Node]:
    """The nodes of the main graph to run in `dtype`. `largest` has the magnitudes that were measured."""
    return _Chooser(model, dtype, largest).choose(excluded)
