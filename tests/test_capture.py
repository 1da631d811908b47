"""Unedited third-party blocks become our nodes, and only if they compute the same."""

import subprocess
import sys

import onnx
import pytest
import torch
from support import blocks, hosts
from support.capture import forget_earlier_models
from support.compare import assert_matches
from torch import nn

import trt_plugins
from models import stock
from trt_plugins import PluginError, capture, ops

FREE = torch.export.Dim.DYNAMIC


def snapshot(model):
    forget_earlier_models()
    classes = [
        {**vars(kind), "__slotnames__": None}
        for kind in (blocks.CorrBlock, blocks.CARAFE, type(model.first))
    ]
    modules = [dict(vars(module)) for module in model.modules()]
    return (
        dict(vars(blocks)),
        classes,
        modules,
        [(x.dtype, x.tolist()) for x in model.state_dict().values()],
    )


def test_every_kind_of_block_is_captured_and_the_model_is_left_alone(tmp_path):
    model, path = blocks.Zoo(), tmp_path / "zoo.onnx"
    before, sides = snapshot(model), {2: FREE, 3: FREE}
    report = trt_plugins.export(
        model, blocks.zoo_inputs(), path, dynamic_shapes=(sides, sides, {0: FREE})
    )
    assert snapshot(model) == before
    assert report.plugin_nodes == blocks.ZOO_NODES_AT_FREE_SIZES
    assert report.max_difference < 1e-4
    assert not report.kept
    assert not report.rejected_by_tensorrt
    assert "unchecked" not in str(report)
    written = onnx.load(path)
    onnx.checker.check_model(written, full_check=True)
    reversing = [
        node for node in written.graph.node if node.op_type == "Slice" and "flip" in node.name
    ]
    assert not reversing
    inputs = blocks.zoo_inputs(13, 9, boxes=5)
    assert_matches(hosts.run_session(hosts.session(path), inputs), list(model(*inputs).values()))


@pytest.mark.parametrize("bound", [False, True])
def test_a_known_block_is_captured_when_it_is_the_whole_model(bound, tmp_path):
    block = blocks.CARAFE(3)
    model = block.forward if bound else block
    report = trt_plugins.export(model, torch.randn(1, 3, 6, 5), tmp_path / "block.onnx")
    assert report.plugin_nodes == {"Carafe": 1}
    assert report.max_difference < 1e-4


def test_model_is_left_alone_after_an_error(tmp_path):
    class Failing(blocks.Zoo):
        def forward(self, *inputs):
            self.cache = super().forward(*inputs)
            raise ValueError("the model's own error")

    model = Failing()
    before = snapshot(model)
    with pytest.raises(ValueError, match="own error"):
        trt_plugins.export(model, blocks.zoo_inputs(), tmp_path / "model.onnx", dtype=torch.float16)
    assert snapshot(model) == before
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flaw", ["permuted", "reflecting"])
@pytest.mark.parametrize("example", [torch.randn, torch.zeros])
def test_impostor_is_kept(flaw, example, tmp_path):
    model, x = blocks.unfolding_carafe(**{flaw: True}), example(1, 3, 8, 8)
    if flaw == "permuted":
        # With its fresh weights, nothing tells this block from the real one.
        assert_matches(model(x), ops.carafe_logits(x, model.enc(model.comp(x)), 5), torch.float16)
    report = trt_plugins.export(model, (x,), tmp_path / "model.onnx", dynamo=False, recognise=False)
    assert report.plugin_nodes == {}
    assert "differs from ours" in report.kept[0]


def test_block_that_cannot_run_is_replaced_and_called_unchecked(tmp_path):
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden_from_modules = [blocks.Correlation()]

        def match(self, inputs):
            return {"cost": self.hidden_from_modules[0](inputs["a"], inputs["b"])}

    a, b = torch.randn(2, 1, 3, 6, 7)
    report = trt_plugins.export(Holder().match, ({"a": a, "b": b},), tmp_path / "model.onnx")
    assert "unchecked, since the original cannot run here (correlation_cuda" in report.replaced[0]
    actual = hosts.run_session(hosts.session(tmp_path / "model.onnx"), [a, b])
    assert_matches(actual, stock.correlation(a, b, (3, 3), dilation_patch=(2, 2)))


