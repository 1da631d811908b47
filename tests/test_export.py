"""Both of PyTorch's exporters, the reference networks, half precision and the demo."""

import collections

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
import torch
from support import blocks, hosts
from support.compare import assert_matches
from torch import nn

import trt_plugins
from examples import demo, train
from models import networks
from models.stereo import StereoNet
from trt_plugins import PluginError, native, ops
from trt_plugins.onnx import graphs, inference
from trt_plugins.runtime.session import CUDA

FREE = torch.export.Dim.DYNAMIC


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.deconv = trt_plugins.nn.ConvTranspose(3, 2, 4, 2, 1, activation="relu6")
        self.conv = trt_plugins.nn.Conv(3, 2, (3, 2), 2)
        self.pack = trt_plugins.nn.CARAFEPack(3, 2, 3, compressed_channels=2)

    def forward(self, a, b, boxes):
        values, indices = ops.max_pool(a, 3, 2, 1, ceil_mode=True, return_indices=True)
        return (
            self.pack(a),
            ops.correlation(a, b, 3, kernel_size=3, stride=2),
            ops.volume_lookup(ops.volume_pyramid(a, b, 2), 3 + b[:, :2], 1),
            ops.corr_lookup(a, ops.corr_pyramid(b, 2), 3 + b[:, :2], 1),
            self.deconv(a),
            ops.conv(a, self.conv.weight, self.conv.bias, 2, centered=True),
            ops.roi_pool(a, boxes, 2, 0.5),
            ops.roi_pyramid([a, b[..., ::2, ::2]], boxes, 2, [0.5, 0.25], [30]),
            *ops.nms(boxes[None, :, 1:], boxes[None, :, 3], max_count=4),
            *ops.top_scores(a.flatten(1), 3),
            ops.corner_pool(a, "top"),
            ops.max_unpool(values, indices, 3, 2, 1, output_size=a.shape[2:]),
        )


def every_op_inputs(batch, *sizes):
    a, b, boxes = blocks.zoo_inputs(*sizes)
    return a.repeat(batch, 1, 1, 1), b.repeat(batch, 1, 1, 1), boxes


@pytest.fixture(scope="module", params=["dynamo", "legacy"])
def bare_export(request, tmp_path_factory):
    model, path = EveryOp().eval(), tmp_path_factory.mktemp("bare") / "model.onnx"
    if request.param == "dynamo":
        options = {
            "dynamic_shapes": (*[dict.fromkeys((0, 2, 3), FREE)] * 2, {0: FREE}),
            "verbose": False,
        }
    else:
        options = {"dynamo": False, "dynamic_axes": {"a": [0, 2, 3], "b": [0, 2, 3], "boxes": [0]}}
    torch.onnx.export(
        model,
        every_op_inputs(2, 8, 10, 3),
        path,
        input_names=["a", "b", "boxes"],
        external_data=False,
        **options,
    )
    return model, path, request.param


def test_bare_export_gives_one_typed_node_per_op(bare_export):
    written = onnx.load(bare_export[1])
    onnx.checker.check_model(written, full_check=True)
    assert sorted(hosts.plugin_nodes(written)) == sorted(
        op.name for op in native.op_table().values() if op.deployed
    )
    model = onnx_ir.from_proto(written)
    if bare_export[2] == "legacy":
        # This exporter keeps only the types of the graph's outputs.
        inference.infer_types(model)
    for node in filter(graphs.is_ours, model.graph):
        assert native.NODE_IDENTITY.items() <= graphs.attributes_of(node).items()
        assert all(map(graphs.tensor_type, node.outputs))


@pytest.mark.parametrize("form", ["as written", "portable", "slimmed", "optimised"])
def test_file_is_right_at_other_sizes(bare_export, form, device, tmp_path):
    model, path, _ = bare_export
    changed = tmp_path / "changed.onnx"
    if form == "portable":
        assert trt_plugins.convert(path, changed, portable=True).plugin_nodes == {}
        onnx.checker.check_model(changed, full_check=True)
    elif form == "slimmed":
        pytest.importorskip("onnxslim").slim(str(path), str(changed))
    elif form == "optimised":
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(changed)
        hosts.session(path, device, options)
    if form in ("slimmed", "optimised"):
        assert sorted(hosts.plugin_nodes(changed)) == sorted(hosts.plugin_nodes(path))
    session = hosts.session(path if form == "as written" else changed, device)
    for sizes in ((3, 37, 41, 7), (1, 5, 6, 0)):
        inputs = every_op_inputs(*sizes)
        assert_matches(hosts.run_session(session, inputs), model(*inputs))


