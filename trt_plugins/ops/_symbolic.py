"""Teaches both of PyTorch's ONNX exporters to write an op as one node.

Both are reached through their internals. If those change, only exporting may fail.
"""

import functools
import importlib.util
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trt_plugins import native
from trt_plugins.errors import PluginError, first_line

Split = Callable[[Sequence[Any]], tuple[list[Any], dict[str, Any]]]
# From a node's attributes to the standard operator and attributes that mean the same, if any do.
StandardNode = Callable[[dict[str, Any]], tuple[str, dict[str, Any]] | None]
# From a call's attributes to the domain, operator and attributes to write.
NodeFor = Callable[[dict[str, Any]], tuple[str, str, dict[str, Any]]]

_LEGACY_CODES = {"int": "i", "ints": "is", "float": "f", "floats": "fs", "string": "s"}
_OLDEST_OPSET = 9
# Why an exporter could not be taught, by the value of `dynamo` that selects it.
_failures: dict[bool, str] = {}


def register(name: str, op: native.Op, split: Split, standard_node: StandardNode | None) -> None:
    node_for = functools.partial(_node_for, op, standard_node)
    for dynamo, teach in ((False, _teach_torchscript_exporter), (True, _teach_default_exporter)):
        try:
            teach(name, op, split, node_for)
        except Exception as error:
            _failures[dynamo] = f"{type(error).__name__}: {first_line(error)}"


def require_exporter(dynamo: bool) -> None:
    """Raises unless that exporter knows our ops."""
    if dynamo in _failures:
        raise PluginError(
            f"trt_plugins could not add its ops to the exporter of PyTorch {torch.__version__} "
            f"({_failures[dynamo]}). Try dynamo={not dynamo}, or a newer trt_plugins."
        )


def _node_for(
    op: native.Op, standard_node: StandardNode | None, attributes: dict[str, Any]
) -> tuple[str, str, dict[str, Any]]:
    if standard := standard_node and standard_node(attributes):
        return "", *standard
    written = {key: value for key, value in attributes.items() if value != ()}
    return native.DOMAIN, op.name, written | native.NODE_IDENTITY


def _teach_torchscript_exporter(name: str, op: native.Op, split: Split, node_for: NodeFor) -> None:
    def legacy(g: Any, *arguments: Any) -> Any:
        inputs, attributes = split(_legacy_arguments(op, arguments, split))
        domain, op_type, written = node_for(attributes)
        suffixed = {f"{key}_{_legacy_suffix(value)}": value for key, value in written.items()}
        traced = list(g.original_node.outputs())
        result = g.op(f"{domain or 'onnx'}::{op_type}", *inputs, outputs=len(traced), **suffixed)
        if domain:
            _set_types(
                native.Node(op.name, attributes),
                inputs,
                result if len(traced) > 1 else [result],
                traced,
            )
        return result

    torch.onnx.register_custom_op_symbolic(f"{native.DOMAIN}::{name}", legacy, _OLDEST_OPSET)


def _teach_default_exporter(name: str, op: native.Op, split: Split, node_for: NodeFor) -> None:
    if not importlib.util.find_spec("onnxscript"):
        return
    from onnxscript import evaluator, ir, values
    from onnxscript.function_libs.torch_lib.registration import default_registry

    class Lowering(values.TracedOnnxFunction):
        # The base class would parse the function's source for these, and warn of its *arguments.
        function_ir: Any = types.SimpleNamespace(domain=native.DOMAIN, name=name)

    current_recorder: Any = evaluator.default

    # onnxscript reads annotations as ONNX types.
    def lower(*arguments):  # type: ignore[no-untyped-def]
        inputs, attributes = split(arguments)
        domain, op_type, written = node_for(attributes)
        outputs = len(getattr(getattr(torch.ops, native.DOMAIN), name).default._schema.returns)
        node = ir.node(
            op_type,
            inputs,
            written,
            domain=domain,
            num_outputs=outputs,
            version=1 if domain else None,
        )
        current_recorder().nodes.append(node)
        return node.outputs[0] if outputs == 1 else tuple(node.outputs)

    # No public registry reaches a bare torch.onnx.export, so this is the one that `torch_op` fills.
    default_registry.register(
        Lowering(values.Opset(native.DOMAIN, 1), lower), f"{native.DOMAIN}::{name}"
    )


def _legacy_arguments(op: native.Op, arguments: Sequence[Any], split: Split) -> list[Any]:
    """The legacy exporter passes every argument as a graph value, constants and lists included."""
    from torch.onnx import symbolic_helper

    *inputs, last = arguments[: len(op.inputs)]
    if op.inputs[-1].presence == "variadic":
        last = symbolic_helper._unpack_list(last)
    elif symbolic_helper._is_none(last):
        last = None
    kinds = {spec.name: spec.kind for spec in op.attributes}
    values = arguments[len(op.inputs) :]
    names = split([*inputs, last, *values])[1]
    codes: list[Any] = [_LEGACY_CODES[kinds[name]] for name in names]
    return [*inputs, last, *map(symbolic_helper._parse_arg, values, codes)]


def _legacy_suffix(value: Any) -> str:
    value = value[0] if isinstance(value, tuple) else value
    return "s" if isinstance(value, str) else "f" if isinstance(value, float) else "i"


def _set_types(
    node: native.Node, inputs: list[Any], outputs: Sequence[Any], traced: list[Any]
) -> None:
    """Gives each output its type and rank, and the sizes that no dynamic input size affects."""
    shapes = [[None] * value.type().dim() for value in traced]
    if all(
        isinstance(x.type(), torch.TensorType) and x.type().varyingSizes() is not None
        for x in inputs
    ):
        op = native.op_table()[node.op]
        described = [
            native.TensorType(
                "int64" if op.input(at).role == "indices" else "float32",
                tuple(x.type().varyingSizes()),
            )
            for at, x in enumerate(inputs)
        ]
        shapes = [list(shape) for _, shape in node.infer(described)]
    for output, value, shape in zip(outputs, traced, shapes, strict=True):
        output.setType(value.type().with_sizes(shape))
