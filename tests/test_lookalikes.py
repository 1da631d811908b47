"""A block with a known name is replaced only if it computes the same for every input."""

import random
import warnings

import pytest
import torch
import torchvision
from support import blocks, hosts
from support.capture import ops_run_by
from support.compare import assert_matches
from torch import nn
from torch.nn import functional

import trt_plugins
from models import stock

ACTIVATES = False


def stores_masks(block, masks):
    block.last_masks = masks
    return masks


def counts_calls(block, x, y):
    block.calls += 1
    return y


def logs_masks(block, masks):
    block.log.append(masks.shape)
    return masks


def zeroes_far_columns(block, x, y):
    y = y.clone()
    y[..., 1500:] = 0
    return y


def scales_large_areas(block, x, y):
    height, width = float(x.shape[2]), float(x.shape[3])
    area = height * width
    if area > 1e6:
        return 2 * y
    return y


def on_result(function, **attributes):
    return lambda: blocks.carafe_with(on_result=function, **attributes)


def on_masks(function, **attributes):
    return lambda: blocks.carafe_with(on_masks=function, **attributes)


# On a small example, each of these gives what the real block gives.
LOOKALIKES = {
    "far clamp": (on_result(lambda _, x, y: y.clamp(-1e9, 1e9)), "also runs clamp"),
    "nan_to_num": (on_result(lambda _, x, y: y.nan_to_num()), "also runs nan_to_num"),
    "rare dropout": (on_masks(lambda _, m: functional.dropout(m, 1e-9)), "also runs bernoulli"),
    "large images": (on_result(lambda _, x, y: 2 * y if x.shape[2] > 4000 else y), "branches"),
    "large areas": (on_result(lambda _, x, y: 2 * y if x[0, 0].numel() > 1e6 else y), "branches"),
    "one size": (on_result(lambda _, x, y: 2 * y if x.size(3) == 77 else y), "branches"),
    "multiples": (on_result(lambda _, x, y: y if x.size(3) % 97 else 2 * y), "branches"),
    "large batches": (on_result(lambda _, x, y: 2 * y if len(x) > 8 else y), "branches"),
    "plain int": (on_result(lambda _, x, y: y * max(1, int(x.size(2)) // 4000)), "branches"),
    "through variables": (on_result(scales_large_areas), "branches"),
    "first images": (on_result(lambda _, x, y: y[:8]), "branches"),
    "steps of size": (on_result(lambda _, x, y: y * (1 + x.size(3) // 2000)), "branches"),
    "chance": (on_result(lambda _, x, y: y if random.random() else -y), "a random choice"),
    "batches": (on_result(lambda _, x, y: y if x.shape[0] == 1 else 2 * y), "differs from ours"),
    "far columns": (on_result(zeroes_far_columns), "(differs from ours|branches)"),
    "values": (on_result(lambda _, x, y: y / 2 if y.sum().item() > 1e30 else y), "reads a tensor"),
    "fresh gain": (
        on_result(lambda block, x, y: y * block.gain, gain=nn.Parameter(torch.ones(1))),
        "differs from ours",
    ),
    "small offset": (on_result(lambda _, x, y: y + 1e-6), "differs from ours"),
    "detached masks": (on_masks(lambda _, masks: masks.detach()), "its gradient differs"),
    "stored masks": (on_masks(stores_masks), "stores 'last_masks'"),
    "a counter": (on_result(counts_calls, calls=0), "stores 'calls'"),
    "a log": (on_masks(logs_masks, log=[]), "stores 'log'"),
    "written input": (on_result(lambda _, x, y: (x.mul_(1), y)[1]), "changes its input"),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalike_is_kept_with_its_reason(name):
    make, reason = LOOKALIKES[name]
    model, x = trt_plugins.accelerate(make()), torch.randn(1, 3, 6, 7)
    with pytest.warns(UserWarning, match=f"kept .*CARAFE: .*{reason}"), torch.enable_grad():
        model(x)
    assert ops_run_by(model, x) == {}


def checks_its_input(block, x, y):
    assert x.shape[0] < 1000 and x.size(1) % 3 == 0
    if x.shape[2] > 10000:
        raise ValueError("too large")
    return y


def test_assertions_and_idle_layers_do_not_hide_the_real_block():
    block = blocks.carafe_with(lambda b, m: b.drop(m), checks_its_input, drop=nn.Dropout(0.5))
    model, x = trt_plugins.accelerate(block.eval()), torch.randn(1, 3, 6, 7)
    model(x)
    assert ops_run_by(model, x) == {"Carafe": 1}


@pytest.mark.filterwarnings("ignore:trt_plugins kept")
@pytest.mark.parametrize(
    "change",
    [
        "mode",
        "one layer's mode",
        "attribute",
        "entry",
        "global",
        "function",
        "weight",
        "hook",
        "no_grad",
    ],
)
def test_verdict_holds_for_one_set_of_settings(change, monkeypatch):
    def finish(block, x, y):
        if (
            block.activates
            or block.options["activates"]
            or ACTIVATES
            or not torch.is_grad_enabled()
        ):
            y = y.relu()
        return block.last(y) if block.bias is None else y + block.bias

    block = blocks.carafe_with(
        lambda block, masks: block.drop(masks),
        finish,
        drop=nn.Dropout(0.5),
        activates=False,
        options={"activates": False},
        last=torch.clone,
    )
    block.register_buffer("bias", None)
    model, x = trt_plugins.accelerate(block.eval()), torch.randn(1, 3, 6, 7)
    assert ops_run_by(model, x) == {"Carafe": 1}
    {
        "mode": model.train,
        "one layer's mode": model.drop.train,
        "attribute": lambda: setattr(model, "activates", True),
        "entry": lambda: model.options.update(activates=True),
        "global": lambda: monkeypatch.setitem(globals(), "ACTIVATES", True),
        "function": lambda: setattr(model, "last", torch.tanh),
        "weight": lambda: setattr(model, "bias", torch.ones(1)),
        "hook": lambda: model.unfold.register_forward_hook(lambda *_: None),
        "no_grad": lambda: None,
    }[change]()
    with torch.set_grad_enabled(change != "no_grad"):
        assert ops_run_by(model, x) == {}


def build_gwc_volume(left, right, maxdisp, num_groups):
    """The real one for a single group only."""
    return blocks.build_gwc_volume(left, right, maxdisp, num_groups) * num_groups


@pytest.mark.filterwarnings("ignore:trt_plugins kept")
def test_verdict_holds_for_one_set_of_arguments():
    def volumes(a, b):
        return [build_gwc_volume(a, b, 3, 1), build_gwc_volume(a, b, num_groups=2, maxdisp=3)]

    inputs = torch.randn(2, 1, 4, 5, 6)
    expected = volumes(*inputs)
    assert_matches(trt_plugins.accelerate(hosts.Function(volumes))(*inputs), expected)


@pytest.mark.filterwarnings("ignore:trt_plugins kept")
def test_trials_have_no_side_effects():
    def make():
        torch.manual_seed(1)
        block = blocks.carafe_with()
        block.comp = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout())
        return block

    seen, x, plain = [], torch.randn(2, 3, 6, 7), make()
    expected = [plain(x), torch.rand(3), *plain.state_dict().values()]
    model = trt_plugins.accelerate(make())
    model.enc.register_forward_hook(lambda *_: seen.append(1))
    assert_matches([model(x), torch.rand(3), *model.state_dict().values()], expected)
    assert seen == [1]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert ops_run_by(model, x) == {"Carafe": 1}


def roi_pool_module(convention):
    class RoIPool(nn.Module):
        output_size, spatial_scale = (3, 3), 0.25

        def forward(self, x, boxes):
            return stock.roi_pool(x, boxes, self.output_size, self.spatial_scale, convention)

    return RoIPool()


@pytest.mark.filterwarnings("ignore:trt_plugins kept")
@pytest.mark.parametrize("kind", ["torchvision's", "torchvision", "mmcv"])
def test_roi_pooling_keeps_its_rounding_after_dummy_boxes(kind):
    model = torchvision.ops.RoIPool(3, 0.25) if "'" in kind else roi_pool_module(kind)
    x, boxes = torch.randn(1, 2, 20, 24), torch.tensor([[0, 5.0, 7, 50, 61], [0, 11, 2, 90, 33]])
    expected = model(x, boxes)
    trt_plugins.accelerate(model)(x, torch.zeros(1, 5))
    assert_matches(model(x, boxes), expected, exact=True)
    assert ops_run_by(model, x, boxes) == ({} if kind == "torchvision" else {"RoiMaxPool": 1})


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    "error",
    [
        AssertionError(),
        ValueError("bad size"),
        RuntimeError("oops"),
        NotImplementedError("odd kernels"),
    ],
)
def test_models_own_error_propagates(error, tmp_path):
    x = torch.randn(1, 3, 6, 7)
    with pytest.raises(type(error)), warnings.catch_warnings(action="ignore"):
        trt_plugins.accelerate(blocks.carafe_with(raising(error)))(x)
    with pytest.raises(type(error)):
        trt_plugins.export(blocks.carafe_with(raising(error)), x, tmp_path / "model.onnx")


def test_unchecked_replacement_draws_a_warning():
    model = trt_plugins.accelerate(blocks.Correlation())
    with pytest.warns(UserWarning, match="replaced .*Correlation, unchecked"):
        model(*torch.randn(2, 1, 3, 6, 7))


def test_block_that_cannot_run_is_not_trusted_with_more_code():
    class CornerPool(nn.Module):
        mode = "top"

        def forward(self, x):
            import missing_extension

            return missing_extension.pool(x).clamp(0, 6)

    with pytest.warns(UserWarning, match="also calls clamp"), pytest.raises(ImportError):
        trt_plugins.accelerate(CornerPool())(torch.randn(1, 2, 3, 3))


def test_call_that_pytorch_refuses_stays_an_error(tmp_path):
    def round_trip(x):
        return functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2)

    even, odd = torch.randn(1, 4, 8, 8), torch.randn(1, 4, 9, 9)
    with pytest.raises(RuntimeError, match="invalid max index"):
        trt_plugins.export(hosts.Function(round_trip), odd, tmp_path / "model.onnx")
    model = trt_plugins.accelerate(hosts.Function(round_trip))
    assert ops_run_by(model, even) == {"PoolND": 1, "UnpoolND": 1}
    with pytest.raises(RuntimeError, match="invalid max index"):
        model(odd)
