"""Runs a PyTorch function, or one native call, on each host."""

import io

import onnx
import onnxruntime
import pytest
import torch

import trt_plugins
from support import nodes, tensorrt_host
from support.compare import as_list
from trt_plugins import native
from trt_plugins.ops import _eager
from trt_plugins.runtime.session import CPU, CUDA


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *inputs):
        return self.function(*inputs)


def providers(device):
    if device == "cuda" and CUDA not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    return (
        [(CUDA, {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"})]
        if device == "cuda"
        else [CPU]
    )


def session(model, device="cpu", options=None):
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    result = trt_plugins.ort_session(source, providers(device), options)
    assert result.get_providers()[0] == (CUDA if device == "cuda" else CPU)
    return result


def run_session(opened, inputs):
    feed = {
        info.name: x.detach().cpu().numpy()
        for info, x in zip(opened.get_inputs(), inputs, strict=True)
    }
    return [torch.from_numpy(y) for y in opened.run(None, feed)]


def legacy_export(function, inputs, **options):
    file = io.BytesIO()
    torch.onnx.export(Function(function), tuple(inputs), file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def plugin_nodes(model):
    model = (
        model if isinstance(model, onnx.ModelProto) else onnx.load(model, load_external_data=False)
    )
    return [node.op_type for node in model.graph.node if node.domain == native.DOMAIN]


def node_model(call, identity=None):
    """A model of one node with free shapes, made without any of the product's checks."""
    helper, op = onnx.helper, native.op_table()[call.op]
    inputs = [
        helper.make_tensor_value_info(f"x{at}", native.TYPE_CODES.get(dtype, 6), None)
        for at, (dtype, _) in enumerate(call.types())
    ]
    first = inputs[call.op in ("RoiPyramid", "VolumeLookup")].type.tensor_type.elem_type
    has_indices = call.op in ("Nms", "TopScores") or call.attributes.get("with_indices") == 1
    codes = [first, onnx.TensorProto.INT64][: 1 + has_indices]
    outputs = [helper.make_tensor_value_info(f"y{at}", code, None) for at, code in enumerate(codes)]
    attributes = (identity or native.NODE_IDENTITY) | {
        name: value for name, value in call.attributes.items() if value != ()
    }
    node = helper.make_node(
        op.name,
        [x.name for x in inputs],
        [y.name for y in outputs],
        domain=native.DOMAIN,
        **attributes,
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(native.DOMAIN, 1)]
    return helper.make_model(
        helper.make_graph([node], op.name, inputs, outputs), opset_imports=opsets, ir_version=9
    )


def build_layer(call, least=None, layout=native.ROW_MAJOR, version=1):
    """By default every size but the second is symbolic, over a range that ends at the call's."""
    creator = tensorrt_host.creators(call.inputs[0].device.type)[call.op, version]
    channel_axis = -1 if call.attributes.get("channels_last") == 1 else 1
    least = least or [
        native.TensorType(
            dtype,
            tuple(
                size - (axis not in (1, channel_axis % len(shape)))
                for axis, size in enumerate(shape)
            ),
        )
        for dtype, shape in call.types()
    ]
    return tensorrt_host.Layer(creator, call.attributes, least, call.types(), call.layouts(layout))


def enqueue(layer, context, call, announce=True):
    types = layer.outputs(call.types())

    def run(addresses, stream, workspace):
        context.enqueue(call.types(), types, addresses, workspace, stream, announce, layer.layouts)

    return nodes.run_between_guards(call, types, layer.layouts, layer.report.workspace, run)


def through_tensorrt_adapter(call):
    layer = build_layer(call)
    return enqueue(layer, tensorrt_host.Context(layer.creator, layer.state), call)


def in_pytorch(function, inputs):
    return as_list(function(*inputs))


def in_onnxruntime(function, inputs):
    model = legacy_export(
        function, [x.cpu() for x in inputs], input_names=[f"x{at}" for at in range(len(inputs))]
    )
    onnx.checker.check_model(model)
    used = [inputs[int(info.name[1:])] for info in model.graph.input]
    return run_session(session(model, inputs[0].device.type), used)


def in_tensorrt_host(function, inputs):
    with nodes.routed(through_tensorrt_adapter):
        return as_list(function(*inputs))


HOSTS = {"pytorch": in_pytorch, "onnxruntime": in_onnxruntime, "tensorrt_host": in_tensorrt_host}


def opened(host, call, version=1):
    """A function that runs calls with this one's attributes and types, on one session or context."""
    if host == "pytorch":
        return lambda other: _eager.run(other.op, tuple(other.attributes.items()), other.inputs)
    if host == "onnxruntime":
        identity = native.NODE_IDENTITY | {"plugin_version": str(version)}
        kept = session(node_model(call, identity), call.inputs[0].device.type)
        return lambda other: run_session(kept, other.inputs)
    layer = build_layer(call, version=version)
    context = tensorrt_host.Context(layer.creator, layer.state)
    return lambda other: enqueue(layer, context, other)
