"""A half-precision file computes its layers in the half type, and loses nothing that matters."""

import onnx
import onnx_ir as ir
import pytest
import torch
import torchvision
from support import hosts
from support.compare import assert_matches
from torch import nn

import trt_plugins
from trt_plugins import ops
from trt_plugins.compat.spatial_correlation_sampler import spatial_correlation_sample
from trt_plugins.onnx import graphs, inference

pytestmark = pytest.mark.filterwarnings("error:.*departs")
HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


class AfterLayer(nn.Conv2d):
    """A function of a convolution's result, which is half precision in the file."""

    def __init__(self, function):
        super().__init__(4, 4, 1)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


@pytest.fixture(params=[False, True], ids=["legacy", "dynamo"])
def export(request, tmp_path):
    def run(model, *inputs, dtype=torch.float16):
        """Gives the report, and the types of each operator's first inputs."""
        path = tmp_path / "model.onnx"
        report = trt_plugins.export(model, inputs, path, dtype=dtype, dynamo=request.param)
        onnx.checker.check_model(path, full_check=True)
        written, types = ir.load(path), {}
        inference.infer_types(written)
        for node in (node for node in written.graph if node.inputs):
            types.setdefault(node.op_type, set()).add(node.inputs[0].dtype)
        assert not {HALF, ir.DataType.BFLOAT16} & {
            value.dtype for value in [*written.graph.inputs, *written.graph.outputs]
        }
        return report, types

    run.dynamo = request.param
    return run


