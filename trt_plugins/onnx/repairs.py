"""Undoes what other tools' float16 converters do to our nodes.

They take every input and output of a node that they do not know for a feature map. But our boxes,
coordinates and scores are always float32: float16 has no fractions above 1024.
"""

import onnx_ir as ir

from trt_plugins import native
from trt_plugins.onnx import graphs
from trt_plugins.onnx.report import Report

_FLOAT = ir.DataType.FLOAT


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    node.outputs[0].dtype, node.outputs[0].shape = dtype, value.shape
    return node


def _restore_input(node: ir.Node, position: int, name: str, report: Report) -> None:
    value = graphs.inputs_of(node)[position]
    maker = value.producer()
    is_cast = maker is not None and graphs.is_standard(maker, "Cast")
    dtype = graphs.attributes_of(maker)["to"] if maker and is_cast else value.dtype
    if dtype not in graphs.HALF_TYPES:
        return
    line = f"the {name} of {graphs.label(node)}, which another tool made {ir.DataType(dtype).name.lower()}"
    if maker and is_cast and graphs.inputs_of(maker)[0].dtype == _FLOAT:
        restored = graphs.inputs_of(maker)[0]
    else:
        assert node.graph is not None
        node.graph.insert_before(node, widening := _cast(value, _FLOAT))
        restored = widening.outputs[0]
        line += ". They stay rounded: to avoid that, convert the float32 file with a dtype"
    node.replace_input_with(position, restored)
    graphs.drop_if_unused(value)
    report.repaired.append(line)


def _restore_output(node: ir.Node, value: ir.Value) -> None:
    """What follows expects half precision by now, so it gets a Cast."""
    if (dtype := value.dtype) not in graphs.HALF_TYPES or node.graph is None:
        return
    rounding = _cast(value, dtype)
    rounded = rounding.outputs[0]
    value.replace_all_uses_with(rounded, replace_graph_outputs=True)
    rounding.replace_input_with(0, value)
    node.graph.insert_after(node, rounding)
    rounded.name, value.name, value.type = value.name, f"{value.name}_float", ir.TensorType(_FLOAT)


def restore_coordinates(model: ir.Model, report: Report) -> None:
    """Changes the model in place. It must come before any pass that infers types, which would refuse it."""
    for node in list(filter(graphs.is_ours, model.graph.all_nodes())):
        if (op := native.op_table().get(node.op_type)) is None:
            continue
        for at, port in enumerate(op.inputs[: len(graphs.inputs_of(node))]):
            if port.role == "coordinates":
                _restore_input(node, at, port.name, report)
        for port, value in zip(op.outputs, node.outputs, strict=False):
            if port.role == "coordinates":
                _restore_output(node, value)
    if report.repaired:
        graphs.tidy(model)
