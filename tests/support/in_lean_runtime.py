"""Checks that run inside a process with one of NVIDIA's lean runtimes: python -m ... CHECK"""

import ctypes
import json
import sys

import numpy as np

# The libraries first: the bindings link to them.
import tensorrt_lean_libs  # isort: skip
import tensorrt_lean_bindings as trt

from support import tensorrt_host
from trt_plugins import native
from trt_plugins.onnx import graphs
from trt_plugins.runtime import engine, plugin_creation, samples

MAJOR = int(trt.__version__.split(".")[0])
CAPABILITY = trt.PluginCapabilityType
# Fields only point at their data.
KEPT = []


def field(name, value):
    if isinstance(value, str):
        return trt.PluginField(name, value.encode() + b"\0", trt.PluginFieldType.CHAR)
    real = np.asarray(value).dtype.kind == "f"
    data = np.array(value, np.float32 if real else np.int32).reshape(-1)
    KEPT.append(data)
    return trt.PluginField(
        name, data, trt.PluginFieldType.FLOAT32 if real else trt.PluginFieldType.INT32
    )


def drive_every_plugin():
    """As far as the bindings reach into a C++ plugin."""
    deployed = [
        op.at_version(version)
        for op in native.op_table().values()
        for version in range(1, op.version + 1)
        if op.deployed
    ]
    registry = trt.get_plugin_registry()
    assert sorted(
        creator.name
        for creator in registry.all_creators
        if creator.plugin_namespace == native.DOMAIN
    ) == sorted(op.name for op in deployed)
    for op in deployed:
        creator, (node, _) = (
            registry.get_creator(op.name, str(op.version), native.DOMAIN),
            samples.sample(op.name),
        )
        assert [entry.name for entry in creator.field_names] == [
            spec.name for spec in op.attributes
        ]
        fields = [
            field(*entry)
            for entry in graphs.attributes_of(node).items()
            if entry[0] not in native.NODE_IDENTITY
        ]
        plugin = creator.create_plugin(
            "layer", trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD
        )
        core, build = (
            plugin.get_capability_interface(CAPABILITY.CORE),
            plugin.get_capability_interface(CAPABILITY.BUILD),
        )
        assert (core.plugin_name, core.plugin_version, core.plugin_namespace) == (
            op.name,
            str(op.version),
            native.DOMAIN,
        )
        assert (build.num_outputs, build.format_combination_limit) == (len(node.outputs), 100)
        assert build.timing_cache_id.startswith(op.name) and build.metadata_string.startswith(
            op.name
        )
        assert (
            plugin.get_capability_interface(CAPABILITY.RUNTIME).interface_info.kind
            == "PLUGIN_V3ONE_RUNTIME"
        )
        assert (
            creator.create_plugin(
                "layer", trt.PluginFieldCollection(fields), trt.TensorRTPhase.RUNTIME
            )
            is None
        )


def load_library():
    engine.register_plugins(trt)
    engine.register_plugins(trt)
    assert native.library().trt_plugins_init_tensorrt() == 0
    drive_every_plugin()


def shim():
    ctypes.CDLL(native.shim_path())
    drive_every_plugin()
    assert native.library().trt_plugins_init_tensorrt() == 0
    engine.register_plugins(trt)
    drive_every_plugin()


def created_without_the_parser():
    """Each layer on the standard input becomes the plugin that the ONNX parser's fields give."""
    engine.register_plugins(trt)
    layers = json.load(sys.stdin)
    assert layers
    for op, attributes, input_count, output_count, version in layers:
        plugin = plugin_creation.create_plugin(trt, op, attributes, input_count)
        parsed = (
            trt.get_plugin_registry()
            .get_creator(op, version, native.DOMAIN)
            .create_plugin(
                "layer",
                trt.PluginFieldCollection([field(*entry) for entry in attributes.items()]),
                trt.TensorRTPhase.BUILD,
            )
        )
        ours, theirs = (x.get_capability_interface(CAPABILITY.BUILD) for x in (plugin, parsed))
        # This text lists every attribute's value.
        assert ours.metadata_string == theirs.metadata_string
        assert ours.num_outputs == output_count
        assert plugin.get_capability_interface(CAPABILITY.CORE).plugin_version == version


