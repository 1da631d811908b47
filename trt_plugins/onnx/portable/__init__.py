"""Each of our nodes in standard operators, right at every input size."""

from collections.abc import Callable
from typing import Any

import onnx
import onnx.version_converter

from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import Builder
from trt_plugins.onnx.portable import convolution, matching, pooling, roi
from trt_plugins.onnx.report import Report

OPSET = 18
_FORMS: dict[str, Callable[..., Any]] = {
    "Carafe": matching.carafe,
    "Correlation": matching.correlation,
    "CorrLookup": matching.corr_lookup,
    "Deconv": convolution.deconv,
    "ConvND": convolution.conv,
    "RoiMaxPool": roi.roi_max_pool,
    "CornerPool": pooling.corner_pool,
    "PoolND": pooling.pool,
    "UnpoolND": pooling.unpool,
}


def _write(builder: Builder, node: onnx.NodeProto) -> None:
    names, attributes = list(filter(None, node.input)), graphs.plugin_attributes(node)
    if unknown := [name for name in names if not builder.facts.tensor_type(name)]:
        raise PluginError(
            f"{graphs.label(node)} has no portable form: the file gives no type and rank for '{unknown[0]}'"
        )
    try:
        results = _FORMS[node.op_type](builder, *map(builder.value, names), **attributes)
    except NotImplementedError as reason:
        raise PluginError(f"{graphs.label(node)} has no portable form: {reason}") from None
    for name, result in zip(
        node.output, results if isinstance(results, list) else [results], strict=True
    ):
        builder.nodes.append(onnx.helper.make_node("Identity", [result.name], [name]))


def to_standard(model: onnx.ModelProto, report: Report) -> onnx.ModelProto:
    if not any(map(graphs.is_ours, graphs.all_nodes(model))):
        return model
    if graphs.opset(model) < OPSET:
        try:
            model = graphs.with_types(onnx.version_converter.convert_version(model, OPSET))
        except RuntimeError as error:
            raise PluginError(
                f"portable forms need opset {OPSET}, and ONNX could not upgrade this file: {error}"
            ) from None
        model.ir_version = max(model.ir_version, 8)
    facts = graphs.Facts(model)
    for graph in list(graphs.subgraphs(model.graph)):
        builder = Builder(facts)
        for node in graph.node:
            if graphs.is_ours(node):
                _write(builder, node)
                report.replaced.append(f"{graphs.label(node)} by standard operators")
            else:
                builder.nodes.append(node)
        graphs.set_nodes(graph, builder.nodes)
    graphs.update_imports(model)
    return model
