"""Channels-last from PyTorch: functions, modules and `accelerate`."""

import copy
import functools
import pickle

import pytest
import torch
from support import blocks, cases, hosts
from support.capture import ops_run_by
from support.compare import as_list, assert_matches

import trt_plugins
from trt_plugins import PluginError, nn, ops

LAST = torch.channels_last


def is_channels_last(x):
    return x.movedim(1, -1).is_contiguous()


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x


def with_gradients(function, inputs, count):
    leaves = [x.detach().requires_grad_() for x in inputs[:count]]
    outputs = as_list(function(*leaves, *inputs[count:]))
    return outputs, torch.autograd.grad(outputs[0].clamp(min=-1e3).square().sum(), leaves)


def in_format(case, memory_format):
    return lambda *inputs: case.ours(*inputs, memory_format=memory_format)


@pytest.mark.parametrize("name", cases.TABLE)
def test_results_gradients_and_strides(name, device):
    for seed in range(4):
        case = cases.make(name, seed, tiny=name == "max_unpool")
        rows, count = case.inputs(device=device), len(case.features)
        expected = with_gradients(case.ours, rows, count)
        for inputs in (rows, list(map(channels_last, rows))):
            outputs, gradients = with_gradients(in_format(case, LAST), inputs, count)
            assert_matches(
                [*outputs, *gradients], [*expected[0], *expected[1]], note=f"seed {seed}"
            )
            assert all(map(is_channels_last, outputs))
            assert all(y.is_contiguous() for y in as_list(case.ours(*inputs)))
            preserved = as_list(in_format(case, torch.preserve_format)(*inputs))
            assert_matches(preserved, expected[0])
            first = inputs[-1] if name == "volume_lookup" else inputs[0]
            follows = torch.Tensor.is_contiguous if first.is_contiguous() else is_channels_last
            assert all(map(follows, preserved))


@pytest.mark.parametrize("name", cases.TABLE)
def test_compiler_sees_the_true_strides(name, device):
    case = cases.make(name, 2, tiny=True)
    function, inputs = in_format(case, LAST), case.inputs(device=device)

    def with_strides(*inputs):
        outputs = as_list(function(*inputs))
        return outputs, [y.stride() for y in outputs]

    torch.compiler.reset()
    outputs, traced = torch.compile(with_strides, backend="aot_eager", fullgraph=True)(*inputs)
    assert_matches(outputs, as_list(case.ours(*inputs)))
    for y, strides in zip(outputs, traced, strict=True):
        assert is_channels_last(y) and is_channels_last(torch.empty_strided(y.shape, strides))


def test_inductor_at_dynamic_sizes_with_gradients(device):
    def network(x, logits, **options):
        y = ops.carafe_logits(x.sin(), logits, 3, **options)
        return ops.correlation(*y.chunk(2, 1), 3, **options).cos()

    compiled = torch.compile(
        functools.partial(network, memory_format=LAST), fullgraph=True, dynamic=True
    )
    for size in ((5, 7), (8, 6)):
        inputs = [channels_last(torch.randn(2, count, *size, device=device)) for count in (4, 36)]
        (outputs, gradients), expected = (with_gradients(f, inputs, 2) for f in (compiled, network))
        assert_matches([*outputs, *gradients], [*expected[0], *expected[1]])
        assert is_channels_last(outputs[0])


MAP = (2, 4, 4, 6)
MODULES = {
    nn.CARAFE: ([3], [MAP, (2, 9, 8, 12)]),
    nn.CARAFEPack: ([4, 2], [MAP]),
    nn.Correlation: ([3], [MAP, MAP]),
    nn.ConvTranspose: ([4, 2, 3], [MAP]),
    nn.Conv: ([4, 2, 3], [MAP]),
    nn.RoIPool: ([2], [MAP, (3, 5)]),
    nn.CornerPool: (["top"], [MAP]),
    nn.MaxPool: ([2], [MAP]),
    nn.AvgPool: ([2], [MAP]),
}


@pytest.mark.parametrize("kind", MODULES)
def test_modules(kind):
    arguments, shapes = MODULES[kind]
    module, plain = kind(*arguments, memory_format=LAST), kind(*arguments)
    plain.load_state_dict(module.state_dict())
    inputs = [torch.rand(shape) for shape in shapes]
    expected = plain(*inputs)
    assert expected.is_contiguous()
    accelerated = trt_plugins.accelerate(plain, memory_format=LAST)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), accelerated):
        assert_matches(twin(*inputs), expected)
        assert is_channels_last(twin(*inputs))


@pytest.mark.filterwarnings("error:trt_plugins")
@pytest.mark.parametrize("compiled", [False, True])
def test_accelerate(compiled, device):
    model = blocks.Zoo().to(device, memory_format=LAST)
    inputs = [channels_last(x.to(device)) for x in blocks.zoo_inputs()]
    expected = with_gradients(lambda *x: list(model(*x).values()), inputs, 1)
    trt_plugins.accelerate(model, memory_format=LAST)
    torch.compiler.reset()
    fast = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    outputs, gradients = with_gradients(lambda *x: list(fast(*x).values()), inputs, 1)
    assert_matches([*outputs, *gradients], [*expected[0], *expected[1]])
    results = fast(*inputs)
    assert all(
        is_channels_last(results[key])
        for key in ("first", "lookups", "boxes", "unpooled", "deconv")
    )
    assert ops_run_by(fast, *inputs) == blocks.ZOO_NODES
    assert ops.corner_pool(inputs[0], "top").is_contiguous()


@pytest.mark.parametrize("dynamo", [False, True])
def test_file_is_the_same_in_either_format(dynamo, tmp_path):
    model, path = nn.CARAFEPack(4, 2, memory_format=LAST), tmp_path / "model.onnx"
    report = trt_plugins.export(model, channels_last(torch.randn(MAP)), path, dynamo=dynamo)
    assert hosts.plugin_nodes(path) == ["Carafe"] and report.max_difference < 1e-5


def test_unknown_format_is_refused():
    with pytest.raises(PluginError, match="memory_format is 'nhwc'"):
        ops.corner_pool(torch.ones(MAP), "top", memory_format="nhwc")
    with pytest.raises(PluginError, match="memory_format is None"):
        trt_plugins.accelerate(torch.nn.ReLU(), memory_format=None)
