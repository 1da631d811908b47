"""Forces each kernel, checks that it was the one taken, and holds it to the plain CPU kernel."""

import os
import subprocess
import sys

import pytest
import torch
from support import cases, nodes
from support.compare import TOLERANCES, assert_matches
from support.gpu_kernels import skip_before_ampere

from trt_plugins import PluginError, native, ops
from trt_plugins.ops import _eager

pytestmark = pytest.mark.sanitized

CASES_OF = {
    "Carafe": ["carafe", "carafe_logits"],
    "Correlation": ["correlation"],
    "CorrLookup": ["corr_lookup"],
    "VolumeLookup": ["volume_lookup"],
    "Deconv": ["conv_transpose"],
    "ConvND": ["conv"],
    "RoiMaxPool": ["roi_pool"],
    "RoiPyramid": ["roi_pyramid"],
    "CornerPool": ["corner_pool"],
    "PoolND": ["max_pool", "avg_pool"],
    "UnpoolND": ["max_unpool"],
}
# In elements. These kernels leave other addresses to the next one.
ALIGNMENTS = {
    "products": 2,
    "products_last": 8,
    "pixels": 2,
    "depthwise": 8,
    "mma": 8,
    "vectors_mma": 8,
    "blocks_mma": 8,
    "gathered_mma": 8,
    "shift_add_channels_mma": 8,
    "overlap_add_mma": 8,
    "few_outputs_channels_mma": 8,
}
# The half types have a twin of each on tensor cores.
FLOAT32_ONLY = ("lattice_band_fma", "gather_fma", "lattice_gather_fma")
SELECTING = ("RoiMaxPool", "CornerPool", "UnpoolND")
LAYOUTS = {
    "row_major": [native.ROW_MAJOR],
    "channels_last": [native.CHANNELS_LAST, nodes.PADDED, nodes.FEATURES_ONLY],
}
KERNELS = [
    pytest.param(op.name, device, kernel, order, marks=[pytest.mark.gpu] * (device == "cuda"))
    for op in native.op_table().values()
    # These have no maps, and their own tests force their kernels.
    if op.name not in ("Nms", "TopScores")
    for device, kernels in (("cpu", op.cpu_kernels), ("cuda", op.cuda_kernels))
    for kernel in kernels
    for order in LAYOUTS
    if (
        op.takes_channels_last
        if kernel == "plain"
        else (kernel in op.channels_last_kernels) == (order == "channels_last")
    )
]
each_kernel = pytest.mark.parametrize(("op", "device", "kernel", "order"), KERNELS)


def alignment(op, kernel):
    # A map of one channel is not copied, so the row-major kernel meets its own address.
    if kernel == "transposed" and op in ("CarafeFeaturesGradient", "CarafeMasksGradient"):
        return ALIGNMENTS["pixels"]
    return ALIGNMENTS.get(kernel, 1)


