"""Turns a float32 graph into a half-precision one with the same inputs and outputs."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx import graphs, inference, precision

#: The first opset in which convolutions take bfloat16.
BFLOAT16_OPSET = 22
_FLOAT = ir.DataType.FLOAT


def _value(name: str, dtype: ir.DataType, like: ir.Value) -> ir.Value:
    shape = None if like.shape is None else like.shape.copy()
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=shape)


def _constant(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    while name in graph.initializers:
        name += "_"
    tensor = ir.tensor(array, name=name)
    value = ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(array.shape), const_value=tensor
    )
    graph.register_initializer(value)
    return value


def _hand_over(old: ir.Value, new: ir.Value) -> None:
    """`new` takes the name, and the place among the graph's outputs."""
    old.name, new.name = new.name, old.name
    graph = old.graph
    assert graph is not None
    for at in [at for at, output in enumerate(graph.outputs) if output is old]:
        graph.outputs[at] = new


def _scale_sums_afterwards(graph: ir.Graph) -> set[ir.Node]:
    """A correlation's sum may not fit float16 where its mean does. So the node gives the mean, and a
    Mul gives the sum. Returns the nodes that must stay in float32.
    """
    in_float32 = set()
    for node in [node for node in graph if graphs.is_ours(node) and node.op_type == "Correlation"]:
        given, mean = graphs.plugin_attributes(node), node.outputs[0]
        channels = [
            size for value in graphs.inputs_of(node) for size in graphs.sizes_of(value)[1:2] if size
        ]
        if given["reduction"] != "sum" or mean.dtype != _FLOAT:
            continue
        if not channels:
            in_float32.add(node)
            continue
        count = channels[0] // given["group"] * math.prod(given["kernel_shape"] or [1])
        node.attributes["reduction"] = ir.AttrString("reduction", "mean")
        total, uses = _value(f"{mean.name}_mean", _FLOAT, mean), list(mean.uses())
        factor = _constant(graph, f"{mean.name}_count", np.array(count, np.float32))
        graph.insert_after(node, product := ir.node("Mul", [mean, factor], outputs=[total]))
        for user, position in uses:
            user.replace_input_with(position, total)
        _hand_over(mean, total)
        in_float32.add(product)
    return in_float32


def _cast(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    result = _value(f"{value.name}_{dtype.name.lower()}", dtype, value)
    cast = ir.node("Cast", [value], {"to": int(dtype)}, outputs=[result])
    if producer := value.producer():
        graph.insert_after(producer, cast)
    else:
        graph.insert_before(graph[0], cast)
    return result


def _round_inputs(
    graph: ir.Graph, nodes: list[ir.Node], halves: set[ir.Value], dtype: ir.DataType
) -> None:
    rounded: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for position in precision.data_positions(node):
            value = node.inputs[position]
            if value is None or value in halves:
                continue
            if value not in rounded:
                constant = precision.constant_behind(value)
                if constant is None:
                    rounded[value] = _cast(graph, value, dtype)
                else:
                    name = f"{value.name}_{dtype.name.lower()}"
                    rounded[value] = _constant(graph, name, constant.astype(dtype.numpy()))
            node.replace_input_with(position, rounded[value])
            graphs.drop_if_unused(value)


def _widen_for_other_users(graph: ir.Graph, value: ir.Value, chosen: set[ir.Node]) -> None:
    others = [
        (user, position)
        for user, position in value.uses()
        if not (user in chosen and position in precision.data_positions(user))
        and not graphs.is_standard(user, *precision.INDIFFERENT)
    ]
    if not others and not value.is_graph_output():
        return
    widened = _cast(graph, value, _FLOAT)
    for user, position in others:
        user.replace_input_with(position, widened)
    if value.is_graph_output():
        widened.name = f"{value.name}_half"
        _hand_over(value, widened)


def to_half(
    model: ir.Model, dtype: ir.DataType, measure: Callable[[ir.Model], Mapping[ir.Value, float]]
) -> None:
    """Changes the main graph in place. Subgraphs stay in float32.

    Args:
        model: A float32 model.
        dtype: FLOAT16 or BFLOAT16.
        measure: Gives the largest magnitude of as many values as it can. One that comes near the
            limit of float16 stays in float32.
    """
    inference.infer_types(model)
    graph, has_narrow_range = model.graph, dtype == ir.DataType.FLOAT16
    in_float32 = _scale_sums_afterwards(graph) if has_narrow_range else set()
    graphs.tidy(model)
    largest = measure(model) if has_narrow_range else {}
    chosen = precision.choose(model, dtype, largest, in_float32)
    nodes = [node for node in graph if node in chosen]
    halves = [value for node in nodes for value in precision.half_outputs(node)]
    for value in halves:
        value.type = ir.TensorType(dtype)
    _round_inputs(graph, nodes, set(halves), dtype)
    for value in halves:
        _widen_for_other_users(graph, value, chosen)
    graphs.tidy(model)
