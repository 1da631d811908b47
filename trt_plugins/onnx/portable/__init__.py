"""Each of our nodes in standard operators, right at every input size."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from trt_plugins import native
from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs, inference, layout, opsets
from trt_plugins.onnx.builder import Builder, Value
from trt_plugins.onnx.portable import convolution, detection, lookups, matching, pooling, roi
from trt_plugins.onnx.report import Report

OPSET = 18
_FORMS: dict[str, Callable[..., Any]] = {
    "Carafe": matching.carafe,
    "Correlation": matching.correlation,
    "CorrLookup": lookups.corr_lookup,
    "VolumeLookup": lookups.volume_lookup,
    "Deconv": convolution.deconv,
    "ConvND": convolution.conv,
    "RoiMaxPool": roi.roi_max_pool,
    "RoiPyramid": roi.roi_pyramid,
    "Nms": detection.nms,
    "TopScores": detection.top_scores,
    "CornerPool": pooling.corner_pool,
    "PoolND": pooling.pool,
    "UnpoolND": pooling.unpool,
}


def _channels_first(x: Value) -> Value:
    """One Transpose serves all the nodes that read a value."""
    if (key := ("channels first", x.raw)) not in x.graph.shared:
        sizes = graphs.sizes_of(x.raw)
        order = [0, len(sizes) - 1, *range(1, len(sizes) - 1)]
        moved = x.graph.shared[key] = x.permute(*order)
        moved.raw.dtype, moved.raw.shape = x.type, ir.Shape([sizes[axis] for axis in order])
    return x.graph.shared[key]


def _write(node: ir.Node, builder: Builder) -> list[Value]:
    """The forms are row-major, so a channels-last node gets a Transpose on each side."""
    op, given = native.op_table()[node.op_type], graphs.plugin_attributes(node)
    channels_last = given.pop("channels_last", 0)
    inputs = [
        _channels_first(x) if channels_last and op.input(at).follows_layout else x
        for at, x in enumerate(map(builder.value, graphs.inputs_of(node)))
    ]
    made = _FORMS[node.op_type](builder, *inputs, **given)
    results = made if isinstance(made, list) else [made]
    if not channels_last:
        return results
    return [y.permute(0, *range(2, len(graphs.sizes_of(node.outputs[0]))), 1) for y in results]


def _expand(node: ir.Node, builder: Builder) -> None:
    refusal, inputs = f"{graphs.label(node)} has no portable form", graphs.inputs_of(node)
    if node.op_type not in _FORMS:
        raise PluginError(f"{refusal}: it is not an op of ONNX files")
    if unknown := [value for value in inputs if not graphs.tensor_type(value)]:
        raise PluginError(f"{refusal}: the file gives no type and rank for '{unknown[0].name}'")
    try:
        made = _write(node, builder)
    except NotImplementedError as reason:
        raise PluginError(f"{refusal}: {reason}") from None
    results = {}
    for old, new in zip(node.outputs, made, strict=True):
        # An op that has nothing to do gives back its input, which cannot take the output's name.
        is_new = new.raw.producer() in builder.nodes
        if old.name:
            results[old] = (new if is_new else new.apply("Identity")).raw
    graphs.replace([node], builder.take_nodes(), results)


def to_standard(model: ir.Model, report: Report) -> None:
    """Replaces each of our nodes, in place, or raises a PluginError."""
    if not any(map(graphs.is_ours, model.graph.all_nodes())):
        return
    opsets.upgrade(model, OPSET)
    inference.infer_types(model)
    for graph in list(model.graphs()):
        builder = Builder(graphs.opset(model))
        for node in list(filter(graphs.is_ours, graph)):
            report.replaced.append(f"{graphs.label(node)} by standard operators")
            _expand(node, builder)
    layout.cancel_transposes(model)
