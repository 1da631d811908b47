"""Bad input is a quick error that names the op and the cause. Bad values give documented results."""

import functools
import random

import onnxruntime
import pytest
import torch
from support import cases, hosts, nodes, tensorrt_host
from support.compare import assert_matches

from trt_plugins import PluginError, compat, native, ops
from trt_plugins.onnx import graphs
from trt_plugins.runtime import samples

pytestmark = pytest.mark.sanitized
DEPLOYED = [op.name for op in native.op_table().values() if op.deployed]
each_host = pytest.mark.parametrize("host", hosts.HOSTS)


def sample(op, device="cpu", **changes):
    node, feed = samples.sample(op)
    attributes = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in graphs.attributes_of(node).items()
    }
    attributes = {
        name: value for name, value in (attributes | changes).items() if value is not None
    }
    return nodes.NodeCall(op, attributes, [torch.from_numpy(x).to(device) for x in feed.values()])


def run_once(host, call, version):
    return hosts.opened(host, call, version)(call)


def message_of(action, capfd):
    """TensorRT's plugins report on stderr."""
    with pytest.raises(Exception) as caught:
        action()
    assert not isinstance(caught.value, AssertionError)
    return f"{caught.value} {capfd.readouterr().err}"


@each_host
@pytest.mark.parametrize("op", DEPLOYED)
def test_bad_attributes(op, host, capfd):
    for spec in native.op_table()[op].attributes:
        wrong = {
            "int": [
                (-1, "expected a value from"),
                (2**31 - 1, "expected a value from"),
                (1.5, "is a float"),
                ("x", "is a string"),
            ],
            "ints": [
                ((-(2**30),), "expected a value from"),
                ((1,) * 13, "at most 12"),
                ("x", "is a string"),
            ],
            "float": [
                (-1.0, "expected a value from"),
                (float("nan"), "expected a value from"),
                (1, "is an integer"),
            ],
            "floats": [((-1.0,), "expected a value from"), ((1, 2), "is a list of integers")],
            "string": [("nonsense", "expected one of"), (1, "is an integer")],
        }[spec.kind]
        wrong += [(None, "is missing")] * (spec.default is None)
        for value, cause in wrong:
            if value == spec.most:
                continue
            call = sample(op, **{spec.name: value})
            message = message_of(functools.partial(run_once, host, call, spec.since), capfd)
            assert all(part in message for part in (f"{op}: ", spec.name, cause)), message
    assert hosts.opened(host, sample(op))(sample(op))


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("PoolND", "stride", (2, 2)),
        ("PoolND", "kernel_size", 2),
        ("PoolND", "storage_order", 1),
        ("Deconv", "groups", 4),
        ("Deconv", "padding", "same"),
        ("Carafe", "scale_factor", 2),
        ("RoiMaxPool", "scale", 0.5),
    ],
)
def test_onnxruntime_itself_refuses_likely_wrong_names(op, name, value):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(native.library_path())
    model = hosts.node_model(sample(op, **{name: value})).SerializeToString()
    with pytest.raises(Exception, match=f"{op}: there is no attribute named '{name}'"):
        onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


@each_host
@pytest.mark.parametrize("op", DEPLOYED)
def test_wrong_rank_or_type(op, host, capfd):
    good = sample(op)
    for change, cause in (
        (lambda x: x.flatten(), "has rank 1"),
        (lambda x: x.int(), "int32|unsupported type"),
    ):
        call = nodes.NodeCall(op, good.attributes, [change(good.inputs[0]), *good.inputs[1:]])
        message = message_of(lambda call=call: hosts.opened(host, call)(call), capfd)
        assert op in message and any(part in message for part in cause.split("|")), message


@each_host
@pytest.mark.parametrize("op", [op for op in DEPLOYED if len(native.op_table()[op].inputs) > 1])
def test_mismatched_shapes_leave_the_session_usable(op, host, device, capfd):
    good = sample(op, device)
    run, first, second = hosts.opened(host, good), *good.inputs[:2]
    expected = run(good)
    inputs = (
        [first[:, 1:].contiguous(), second]
        if op in ("Deconv", "ConvND", "RoiPyramid", "VolumeLookup")
        else [first, second[..., 1:].contiguous()]
    )
    message = message_of(
        lambda: run(nodes.NodeCall(op, good.attributes, inputs + good.inputs[2:])), capfd
    )
    assert f"{op}: " in message and "expected" in message
    assert_matches(run(good), expected, exact=True)


