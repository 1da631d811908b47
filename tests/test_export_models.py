"""`export` takes every model that PyTorch's exporter takes, and leaves it as it was."""

import copy
import types

import pytest
import torch
import torchvision
from support import blocks, hosts
from support.compare import assert_matches
from torch import nn
from torch.nn import functional

import trt_plugins
from trt_plugins import ops

pytestmark = pytest.mark.filterwarnings("error:.*(departs|not fully checked)")
FREE = torch.export.Dim.DYNAMIC
both_exporters = pytest.mark.parametrize("dynamo", [False, True])


@pytest.fixture
def export(tmp_path):
    def run(model, *args, **options):
        report = trt_plugins.export(model, args, tmp_path / "model.onnx", **options)
        assert report.max_difference < 1e-4 and "fresh inputs" in report.checked_on, report
        return report

    return run


def feature_map():
    return torch.randn(1, 3, 6, 7)


@both_exporters
def test_module_objects_that_are_shared(export, dynamo):
    block, activation = blocks.carafe_with(), nn.SiLU()
    block.comp = nn.Sequential(block.comp, activation)
    model = nn.Sequential(activation, block, activation, block)
    assert export(model, feature_map(), dynamo=dynamo).plugin_nodes == {"Carafe": 2}


@both_exporters
def test_list_of_boxes(export, dynamo):
    pool = torchvision.ops.RoIPool(2, 0.5)
    model = hosts.Function(lambda x, boxes: pool(x, [boxes]))
    report = export(model, feature_map(), torch.tensor([[1.0, 2, 9, 11]]), dynamo=dynamo)
    assert (report.plugin_nodes, report.kept) == ({"RoiMaxPool": 1}, [])


@both_exporters
def test_model_that_reads_its_lookups_volume(export, dynamo):
    def match(a, b):
        lookup = blocks.CorrBlock(a, b, 1, 1)
        return lookup(2 + a[:, :2]), lookup.volume.levels[0].amax(3)

    report = export(hosts.Function(match), feature_map(), feature_map(), dynamo=dynamo)
    assert "the model reads its attribute 'volume'" in report.kept[0]


@both_exporters
def test_branches_that_no_output_needs(export, dynamo):
    def network(x):
        functional.max_pool2d(x, 2, return_indices=True)
        if not torch.onnx.is_in_onnx_export():
            blocks.build_gwc_volume(x, x, 2, 1)
        return x + 1

    report = export(hosts.Function(network), feature_map(), dynamo=dynamo)
    assert (report.plugin_nodes, report.replaced) == ({}, [])
    assert "another path" in report.kept[0]


@both_exporters
def test_keywords_unused_inputs_and_numbers(export, dynamo):
    class Network(nn.Module):
        def forward(self, a, unused, gain=2.0, b=None, count=3):
            volume = blocks.build_gwc_volume(right=b, left=a, num_groups=1, maxdisp=2)
            return {"volume": volume * gain, "best": volume.argmax(2), "width": a.shape[3]}

    keywords = {"b": feature_map(), "unused": feature_map(), "a": feature_map()}
    free = {"dynamic_shapes": dict.fromkeys(keywords, {3: FREE})} if dynamo else {}  # noqa: RUF024
    report = export(Network(), kwargs=keywords, dynamo=dynamo, **free)
    assert report.plugin_nodes == {"Correlation": 1}


def test_known_name_with_other_arguments_is_listed(export):
    class CornerPool(nn.Module):
        mode = "top"

        def forward(self, x, gain=2):
            return gain * x

    assert "not that block's arguments" in export(CornerPool(), feature_map(), dynamo=False).kept[0]


@both_exporters
@pytest.mark.parametrize("wrapped", ["model", "part", "in place", "data parallel"])
def test_compiled_and_wrapped_models(export, wrapped, dynamo):
    model = nn.Sequential(blocks.CARAFE(3))
    if wrapped == "model":
        model = torch.compile(model, backend="eager")
    elif wrapped == "part":
        model[0] = torch.compile(model[0], backend="eager")
    elif wrapped == "in place":
        model[0].compile(backend="eager")
    else:
        # Where there is one GPU, the wrapper moves the model to it.
        model = nn.DataParallel(model).cpu()
    layout = list(model.state_dict())
    assert export(model, feature_map(), dynamo=dynamo).plugin_nodes == {"Carafe": 1}
    assert list(model.state_dict()) == layout


@pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript compiler"
)
def test_scripted_model(export):
    model = torch.jit.script(nn.Sequential(nn.ConvTranspose2d(3, 3, 2, 2, groups=3)))
    assert export(model, feature_map(), dynamo=False).plugin_nodes == {"Deconv": 1}


@both_exporters
def test_one_dummy_for_two_inputs(export, dynamo, tmp_path):
    model, dummy = hosts.Function(lambda a, b: ops.correlation(a, b, 3)), feature_map()
    export(model, dummy, dummy, dynamo=dynamo)
    inputs = [feature_map(), feature_map()]
    assert_matches(
        hosts.run_session(hosts.session(tmp_path / "model.onnx"), inputs), model(*inputs)
    )


def test_filter_that_is_expanded_over_the_channels(export):
    def resample(x):
        taps = torch.hann_window(6).expand(x.shape[1], 1, -1)
        x = functional.conv_transpose1d(
            functional.pad(x, (2, 2), "replicate"), taps, stride=2, groups=x.shape[1]
        )
        return functional.conv1d(x, taps, groups=x.shape[1])

    free = {"input_names": ["x"], "dynamic_axes": {"x": [2]}, "dynamo": False}
    assert export(hosts.Function(resample), torch.randn(1, 4, 9), **free).plugin_nodes == {
        "Deconv": 1
    }


def test_float64_block_is_kept(export):
    model = hosts.Function(lambda a, b: blocks.build_gwc_volume(a, b, 2, 1))
    report = export(model, feature_map().double(), feature_map().double(), dynamo=False)
    assert "float64" in report.kept[0]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.norm = blocks.CARAFE(3), nn.BatchNorm2d(5)
        self.register_buffer("steps", torch.ones(1))
        self.history, self.helper = [], types.SimpleNamespace(calls=0)

    def forward(self, x):
        x *= 2
        y = self.norm(self.block(x)) * self.steps
        self.steps += 1
        self.history.append(1)
        self.helper.calls += 1
        return y


@both_exporters
def test_state_and_inputs_are_as_they_were_and_the_file_holds_that_state(export, dynamo, tmp_path):
    model, x = Stateful(), feature_map()
    model.norm.eval()
    twin, given, random_state = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    export(model, x, dynamo=dynamo)
    assert torch.equal(x, given) and torch.equal(torch.get_rng_state(), random_state)
    assert (model.training, model.norm.training, model.history, model.helper.calls) == (
        True,
        False,
        [],
        0,
    )
    assert_matches(list(model.state_dict().values()), list(twin.state_dict().values()), exact=True)
    assert_matches(
        hosts.run_session(hosts.session(tmp_path / "model.onnx"), [x]), twin.eval()(given)
    )


def test_model_that_sets_cudnns_flags(export):
    def without_cudnn(x):
        with torch.backends.cudnn.flags(enabled=False):
            return x.sin()

    with torch.backends.cudnn.flags(allow_tf32=True):
        export(hosts.Function(without_cudnn), feature_map(), dynamo=False)
        assert torch.backends.cudnn.allow_tf32


def test_module_that_inherits_from_a_lookup(export):
    class Learned(blocks.CorrBlock, nn.Module):
        def __init__(self):
            nn.Module.__init__(self)
            self.project = nn.Conv2d(3, 3, 1)

    block = Learned()
    model = hosts.Function(lambda x: block.project(x))
    model.block = block
    export(model, feature_map(), dynamo=False)


def test_portable_export_where_the_tracer_loses_ranks(export):
    model, images = torchvision.models.optical_flow.raft_small(), torch.rand(2, 1, 3, 128, 160)
    free = {name: {2: "height", 3: "width"} for name in "ab"}
    options = {"input_names": ["a", "b"], "dynamic_axes": free, "kwargs": {"num_flow_updates": 1}}
    report = export(model, *images, portable=True, dynamo=False, **options)
    assert "by standard operators" in str(report) and len(report.checked_on) == 3
