"""The CUDA kernels of dense convolutions and deconvolutions, in every layout, on more channels and
larger maps than the random cases have. Each must be the one chosen, and match the plain kernel."""

import pytest
import torch
from support import nodes
from support.compare import assert_matches
from support.gpu_kernels import Layer, skip_before_ampere

from trt_plugins import native

pytestmark = pytest.mark.gpu

# The names of each kernel for row-major maps and for channels-last ones.
GATHERED = "gathered_rows_mma", "gathered_mma"
FLAT = "flat", "flat_channels"
SHIFT_ADD = "shift_add_mma", "shift_add_channels_mma"


def check(layer, kernels, dtype):
    skip_before_ampere()
    call = layer.call(dtype)
    expected = nodes.run_guarded(call, "plain")
    precision = torch.float16 if dtype == torch.float32 else dtype
    for layout in (native.ROW_MAJOR, native.CHANNELS_LAST, nodes.PADDED):
        actual = nodes.run_guarded(call, layout=layout)
        assert native.last_kernel() == kernels[layout.channels_last]
        assert_matches(actual, expected, precision, note=f"{call}, {layout}")


@pytest.mark.parametrize(
    "layer",
    [
        Layer("Deconv", (5, 72, 32, 31), 256, 4, 2, 1),
        Layer("Deconv", (2, 40, 45, 61), 128, 3, 2, 1),
        Layer("Deconv", (2, 129, 70, 131), 64, 2, 2),
        Layer("Deconv", (2, 60, 9, 10, 11), 30, 4, 2, 1, group=3),
        Layer("Deconv", (2, 32, 30, 31), 64, 3, 2, 1, group=2, dilation=2),
        Layer("Deconv", (2, 64, 1500), 40, 16, 8, 4),
        Layer("ConvND", (2, 48, 61, 60), 72, 3, 2, 1),
        Layer("ConvND", (1, 33, 7, 8, 9, 10), 64, 3, 1, 2, dilation=2),
        Layer("ConvND", (1, 700, 20), 70, 7, 1, 3),
    ],
)
def test_many_channels(layer, dtype):
    check(layer, ("flat", "gathered_mma"), dtype)


@pytest.mark.parametrize(
    "layer",
    [
        Layer("Deconv", (1, 1024, 9, 16), 160, 3, 2, 1),
        Layer("Deconv", (2, 520, 8, 6), 131, 4, 2, 1),
        Layer("Deconv", (1, 2050, 3, 3), 42, 4, 2, 1, group=2),
        Layer("Deconv", (1, 512, 2, 3, 4), 40, 4, 2, 1),
        Layer("Deconv", (2, 900, 21), 70, 10, 5, 3),
    ],
)
def test_large_weights_on_a_small_map(layer, dtype):
    """Their depth is split among blocks."""
    check(layer, GATHERED, dtype)


def test_uneven_phases_skip_their_missing_taps(dtype):
    check(Layer("Deconv", (2, 200, 50, 61), 72, 3, 2, 1), GATHERED, dtype)


@pytest.mark.parametrize(
    "layer",
    [
        Layer("ConvND", (1, 1, 13, 12, 11, 14), 16, 5, 1, 2),
        Layer("ConvND", (2, 1, 9, 8, 10, 11), 10, 3, 1, 1),
        Layer("ConvND", (1, 16, 9, 8, 10, 11), 16, 5, 1, 2),
        Layer("ConvND", (2, 3, 90, 91), 70, 7, 2, 3),
        Layer("Deconv", (2, 6, 60, 61), 10, 3, 2, 1, group=2),
        Layer("Deconv", (1, 64, 40, 41), 64, 3, 2, 1, group=8),
        Layer("Deconv", (1, 96, 700), 20, 80, 40, 20),
    ],
)
def test_few_channels_or_long_strides(layer, dtype):
    check(layer, FLAT, dtype)


@pytest.mark.parametrize(
    "layer",
    [
        Layer("ConvND", (1, 16, 6, 7, 25, 25), 1, 5, 1, 2),
        Layer("ConvND", (2, 22, 4, 5, 30, 47), 2, 5, 1, 2),
        Layer("ConvND", (2, 64, 70, 131), 5, 3, 1, 1),
        Layer("ConvND", (1, 46, 9, 50, 90), 4, 3, 2, 5, group=2, dilation=2),
        Layer("ConvND", (3, 40, 3000), 2, 7, 1, 3),
    ],
)
def test_convolution_with_few_outputs(layer, dtype):
    check(layer, SHIFT_ADD, dtype)
