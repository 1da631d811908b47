"""`lookup` chooses between a stored volume and a lookup on demand."""

import copy
import pickle

import onnx_ir as ir
import pytest
import torch
from support import blocks
from support.capture import ops_run_by
from support.compare import assert_matches
from torch import nn

import trt_plugins
from trt_plugins import PluginError
from trt_plugins.capture import lookups
from trt_plugins.cli import main

pytestmark = pytest.mark.filterwarnings("error:trt_plugins")
STORED, ON_DEMAND = {"VolumeLookup": 3}, {"CorrLookup": 3}
FREE = torch.export.Dim.DYNAMIC


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.update = nn.Conv2d(3, 8, 1), nn.Conv2d(18, 2, 1)

    def forward(self, a, b):
        first, second, start = self.encoder(a), self.encoder(b), 4 + a[:, :2]
        flow = blocks.CorrBlock(first, second, 2, 1)
        stereo = blocks.CorrBlock1D(first, second, 2, 1)
        return flow(start + self.update(flow(start))), stereo(start)


def images(height=10, width=12, device="cpu"):
    return tuple(torch.randn(2, 2, 3, height, width, device=device))


def with_gradients(model, inputs):
    outputs = model(*inputs)
    loss = sum(y.square().sum() for y in outputs)
    return [*outputs, *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_volume_pyramid_holds_the_products_with_each_level(layout, dtype, device):
    maps = torch.randn(2, 5, 4, 6, device=device), torch.randn(2, 5, 9, 15, device=device)
    a, b = (x.to(dtype).contiguous(memory_format=layout).requires_grad_() for x in maps)
    levels = [nn.functional.avg_pool2d(b.double(), size) for size in (1, 2, 4)]
    expected = [torch.einsum("nchw,ncyx->nhwyx", a.double(), x) / 5**0.5 for x in levels]
    actual = trt_plugins.ops.volume_pyramid(a, b, 3)
    assert_matches(actual, expected, dtype)
    gradients = [torch.autograd.grad(x[2].square().sum(), (a, b)) for x in (actual, expected)]
    assert_matches(*gradients, dtype)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("lookup", "nodes"), [("volume", STORED), ("on_demand", ON_DEMAND)])
def test_either_form_trains(lookup, nodes, compiled, device):
    model, inputs = Flow().to(device), images(device=device)
    expected = with_gradients(model, inputs)
    trt_plugins.accelerate(model, lookup=lookup)
    torch.compiler.reset()
    fast = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    assert_matches(with_gradients(fast, inputs), expected)
    assert ops_run_by(fast, *inputs) == nodes


def test_auto_follows_the_sizes_of_each_call(monkeypatch):
    monkeypatch.setattr(lookups, "SMALL_VOLUME", 40_000)
    model = trt_plugins.accelerate(Flow())
    assert ops_run_by(model, *images()) == STORED
    assert ops_run_by(model, *images(12, 12)) == {"CorrLookup": 2, "VolumeLookup": 1}


def test_compiler_with_free_sizes_stores_nothing():
    model, inputs = trt_plugins.accelerate(Flow()), images()
    torch.compiler.reset()
    fast = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_matches(fast(*inputs), model(*inputs))
    assert ops_run_by(fast, *inputs) == ON_DEMAND


def test_copies_keep_the_choice():
    model = trt_plugins.accelerate(Flow(), lookup="on_demand")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert ops_run_by(twin, *images()) == ON_DEMAND


def sides(height, width):
    return {"dynamic_shapes": [{2: height, 3: width}] * 2}


BOUNDED = sides(*(torch.export.Dim(name, min=8, max=40) for name in "hw"))
TRACED = {"dynamo": False, "input_names": ["a", "b"]}
TRACED_FREE = TRACED | {"dynamic_axes": {"a": [2, 3], "b": [2, 3]}}
# The flow's volume has 2 * 120 * (120 + 30) values on the example, and 2 * 1600 * 2000 at 40 by 40.
UNBOUNDED = "0.144 MB in float32 on the example, and its sizes have no bound"


@pytest.mark.parametrize(
    ("options", "nodes", "said"),
    [
        (TRACED, STORED, "stores its volume, which takes 0.144 MB in float32 ("),
        (TRACED | {"lookup": "on_demand"}, ON_DEMAND, "on demand. Its volume would take 0.144 MB"),
        (TRACED_FREE, ON_DEMAND, UNBOUNDED),
        (TRACED_FREE | {"lookup": "volume"}, STORED, UNBOUNDED),
        (sides(FREE, FREE), ON_DEMAND, UNBOUNDED),
        (BOUNDED, STORED, "0.144 MB in float32 on the example, and at most 25.6 MB"),
    ],
)
def test_export_says_what_it_chose(options, nodes, said, tmp_path):
    report = trt_plugins.export(Flow(), images(), tmp_path / "flow.onnx", **options)
    assert report.plugin_nodes == nodes and report.max_difference < 1e-3 and not report.departures
    assert len(report.lookups) == 2 and said in report.lookups[0]
    assert f"Lookup: {report.lookups[0]}" in str(report)
    assert all(f"by {next(iter(nodes))}, checked" in line for line in report.replaced)


def test_float16_file_builds_its_volumes_in_float16(tmp_path, device):
    model, inputs, path = Flow(), images(), tmp_path / "flow.onnx"
    report = trt_plugins.export(model, inputs, path, dtype=torch.float16)
    assert not report.departures and "0.072 MB in float16" in report.lookups[0]
    made = [node for node in ir.load(path).graph if node.op_type in ("MatMul", "VolumeLookup")]
    assert [node.outputs[0].dtype for node in made] == [ir.DataType.FLOAT16] * 7

    trt_plugins.convert(path, path, channels_last=True)
    loaded = trt_plugins.load_onnx(path, device=device)
    results = loaded({name: x.to(device) for name, x in zip("ab", inputs, strict=True)})
    assert_matches(list(results.values()), list(model(*inputs)), torch.bfloat16)


def test_command_line(tmp_path, capsys):
    shapes = ["--shapes", "a:1x3x8x8", "b:1x3x8x8"]
    arguments = [f"{__file__}:Flow", str(tmp_path / "flow.onnx"), *shapes, "--no-check"]
    assert main(["export", *arguments, "--lookup", "on_demand"]) == 0
    assert "3 CorrLookup" in capsys.readouterr().out


def test_unknown_policy_is_refused(tmp_path):
    with pytest.raises(PluginError, match="lookup is 'stored', expected one of auto, volume"):
        trt_plugins.accelerate(Flow(), lookup="stored")
    with pytest.raises(PluginError, match="lookup is None"):
        trt_plugins.export(Flow(), images(), tmp_path / "flow.onnx", lookup=None)