def reverse():
    """A Python plugin, wrapped by NVIDIA's C++ classes, is called through our declarations."""
    seen = {}

    class Plugin(
        trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
    ):
        def __init__(self):
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = "Probe", "7", "theirs"
            self.num_outputs, self.format_combination_limit = 1, 42
            self.timing_cache_id, self.metadata_string = "cache", "metadata"
            KEPT.append(self)

        def get_capability_interface(self, kind):
            return self

        def clone(self):
            return Plugin()

        def attach_to_context(self, context):
            seen["attached"] = True
            return Plugin()

        def get_output_data_types(self, types):
            seen["types"] = types
            return [trt.int64]

        def get_output_shapes(self, inputs, shape_inputs, builder):
            shape = trt.DimsExprs(2)
            shape[0] = builder.operation(
                trt.DimensionOperation.SUB, inputs[0][0], builder.constant(1)
            )
            shape[1] = builder.operation(
                trt.DimensionOperation.FLOOR_DIV,
                inputs[0][1],
                builder.constant(inputs[0][2].get_constant_value()),
            )
            return [shape]

        def supports_format_combination(self, position, tensors, inputs):
            return tensors[position].desc.type == (trt.bfloat16, trt.int64)[position]

        def configure_plugin(self, inputs, outputs):
            seen["range"] = [
                tuple(inputs[0].desc.dims),
                tuple(inputs[0].min),
                tuple(inputs[0].max),
                tuple(outputs[0].max),
            ]

        def get_valid_tactics(self):
            return [5, 6]

        def get_workspace_size(self, inputs, outputs):
            return 2**33

        def get_fields_to_serialize(self):
            KEPT.append(trt.PluginFieldCollection([field("stored", [3, 4])]))
            return trt.PluginFieldCollection_(KEPT[-1])

        def set_tactic(self, tactic):
            seen["tactic"] = tactic

        def on_shape_change(self, inputs, outputs):
            seen["shapes"] = [tuple(inputs[0].dims), tuple(outputs[0].dims)]

        def enqueue(self, input_descs, output_descs, inputs, outputs, workspace, stream):
            seen["pointers"] = [*inputs, *outputs, workspace, stream]

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self):
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = "Probe", "7", "theirs"
            self.field_names = trt.PluginFieldCollection([field("size", 0)])

        def create_plugin(self, name, fields, phase):
            seen[phase.name] = [(entry.name, entry.data.tolist()) for entry in fields]
            return Plugin()

    KEPT.append(Creator())
    assert trt.get_plugin_registry().register_creator(KEPT[-1], "theirs")
    lean = ctypes.CDLL(f"libnvinfer_lean.so.{MAJOR}")
    lean.getPluginRegistry.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    registry = lean.getPluginRegistry()
    get_creator = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_char_p] * 3)(
        registry[0][{10: 14, 11: 10}[MAJOR]]
    )
    creator = ctypes.c_void_p(get_creator(registry, b"Probe", b"7", b"theirs"))

    least, most = ([("bfloat16", shape)] for shape in ((2, 6, 3), (9, 20, 3)))
    layer = tensorrt_host.Layer(creator, {"size": 11}, least, most)
    context = tensorrt_host.Context(creator, layer.state, tactic=6)
    context.enqueue(most, layer.outputs(most), [16, 32], 48, 64)
    report = layer.report
    assert (report.identity, report.cache_id, report.metadata) == (
        b"theirs Probe 7, by theirs Probe 7",
        b"cache",
        b"metadata",
    )
    assert (report.workspace, report.tactics, report.first_tactic, report.combination_limit) == (
        2**33,
        2,
        5,
        42,
    )
    assert seen == {
        "BUILD": [("size", [11])],
        "types": [trt.bfloat16],
        "range": [(-1, -1, 3), (2, 6, 3), (9, 20, 3), (8, 6)],
        "RUNTIME": [("stored", [3, 4])],
        "attached": True,
        "tactic": 6,
        "shapes": [(9, 20, 3), (8, 6)],
        "pointers": [16, 32, 48, 64],
    }, seen


if __name__ == "__main__":
    assert tensorrt_lean_libs
    globals()[sys.argv[1]]()
    print("passed", flush=True)