def test_captured_call_missing_from_the_file_is_an_error(tmp_path):
    def branching(a, b):
        return a + b if torch.onnx.is_in_onnx_export() else blocks.build_gwc_volume(a, b, 2, 1)

    with pytest.raises(
        PluginError, match=r"build_gwc_volume was captured as Correlation, but is missing"
    ):
        trt_plugins.export(
            hosts.Function(branching),
            blocks.zoo_inputs()[:2],
            tmp_path / "model.onnx",
            dynamo=False,
        )


def test_autograd_functions_apply_is_captured(tmp_path):
    model = hosts.Function(lambda x, masks: blocks.carafe_naive(x, masks, 3, 1, 1))
    inputs = torch.randn(1, 2, 4, 5), torch.randn(1, 9, 4, 5)
    assert trt_plugins.export(model, inputs, tmp_path / "model.onnx").plugin_nodes == {"Carafe": 1}


def test_users_own_rule(tmp_path, monkeypatch):
    class TopPool(nn.Module):
        def forward(self, x):
            return torch.stack([x[:, :, row:].amax(2) for row in range(x.shape[2])], 2)

    monkeypatch.setattr(
        capture.discovery,
        "RULES",
        [capture.Rule("TopPool", lambda self, x: ops.corner_pool(x, "top"))],
    )
    report = trt_plugins.export(
        TopPool(), (torch.randn(1, 2, 5, 3),), tmp_path / "model.onnx", dynamo=False
    )
    assert (report.plugin_nodes, report.max_difference) == ({"CornerPool": 1}, 0)


def test_model_without_our_ops_exports_as_it_would_without_us(tmp_path):
    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Sequential(
                nn.MaxPool2d(2), nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()
            )
            self.up, self.out = nn.ConvTranspose2d(4, 3, 2, 2), nn.Conv2d(6, 2, 1)

        def forward(self, x):
            return self.out(torch.cat([x, self.up(self.down(x)).relu()], 1))

    def content(model):
        graph = model.graph
        return (
            [(node.op_type, node.input, node.output, node.attribute) for node in graph.node],
            graph.initializer,
            graph.input,
            model.opset_import,
        )

    model, x = UNet().eval(), torch.randn(1, 3, 8, 8)
    report = trt_plugins.export(model, (x,), tmp_path / "ours.onnx")
    assert "dense" in report.kept[0]
    assert content(onnx.load(tmp_path / "ours.onnx")) == content(
        torch.onnx.export(model, (x,), verbose=False).model_proto
    )


def test_stand_ins_never_shadow_an_installed_package(tmp_path):
    (tmp_path / "mmcv").mkdir()
    (tmp_path / "mmcv/__init__.py").write_text(
        "import importlib; ext = importlib.import_module('mmcv._ext')"
    )
    (tmp_path / "correlation_cuda.py").write_text("real = True")
    script = """
import torch, trt_plugins
print(trt_plugins.compat.install(), trt_plugins.compat.install())
import correlation_cuda, mmcv
from spatial_correlation_sampler import SpatialCorrelationSampler
out = torch.empty(1, 1, 1, 1)
mmcv.ext.roi_pool_forward(torch.arange(4.0).view(1, 1, 2, 2), torch.tensor([[0.0, 0, 0, 1, 0]]), out, None, 1, 1, 1.0)
print(correlation_cuda.real is True, out.item())
mmcv.ext.nms_rotated()
"""
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert done.stdout == "['mmcv._ext', 'spatial_correlation_sampler'] []\nTrue 1.0\n"
    assert "mmcv._ext.nms_rotated needs a compiled package" in done.stderr


def test_depthwise_deconvolution_absorbs_its_norm_and_activation(tmp_path):
    model = nn.Sequential(
        nn.ConvTranspose2d(4, 4, 4, 2, 1, groups=4), nn.BatchNorm2d(4), nn.ReLU6()
    )
    report = trt_plugins.export(model, (9 * torch.randn(1, 4, 5, 5),), tmp_path / "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert ([node.op_type for node in graph.node], len(graph.initializer)) == (["Deconv"], 2)
    assert report.max_difference < 1e-5
