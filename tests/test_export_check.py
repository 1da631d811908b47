"""What `export` calls right is right, and what it did not compare it does not vouch for."""

import pytest
import torch
from support import hosts
from torch import nn

import trt_plugins
from trt_plugins import PluginError, ops

pytestmark = pytest.mark.filterwarnings("error:.*(departs|not fully checked)")
FREE_AXES = {"input_names": ["x"], "dynamic_axes": {"x": [0, 2, 3]}}


@pytest.fixture
def export(tmp_path):
    def run(model, *args, dynamo=False, **options):
        model = model if isinstance(model, nn.Module) else hosts.Function(model)
        return trt_plugins.export(model, args, tmp_path / "model.onnx", dynamo=dynamo, **options)

    return run


def feature_map():
    return torch.randn(2, 4, 8, 8)


@pytest.mark.parametrize("axis", [0, 2, 3])
def test_frozen_size_shows_at_the_second_size(export, axis):
    with pytest.warns(UserWarning, match="departs from the model's on a second size"):
        report = export(lambda x: x / float(x.shape[axis]), feature_map(), **FREE_AXES)
    assert report.max_difference > 0.01 and "WRONG" in str(report)


def test_file_that_fails_at_the_second_size(export):
    with pytest.warns(UserWarning, match="departs from the model on a second size .* it fails"):
        export(lambda x: x + torch.ones(int(x.shape[3])), feature_map(), **FREE_AXES)


def test_second_size_keeps_to_what_the_model_takes(export):
    def network(x):
        assert x.shape[0] == 2 and x.shape[2] % 8 == 0
        return ops.corner_pool(x, "top")

    assert (
        export(network, feature_map(), **FREE_AXES).checked_on[2]
        == "a second size (x [2, 4, 16, 16])"
    )
    free = ({3: torch.export.Dim("width", max=10)},)
    report = export(nn.ReLU(), feature_map(), dynamo=True, dynamic_shapes=free)
    assert report.checked_on[2].endswith("[2, 4, 8, 10])")


@pytest.mark.parametrize("example", [torch.zeros, torch.ones, torch.randn])
def test_frozen_value_shows_on_fresh_inputs(export, example):
    with pytest.warns(UserWarning, match="departs from the model's on fresh inputs"):
        export(lambda x: x - x.mean().item(), example(1, 2, 8, 8))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 3e-4), (torch.float16, 1.5e-2)])
def test_warns_at_the_precision_of_the_type(export, dtype, error):
    class Network(nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * (1 + self.error * torch.onnx.is_in_onnx_export())

    model = Network(4, 4, 3)
    model.error = 0
    export(model, feature_map(), dtype=dtype)
    model.error = error
    with pytest.warns(UserWarning, match="departs"):
        export(model, feature_map(), dtype=dtype)


def test_one_wrong_value_is_enough(export):
    def network(x):
        error = 0.01 if torch.onnx.is_in_onnx_export() else 0.0
        return x + error * (torch.arange(x.shape[0]) == 7)

    with pytest.warns(UserWarning, match="departs"):
        export(network, torch.randn(100_000))


def test_model_that_amplifies_its_rounding_draws_no_warning(export):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), hosts.Function(lambda x: (1000 * x).sin()))
    assert export(model, torch.randn(1, 64, 8, 8)).max_difference > 1e-4


def test_random_output_is_not_vouched_for(export):
    with pytest.warns(UserWarning, match="randomness"):
        report = export(lambda x: (x + 1, x + torch.randn_like(x)), feature_map())
    assert len(report.not_compared) == 1 and not report.departures


def test_size_at_which_rounding_swamps_the_output_is_not_vouched_for(export):
    def network(x):
        return (x * 1e-3 * 10 ** (x.shape[3] - 8)).sum(1).sin() / float(x.shape[3])

    with pytest.warns(UserWarning, match="on a second size .* own rounding"):
        report = export(network, 100 * feature_map(), **FREE_AXES)
    assert report.checked_on == ["the example", "fresh inputs"]


def test_empty_output_is_said_to_be_so(export):
    def network(x, boxes):
        return ops.roi_pool(x, boxes, 2), x.relu()

    with pytest.warns(UserWarning, match="it is empty"):
        report = export(network, feature_map(), torch.zeros(0, 5))
    assert report.max_difference == 0 and "Not compared" in str(report)
    with pytest.warns(UserWarning, match="was not fully checked"):
        report = export(lambda *inputs: network(*inputs)[0], feature_map(), torch.zeros(0, 5))
    assert report.max_difference is None and "nothing was compared" in report.unchecked


@pytest.mark.parametrize("check", [False, True])
def test_float64_node_is_an_error(export, check, tmp_path):
    with pytest.raises(PluginError, match="float64"):
        export(lambda x: ops.corner_pool(x, "top"), feature_map().double(), check=check)
    assert not list(tmp_path.iterdir())


def test_invalid_file_is_an_error(export, tmp_path):
    class Mistyped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def symbolic(g, x):
            return g.op("Not", x)

    with pytest.raises(PluginError, match="not valid"):
        export(Mistyped.apply, feature_map())
    assert not list(tmp_path.iterdir())
