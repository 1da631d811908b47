"""Each kind of correlation, and its gradients, reaches a kernel made for it in either layout."""

import pytest
import torch
from support import nodes
from support.compare import assert_matches
from support.gpu_kernels import random, skip_before_ampere

from trt_plugins import native, ops

LEFTWARDS = {"shift_step": (1, -1), "first_shift": (0, 0)}
WINDOW = {"shifts": (9, 9), "kernel_shape": (3, 3), "pads": (1, 1, 1, 1)}
CALLS = {
    "pwc": ((2, 41, 61, 135), {"shifts": (9, 9)}),
    "pwc_coarse": ((1, 196, 7, 16), {"shifts": (9, 9)}),
    "flownetc": ((1, 200, 47, 99), {"shifts": (21, 21), "shift_step": (2, 2)}),
    "liteflownet": ((2, 64, 90, 131), {"shifts": (7, 7), "shift_step": (2, 2), "strides": (2, 2)}),
    "wider_than_a_tile": ((1, 40, 30, 70), {"shifts": (25, 45), "shift_step": (-1, -3)}),
    "gwc": ((1, 320, 24, 77), {"shifts": (1, 41), "group": 40, **LEFTWARDS}),
    "igev": ((2, 96, 24, 78), {"shifts": (1, 48), "group": 8, **LEFTWARDS}),
    "dispnet": ((1, 128, 48, 96), {"shifts": (1, 81), **LEFTWARDS}),
    "window": ((2, 64, 29, 67), WINDOW),
    "dilated_window": ((1, 24, 29, 67), WINDOW | {"kernel_shape": (5, 3), "dilations": (2, 3)}),
}
# No tuned kernel computes the gradients of these.
FORWARD_CALLS = {
    # Its dense volume is too large for the workspace, so it is made in parts.
    "strided_window": ((2, 6, 41, 67), WINDOW | {"strides": (2, 2)}),
    "strided_stereo": ((2, 4, 41, 67), WINDOW | {"shifts": (1, 50), "strides": (2, 2)}),
    "differences": ((2, 20, 29, 67), WINDOW | {"metric": "absolute_difference"}),
}
GRADIENTS = ("CorrelationAGradient", "CorrelationBGradient")


def assert_tuned_and_right(call, dtype):
    skip_before_ampere()
    expected = nodes.run_guarded(call, "plain")
    for layout in (native.ROW_MAJOR, native.CHANNELS_LAST, nodes.PADDED):
        actual = nodes.run_guarded(call, layout=layout)
        assert native.last_kernel() not in ("plain", "transposed"), f"{call}, {layout}"
        assert_matches(actual, expected, dtype, note=f"{call}, {layout}")


def forward_call(shape, attributes, dtype):
    maps = [random(dtype, *shape) for _ in "ab"]
    return nodes.NodeCall("Correlation", attributes, maps)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS | FORWARD_CALLS)
def test_forward(name, dtype):
    call = forward_call(*(CALLS | FORWARD_CALLS)[name], dtype)
    assert_tuned_and_right(call, dtype)
    assert_tuned_and_right(nodes.with_epilogue(call, 0), dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_gradients(name, dtype):
    forward = forward_call(*CALLS[name], dtype)
    grad = torch.randn_like(nodes.run_guarded(forward)[0])
    for op in GRADIENTS:
        call = nodes.NodeCall(op, forward.attributes, [*forward.inputs, grad])
        assert_tuned_and_right(call, dtype)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_take_the_layout_of_the_incoming_one(layout, device):
    maps = [torch.randn(2, 6, 5, 7, device=device, requires_grad=True) for _ in "ab"]
    volume = ops.correlation(*maps, 3, groups=2)
    grad = torch.randn_like(volume)
    expected = torch.autograd.grad(volume, maps, grad, retain_graph=True)
    actual = torch.autograd.grad(volume, maps, grad.contiguous(memory_format=layout))
    assert all(x.is_contiguous(memory_format=layout) for x in actual)
    assert_matches(actual, expected)
