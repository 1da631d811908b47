"""Walking an ONNX model, and what is known of its values."""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper

from trt_plugins import native

TYPE_NAMES = {code: name for name, code in native.TYPE_CODES.items()}


def subgraphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Every graph nested in this one, innermost first, then the graph itself."""
    for node in graph.node:
        for attribute in node.attribute:
            for nested in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from subgraphs(nested)
    yield graph


def all_nodes(model: ModelProto) -> list[NodeProto]:
    return [node for graph in subgraphs(model.graph) for node in graph.node]


def is_ours(node: NodeProto) -> bool:
    return node.domain == native.DOMAIN


def is_standard(node: NodeProto, *op_types: str) -> bool:
    return node.domain in ("", "ai.onnx") and node.op_type in op_types


def label(node: NodeProto) -> str:
    return f"{node.op_type} '{node.name or node.output[0]}'"


def opset(model: ModelProto) -> int:
    return next(
        (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0
    )


def set_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Also drops the types of values that no longer exist."""
    del graph.node[:]
    graph.node.extend(nodes)
    names = {name for node in nodes for name in node.output} | {
        tensor.name for tensor in graph.initializer
    }
    kept = [info for info in graph.value_info if info.name in names]
    del graph.value_info[:]
    graph.value_info.extend(kept)


def update_imports(model: ModelProto) -> None:
    """Lists our domain and mmcv's exactly when a node uses them."""
    used = {node.domain for node in all_nodes(model)}
    kept = [
        entry
        for entry in model.opset_import
        if entry.domain in used or entry.domain not in (native.DOMAIN, "mmcv")
    ]
    if native.DOMAIN in used - {entry.domain for entry in kept}:
        kept.append(helper.make_opsetid(native.DOMAIN, 1))
    del model.opset_import[:]
    model.opset_import.extend(kept)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in values.items()
    }


def plugin_attributes(node: NodeProto) -> dict[str, Any]:
    """Checked by the library, with defaults filled in."""
    given = attributes_of(node)
    native.Node(node.op_type, given)
    return {
        spec.name: given.get(spec.name, spec.default)
        for spec in native.op_table()[node.op_type].attributes
    }


def plugin_node(
    op: str, inputs: list[str], outputs: list[str], name: str = "", **attributes: Any
) -> NodeProto:
    written = {key: value for key, value in attributes.items() if value not in ((), [])}
    native.Node(op, written)
    return helper.make_node(
        op, inputs, outputs, name, domain=native.DOMAIN, **written, **native.NODE_IDENTITY
    )


def single_node_model(node: NodeProto, inputs: dict[str, native.TensorType]) -> ModelProto:
    outputs = native.Node(node.op_type, attributes_of(node)).infer(
        [inputs[name] for name in node.input if name]
    )
    graph = helper.make_graph(
        [node],
        node.op_type,
        [value_info(*entry) for entry in inputs.items()],
        list(map(value_info, node.output, outputs)),
    )
    return helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", 18), helper.make_opsetid(native.DOMAIN, 1)],
        ir_version=9,
    )


def value_info(name: str, tensor: native.TensorType) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, native.TYPE_CODES[tensor.dtype], tensor.shape)


def sizes_of(info: onnx.ValueInfoProto) -> tuple[int | None, ...]:
    dims = info.type.tensor_type.shape.dim
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims
    )


def graph_inputs(model: ModelProto) -> list[onnx.ValueInfoProto]:
    """Old files list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [info for info in model.graph.input if info.name not in weights]


class Facts:
    """Types, constants and uses of every value, across all of a model's graphs."""

    def __init__(self, model: ModelProto) -> None:
        self.opset = opset(model)
        self.types: dict[str, int] = {}
        self.shapes: dict[str, tuple[int | None, ...]] = {}
        self.producers: dict[str, NodeProto] = {}
        self.consumers: dict[str, list[NodeProto]] = collections.defaultdict(list)
        self.results: set[str] = set()
        self._constants: dict[str, onnx.TensorProto] = {}
        for graph in subgraphs(model.graph):
            self.results |= {info.name for info in graph.output}
            self._constants |= {tensor.name: tensor for tensor in graph.initializer}
            for info in [*graph.input, *graph.output, *graph.value_info]:
                if info.type.tensor_type.elem_type:
                    self.types[info.name] = info.type.tensor_type.elem_type
                if info.type.tensor_type.HasField("shape"):
                    self.shapes[info.name] = sizes_of(info)
            for node in graph.node:
                self.producers |= dict.fromkeys(node.output, node)
                for name in node.input:
                    self.consumers[name].append(node)
                if is_standard(node, "Constant") and node.attribute[0].name == "value":
                    self._constants[node.output[0]] = node.attribute[0].t
        for name, tensor in self._constants.items():
            self.types[name], self.shapes[name] = tensor.data_type, tuple(tensor.dims)

    def is_used(self, name: str) -> bool:
        return bool(name) and (name in self.results or bool(self.consumers[name]))

    def constant(self, name: str) -> np.ndarray | None:
        return (
            onnx.numpy_helper.to_array(self._constants[name]) if name in self._constants else None
        )

    def tensor_type(self, name: str) -> native.TensorType | None:
        known = name in self.shapes and self.types.get(name) in TYPE_NAMES
        return native.TensorType(TYPE_NAMES[self.types[name]], self.shapes[name]) if known else None


def with_types(model: ModelProto) -> ModelProto:
    """ONNX's shape inference stops at each of our nodes, so it alternates with our own rules."""
    while True:
        if sum(len(tensor.raw_data) for tensor in model.graph.initializer) < 2**30:
            model = onnx.shape_inference.infer_shapes(model)
        facts, learned = Facts(model), False
        for graph in subgraphs(model.graph):
            for node in filter(is_ours, graph.node):
                learned |= _annotate(graph, node, facts)
        if not learned:
            return model


def _annotate(graph: GraphProto, node: NodeProto, facts: Facts) -> bool:
    inputs = [facts.tensor_type(name) for name in node.input if name]
    if all(map(facts.tensor_type, node.output)) or not all(inputs):
        return False
    outputs = native.Node(node.op_type, attributes_of(node)).infer(
        [tensor for tensor in inputs if tensor]
    )
    for name, tensor in zip(node.output, outputs, strict=True):
        listed = [info for info in [*graph.output, *graph.value_info] if info.name == name]
        for info in listed or [graph.value_info.add()]:
            info.CopyFrom(value_info(name, tensor))
    return True
