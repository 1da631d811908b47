"""A real TensorRT builder takes our portable files, and the standard nodes around ours.

Nothing here builds a plugin, or runs an engine.
"""

import onnx
import onnx_ir as ir
import pytest
import torch
from support import cases, detectors, hosts, nodes, onnx_files, rtx

import trt_plugins
from models import networks
from trt_plugins import native
from trt_plugins.onnx import graphs, storage
from trt_plugins.onnx.half import BFLOAT16_OPSET
from trt_plugins.onnx.portable.roi import FIRST_OPSET_WITHOUT_KERNEL
from trt_plugins.onnx.report import Report
from trt_plugins.runtime import samples

pytestmark = pytest.mark.skipif(
    not rtx.INSTALLED, reason="needs TensorRT-RTX, which `make test` installs"
)
# How many random calls of each case are built.
CALLS = {torch.float32: 3, torch.float16: 1, torch.bfloat16: 1}


@pytest.fixture(scope="module")
def builder():
    yield (builder := rtx.Builder())
    builder.close()


def write_portable(call, path, free):
    """Gives the report, and the range of each input."""
    node, types, ranges = ir.from_proto(hosts.node_model(call)).graph[0], {}, {}
    sizes = zip(call.types(), nodes.grown(call, 2), strict=True)
    for value, ((kind, least), (_, most)) in zip(node.inputs, sizes, strict=True):
        most = most if free else least
        shape = tuple(low if low == high else None for low, high in zip(least, most, strict=True))
        types[value.name], ranges[value.name] = native.TensorType(kind, shape), [least, least, most]
    model = graphs.single_node_model(node, types)
    if call.features.dtype == torch.bfloat16:
        model.opset_imports[""] = BFLOAT16_OPSET
    elif call.op == "RoiPyramid" and call.attributes["mode"] == "average":
        # Below this opset its form has RoiAlign, which TensorRT runs as a plugin, and RTX has none.
        model.opset_imports[""] = FIRST_OPSET_WITHOUT_KERNEL
    storage.write_model(model, path)
    return trt_plugins.convert(path, path, portable=True), ranges


def rtx_alone_lacks(call):
    """A deconvolution with both a stride and a dilation."""
    settings = [call.attributes.get(name) or (1,) for name in ("strides", "dilations")]
    return call.op == "Deconv" and min(map(max, settings)) > 1


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("name", cases.TABLE)
def test_portable_form_builds(name, free, dtype, builder, tmp_path):
    found = (call for seed in range(99) for call in nodes.calls_of(name, seed, dtype))
    usable = (call for call in found if not rtx_alone_lacks(call))
    for call, _ in zip(usable, range(CALLS[dtype]), strict=False):
        report, ranges = write_portable(call, path := tmp_path / "model.onnx", free)
        assert not report.rejected_by_tensorrt
        assert builder.error(path, ranges) is None, str(call)


@pytest.mark.parametrize("free", [False, True], ids=["fixed", "free"])
@pytest.mark.parametrize("op", ["Nms", "TopScores"])
def test_portable_selection_builds(op, free, builder, tmp_path):
    node, feed = samples.sample(op)
    types = {
        name: native.TensorType(x.dtype.name, (None, None, *x.shape[2:]) if free else x.shape)
        for name, x in feed.items()
    }
    ranges = {
        name: [x.shape, x.shape, (*(size * (1 + free) for size in x.shape[:2]), *x.shape[2:])]
        for name, x in feed.items()
    }
    storage.write_model(graphs.single_node_model(node, types), path := tmp_path / "model.onnx")
    trt_plugins.convert(path, path, portable=True)
    assert builder.error(path, ranges) is None


def test_pooling_of_six_axes_builds(builder, tmp_path):
    attributes = {"kernel_shape": (2,) * 6, "with_indices": 1}
    call = nodes.NodeCall("PoolND", attributes, [torch.randn(1, 2, *[3] * 6)])
    _, ranges = write_portable(call, path := tmp_path / "model.onnx", free=True)
    assert builder.error(path, ranges) is None


