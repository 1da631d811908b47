"""File to file: standard and mmcv nodes to ours, and ours to standard ones."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torchvision
from onnx import TensorProto, helper, numpy_helper, parser
from support import cases, hosts, nodes, onnx_files
from support.compare import assert_matches
from support.golden import Golden
from torch.nn import functional

import trt_plugins
from models import stock
from trt_plugins import PluginError
from trt_plugins.onnx import graphs, storage

WEIGHTS = {"depthwise": (3, 1, 4, 4), "dense": (3, 2, 2, 2)}


def write(path, text, opset=13):
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}, "mmcv": 1, "mmdeploy": 1]>\n{text}'
    )
    for name, shape in WEIGHTS.items():
        if name in text:
            model.graph.initializer.append(
                numpy_helper.from_array(torch.randn(shape).numpy(), name)
            )
    onnx.save(model, path)
    return path


def in_plain_runtime(path, inputs):
    return hosts.run_session(
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]), inputs
    )


def converted(source, **options):
    """Also checks the file, and that a second run changes nothing."""
    target, again = source.with_name("target.onnx"), source.with_name("again.onnx")
    report = trt_plugins.convert(source, target, **options)
    onnx.checker.check_model(target)
    assert not trt_plugins.convert(target, again, **options).replaced
    assert onnx.load(again) == onnx.load(target)
    return target, report


@pytest.mark.parametrize("name", cases.TABLE)
@pytest.mark.parametrize("dynamic", [False, True])
def test_portable_form(name, dynamic, tmp_path):
    for seed in range(12):
        for call in nodes.calls_of(name, seed, usual=seed % 4 == 3):
            free = [
                (
                    kind,
                    tuple(
                        None
                        if dynamic and port.name not in ("weight", "bias") and axis != 1
                        else size
                        for axis, size in enumerate(shape)
                    ),
                )
                for (kind, shape), port in zip(
                    call.types(),
                    map(trt_plugins.native.op_table()[call.op].input, range(99)),
                    strict=False,
                )
            ]
            node = ir.from_proto(hosts.node_model(call)).graph[0]
            model = graphs.single_node_model(
                node,
                {
                    value.name: trt_plugins.native.TensorType(*kind)
                    for value, kind in zip(node.inputs, free, strict=True)
                },
            )
            # ONNX Runtime has fewer kernels from opset 22 on.
            model.opset_imports[""], model.ir_version = (18, 22, 18)[seed % 3], 10
            storage.write_model(model, tmp_path / "ours.onnx")
            assert not trt_plugins.convert(
                tmp_path / "ours.onnx", tmp_path / "standard.onnx", portable=True
            ).plugin_nodes
            onnx.checker.check_model(tmp_path / "standard.onnx", full_check=True)
            assert_matches(
                in_plain_runtime(tmp_path / "standard.onnx", call.inputs),
                nodes.run_guarded(call, "plain"),
                note=str(call),
            )


@pytest.mark.parametrize("opset", [9, 13, 19])
def test_standard_nodes_become_ours(opset, tmp_path):
    source = write(
        tmp_path / "source.onnx",
        """
        g (float[N, 3, H, W] x, float[R, 5] boxes) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] z) {
            values, indices = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
            spread = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(values, indices)
            up = ConvTranspose<group = 3, strides = [2, 2], pads = [1, 1, 1, 1]>(spread, depthwise)
            y = Relu(up)
            z = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(y, boxes)
        }""",
        opset,
    )
    assert (
        len(trt_plugins.convert(source, tmp_path / "same.onnx", portable=True).rejected_by_tensorrt)
        == 3
    )
    target, report = converted(source)
    assert report.plugin_nodes == {"PoolND": 1, "UnpoolND": 1, "Deconv": 1, "RoiMaxPool": 1}
    assert len(onnx.load(target).graph.node) == 4
    assert not report.rejected_by_tensorrt
    inputs = [torch.randn(2, 3, 8, 10), torch.tensor([[1.0, 2, 3, 30, 20]])]
    expected = in_plain_runtime(source, inputs)
    assert_matches(hosts.run_session(hosts.session(target), inputs), expected)
    trt_plugins.convert(target, tmp_path / "back.onnx", portable=True)
    assert_matches(in_plain_runtime(tmp_path / "back.onnx", inputs), expected)


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding_and_given_output_shapes(padding, tmp_path):
    source = write(
        tmp_path / "source.onnx",
        f"""
        g (float[1, 3, H, W] x) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] z, float[?, ?, ?, ?] w) {{
            values, indices = MaxPool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = "{padding}">(x)
            size = Shape(x)
            y = MaxUnpool<kernel_shape = [1, 2], strides = [2, 2]>(values, indices, size)
            z = ConvTranspose<group = 3, strides = [3, 2], auto_pad = "{padding}">(x, depthwise)
            w = ConvTranspose<group = 3, strides = [2, 2], output_shape = [17, 19],
                              auto_pad = "{padding}">(x, depthwise)
        }}""",
    )
    target, report = converted(source)
    assert report.plugin_nodes == {"PoolND": 1, "UnpoolND": 1, "Deconv": 2}
    x = [torch.randn(1, 3, 9, 10)]
    assert_matches(hosts.run_session(hosts.session(target), x), in_plain_runtime(source, x))
    trt_plugins.convert(target, tmp_path / "back.onnx", portable=True)
    assert_matches(in_plain_runtime(tmp_path / "back.onnx", x), in_plain_runtime(source, x))


@pytest.mark.parametrize("portable", [False, True])
def test_mmcv_nodes(portable, tmp_path):
    source = write(
        tmp_path / "source.onnx",
        """
        g (float[1, 4, H, W] x, float[1, 18, A, B] masks) => (float[?, ?, ?, ?] y) {
            up = mmcv.MMCVCARAFE<kernel_size = 3, group_size = 2, scale_factor = 2.0>(x, masks)
            active = Relu(up)
            y = mmcv.MMCVCornerPool<mode = 2>(active)
        }""",
        opset=11,
    )
    target, report = converted(source, portable=portable)
    assert report.plugin_nodes == ({} if portable else {"Carafe": 1, "CornerPool": 1})
    x, masks = torch.randn(1, 4, 3, 5), torch.randn(1, 18, 6, 10)
    assert_matches(
        hosts.run_session(hosts.session(target), [x, masks]),
        stock.corner_pool(stock.carafe(x, masks, 3, 2).relu(), "left"),
    )


def mmdeploy_file(path, more=""):
    return write(
        path,
        f"""
        g (float[R, 5] rois, float[N, 3, A, B] a, float[N, 3, C, D] b, float[N, 3, E, F] c,
           float[N, 3, G, H] d) => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] z) {{
            y = mmdeploy.MMCVMultiLevelRoiAlign<
                output_height = 7, output_width = 7, sampling_ratio = 0, aligned = 1,
                finest_scale = 14, featmap_strides = [4.0, 8.0, 16.0, 32.0] {more}
            >(rois, a, b, c, d)
            z = mmcv.MMCVRoiAlign<
                output_height = 2, output_width = 5, sampling_ratio = 0, aligned = 1,
                spatial_scale = 0.25, mode = "avg"
            >(a, rois)
        }}""",
        opset=11,
    )


@pytest.mark.parametrize("portable", [False, True])
def test_mmdeploy_roi_align(portable, tmp_path, request):
    source = mmdeploy_file(tmp_path / "source.onnx", ", pool_mode = 1, roi_scale_factor = 1.0")
    target, report = converted(source, portable=portable)
    assert report.plugin_nodes == ({} if portable else {"RoiPyramid": 2})
    case = Golden(request.path.parent / "golden/roi_pyramid/mmdet_adaptive.npz")
    rois, *levels = case.inputs("cpu")
    one_level = torchvision.ops.roi_align(levels[0], rois, (2, 5), 0.25, 0, True)
    actual = hosts.run_session(hosts.session(target), [rois, *levels])
    assert_matches(actual, [case.arrays["expected"], one_level])


@pytest.mark.parametrize(
    ("more", "reason"),
    [(", pool_mode = 0", "maximum"), (", roi_scale_factor = 1.5", "factor is 1.5")],
)
def test_mmdeploy_roi_align_that_ours_cannot_run_is_kept(more, reason, tmp_path):
    source = mmdeploy_file(tmp_path / "source.onnx", more)
    (kept,) = trt_plugins.convert(source, tmp_path / "target.onnx").kept
    assert reason in kept


def test_subgraphs_constant_weights_and_relu6(tmp_path):
    source = write(
        tmp_path / "source.onnx",
        """
        g (bool flag, float[1, 2, 4, 4] x) => (float[?, ?, ?, ?] y) {
            weight = Constant<value = float[2, 1, 2, 2] {9, -2, 3, 4, 5, 6, -7, 8}>()
            y = If(flag) <
                then_branch = up () => (float[?, ?, ?, ?] clipped) {
                    sums = ConvTranspose<group = 2, strides = [2, 2]>(x, weight)
                    low = Constant<value = float {0}>()
                    high = Constant<value = float {6}>()
                    clipped = Clip(sums, low, high)
                },
                else_branch = same () => (float[?, ?, ?, ?] copy) { copy = Identity(x) }>
        }""",
    )
    target, _ = converted(source)
    (node,) = filter(graphs.is_ours, ir.load(target).graph.all_nodes())
    assert graphs.attributes_of(node)["activation"] == "relu6"
    inputs = [torch.tensor(True), torch.randn(1, 2, 4, 4)]
    assert_matches(
        hosts.run_session(hosts.session(target), inputs), in_plain_runtime(source, inputs)
    )


@pytest.mark.parametrize(("deconv", "count"), [("auto", 1), ("always", 3), ("never", 0)])
def test_deconv_policy(deconv, count, tmp_path):
    source = write(
        tmp_path / "source.onnx",
        """
        g (float[1, 3, 4, 4] x) => (float[?, ?, ?, ?] a, float[?, ?, ?, ?] b, uint8[?, ?, ?, ?] c) {
            a = ConvTranspose(x, dense)
            b = ConvTranspose<group = 3, strides = [2, 2]>(x, depthwise)
            before = ConvTranspose<group = 3, strides = [2, 2]>(x, depthwise)
            step = Constant<value = float {0.1}>()
            c = QuantizeLinear(before, step)
        }""",
    )
    _, report = converted(source, deconv=deconv)
    assert (report.plugin_nodes.get("Deconv", 0), len(report.kept)) == (count, 3 - count)


@pytest.mark.parametrize(
    ("kind", "settings", "weight", "reason"),
    [
        ("float", "group = 3, strides = [1, 2]", "3, 1, 1, 4", None),
        ("float", "group = 3", "3, 1, 3, 3", "stride 1"),
        ("float", "group = 3, strides = [2, 2]", "3, 1, 2, 1", "below the stride"),
        ("float16", "strides = [2, 2]", "3, 2, 2, 2", "dense"),
        ("bfloat16", "strides = [2, 2]", "3, 2, 2, 2", None),
    ],
)
def test_auto_takes_what_is_faster_or_refused(kind, settings, weight, reason, tmp_path):
    source = write(
        tmp_path / "source.onnx",
        f"""
        g ({kind}[1, 3, 4, 4] x, {kind}[{weight}] w) => ({kind}[?, ?, ?, ?] y) {{
            y = ConvTranspose<{settings}>(x, w)
        }}""",
        opset=22,
    )
    report = trt_plugins.convert(source, tmp_path / "target.onnx")
    assert report.plugin_nodes == ({} if reason else {"Deconv": 1})
    assert [reason in kept for kept in report.kept] == [True] * bool(reason)


@pytest.mark.parametrize("portable", [False, True])
def test_deconvolution_that_the_runtime_refuses(portable, tmp_path):
    source = write(
        tmp_path / "source.onnx",
        """
        g (float[1, 3, 8, 8] x) => (float[?, ?, ?, ?] y) {
            y = ConvTranspose<pads = [3, 3, 3, 3], dilations = [2, 2], output_padding = [1, 1]>(x, dense)
        }""",
    )
    target, report = converted(source, portable=portable)
    assert report.plugin_nodes == ({} if portable else {"Deconv": 1})
    x, weight = (
        torch.randn(1, 3, 8, 8),
        torch.tensor(numpy_helper.to_array(onnx.load(source).graph.initializer[0])),
    )
    assert_matches(
        hosts.run_session(hosts.session(target), [x]),
        functional.conv_transpose2d(x, weight, None, 1, 3, 1, 1, 2),
    )


def test_external_data_converts_in_place(tmp_path):
    folder = tmp_path / "modèles à tester"
    folder.mkdir()
    path, weight = (
        folder / "réseau 1.onnx",
        np.random.default_rng(0).standard_normal((64, 1, 4, 4), np.float32),
    )
    info = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 64, None, None]) for name in "xy"
    ]
    graph = helper.make_graph(
        [helper.make_node("ConvTranspose", ["x", "w"], ["y"], group=64, strides=[2, 2])],
        "g",
        info[:1],
        info[1:],
        [numpy_helper.from_array(weight, "w")],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8),
        path,
        save_as_external_data=True,
        location=f"{path.name}.data",
    )
    x = [torch.randn(1, 64, 3, 3)]
    expected = in_plain_runtime(path, x)
    assert trt_plugins.convert(path, path).plugin_nodes == {"Deconv": 1}
    assert sorted(
        (file.name, file.stat().st_size == weight.nbytes) for file in folder.iterdir()
    ) == [(path.name, False), (f"{path.name}.data", True)]
    assert_matches(hosts.run_session(hosts.session(path), x), expected)


def test_op_with_no_portable_form_is_an_error(tmp_path):
    shapes = {"x": (1, 1, 2, 2, 2, 2), "w": (1, 1, 2, 2, 2, 2)}
    types = {
        name: trt_plugins.native.TensorType("float32", shape) for name, shape in shapes.items()
    }
    node = graphs.plugin_node("Deconv", [ir.Value(name=name) for name in shapes])
    node.outputs[0].name = "y"
    storage.write_model(graphs.single_node_model(node, types), tmp_path / "source.onnx")
    with pytest.raises(PluginError, match="Deconv 'y' has no portable form"):
        trt_plugins.convert(tmp_path / "source.onnx", tmp_path / "target.onnx", portable=True)
    assert [file.name for file in tmp_path.iterdir()] == ["source.onnx"]


@pytest.mark.parametrize(
    ("op", "inputs", "sizes"),
    [
        ("CorrLookup", "x, coords, x", (1, 3, 4, 5)),
        ("VolumeLookup", "coords, x", (1, 4, 5, 4, 5)),
    ],
)
def test_portable_lookup_takes_two_coordinates_where_the_file_does_not_say(
    op, inputs, sizes, tmp_path
):
    model = onnx_files.parse(
        f"""g (float{list(sizes)} x, float[1, axes, 4, 5] coords) => (float[1, planes, 4, 5] y) {{
            y = trt_plugins.{op}<radius = [0, 1]>({inputs})
        }}"""
    )
    x, coords = onnx_files.random(*sizes), abs(onnx_files.random(1, 2, 4, 5))
    onnx_files.convert_and_compare(model, tmp_path, {"x": x, "coords": coords}, portable=True)
    with pytest.raises(Exception, match="cannot be reshaped"):
        onnx_files.run(tmp_path / "target.onnx", x=x, coords=coords[:, :1])