def image(channels, count=1):
    return lambda height, width: tuple(torch.rand(1, channels, height, width) for _ in range(count))


def features_and_boxes(height, width):
    return torch.randn(1, 6, height // 4, width // 4), 16 * blocks.zoo_inputs(boxes=height)[2]


NETWORKS = {
    "pwcnet": (
        lambda: networks.PWCNet((4, 6, 8, 8), (8, 4)),
        image(3, 2),
        {"Correlation": 3, "Deconv": 4},
    ),
    "fpn": (lambda: networks.CarafeFPN((4, 6, 8), 8), image(3), {"Carafe": 2}),
    "fast_rcnn": (lambda: networks.FastRCNNHead(6, 16), features_and_boxes, {"RoiMaxPool": 1}),
    "pose": (lambda: networks.PoseHead(5, 4), image(5), {"Deconv": 3}),
    "cornernet": (lambda: networks.CornerNetHead(4, 3), image(4), {"CornerPool": 4}),
    "segnet": (lambda: networks.SegNet((4, 6, 8)), image(3), {"PoolND": 3, "UnpoolND": 3}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_reference_network_matches_at_a_larger_and_an_odd_size(name, device, tmp_path):
    build, make_inputs, counts = NETWORKS[name]
    model, example, path = build().eval(), make_inputs(48, 64), tmp_path / "model.onnx"
    free = tuple({2: FREE, 3: FREE} if x.dim() == 4 else {0: FREE} for x in example)
    report = trt_plugins.export(model, example, path, dynamic_shapes=free)
    assert report.plugin_nodes == counts
    assert report.max_difference < 1e-4
    session = hosts.session(path, device)
    for size in ((96, 160), (37, 51)):
        inputs = make_inputs(*size)
        assert_matches(hosts.run_session(session, inputs), model(*inputs))


def test_bad_options(tmp_path):
    for options, message in (
        ({"dtype": torch.int8}, "dtype is"),
        ({"deconv": "yes"}, "deconv is"),
        ({"dtype": torch.bfloat16, "opset_version": 18}, "needs opset 22"),
    ):
        with pytest.raises(PluginError, match=message):
            trt_plugins.export(nn.ReLU(), (torch.ones(1),), tmp_path / "model.onnx", **options)


@pytest.mark.parametrize(
    ("kernel", "standard"), [((3, 3), True), ((2, 4), True), ((3, 2), False), ((1, 1), False)]
)
def test_convolution_is_the_standard_node_where_that_means_the_same(kernel, standard):
    weight = torch.randn(2, 3, *kernel)

    def function(x):
        return ops.conv(
            ops.conv(x, torch.ones(3, 3, 2, 3), padding="same"), weight, stride=2, centered=True
        )

    written = hosts.legacy_export(
        function, [torch.randn(1, 3, 8, 8)], input_names=["x"], dynamic_axes={"x": [2, 3]}
    )
    assert hosts.plugin_nodes(written) == ([] if standard else ["ConvND"])
    x = torch.randn(1, 3, 9, 12)
    assert_matches(hosts.run_session(hosts.session(written), [x]), function(x))


def test_stereo_network_on_the_motorcycle(device, tmp_path):
    left, right, truth = demo.load_pair([])
    inputs = {
        "left": demo.as_input(left),
        "right": demo.as_input(right),
        "boxes": torch.tensor([[0.0, 100, 200, 300, 400]]),
    }
    path = tmp_path / "stereo.onnx"
    report = trt_plugins.export(StereoNet(), tuple(inputs.values()), path, check=False)
    assert report.plugin_nodes == dict.fromkeys(
        ("Correlation", "Deconv", "Carafe", "RoiMaxPool"), 1
    )
    disparity, nearest = hosts.run_session(hosts.session(path, device), list(inputs.values()))
    assert demo.bad_share(disparity[0, 0, :, : left.shape[1]].numpy(), truth) <= 0.14
    assert abs(nearest - np.nan_to_num(truth[200:400, 100:300], posinf=0).max()) < 3
    if device == "cuda":
        placed = demo.plugin_providers(path, {name: x.numpy() for name, x in inputs.items()})
        assert collections.Counter(placed) == {CUDA: 4}


@pytest.mark.full
def test_training_example():
    errors = train.train(600)
    assert errors["PyTorch"] < errors["untrained"] / 3
    assert errors["ONNX Runtime"] == pytest.approx(errors["PyTorch"], abs=1e-4)