def applicable_calls(op, device, kernel, order, dtype, count, **attributes):
    """`count` calls that the kernel takes, each with its layout. Every other one has an epilogue."""
    forward = max((name for name in CASES_OF if op.startswith(name)), key=len)
    for seed in range(40 * count):
        names = CASES_OF[forward]
        calls = nodes.calls_of(
            names[seed // 4 % len(names)], seed, dtype, backward=op != forward, usual=seed % 4 > 0
        )
        for call in (call for call in calls if call.op == op):
            call.attributes |= attributes
            call = nodes.with_epilogue(call, seed) if count % 2 else call
            layout = LAYOUTS[order][count % len(LAYOUTS[order])]
            try:
                nodes.run_guarded(call.to(device), kernel, layout=layout)
            except PluginError as error:
                assert "no kernel named" in str(error)
                continue
            yield call, layout
            count -= 1
            if count == 0:
                return
    pytest.fail(f"too few cases reach {op}'s kernel {kernel}")


def skip_if_unavailable(kernel, dtype):
    if kernel in FLOAT32_ONLY and dtype != torch.float32:
        pytest.skip("this kernel is for float32")
    if kernel.endswith("mma") and dtype == torch.float32:
        pytest.skip("tensor cores take float32 only as TF32, which has its own test")
    if kernel.endswith(("mma", "products", "products_last")):
        skip_before_ampere()


@each_kernel
def test_kernel_matches_plain(op, device, kernel, order, dtype):
    skip_if_unavailable(kernel, dtype)
    count = 30 if device == "cuda" else 12 if dtype == torch.float32 and kernel != "plain" else 3
    for at, (call, layout) in enumerate(applicable_calls(op, device, kernel, order, dtype, count)):
        expected = nodes.run_guarded(call, "plain")
        for offset in (0, 1 + at % 3):
            actual = nodes.run_guarded(
                call.to(device), kernel, offset * alignment(op, kernel), 1 + offset, layout
            )
            assert native.last_kernel() == kernel
            assert_matches(
                actual, expected, dtype, op in SELECTING, f"{call}, {layout}, offset {offset}"
            )


def excuse_products_with_padding(call, expected, actual):
    """The one exception in docs/ops.md: a correlation may skip NaN or infinity times padding."""
    if call.attributes["metric"] != "product":
        return

    def correlate(a, b):
        bare = call.attributes | {"negative_slope": 1.0}
        return nodes.run_guarded(nodes.NodeCall(call.op, bare, [a.float(), b.float()]), "plain")[0]

    a, b = (~x.isfinite() for x in call.inputs)
    ones = torch.ones_like(a)
    is_reached = correlate(a, ones) + correlate(ones, b) > 0
    # Padding turns infinity into NaN. Without it, the other products decide.
    finite = nodes.NodeCall(call.op, call.attributes, [x.nan_to_num(0, 0, 0) for x in call.inputs])
    without = torch.where(
        is_reached, torch.inf * actual.sign(), nodes.run_guarded(finite, "plain")[0]
    )
    meets_padding = correlate(torch.where(a, torch.inf, 1), torch.where(b, torch.inf, 1)).isnan()
    expected.copy_(torch.where(meets_padding & ~actual.isnan(), without, expected))


def may_spread(call, kernel):
    """Whether it is the kernel for a windowed correlation's gradient, or may run that on copies."""
    if kernel == "transposed" and call.op in ("CorrelationAGradient", "CorrelationBGradient"):
        return max(call.attributes["kernel_shape"] or [1]) > 1
    return kernel.endswith("spread")


@each_kernel
def test_nan_and_infinity_land_where_plain_puts_them(op, device, kernel, order):
    dtype = torch.float16 if kernel.endswith("mma") else torch.float32
    skip_if_unavailable(kernel, dtype)
    spoiled = 0
    for call, layout in applicable_calls(
        op, device, kernel, order, dtype, 12 if device == "cuda" else 6
    ):
        for at, x in enumerate(call.inputs):
            port = native.op_table()[op].input(at)
            if port.role == "features" and port.name not in ("weight", "bias", "grad"):
                unusual = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)
                x.view(-1)[torch.randint(x.numel(), (3,))] = unusual
        expected = nodes.run_guarded(call, "plain")
        actual = [y.cpu() for y in nodes.run_guarded(call.to(device), kernel, layout=layout)]
        if op == "Correlation" and device == "cuda" and kernel != "plain":
            excuse_products_with_padding(call, expected[0], actual[0])
        if device == "cuda" and may_spread(call, kernel):
            # It adds up a window's gradients first, so infinities of both signs need not meet.
            expected[0][expected[0].isnan() & actual[0].isinf()] = torch.inf
            actual[0][expected[0].isposinf() & actual[0].isinf()] = torch.inf
        assert_matches(actual, expected, dtype, note=str(call))
        spoiled += not expected[0].isfinite().all()
    assert spoiled or op in (
        "RoiMaxPoolGradient",
        "RoiPyramidGradient",
        "VolumeLookupLevelGradient",
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("Deconv", "flat"),
        ("Deconv", "blocks_mma"),
        ("Deconv", "few_outputs_mma"),
        ("Deconv", "few_outputs_channels_mma"),
        ("Deconv", "overlap_add_mma"),
        ("Deconv", "gathered_mma"),
        ("ConvND", "flat"),
        ("ConvND", "gathered_mma"),
        ("Deconv", "gathered_rows_mma"),
        ("ConvND", "shift_add_mma"),
    ],
)
def test_tf32_is_used_when_allowed(op, kernel):
    skip_before_ampere()
    worst = 0
    order = (
        "channels_last" if kernel in native.op_table()[op].channels_last_kernels else "row_major"
    )
    for call, layout in applicable_calls(
        op, "cuda", kernel, order, torch.float32, 30, allow_tf32=1
    ):
        (expected,), (actual,) = (
            nodes.run_guarded(call, "plain"),
            nodes.run_guarded(call.to("cuda"), kernel, layout=layout),
        )
        assert_matches(actual, expected, torch.float16, note=str(call))
        worst = max(worst, (actual.cpu() - expected).abs().max() / expected.abs().max())
    assert worst > TOLERANCES[torch.float32]


def large_deconv(shape, outputs, kernel, stride):
    weight = torch.randn(shape[1], outputs, kernel, kernel) / shape[1]
    operands = torch.randn(shape), weight, torch.randn(outputs)
    return lambda dtype: ops.conv_transpose(*(x.to(dtype) for x in operands), stride, 1)


def large_lookup(shape):
    first, second = torch.randn(2, *shape)
    grid = torch.meshgrid(torch.arange(shape[3]), torch.arange(shape[2]), indexing="xy")
    coords = torch.stack(grid) + torch.randn(shape[0], 2, *shape[2:])
    return lambda dtype: ops.corr_lookup(
        first.to(dtype), [x.to(dtype) for x in ops.corr_pyramid(second, 3)], coords, 2
    )


