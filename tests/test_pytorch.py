"""The ops behave like PyTorch's own."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import onnx_ir
import pytest
import torch
import torchvision
from support import cases, hosts
from support.compare import as_list, assert_matches
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from trt_plugins import PluginError, native, nn, ops
from trt_plugins.onnx import graphs


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == native.DOMAIN:
            self.calls.append((func, args))
        return func(*args, **(kwargs or {}))


def case_that_calls_us(name):
    """Up to three axes, `conv` may be PyTorch's."""
    candidates = (cases.make(name, seed, tiny=True) for seed in range(99))
    return next(case for case in candidates if name != "conv" or case.features[0].dim() > 5)


def with_gradients(function, case, device):
    inputs = case.inputs(device=device)
    leaves = [x.requires_grad_() for x in inputs[: len(case.features)]]
    outputs = as_list(function(*inputs))
    return [*outputs, *torch.autograd.grad(outputs[0].square().sum(), leaves)]


@pytest.mark.parametrize("name", cases.TABLE)
def test_opcheck(name, device):
    case = case_that_calls_us(name)
    with OurCalls() as seen:
        with_gradients(case.ours, case, device)
    assert seen.calls
    for overload, arguments in seen.calls:
        differentiable = not overload.__name__.split(".")[0].endswith(("gradient", "masks"))
        ports = [argument.name for argument in overload._schema.arguments]

        def leaf(x, wanted=differentiable):
            return (
                x.detach().requires_grad_(wanted and x.is_floating_point())
                if isinstance(x, torch.Tensor)
                else x
            )

        leaves = [
            list(map(leaf, x))
            if isinstance(x, list)
            else leaf(x, differentiable and port not in ("like", "boxes"))
            for port, x in zip(ports, arguments, strict=True)
        ]
        torch.library.opcheck(overload, leaves)


@pytest.mark.parametrize("name", cases.TABLE)
def test_compile_and_export(name, device):
    case = case_that_calls_us(name)
    expected = with_gradients(case.ours, case, device)
    torch.compiler.reset()
    assert_matches(
        with_gradients(torch.compile(case.ours, fullgraph=True, backend="aot_eager"), case, device),
        expected,
    )
    inputs = tuple(case.inputs(device=device))
    program = torch.export.export(hosts.Function(case.ours), inputs).run_decompositions()
    assert native.DOMAIN in str(program.graph)
    assert_matches(as_list(program.module()(*inputs))[0], expected[0])


def test_inductor_with_dynamic_sizes(device):
    def network(x, logits):
        return ops.corner_pool(
            ops.correlation(*ops.carafe_logits(x.sin(), logits, 3).chunk(2, 1), 3), "top"
        ).cos()

    compiled = torch.compile(network, fullgraph=True, dynamic=True)
    for size in ((5, 7), (8, 6)):
        inputs = [torch.randn(2, channels, *size, device=device) for channels in (4, 36)]
        assert_matches(compiled(*inputs), network(*inputs))


@pytest.mark.parametrize("name", cases.TABLE)
def test_any_strides(name, device):
    case = cases.make(name, 1)
    inputs = case.inputs(device=device)
    channels_last = [
        x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in inputs
    ]
    gapped = [torch.stack([x, x], -1)[..., 0] for x in inputs]
    for strided in (channels_last, gapped):
        assert_matches(case.ours(*strided), case.ours(*inputs))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_autocast(half, device):
    features = torch.randn(1, 4, 6, 7, device=device, requires_grad=True)
    masks = torch.randn(1, 9, 12, 14, device=device).softmax(1).requires_grad_()
    boxes, coords = (
        torch.tensor([[0, 2050.0, 0, 6001, 5000]], device=device),
        3 + features[:, :2].detach(),
    )

    def network(x):
        return [
            ops.carafe(x, masks, 3),
            ops.correlation(x, features, 3),
            ops.corr_lookup(features, [x], coords, 1),
            ops.conv_transpose(x, masks[0, :4, None, :2, :2], groups=4),
            ops.roi_pool(x, boxes, 2, 1 / 1024),
        ]

    with torch.autocast(device, half):
        actual = network(features.to(half))
    assert {y.dtype for y in actual} == {half}
    assert_matches(actual, network(features), half)
    assert {grad.dtype for grad in torch.autograd.grad(actual[0].sum(), [features, masks])} == {
        torch.float32
    }


MODULES = [
    (nn.CARAFE(3), [(1, 2, 3, 3), (1, 9, 6, 6)]),
    (nn.CARAFEPack(2, 2), [(1, 2, 3, 3)]),
    (nn.Correlation(3, reduction="sum"), [(1, 2, 3, 3)] * 2),
    (nn.ConvTranspose(2, 4, 3, 2, groups=2, dims=1), [(1, 2, 5)]),
    (nn.Conv(2, 3, 2, dims=4), [(1, 2, 3, 3, 3, 3)]),
    (nn.RoIPool(2), [(1, 2, 3, 3), (4, 5)]),
    (nn.CornerPool("top"), [(1, 2, 3, 3)]),
    (nn.MaxPool(2), [(1, 2, 4, 4)]),
    (nn.AvgPool(2, ceil_mode=True), [(1, 2, 5)]),
]


@pytest.mark.parametrize(
    ("module", "shapes"), MODULES, ids=[type(module).__name__ for module, _ in MODULES]
)
def test_modules_copy_and_pickle(module, shapes):
    inputs = [torch.rand(shape) for shape in shapes]
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert repr(twin) == repr(module)
        assert_matches(twin(*inputs), module(*inputs), exact=True)


