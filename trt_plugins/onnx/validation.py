"""Finds what makes a file unusable, before any pass or runtime meets it."""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx
import onnx_ir as ir

from trt_plugins import native
from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from nested_nodes(graph.node)


def check_attribute_names(model: onnx.ModelProto) -> None:
    """Refuses an unknown attribute on one of our nodes, which a runtime would silently ignore."""
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    for node in (node for body in bodies for node in nested_nodes(body)):
        if node.domain != native.DOMAIN or node.op_type not in native.op_table():
            continue
        known = [spec.name for spec in native.op_table()[node.op_type].attributes]
        for name in (attribute.name for attribute in node.attribute):
            if name not in known and name not in native.NODE_IDENTITY:
                raise PluginError(
                    f"{node.op_type} '{node.name or ', '.join(node.output)}' has no attribute named "
                    f"'{name}': it is misspelt, or from a newer trt_plugins. This one knows {', '.join(known)}"
                )


def check_text(message: Any) -> None:
    """Raises a ValueError for a name that is not UTF-8, which protobuf hands over as bytes."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        content = getattr(message, field.name)
        is_list = hasattr(content, "extend")
        if not is_list and not message.HasField(field.name):
            continue
        for item in content if is_list else [content]:
            if field.type == field.TYPE_MESSAGE:
                check_text(item)
            elif isinstance(item, bytes):
                raise ValueError(f"the {field.name} {item[:40]!r} is not text")


def check_input_types(model: onnx.ModelProto) -> None:
    """Raises a ValueError for an input of the model that has no type."""
    for info in model.graph.input:
        kind = info.type.WhichOneof("value")
        if kind is None or (kind == "tensor_type" and not info.type.tensor_type.elem_type):
            raise ValueError(f"the input '{info.name}' has no type")


def check_structure(model: ir.Model) -> None:
    """Raises a ValueError for a value that nothing defines, or a node that ONNX does not allow."""
    for graph in graphs.every_graph(model):
        for value in [*graph.outputs, *(x for node in graph for x in graphs.inputs_of(node))]:
            if not (value.producer() or value.is_graph_input() or value.is_initializer()):
                raise ValueError(f"nothing defines the value '{value.name}'")
    for owner in (model.graph, *(function.graph for function in model.functions.values())):
        version = owner.opset_imports.get("", graphs.opset(model))
        for node in owner.all_nodes():
            if any(item.value is None and not item.is_ref() for item in node.attributes.values()):
                raise ValueError(f"{graphs.label(node)} has an attribute of no type")
            if node.domain == "" and onnx.defs.has(node.op_type, version):
                _check_against_schema(node, onnx.defs.get_schema(node.op_type, version))


def _check_against_schema(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    required = node.inputs[: schema.min_input]
    missing = any(
        value is None and port.option == port.option.Single
        for value, port in zip(required, schema.inputs, strict=False)
    )
    if (
        missing
        or not schema.min_input <= len(node.inputs) <= schema.max_input
        or not schema.min_output <= len(node.outputs) <= schema.max_output
    ):
        raise ValueError(f"{graphs.label(node)} has the wrong number of inputs or outputs")
    for name, spec in schema.attributes.items():
        given = node.attributes.get(name)
        is_wrong = given is not None and given.type != int(spec.type)  # type: ignore[call-overload]
        if is_wrong or (given is None and spec.required):
            raise ValueError(f"{graphs.label(node)} has a missing or bad attribute '{name}'")
    if node.op_type == "Constant" and not (
        len(node.attributes) == 1 and node.attributes.keys() <= schema.attributes.keys()
    ):
        raise ValueError(f"{graphs.label(node)} does not hold one value")
