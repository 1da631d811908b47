"""What version 2 of each op added, and the rule that a node states the lowest version it needs."""

import struct

import pytest
import torch
from support import cases, hosts, nodes
from support.compare import assert_matches
from torch.nn import functional

from trt_plugins import PluginError, native

pytestmark = pytest.mark.sanitized
each_host = pytest.mark.parametrize("host", hosts.HOSTS)


def by_separate_layers(call):
    """The version-1 node, and then its epilogue in PyTorch."""
    op, given = native.op_table()[call.op].at_version(1), call.attributes
    attributes = {spec.name: given[spec.name] for spec in op.attributes if spec.name in given}
    activation = attributes.pop("activation", "none")
    first = nodes.NodeCall(call.op, attributes, call.inputs[: len(op.inputs)])
    assert first.version() == 1
    (y,) = nodes.run_guarded(first.to("cpu"), "plain")
    if call.op == "Carafe":
        residual = call.inputs[2].cpu()
        return y[..., : residual.shape[2], : residual.shape[3]] + residual
    y = functional.leaky_relu(y * given.get("output_scale", 1), given["negative_slope"])
    y = y if activation == "none" else getattr(functional, activation)(y)
    spare = -y.shape[1] % given.get("channel_multiple", 1)
    return torch.cat([y, y.new_zeros(len(y), spare, *y.shape[2:])], 1)


@each_host
@pytest.mark.parametrize(
    "name", ["carafe", "carafe_logits", "correlation", "conv_transpose", "conv"]
)
def test_epilogue_equals_separate_layers(name, host, device):
    for seed, call in enumerate(nodes.first_calls(name, 4, device=device)):
        call = nodes.with_epilogue(call, seed)
        assert call.version() == 2
        assert_matches(hosts.opened(host, call, 2)(call), by_separate_layers(call), note=str(call))


@each_host
@pytest.mark.parametrize("name", cases.TABLE)
def test_attribute_channels_last_only_moves_the_channels(name, host, device):
    for seed, call in enumerate(nodes.first_calls(name, 4, device=device)):
        call = nodes.with_epilogue(call, seed) if seed % 2 else call
        moved = nodes.as_channels_last_node(call)
        actual = [y.movedim(-1, 1) for y in hosts.opened(host, moved, 2)(moved)]
        assert_matches(actual, nodes.run_guarded(call.to("cpu"), "plain"), note=str(call))


def test_channels_last_shapes_stay_symbolic():
    node = native.Node("RoiMaxPool", {"pooled_shape": (2, 3), "channels_last": 1})
    inputs = [("float16", (1, None, None, 7)), ("float32", (None, 5))]
    assert node.infer(inputs) == [("float16", (None, 2, 3, 7))]


def test_lowest_version():
    carafe = native.Node("Carafe", {"kernel_size": 3, "channels_last": 0})
    assert (carafe.identity(2), carafe.version(3)) == (native.NODE_IDENTITY, 2)
    assert native.Node("Deconv", {"negative_slope": 1.0}).version(3) == 1
    assert native.Node("Deconv", {"negative_slope": 0.5}).identity(2)["plugin_version"] == "2"


@pytest.mark.parametrize("identity", [native.NODE_IDENTITY, {"plugin_namespace": native.DOMAIN}])
def test_node_that_states_too_low_a_version_is_refused(identity):
    """The first release would run it as if the new part were not there."""
    x, masks = torch.zeros(1, 2, 3, 3), torch.zeros(1, 1, 3, 3)
    for call, part in (
        (nodes.NodeCall("CornerPool", {"mode": "top", "channels_last": 1}, [x]), "channels_last"),
        (nodes.NodeCall("Carafe", {"kernel_size": 1, "scale": 1}, [x, masks, x]), "residual"),
    ):
        with pytest.raises(
            Exception, match=f"{part} needs plugin_version '2', but the node has '1'"
        ):
            hosts.run_session(hosts.session(hosts.node_model(call, identity)), call.inputs)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 3, 6, 6), "residual"), ((1, 2, 7, 6), "height"), ((1, 2, 6, 7), "width")],
)
def test_residual_must_fit_the_result(shape, message):
    inputs = [("float32", sizes) for sizes in ((1, 2, 3, 3), (1, 1, 6, 6), shape)]
    with pytest.raises(PluginError, match=f"Carafe: .*{message}"):
        native.Node("Carafe", {"kernel_size": 1}).infer(inputs)


def test_layouts_that_no_kernel_takes_are_refused():
    x, last = ("float32", (1, 2, 4, 4)), native.CHANNELS_LAST
    for op, attributes, inputs, layout, message in (
        ("CornerPoolGradient", {"mode": "top"}, [x, x], last, "x must be row-major"),
        ("CornerPool", {"mode": "top", "channels_last": 1}, [x], last, "x must be row-major"),
        ("CornerPool", {"mode": "top"}, [x], [last, native.ROW_MAJOR], "y has another layout"),
        ("CornerPool", {"mode": "top"}, [x], native.Layout(True, 0), "unsupported layout"),
        ("CornerPool", {"mode": "top"}, [x], [last], "1 layouts for 2 tensors"),
        ("ConvND", {}, [x, x], [last] * 3, "weight must be row-major"),
    ):
        with pytest.raises(PluginError, match=f"{op}: .*{message}"):
            native.Plan(native.Node(op, attributes), inputs, cuda=False, layout=layout)


def test_run_without_a_plan_still_works():
    """trt_plugins_run is released, and Python no longer calls it."""
    x, y = torch.randn(1, 2, 3, 4), torch.empty(1, 2, 3, 4)
    node = native.Node("CornerPool", {"mode": "right"})
    tensors = node.describe([native.TensorType("float32", x.shape)] * 2)
    buffers = struct.pack("2P", x.data_ptr(), y.data_ptr())
    launch = struct.pack("iiPPNP", 0, 1, 0, 0, 0, 0)
    assert native.library().trt_plugins_run(node.handle, tensors, 1, 1, buffers, launch) == 0
    assert torch.equal(y, x.cummax(3).values)
