"""Converters that let Torch-TensorRT put our PyTorch operators into its engines, as plugins."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trt_plugins import native
from trt_plugins.errors import PluginError
from trt_plugins.ops._operator import OP_NAMES
from trt_plugins.runtime.engine import register_plugins
from trt_plugins.runtime.plugin_creation import create_plugin

# The plugins take these inputs in one type only. Torch-TensorRT may hold int64 values as int32.
_TYPE_OF_ROLE = {"coordinates": torch.float32, "indices": torch.int64}


@dataclass
class PluginCall:
    """One call of a PyTorch operator, as a plugin layer."""

    op: native.Op
    inputs: list[Any]
    attributes: dict[str, Any]
    output_count: int


def deployed_operators() -> dict[Any, native.Op]:
    """Each PyTorch operator that has a plugin, and its op.

    An op's channels-last operator becomes the same layer as its row-major one, as it does in an
    ONNX file: TensorRT chooses the layouts inside an engine.
    """
    namespace, table = getattr(torch.ops, native.DOMAIN), native.op_table()
    return {
        getattr(namespace, name).default: table[op]
        for name, op in OP_NAMES.items()
        if table[op].deployed
    }


def plugin_call(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PluginCall:
    """Sorts the arguments of a graph's node into the plugin's inputs and attributes."""
    op, schema = deployed_operators()[operator], operator._schema
    given = dict(zip((entry.name for entry in schema.arguments), args, strict=False), **kwargs)
    inputs = []
    for port in op.inputs:
        if port.presence == "variadic":
            inputs += given.pop(port.name, [])
        elif (x := given.pop(port.name, None)) is not None:
            inputs.append(x)
    # An empty list stands for the default, and is not passed.
    attributes = {name: value for name, value in given.items() if value not in ([], ())}
    if any(spec.name == "with_indices" for spec in op.attributes):
        # A PyTorch operator has a fixed number of results, so there is one for each value of this.
        attributes["with_indices"] = len(schema.returns) - 1
    return PluginCall(op, inputs, attributes, len(schema.returns))


def has_plugin_types(node: torch.fx.Node, settings: Any = None) -> bool:
    """No plugin takes float64. Torch-TensorRT leaves such a node to PyTorch."""
    examples = [source.meta.get("val") for source in node.all_input_nodes]
    return all(getattr(x, "dtype", None) != torch.float64 for x in examples)


def _convert(
    ctx: Any, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str
) -> Any:
    import tensorrt as trt
    from torch_tensorrt.dynamo.conversion import converter_utils

    call, tensors = plugin_call(target, args, kwargs), []
    for at, x in enumerate(call.inputs):
        # Weights arrive as PyTorch's tensors, and become constant layers here.
        tensor = converter_utils.get_trt_tensor(ctx, x, f"{name}_input{at}")
        if dtype := _TYPE_OF_ROLE.get(call.op.input(at).role):
            tensor = converter_utils.cast_trt_tensor(ctx, tensor, dtype, f"{name}_cast{at}")
        tensors.append(tensor)
    plugin = create_plugin(trt, call.op.name, call.attributes, len(tensors))
    if (layer := ctx.net.add_plugin_v3(tensors, [], plugin)) is None:
        raise PluginError(f"TensorRT could not add {call.op.name} for {name}; its log says why")
    converter_utils.set_layer_name(layer, target, name)
    outputs = tuple(layer.get_output(at) for at in range(call.output_count))
    return outputs[0] if len(outputs) == 1 else outputs


@functools.cache
def register_torch_tensorrt() -> None:
    """Lets Torch-TensorRT compile our ops into its engines. Not yet run: see docs/torch-tensorrt.md.

    Without it, Torch-TensorRT splits a model at each of our ops and leaves that op to PyTorch.
    Call it before `torch_tensorrt.compile`, and before loading a program that was compiled so. It
    loads our plugins into TensorRT, and registers a converter for each op, at fixed and dynamic
    shapes. It takes no arguments and returns nothing, and a second call does nothing.

    Raises:
        ModuleNotFoundError: Torch-TensorRT is not installed.
        PluginError: It is the build for TensorRT-RTX, or TensorRT cannot load our library.
    """
    import torch_tensorrt
    from torch_tensorrt.dynamo.conversion import dynamo_tensorrt_converter

    if torch_tensorrt.ENABLED_FEATURES.tensorrt_rtx:
        raise PluginError("this Torch-TensorRT is built for TensorRT-RTX, which has no plugins")
    import tensorrt as trt

    register_plugins(trt)
    for operator in deployed_operators():
        # The plugins work out their output shapes themselves, from symbolic sizes too.
        dynamo_tensorrt_converter(
            operator, capability_validator=has_plugin_types, supports_dynamic_shapes=True
        )(_convert)