NETWORKS = {
    "pwcnet": lambda: (
        networks.PWCNet((8, 8, 8, 8), (8, 8, 8, 8, 8)),
        *torch.rand(2, 1, 3, 64, 64),
    ),
    "fpn": lambda: (networks.CarafeFPN((8, 8, 8), 8), torch.rand(1, 3, 64, 64)),
    "fast_rcnn": lambda: (networks.FastRCNNHead(8, 16), torch.rand(1, 8, 9, 9), torch.rand(6, 5)),
    "pose": lambda: (networks.PoseHead(8, 8), torch.rand(1, 8, 4, 4)),
    "cornernet": lambda: (networks.CornerNetHead(8, 3), torch.rand(1, 8, 16, 16)),
    "segnet": lambda: (networks.SegNet((8, 8)), torch.rand(1, 3, 32, 32)),
    "detector": lambda: (
        trt_plugins.detector(detectors.torchvision_rcnn("mask")),
        detectors.photos(["coffee"], 96, 128),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_network_builds_around_our_nodes(name, builder, tmp_path):
    (model, *inputs), exported = NETWORKS[name](), tmp_path / "exported.onnx"
    trt_plugins.export(
        model, inputs, exported, check=False, dynamo=name == "detector", deconv="always"
    )
    for dtype in ("float32", "float16", "bfloat16"):
        report = trt_plugins.convert(exported, path := tmp_path / "model.onnx", dtype=dtype)
        assert report.plugin_nodes and not report.rejected_by_tensorrt
        rtx.cut_out_our_nodes(path)
        assert builder.error(path) is None, dtype


@pytest.mark.parametrize("portable", [False, True])
def test_bfloat16_export_leaves_no_layer_that_tensorrt_lacks(portable, builder, tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), torch.nn.ConvTranspose2d(8, 8, 2, 2))
    options = {"dtype": torch.bfloat16, "portable": portable, "check": False}
    report = trt_plugins.export(
        model, torch.rand(1, 3, 8, 8), path := tmp_path / "model.onnx", **options
    )
    if report.plugin_nodes:
        rtx.cut_out_our_nodes(path)
    assert builder.error(path) is None


REFUSED = {
    "MaxRoiPool": """g (float[1, 2, 4, 4] x, float[3, 5] boxes) => (float[3, 2, 2, 2] y) {
        y = MaxRoiPool<pooled_shape = [2, 2]>(x, boxes) }""",
    "MaxPool": """g (float[1, 2, 4, 4] x) => (float[1, 2, 3, 3] y, int64[1, 2, 3, 3] at) {
        y, at = MaxPool<kernel_shape = [2, 2]>(x) }""",
    "ConvTranspose": """g (bfloat16[1, 2, 4, 4] x, bfloat16[2, 2, 2, 2] w) => (bfloat16[1, 2, 5, 5] y) {
        y = ConvTranspose(x, w) }""",
    "Unsqueeze": """g (float[2, 2, 2, 2, 2, 2, 2, 2] x) => (float[1, 2, 2, 2, 2, 2, 2, 2, 2] y) {
        axes = Constant<value_ints = [0]>()  y = Unsqueeze(x, axes) }""",
}


@pytest.mark.parametrize("op", REFUSED)
def test_what_the_report_calls_rejected_fails_with_the_builders_reason(op, builder, tmp_path):
    onnx.save(onnx_files.parse(REFUSED[op], BFLOAT16_OPSET), path := tmp_path / "model.onnx")
    (report := Report("")).describe(storage.load_model(path))
    assert [line.split()[0] for line in report.rejected_by_tensorrt] == [op]
    error = builder.error(path)
    assert error.startswith(f"TensorRT could not build {path}")
    assert op in error.split(": ", 1)[1] or "node_of_y" in error


def test_input_names_are_not_patterns(builder, tmp_path):
    text = """g (float[N] "x[0]", float[1] "x[1]", float[2, M] x0) => (float[N] y, float[2, M] z) {
        y = Add("x[0]", "x[1]")  z = Relu(x0) }"""
    onnx.save(onnx_files.parse(text), path := tmp_path / "model.onnx")
    assert builder.error(path, {"x[0]": [[1], [2], [3]], "x0": [[2, 5]] * 3}) is None