def test_state_dicts_are_pytorchs():
    x = torch.randn(1, 4, 5, 6)
    for ours, theirs in ((nn.ConvTranspose, torch.nn.ConvTranspose2d), (nn.Conv, torch.nn.Conv2d)):
        module, original = ours(4, 6, 3, 2, 1, groups=2), theirs(4, 6, 3, 2, 1, groups=2)
        module.load_state_dict(original.state_dict())
        assert_matches(module(x), original(x))


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_follows_pytorchs_setting(allowed):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        written = hosts.legacy_export(ops.conv_transpose, [torch.ones(1, 1, 2, 2)] * 2)
    assert graphs.attributes_of(onnx_ir.from_proto(written).graph[-1])["allow_tf32"] == allowed


@pytest.mark.parametrize("name", cases.TABLE)
def test_output_may_be_changed_in_place_before_backward(name):
    candidates = (cases.make(name, seed, tiny=True) for seed in range(99))
    case = next(c for c in candidates if not getattr(c.ours, "keywords", {}).get("activation"))
    expected = with_gradients(lambda *x: as_list(case.ours(*x))[0].relu(), case, "cpu")
    assert_matches(
        with_gradients(lambda *x: as_list(case.ours(*x))[0].relu_(), case, "cpu"), expected
    )


@pytest.mark.parametrize("name", cases.TABLE)
def test_func_grad_is_right_and_forward_mode_raises(name):
    case = case_that_calls_us(name)
    inputs, count = case.inputs(), len(case.features)

    def first_output(*features):
        return as_list(case.ours(*features, *inputs[count:]))[0]

    gradient = torch.func.grad(lambda *x: first_output(*x).square().sum(), tuple(range(count)))
    assert_matches(gradient(*inputs[:count]), with_gradients(case.ours, case, "cpu")[-count:])
    features = tuple(inputs[:count])
    with pytest.raises(PluginError, match="forward-mode"):
        torch.func.jvp(first_output, features, features)
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(PluginError, match="forward-mode"):
        first_output(forward_ad.make_dual(features[0], features[0]), *features[1:])


@pytest.mark.parametrize("name", cases.TABLE)
def test_view_with_a_pending_sign(name):
    case = cases.make(name, 1)
    first, *rest = case.inputs()
    assert_matches(case.ours(torch._neg_view(first), *rest), case.ours(-first, *rest), exact=True)


@pytest.mark.parametrize("number", [np.int64, np.int32])
def test_numpy_integers_are_sizes(number):
    x, weight, boxes = torch.randn(1, 4, 6, 6), torch.randn(4, 2, 3, 3), torch.rand(2, 5)

    def results(n, pair):
        torch.manual_seed(0)
        values, indices = ops.max_pool(x, pair([2, 2]), n(2), return_indices=True)
        return [
            ops.carafe(x, x.repeat(1, 9, 1, 1), n(3), n(4), n(1)),
            ops.correlation(x, x, n(3), groups=n(2), padding=pair([1, 0, 0, 1])),
            ops.corr_lookup(x, ops.corr_pyramid(x, n(2)), x[:, :2], n(1)),
            ops.conv_transpose(x, weight, None, n(2), pair([1, 1]), groups=n(2)),
            ops.conv(x, weight, None, n(2), groups=n(2), centered=True),
            ops.roi_pool(x, boxes, n(2)),
            ops.avg_pool(x, n(2), pair([1, 2]), divisor_override=n(3)),
            ops.max_unpool(values, indices, n(2), output_size=pair([6, 6])),
            nn.ConvTranspose(n(4), n(2), n(3), n(2))(x),
            nn.CARAFEPack(n(4), n(2), n(3))(x),
        ]

    expected = results(int, list)
    assert_matches(results(number, lambda values: np.array(values, number)), expected, exact=True)
    with pytest.raises(PluginError, match=r"patch_size is 2\.5, expected an integer"):
        ops.correlation(x, x, 2.5)


def test_roi_pool_takes_a_list_of_boxes():
    x = torch.randn(3, 2, 9, 9)
    boxes = [torch.tensor([[1.0, 2, 6, 8], [0, 0, 3, 3]]), torch.zeros(0, 4), 8 * torch.eye(4)[2:]]
    assert_matches(ops.roi_pool(x, boxes, 2), torchvision.ops.roi_pool(x, boxes, 2), exact=True)
    with pytest.raises(PluginError, match=r"image 0 have shape \[1, 5\]"):
        ops.roi_pool(x, [torch.zeros(1, 5)], 2)


def test_training_survives_a_change_in_the_exporters(tmp_path):
    script = """
import sys, torch, onnxscript.values
del onnxscript.values.TracedOnnxFunction, torch.onnx.register_custom_op_symbolic
import trt_plugins
model, x = trt_plugins.nn.CARAFEPack(2, 2), torch.randn(1, 2, 3, 3)
model(x).sum().backward()
print("trained")
trt_plugins.export(model, x, sys.argv[1])
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model.onnx"], capture_output=True, text=True
    )
    assert done.stdout == "trained\n"
    assert "could not add its ops to the exporter" in done.stderr


@pytest.mark.gpu
def test_runs_on_the_current_stream():
    x, stream = torch.zeros(1, 2, 8, 8, device="cuda"), torch.cuda.Stream()
    ops.corner_pool(x, "top")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        y = ops.corner_pool(x.add_(1), "top")
    stream.synchronize()
    assert bool((y == 1).all())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_runs_on_the_tensors_own_device():
    x = torch.randn(1, 2, 8, 8, device="cuda:1")
    assert_matches(ops.max_pool(x, 2), functional.max_pool2d(x, 2), exact=True)
    assert torch.cuda.current_device() == 0