def large_roi_pool(shape, count):
    x, corners = torch.randn(shape), torch.rand(count, 2, 2) * torch.tensor([shape[3], shape[2]])
    images = torch.randint(-1, shape[0], (count, 1))
    boxes = torch.cat([images, corners.amin(1), corners.amax(1)], 1)
    return lambda dtype: ops.roi_pool(x.to(dtype), boxes, (9, 2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "build"),
    [
        pytest.param("flat", lambda: large_deconv((2, 30, 181, 203), 33, 4, 2), id="tall"),
        pytest.param("flat", lambda: large_deconv((3, 30, 181, 203), 7, 3, 2), id="narrow"),
        pytest.param(
            "few_outputs_mma", lambda: large_deconv((4, 19, 201, 277), 1, 9, 3), id="shallow"
        ),
        pytest.param(
            "few_outputs_mma", lambda: large_deconv((2, 261, 23, 150), 3, 4, 2), id="deep"
        ),
        pytest.param("tiled", lambda: large_lookup((2, 261, 53, 90)), id="lookup"),
        pytest.param("staged", lambda: large_roi_pool((3, 344, 30, 41), 4000), id="rounds"),
        pytest.param("staged", lambda: large_roi_pool((2, 513, 130, 120), 3500), id="bands"),
        pytest.param("copied", lambda: large_roi_pool((2, 513, 130, 120), 1500), id="copy"),
    ],
)
def test_calls_that_fill_the_gpu(kernel, build, dtype):
    """These take more rounds and other stages than small calls, and overlap their preparation."""
    skip_if_unavailable(kernel, torch.float16)
    with nodes.recording() as calls:
        build()(dtype)
    call = calls[0].to("cuda")
    if call.op == "CorrLookup" and dtype != torch.float32:
        kernel = "tiled_mma"
    if "allow_tf32" in call.attributes:
        call.attributes["allow_tf32"] = 1
    precision = torch.float16 if dtype == torch.float32 and call.op == "Deconv" else dtype
    expected = nodes.run_guarded(call, "plain")
    assert_matches(nodes.run_guarded(call, kernel), expected, precision)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = _eager.run(call.op, tuple(call.attributes.items()), call.inputs)
    graph.replay()
    assert native.last_kernel() == kernel
    assert_matches(replayed, expected, precision)


@pytest.mark.parametrize("name", cases.TABLE)
def test_unaligned_tensors_find_a_kernel(name, device):
    for seed in (1, 3, 5, 7):
        for call in nodes.calls_of(name, seed, torch.float16, backward=True):
            expected = nodes.run_guarded(call)
            for channels_last in {False, native.op_table()[call.op].takes_channels_last}:
                layout = native.Layout(channels_last)
                actual = nodes.run_guarded(call.to(device), offset=1, layout=layout)
                assert_matches(actual, expected, torch.float16, note=str(call))


def room_for_packed_weights(call):
    """The workspace for an empty batch, in each layout, if the op has weights."""
    if call.op not in ("Deconv", "ConvND"):
        return [0, 0]
    (kind, (_, channels, *sizes)), *weights = call.types()
    return [
        native.Node(call.op, call.attributes | {"channels_last": last}).workspace_bound(
            [(kind, shape), *weights]
        )
        for last, shape in enumerate([(0, channels, *sizes), (0, *sizes, channels)])
    ]


@pytest.mark.parametrize("name", cases.TABLE)
def test_workspace_is_bounded_and_never_shrinks(name, dtype):
    for seed in range(8):
        for call in nodes.calls_of(name, seed, dtype):
            by_attribute = native.Node(call.op, call.attributes | {"channels_last": 1})
            node, previous = native.Node(call.op, call.attributes), [0, 0]
            packed = room_for_packed_weights(call)
            for step in range(6):
                types = nodes.grown(call, step)
                moved = [
                    (kind, (shape[0], *shape[2:], shape[1]) if port.follows_layout else shape)
                    for (kind, shape), port in zip(types, call.ports(), strict=False)
                ]
                tensors = sum(
                    getattr(torch, kind).itemsize * torch.Size(shape).numel()
                    for kind, shape in types + node.infer(types)
                )
                bounds = [node.workspace_bound(types), by_attribute.workspace_bound(moved)]
                for before, bound, weights in zip(previous, bounds, packed, strict=True):
                    assert before <= bound <= 1.5 * tensors + weights, str(call)
                previous = bounds


@pytest.mark.parametrize("lanes", [4, 8])
def test_narrower_instruction_sets(lanes):
    if "LD_PRELOAD" in os.environ:
        pytest.skip("the plain build runs this")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "matches_plain and cpu and float32 and not cpu-plain",
    ]
    done = subprocess.run(
        command,
        env={**os.environ, "TRT_PLUGINS_MAX_LANES": str(lanes)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