class Detector(nn.Module):
    """Its boxes and coordinates pass through modules that own parameters, and follow a feature's type."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.pack, self.gain = trt_plugins.nn.CARAFEPack(4, 2), nn.Parameter(torch.ones(1))
        self.register_buffer("anchors", torch.tensor([[0, 1001.3, 3.3, 1500.7, 2047.6]]))

    def forward(self, image, boxes):
        x = self.backbone(image)
        grid = torch.arange(2048, 2056, dtype=x.dtype).expand(1, 2, 8, 8) + 0.25
        boxes = torch.cat([boxes.to(x), self.anchors.type_as(x)]) * self.gain
        return (
            ops.roi_pool(self.pack(x), boxes, 2, 1 / 128),
            ops.corr_lookup(x, [x], grid - 2048, 1),
            boxes,
            grid * x[:, :2].sign(),
        )


@pytest.mark.filterwarnings("ignore:.*few bfloat16 kernels")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_boxes_and_the_interface_in_float32(half, export, tmp_path):
    if half == torch.bfloat16 and not export.dynamo:
        pytest.skip("the TorchScript exporter stops short of opset 22")
    model, path = Detector().eval(), tmp_path / "model.onnx"
    inputs = torch.randn(1, 3, 8, 8), torch.tensor([[0, 10.1, 1025.3, 2040.9, 1999.7]])
    report, types = export(model, *inputs, dtype=half)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    code = HALF if half == torch.float16 else ir.DataType.BFLOAT16
    assert [types[op] for op in ("Conv", "Carafe", "RoiMaxPool", "CorrLookup")] == [{code}] * 4
    if half == torch.bfloat16:
        assert graphs.opset(ir.load(path)) == 22
        assert "bfloat16" in report.unchecked
        return
    actual, expected = hosts.run_session(hosts.session(path), inputs), model(*inputs)
    assert_matches(actual[:2], expected[:2], half)
    assert_matches(actual[2:], expected[2:], exact=True)


class TwoStages(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)

    def forward(self, x, boxes, scores):
        kept_scores, indices = ops.nms(boxes * 1.5, scores.sigmoid(), max_count=2)
        rois = boxes[0, indices[0]] * 1.5
        return kept_scores, ops.roi_align(self.conv(x), [rois], 2, 1 / 512)


def test_suppression_stays_in_float32_and_the_pyramid_is_rounded(export, tmp_path):
    """Float16 would not tell these scores apart, and would keep the other box."""
    model, boxes = TwoStages().eval(), torch.tensor([[[9, 8, 1500.3, 1400], [90, 80, 1501, 1402]]])
    inputs = torch.randn(1, 3, 8, 8), boxes, torch.tensor([[2, 2.0002]])
    _, types = export(model, *inputs)
    (pooling,) = (
        node for node in ir.load(tmp_path / "model.onnx").graph if node.op_type == "RoiPyramid"
    )
    assert types["Nms"] == {FLOAT}
    assert [value.dtype for value in pooling.inputs] == [FLOAT, HALF]
    actual = hosts.run_session(hosts.session(tmp_path / "model.onnx"), inputs)
    assert_matches(actual, model(*inputs), torch.float16)


def test_correlations_sum_that_only_fits_float32(export, tmp_path):
    model = hosts.Function(lambda a, b: spatial_correlation_sample(a, b, 3, 3, padding=1) / 2304)
    assert export(model, *torch.randn(2, 1, 256, 5, 5))[1]["Correlation"] == {HALF}
    bright = [torch.full((1, 256, 5, 5), 20.0)] * 2
    (actual,) = hosts.run_session(hosts.session(tmp_path / "model.onnx"), bright)
    assert actual.max() == 400
    assert_matches(actual, model(*bright), torch.float16)


def suppressed(x):
    rows = x.flatten(2)[0].T
    boxes = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:].abs() + 1], 1)
    return torchvision.ops.nms(boxes, rows[:, 0].sigmoid(), 0.5)[:2]


# What follows a layer, and the operators in it that need float32's range or bits.
IN_FLOAT32 = {
    "sum": (lambda x: x.sum((2, 3)) / 64, ["ReduceSum"]),
    "mean of products": (lambda x: (x * x.flip(3)).mean(1), ["Mul"]),
    "all pairs": (lambda x: x.flatten(2).transpose(1, 2) @ x.flatten(2) / 16, ["MatMul"]),
    "norm": (lambda x: x / (x.pow(2).mean(1, keepdim=True) + 1e-8).sqrt(), ["Pow", "Div"]),
    "exponential": (lambda x: x.exp(), ["Exp"]),
    "pixels": (lambda x: x.sigmoid() * 1333, ["Mul"]),
    "grid": (lambda x: x + torch.arange(1000.0, 1008), ["Add"]),
    "sampling": (
        lambda x: nn.functional.grid_sample(x, x[:, :2].movedim(1, 3).tanh(), align_corners=True),
        ["Tanh"],
    ),
    "suppression": (suppressed, ["NonMaxSuppression", "Sigmoid"]),
}


@pytest.mark.parametrize("name", IN_FLOAT32)
def test_what_needs_float32_keeps_it(name, export):
    function, operators = IN_FLOAT32[name]
    _, types = export(AfterLayer(function), torch.randn(1, 4, 8, 8))
    assert types["Conv"] == {HALF}
    assert [types[op] for op in operators] == [{FLOAT}] * len(operators)


def test_layer_that_overflows_on_the_example_stays_in_float32(export):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 1))
    _, types = export(model, 1e5 * torch.rand(1, 1, 8, 8))
    assert types["Conv"] == {FLOAT, HALF}


def test_ordinary_layers_need_no_casts_between_them(export, tmp_path):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(
                nn.Conv2d(4, 16, 1), nn.SiLU(), nn.InstanceNorm2d(16, affine=True)
            )
            self.second, self.head = nn.Conv2d(20, 16, 1), nn.Linear(16, 16)

        def forward(self, x):
            y = self.first(x)
            y = (self.second(torch.cat([y, x], 1)) + y).relu()
            return self.head(nn.functional.interpolate(y, scale_factor=2).movedim(1, 3)).softmax(3)

    export(Network(), torch.randn(1, 4, 8, 8))
    written = ir.load(tmp_path / "model.onnx")
    assert sum(node.op_type == "Cast" for node in written.graph) == 2


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layer(layer, export):
    model = AfterLayer(lambda x: model.recurrent(x.flatten(2).permute(2, 0, 1))[0])
    model.recurrent = layer(4, 5)
    report, types = export(model, torch.randn(1, 4, 2, 3))
    assert types["Conv"] == {HALF} and report.max_difference < 2e-3