@each_host
def test_output_size_that_overflows(host, capfd):
    call = nodes.NodeCall(
        "UnpoolND",
        {"kernel_shape": (2**16,) * 4},
        [torch.zeros((1,) * 6), torch.zeros((1,) * 6, dtype=torch.int64)],
    )
    if host == "tensorrt_host":
        message = message_of(lambda: hosts.build_layer(call, call.types()), capfd)
    else:
        message = message_of(lambda: hosts.opened(host, call)(call), capfd)
    assert "UnpoolND: y has 1.84467e+19 elements, expected at most 2^44" in message


@pytest.mark.parametrize("host", ["pytorch", "onnxruntime"])
def test_node_from_a_later_version(host, capfd):
    call = sample("CornerPool", plugin_version="3")
    assert "CornerPool: the node has plugin_version '3'" in message_of(
        lambda: hosts.opened(host, call)(call), capfd
    )


def test_wrong_device_and_python_arguments(device):
    x = torch.zeros(1, 2, 4, 4, device=device)
    for action, message in (
        (
            lambda: ops.correlation(x, x.to("cpu" if device == "cuda" else "meta"), 3),
            "Correlation: b is on",
        ),
        (lambda: ops.correlation(x, x.half(), 3), "Correlation: b is float16, expected float32"),
        (lambda: ops.correlation(x, x, (3, 3, 3)), "Correlation: patch_size has 3 entries"),
        (lambda: ops.carafe(x, x, 4), "Carafe: kernel_size is 4, expected an odd number"),
        (lambda: ops.carafe(x, x, 2**70), "Carafe: attribute kernel_size"),
        (lambda: ops.max_pool(x, 5), "PoolND: spatial axis 0 of x has size 4, too small"),
        (
            lambda: ops.conv_transpose(x, torch.zeros(2, 1, 1, 1, device=device), padding=2),
            "Deconv: a spatial size of the output is 0",
        ),
        (lambda: compat.flownet2.Correlation(kernel_size=2)(x, x), "Correlation: kernel_size is 2"),
    ):
        with pytest.raises(PluginError, match=message):
            action()


def every_kernel(call, device):
    op = native.op_table()[call.op]
    return [
        nodes.run_guarded(
            call.to(device), kernel, layout=native.Layout(kernel in op.channels_last_kernels)
        )
        for kernel in (op.cuda_kernels if device == "cuda" else op.cpu_kernels)
        # On CUDA it takes only what a row-major kernel can do in the room that its copies leave.
        if (device, kernel) != ("cuda", "transposed")
        and not (kernel.endswith("mma") and call.inputs[0].dtype == torch.float32)
    ]


UNUSABLE = [torch.nan, torch.inf, -torch.inf, 1e30, -1e30]


@pytest.mark.parametrize("convention", ["torchvision", "mmcv", "cntk_relative"])
def test_unusable_boxes_give_zeros(convention, device):
    good = [0, 0, 0, 1, 1]
    rows = [
        [value if at == field else entry for at, entry in enumerate(good)]
        for field in range(5)
        for value in UNUSABLE
    ]
    boxes = torch.tensor([*rows, [-1, *good[1:]], [2, *good[1:]], good, [1, 0, 0, 1e5, 1e5]])
    call = nodes.NodeCall(
        "RoiMaxPool",
        {"pooled_shape": (2, 2), "convention": convention},
        # One CUDA kernel takes only large maps, and one CPU kernel only small ones.
        [torch.ones(2, 9, *((90, 100) if device == "cuda" else (5, 6))), boxes],
    )
    for (y,) in every_kernel(call, device):
        assert y[:, :, 0, 0].mean(1).tolist() == [0] * (len(boxes) - 2) + [1, 1]
        assert not y[:-2].any()
    x = call.inputs[0].to(device).requires_grad_()
    ops.roi_pool(x, boxes[:-2].to(device), 2, 1, convention).sum().backward()
    assert not x.grad.any()


def test_unusable_coordinates_give_zeros(device, dtype):
    if device == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs Ampere")
    call = sample("CorrLookup")
    call.inputs = [x if at == 1 else x.to(dtype) for at, x in enumerate(call.inputs)]
    (expected,) = nodes.run_guarded(call, "plain")
    for at, value in enumerate(UNUSABLE):
        call.inputs[1][0, at % 2, 3, at], expected[0, :, 3, at] = value, 0
    for actual in every_kernel(call, device):
        assert_matches(actual, expected, dtype)


