"""Raises a model's opset.

ONNX's converter takes a whole serialised model, and drops functions and notes on the way. So it is
given one node at a time, and only the nodes that it changes are replaced.
"""

import functools

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir as ir

from trt_plugins.errors import PluginError, first_line
from trt_plugins.onnx import functions, graphs, inference

_FIRST_WITH_BROADCASTING, _FIRST_WITH_TODAYS_SCAN, _FIRST_WITH_RESIZE_MODES = 7, 9, 11
_FIRST_WITH_ONE_AXIS_HARDMAX = 13


def upgrade(model: ir.Model, version: int) -> None:
    """Brings the model to at least this opset, in place, or raises a PluginError."""
    old = graphs.opset(model)
    if old >= version:
        return
    functions.inline(model, lambda node: _has_changed(node, old, version))
    inference.infer_types(model)
    convert = functools.cache(functools.partial(_convert, version=version))
    for node in list(model.graph.all_nodes()):
        if not _has_changed(node, old, version):
            continue
        if node.op_type == "Hardmax" and old < _FIRST_WITH_ONE_AXIS_HARDMAX <= version:
            _keep_old_hardmax(node, version)
            continue
        try:
            converted = convert(_alone(node, old).SerializeToString())
            _substitute(node, ir.serde.deserialize_graph(converted.graph), old)
        except (RuntimeError, ValueError, onnx.version_converter.ConvertError) as error:
            raise PluginError(
                f"cannot bring {graphs.label(node)} from opset {old} to {version}: {first_line(error)}"
            ) from None
    for imports in [
        model.opset_imports,
        *(item.opset_imports for item in model.functions.values()),
    ]:
        imports[""] = version
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    model.ir_version = max(model.ir_version, needed)
    graphs.tidy(model)


def _has_changed(node: ir.Node, old: int, new: int) -> bool:
    if node.domain != "" or not onnx.defs.has(node.op_type, old):
        return False
    # Later versions of these only allow more.
    if node.op_type in ("Constant", "If", "Loop"):
        return False
    if node.op_type == "Scan":
        return old < _FIRST_WITH_TODAYS_SCAN
    before, after = (onnx.defs.get_schema(node.op_type, version) for version in (old, new))
    return before.since_version != after.since_version


def _alone(node: ir.Node, version: int) -> onnx.ModelProto:
    """A model of this node, without the names and sizes that would set it apart from its like."""

    def described(name: str, value: ir.Value) -> onnx.ValueInfoProto:
        shape = value.shape
        if shape is not None and version >= _FIRST_WITH_BROADCASTING:
            shape = ir.Shape([None] * len(shape))
        return ir.serde.serialize_value(ir.Value(name=name, type=value.type, shape=shape))

    inputs = {f"input{at}": value for at, value in enumerate(node.inputs)}
    outputs = {f"output{at}": value for at, value in enumerate(node.outputs)}
    copy = onnx.helper.make_node(
        node.op_type,
        [name if value else "" for name, value in inputs.items()],
        [name if value.name else "" for name, value in outputs.items()],
    )
    copy.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    graph = onnx.helper.make_graph(
        [copy],
        "alone",
        [described(name, value) for name, value in inputs.items() if value],
        [described(name, value) for name, value in outputs.items() if value.name],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", version)])


def _convert(model: bytes, version: int) -> onnx.ModelProto:
    return onnx.version_converter.convert_version(onnx.load_model_from_string(model), version)


def _substitute(node: ir.Node, converted: ir.Graph, old: int) -> None:
    """Moves the converted nodes into the model, in place of `node`."""
    new_nodes = list(converted)
    if len(new_nodes) == 1 and not converted.initializers:
        same_attributes = graphs.attributes_of(new_nodes[0]).keys() == node.attributes.keys()
        if same_attributes and new_nodes[0].op_type == node.op_type:
            return
    operands = {value: node.inputs[_position(value)] for value in converted.inputs}
    for value in converted.initializers.values():
        new_nodes.insert(0, ir.node("Constant", [], {"value": value.const_value}))
        operands[value] = new_nodes[0].outputs[0]
    results = {node.outputs[_position(value)]: value for value in converted.outputs}
    converted.outputs.clear()
    converted.remove(list(converted))
    for new in new_nodes:
        for at, operand in enumerate(new.inputs):
            if operand in operands:
                new.replace_input_with(at, operands[operand])
        for value in new.outputs:
            value.shape = None
        if new.op_type == "Resize" and old < _FIRST_WITH_RESIZE_MODES:
            _keep_old_resizing(new, only_enlarges=node.op_type == "Upsample")
    new_nodes[-1].name = node.name
    graphs.replace([node], new_nodes, results)


def _position(value: ir.Value) -> int:
    return int(graphs.name_of(value).removeprefix("input").removeprefix("output"))


def _keep_old_resizing(node: ir.Node, only_enlarges: bool) -> None:
    """Before opset 11, ONNX Runtime rounded down when enlarging and up when shrinking."""
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    if graphs.attributes_of(node).get("mode", "nearest") != "nearest":
        return
    scales = np.ones(1) if only_enlarges else graphs.constant(node.inputs[2])
    if scales is None or scales.min() < 1 < scales.max():
        raise ValueError(
            "no later Resize rounds as it does, unless it only enlarges or only shrinks"
        )
    node.attributes.add(ir.AttrString("nearest_mode", "ceil" if scales.min() < 1 else "floor"))


def _keep_old_hardmax(node: ir.Node, version: int) -> None:
    """Before opset 13 it searched all axes from `axis` on. ONNX 1.23's converter overlooks that."""
    (x,), axis = graphs.inputs_of(node), graphs.attributes_of(node).get("axis", 1)
    shape, rows = ir.node("Shape", [x]), ir.node("Flatten", [x], {"axis": axis})
    marked = ir.node("Hardmax", rows.outputs)
    keeps_empty_axes = {"allowzero": 1} if version > _FIRST_WITH_ONE_AXIS_HARDMAX else {}
    result = ir.node("Reshape", [*marked.outputs, *shape.outputs], keeps_empty_axes, name=node.name)
    graphs.replace([node], [shape, rows, marked, result], {node.outputs[0]: result.outputs[0]})
