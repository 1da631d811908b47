"""The channels-last CUDA kernels of corner pooling, ROI pooling and convolution, on more channels and larger maps than
the random cases have. Each must be the one chosen, and match the plain row-major kernel."""

import math
import os

import pytest
import torch
from support import nodes
from support.compare import assert_matches

from trt_plugins import native

pytestmark = pytest.mark.gpu

LAYOUTS = (native.CHANNELS_LAST, nodes.PADDED)


def random(dtype, *shape):
    return torch.randn(shape, device="cuda").to(dtype)


def check(call, kernel, precision=None):
    """Compares exactly, unless a precision is given. Returns the expected outputs."""
    expected = nodes.run_guarded(call, "plain")
    for layout in LAYOUTS:
        actual = nodes.run_guarded(call, layout=layout)
        assert native.last_kernel() == kernel
        assert_matches(actual, expected, precision, precision is None, f"{call}, {layout}")
    return expected


def window(rank, kernel, stride, pad):
    return {
        "kernel_shape": (kernel,) * rank,
        "strides": (stride,) * rank,
        "pads": (pad,) * 2 * rank,
    }


def convolution(op, dtype, shape, outputs, kernel, stride, pad, group=1, dilation=1):
    rank, inputs = len(shape) - 2, shape[1]
    sizes = (inputs, outputs // group) if op == "Deconv" else (outputs, inputs // group)
    weight = random(dtype, *sizes, *[kernel] * rank) / math.sqrt(inputs // group)
    attributes = window(rank, kernel, stride, pad) | {
        "group": group,
        "dilations": (dilation,) * rank,
        "negative_slope": 0.25,
        "allow_tf32": 1,
    }
    return nodes.NodeCall(op, attributes, [random(dtype, *shape), weight, random(dtype, outputs)])


def check_on_tensor_cores(call, kernel, dtype):
    if torch.cuda.get_device_capability() < (8, 0) or "TRT_PLUGINS_MAX_SHARED_BYTES" in os.environ:
        pytest.skip("needs Ampere, and its shared memory")
    check(call, kernel, torch.float16 if dtype == torch.float32 else dtype)


@pytest.mark.parametrize("mode", ["top", "bottom", "left", "right"])
@pytest.mark.parametrize("channels", [1, 40, 67])
def test_corner_pool(mode, channels, dtype):
    x = random(dtype, 2, channels, 70, 131)
    check(nodes.NodeCall("CornerPool", {"mode": mode}, [x]), "scan_pixels")


@pytest.mark.parametrize(
    ("channels", "bins"), [(256, (7, 7)), (130, (14, 14)), (67, (2, 9)), (12, (19, 30))]
)
def test_roi_pool(channels, bins, dtype):
    corners = torch.rand(60, 2, 2) * 60 - 5
    boxes = torch.cat([torch.randint(-1, 2, (60, 1)), corners.amin(1), corners.amax(1)], 1)
    inputs = [random(dtype, 2, channels, 41, 50), boxes.cuda()]
    check(nodes.NodeCall("RoiMaxPool", {"pooled_shape": bins}, inputs), "channels")


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride", "pad"),
    [
        ((2, 277, 14, 33), 2, 4, 2, 1),
        ((9, 165, 30, 47), 2, 4, 2, 1),
        ((1, 2, 28, 64), 2, 4, 2, 1),
        ((3, 57, 90, 161), 1, 9, 3, 3),
        ((1, 130, 7, 15), 3, 3, 2, 0),
    ],
)
def test_deconvolution_with_few_outputs(shape, outputs, kernel, stride, pad, dtype):
    call = convolution("Deconv", dtype, shape, outputs, kernel, stride, pad)
    check_on_tensor_cores(call, "overlap_add_mma", dtype)


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride", "pad"),
    [((3, 56, 150, 161), 1, 9, 3, 3), ((2, 24, 37, 50), 1, 9, 2, 4), ((2, 72, 900), 2, 16, 4, 6)],
)
def test_last_layer_on_whole_chunks(shape, outputs, kernel, stride, pad, dtype):
    call = convolution("Deconv", dtype, shape, outputs, kernel, stride, pad)
    check_on_tensor_cores(call, "few_outputs_channels_mma", dtype)
