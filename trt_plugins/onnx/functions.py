"""Inlines local functions, so that each call's nodes have their own types and attributes."""

import graphlib
from collections.abc import Callable

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from trt_plugins import native
from trt_plugins.errors import PluginError, first_line
from trt_plugins.onnx import graphs


def inline(model: ir.Model, wanted: Callable[[ir.Node], bool]) -> None:
    """Inlines each function that holds a `wanted` node, itself or through another function.

    A function in our own domain stays, since the runtimes take our op in its place.
    """
    calls = {
        key: {node.op_identifier() for node in function.all_nodes()} & model.functions.keys()
        for key, function in model.functions.items()
    }
    chosen: set[ir.OperatorIdentifier] = set()
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            function = model.functions[key]
            holds = calls[key] & chosen or any(map(wanted, function.all_nodes()))
            if holds and function.domain != native.DOMAIN:
                chosen.add(key)
        if not chosen:
            return
        for key in chosen:
            _share_opsets(model.functions[key], model)
            _separate_outputs(model.functions[key])
        for node in graphs.every_node(model):
            if node.op_identifier() in chosen:
                _name_every_output(node, model.functions[node.op_identifier()])
        InlinePass(lambda function: function.identifier() in chosen)(model)
    except (ValueError, ir.passes.PassError) as error:
        raise PluginError(f"cannot inline the local functions: {first_line(error)}") from None
    for key in chosen:
        model.functions.pop(key, None)
    graphs.tidy(model)


def _share_opsets(function: ir.Function, model: ir.Model) -> None:
    """A function may import other versions than its model, if its nodes mean the same in both."""
    for node in function.all_nodes():
        versions = [owner.opset_imports.get(node.domain) for owner in (function, model)]
        meanings = {
            onnx.defs.get_schema(node.op_type, version, node.domain).since_version
            for version in versions
            if version and onnx.defs.has(node.op_type, version, node.domain)
        }
        if len(meanings) > 1:
            raise ValueError(
                f"{function.name} uses {node.op_type} of opset {versions[0]}, in a model of opset {versions[1]}"
            )
    for domain, version in function.opset_imports.items():
        function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)


def _separate_outputs(function: ir.Function) -> None:
    """The inliner renames what a function returns, so that must be a value of its own."""
    for at, value in enumerate(function.outputs):
        if value.producer() is None or value in function.outputs[:at]:
            function.append(copy := ir.node("Identity", [value]))
            function.outputs[at] = copy.outputs[0]


def _name_every_output(call: ir.Node, function: ir.Function) -> None:
    """A call may leave out outputs that the function's own nodes still need."""
    call.resize_outputs(max(len(call.outputs), len(function.outputs)))
    for value in call.outputs:
        value.name = value.name or "unused"
