"""Puts our nodes in their channels-last form, between Transposes.

With `prefer_nhwc`, ONNX Runtime's CUDA provider puts Transposes around its own layers, and then cancels
each pair that meets. Ours cancel with those, so that a whole network stays channels-last.
"""

import onnx_ir as ir

from trt_plugins import native
from trt_plugins.onnx import channel_padding, graphs, inference
from trt_plugins.onnx.report import Report

# The ranks at which the provider has channels-last layers.
_RANKS = (3, 4, 5)


def _transpose(value: ir.Value, order: list[int]) -> ir.Node:
    node = ir.node("Transpose", [value], {"perm": order})
    node.outputs[0].type = value.type
    if value.shape is not None:
        node.outputs[0].shape = ir.Shape([value.shape[axis] for axis in order])
    return node


def _move(node: ir.Node, rank: int, moved: dict[ir.Value, ir.Value]) -> None:
    """`moved` has the channels-last form of each value of this graph that has one already."""
    to_last, to_first = [0, *range(2, rank), 1], [0, rank - 1, *range(1, rank - 1)]
    op, before, operands = native.op_table()[node.op_type], [], []
    for at, value in enumerate(graphs.inputs_of(node)):
        is_map = op.input(at).follows_layout
        if is_map and value not in moved:
            before.append(_transpose(value, to_last))
            moved[value] = before[-1].outputs[0]
        operands.append(moved[value] if is_map else value)
    given = graphs.plugin_attributes(node) | {"channels_last": 1}
    twin = graphs.plugin_node(node.op_type, operands, len(node.outputs), node.name or "", **given)
    after, results = [], {}
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        new.type = old.type
        if old.shape is not None:
            new.shape = ir.Shape([old.shape[axis] for axis in to_last])
        after.append(_transpose(new, to_first))
        results[old] = after[-1].outputs[0]
        moved[results[old]] = new
    graphs.replace([node], [*before, twin, *after], results)


def to_channels_last(model: ir.Model, report: Report) -> None:
    """Changes the model in place. Nodes that are channels-last already stay as they are."""
    inference.infer_types(model)
    channel_padding.pad_correlations(model)
    for graph in list(model.graphs()):
        moved: dict[ir.Value, ir.Value] = {}
        for node in list(filter(graphs.is_ours, graph)):
            op = native.op_table()[node.op_type]
            has_form = any(spec.name == "channels_last" for spec in op.attributes)
            if not has_form or graphs.attributes_of(node).get("channels_last"):
                continue
            maps = (x for at, x in enumerate(graphs.inputs_of(node)) if op.input(at).follows_layout)
            rank = max((len(x.shape or ()) for x in maps), default=0)
            if rank in _RANKS:
                _move(node, rank, moved)
            else:
                reason = "the file does not give it one to three spatial axes"
                report.kept.append(f"{graphs.label(node)} row-major: {reason}")
        for value in moved:
            graphs.drop_if_unused(value)
    graphs.tidy(model)


def cancel_transposes(model: ir.Model) -> None:
    """Removes each pair of Transposes that undo each other."""
    for second in list(model.graph.all_nodes()):
        if second.graph is None or not graphs.is_standard(second, "Transpose"):
            continue
        first = graphs.inputs_of(second)[0].producer()
        if first is None or not graphs.is_standard(first, "Transpose"):
            continue
        orders = [graphs.attributes_of(node).get("perm") for node in (first, second)]
        if not (orders[0] and orders[1]):
            continue
        if [orders[0][axis] for axis in orders[1]] != list(range(len(orders[0]))):
            continue
        source, result = graphs.inputs_of(first)[0], second.outputs[0]
        if result.is_graph_output():
            copy = ir.node("Identity", [source])
            graphs.replace([second], [copy], {result: copy.outputs[0]})
        else:
            result.replace_all_uses_with(source)
            graphs.drop_if_unused(result)
    graphs.tidy(model)