def test_unpooling_ignores_indices_out_of_range(device):
    call = sample("UnpoolND")
    call.inputs[0][0, 1, 2, :4] = 0
    expected = nodes.run_guarded(call)
    call.inputs[0][0, 1, 2, :4], call.inputs[1][0, 1, 2, :4] = (
        5,
        torch.tensor([-1, 12 * 16, 2**63 - 1, -(2**63)]),
    )
    for actual in every_kernel(call, device):
        assert_matches(actual, expected, exact=True)


def mutated(call, draw):
    """A few attributes and sizes changed, to small values or to extreme ones."""

    def number(spec):
        extreme = [spec.least, spec.most, spec.most + 1, spec.least - 1, 2**40]
        return int(draw.choice(extreme)) if draw.random() < 0.2 else draw.randint(-1, 5)

    attributes, shapes = dict(call.attributes), [list(x.shape) for x in call.inputs]
    for spec in draw.sample(
        specs := native.op_table()[call.op].attributes, min(len(specs), draw.randint(0, 2))
    ):
        if spec.kind == "ints":
            entries = list(attributes.get(spec.name) or [1] * (call.inputs[0].dim() - 2))
            entries[draw.randrange(len(entries))] = number(spec)
            attributes[spec.name] = tuple(entries)
        elif spec.kind == "floats":
            entries = attributes.get(spec.name) or [1.0]
            attributes[spec.name] = (*entries[:-1], float(min(number(spec), 2**40)))
        else:
            attributes[spec.name] = (
                draw.choice(spec.choices)
                if spec.choices
                else float(number(spec))
                if spec.kind == "float"
                else number(spec)
            )
    if draw.random() < 0.5:
        axis, size = draw.randrange(4), draw.choice([0, 1, 2, 7])
        for shape in shapes if draw.random() < 0.7 else [draw.choice(shapes)]:
            shape[axis % len(shape)] = size
    inputs = [
        (5 * torch.randn(shape)).to(x.dtype) for shape, x in zip(shapes, call.inputs, strict=True)
    ]
    return nodes.NodeCall(call.op, attributes, inputs)


@pytest.mark.parametrize("name", cases.TABLE)
def test_random_calls_are_refused_or_stay_in_bounds(name, device, request):
    draw, ran, refused = random.Random(0), 0, 0
    seeds = [
        call for seed in range(12) for call in nodes.calls_of(name, seed, backward=True, tiny=True)
    ]
    for _ in range(request.config.getoption("--fuzz")):
        call = mutated(draw.choice(seeds), draw)
        try:
            node = native.Node(call.op, call.attributes)
            node.workspace_bound(call.types())
            outputs = native.Plan(node, call.types(), cuda=False).outputs
        except PluginError as error:
            assert str(error).startswith(f"{call.op}: ")
            refused += 1
            continue
        if torch.Size(outputs[0].shape).numel() < 100_000:
            may_vary = native.op_table()[call.op].deployed and not call.attributes.get(
                "channels_last"
            )
            layouts = [native.ROW_MAJOR, native.CHANNELS_LAST, nodes.PADDED]
            actual = nodes.run_guarded(call.to(device), layout=layouts[ran % 3 * may_vary])
            assert not actual[0].isnan().any(), f"unwritten output or stray read: {call}"
            assert_matches(actual, nodes.run_guarded(call, "plain"), note=str(call))
            ran += 1
    assert ran and refused


@pytest.mark.parametrize("op", DEPLOYED)
def test_random_fields_never_crash_the_creator(op, request, capfd):
    draw, layer = random.Random(0), hosts.build_layer(sample(op))
    for _ in range(request.config.getoption("--fuzz")):
        fields = [field for field in layer.state if field[0] != "checksum" or draw.random() < 0.3]
        name, kind, data = fields.pop(draw.randrange(len(fields)))
        noise = draw.randbytes(draw.choice([0, 1, 4, 8, 16, 300]))
        fields.append(
            draw.choice(
                [
                    (name, draw.randrange(14), data + noise),
                    (name, kind, noise),
                    (draw.choice(fields)[0], kind, data),
                ]
            )
        )
        capfd.readouterr()
        try:
            tensorrt_host.Layer(layer.creator, fields, sample(op).types(), sample(op).types())
        except tensorrt_host.HostError:
            assert capfd.readouterr().err.startswith(f"[trt_plugins] {op}: ")
