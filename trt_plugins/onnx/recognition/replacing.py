"""Puts a plan's nodes in a region's place."""

from typing import NamedTuple

import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import Builder
from trt_plugins.onnx.recognition import plans, shape_rules, trial
from trt_plugins.onnx.recognition.layouts import Writer
from trt_plugins.onnx.recognition.operators import MEASURING, maker_of, op_of
from trt_plugins.onnx.recognition.plans import Plan
from trt_plugins.onnx.recognition.regions import Region
from trt_plugins.onnx.recognition.search import Search
from trt_plugins.onnx.recognition.sizes import Sizes


class _Edit(NamedTuple):
    """The result of the builder's last node is to stand for `old`."""

    old: ir.Value
    builder: Builder


def _needed_only_by(last: ir.Node) -> set[ir.Node]:
    dying, waiting = {last}, graphs.inputs_of(last)
    while waiting:
        node = waiting.pop().producer()
        if node is None or node in dying:
            continue
        if all(not x.is_graph_output() and set(x.consumers()) <= dying for x in node.outputs):
            dying.add(node)
            waiting += graphs.inputs_of(node)
    return dying


def _outside_measures(region: Region, result: ir.Value) -> list[ir.Node]:
    """The nodes that read a shape inside the region for later use, and would keep all of it running."""
    dying, waiting, found = _needed_only_by(maker_of(result)), list(region.products), []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if op_of(node) not in MEASURING:
            users = [user for x in node.outputs if x is not result for user in x.consumers()]
            waiting += [user for user in dict.fromkeys(users) if user not in seen]
            seen.update(users)
        elif node not in dying:
            found.append(node)
    return found


def _write_measure(node: ir.Node, plan: Plan, sizes: Sizes, builder: Builder) -> None:
    """Reads the same sizes off the plan's inputs."""
    if node.op_type != "Shape" or any(port.cropped or port.is_stretched for port in plan.inputs):
        raise shape_rules.not_understood(node)
    writer = Writer(builder)
    writer.known = [(builder.value(x), sizes.shape(x)) for x in plan.sources]
    builder.op("Identity", [writer.size(size) for size in shape_rules.measured(sizes, node)])


def carry_out(plan: Plan, region: Region, sizes: Sizes, search: Search) -> None:
    """Replaces the region. If it raises, nothing has changed."""
    result, last = plan.output.layout.value, maker_of(region.result)
    replaced = [result, *(node.outputs[0] for node in _outside_measures(region, result))]
    edits = [_Edit(old, Builder(graphs.opset(search.model))) for old in replaced]
    try:
        plans.write(plan, sizes, edits[0].builder, last.name or "")
        for old, builder in edits[1:]:
            _write_measure(maker_of(old), plan, sizes, builder)
        was_compared = trial.compare(plan, sizes, edits[0].builder.nodes)
        for old, builder in edits:
            # One of the shapes may have served only to compute another.
            if old.graph is not None:
                nodes = builder.take_nodes()
                search.replace(old, nodes, nodes[-1].outputs[0])
    finally:
        for node in (node for edit in edits for node in edit.builder.nodes):
            node.resize_inputs(0)
    line = f"the products up to {graphs.label(last)} by {plan.op}, {plan.description}: "
    line += "proved, and compared on random inputs" if was_compared else "proved"
    if plan.refuses_broadcasts:
        line += ". The node refuses inputs whose sizes do not match"
    search.report.replaced.append(line)
