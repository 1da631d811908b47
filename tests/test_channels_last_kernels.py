"""The channels-last CUDA kernels of corner pooling, ROI pooling and deconvolution with few outputs, on
more channels and larger maps than the random cases have. Each must be the one chosen, and match the
plain row-major kernel."""

import pytest
import torch
from support import nodes
from support.compare import assert_matches
from support.gpu_kernels import Layer, random, skip_before_ampere

from trt_plugins import native

pytestmark = pytest.mark.gpu

LAYOUTS = (native.CHANNELS_LAST, nodes.PADDED)


def check(call, kernel, precision=None):
    """Compares exactly, unless a precision is given."""
    expected = nodes.run_guarded(call, "plain")
    for layout in LAYOUTS:
        actual = nodes.run_guarded(call, layout=layout)
        assert native.last_kernel() == kernel
        assert_matches(actual, expected, precision, precision is None, f"{call}, {layout}")


def check_on_tensor_cores(call, kernel, dtype):
    skip_before_ampere()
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
    call = Layer("Deconv", shape, outputs, kernel, stride, pad).call(dtype)
    check_on_tensor_cores(call, "overlap_add_mma", dtype)


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "stride", "pad"),
    [((3, 56, 150, 161), 1, 9, 3, 3), ((2, 24, 37, 50), 1, 9, 2, 4), ((2, 72, 900), 2, 16, 4, 6)],
)
def test_last_layer_on_whole_chunks(shape, outputs, kernel, stride, pad, dtype):
    call = Layer("Deconv", shape, outputs, kernel, stride, pad).call(dtype)
    check_on_tensor_cores(call, "few_outputs_channels_mma", dtype)
