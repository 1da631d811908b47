"""Creates one of our TensorRT plugins for a network that is built without the ONNX parser."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trt_plugins import native
from trt_plugins.errors import PluginError


def create_plugin(trt: Any, op: str, attributes: Mapping[str, Any], input_count: int) -> Any:
    """Gives the `IPluginV3` that the parser would create for this node.

    Args:
        trt: The `tensorrt` module. `register_plugins` must have been called with it.
        op: The op's name, as in "Carafe".
        attributes: Those that are left out take their defaults.
        input_count: With the attributes, this decides which version of the plugin is needed.

    Returns:
        A plugin to pass to `add_plugin_v3`, with no shape inputs.
    """
    version = native.Node(op, attributes).identity(input_count)["plugin_version"]
    creator = trt.get_plugin_registry().get_creator(op, version, native.DOMAIN)
    if creator is None:
        raise PluginError(f"TensorRT's registry has no plugin {op} of version {version}")
    kinds = {spec.name: spec.kind for spec in native.op_table()[op].attributes}
    # A field only points at its data, so this must outlive the call below.
    data = {name: _field_data(trt, kinds[name], value) for name, value in attributes.items()}
    fields = [trt.PluginField(name, *entry) for name, entry in data.items()]
    plugin = creator.create_plugin(op, trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD)
    if plugin is None:
        raise PluginError(f"TensorRT could not create {op} with {dict(attributes)}")
    return plugin


def _field_data(trt: Any, kind: str, value: Any) -> tuple[np.ndarray, Any]:
    if kind == "string":
        return np.frombuffer(value.encode() + b"\0", np.int8), trt.PluginFieldType.CHAR
    if kind in ("float", "floats"):
        return np.array(value, np.float32, ndmin=1), trt.PluginFieldType.FLOAT32
    return np.array(value, np.int64, ndmin=1), trt.PluginFieldType.INT64
