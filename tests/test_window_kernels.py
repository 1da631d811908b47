"""The CUDA kernels of pooling, unpooling and depthwise deconvolution, on maps of many tiles. Each
must be the one chosen in its layout, and match the plain kernel."""

import pytest
import torch
from support import nodes
from support.compare import assert_matches
from support.gpu_kernels import random

from trt_plugins import native

pytestmark = pytest.mark.gpu


def window(shape, kernel, stride, pad):
    rank = len(shape) - 2
    return {
        "kernel_shape": (kernel,) * rank,
        "strides": (stride,) * rank,
        "pads": (pad,) * 2 * rank,
    }


def check(call, kernels, precision=None, reference="cuda"):
    """`kernels` names the row-major one and the channels-last one. Without a precision, the results
    must be exact. Returns the expected outputs."""
    row_major, channels_last = kernels.split()
    expected = nodes.run_guarded(call.to(reference), "plain")
    for layout in (native.ROW_MAJOR, native.CHANNELS_LAST, nodes.PADDED):
        actual = nodes.run_guarded(call, layout=layout)
        assert native.last_kernel() == (channels_last if layout.channels_last else row_major)
        assert_matches(actual, expected, precision, precision is None, f"{call}, {layout}")
    return expected


@pytest.mark.parametrize("scope", ["plane", "tensor"])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "pad", "pools", "unpools"),
    [
        ((2, 64, 45, 60), 2, 2, 0, "halving channels", "doubling channels"),
        ((1, 65, 150, 131), 2, 2, 0, "halving channels", "tiles channels"),
        ((2, 44, 117, 130), 3, 2, 1, "planes channels", "tiles channels"),
        ((2, 12, 37, 30), 3, 2, 1, "columns channel_columns", "tiles channels"),
        ((1, 24, 41, 700), 5, 2, 2, "columns channel_columns", "tiles channels"),
        ((1, 21, 40, 330), 7, 1, 3, "columns channel_columns", "tiles transposed"),
        ((3, 40, 28, 28), 28, 28, 0, "columns channel_columns", "tiles scatter"),
        ((2, 6, 19, 20, 21), 3, 2, 1, "columns channel_columns", "tiles channels"),
        ((3, 24, 301), 2, 3, 0, "planes channels", "tiles channels"),
        ((2, 3, 20001), 30, 20, 5, "planes channel_planes", "tiles channels"),
        ((2, 16, 20, 21, 20, 23), 2, 2, 0, "planes channel_planes", "tiles scatter"),
    ],
)
def test_pool_and_unpool(shape, kernel, stride, pad, pools, unpools, scope, dtype):
    # Few distinct values, so that it matters which of two equal ones wins.
    x = random(dtype, *shape).round()
    sliding = window(shape, kernel, stride, pad) | {"index_scope": scope}
    check(nodes.NodeCall("PoolND", sliding, [x]), pools)
    check(nodes.NodeCall("PoolND", sliding | {"mode": "average"}, [x]), pools, dtype)
    y, indices = check(nodes.NodeCall("PoolND", sliding | {"with_indices": 1}, [x]), pools)
    # New values, so that it matters which of two colliding ones wins.
    unpool = nodes.NodeCall("UnpoolND", sliding, [torch.randn_like(y), indices, x])
    check(unpool, unpools)
    # An index outside its window. The plain CUDA kernel repairs that, so it cannot be the reference.
    indices.view(-1)[-1] = 1
    check(unpool, unpools, reference="cpu")


@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "pad", "dilation", "kernels"),
    [
        ((8, 64, 128, 64), 4, 2, 1, 1, "depthwise depthwise_walk"),
        ((4, 64, 60, 61), 4, 2, 1, 1, "depthwise_tiles depthwise_walk"),
        ((2, 20, 16, 17), 16, 8, 4, 1, "depthwise_tiles depthwise_walk"),
        ((2, 33, 70, 23), 3, 2, 1, 1, "depthwise_tiles depthwise_walk"),
        ((9, 130, 7, 7), 5, 2, 2, 1, "depthwise_tiles depthwise_channels"),
        ((2, 40, 90, 91), 5, 2, 2, 1, "depthwise_tiles depthwise_channels"),
        ((2, 33, 40, 41), 3, 2, 1, 3, "depthwise_tiles depthwise_channels"),
        ((1, 6, 9000), 12, 2, 5, 1, "depthwise_tiles depthwise_channels"),
        ((2, 16, 15, 16, 17), 3, 2, 1, 1, "depthwise_tiles depthwise_channels"),
        ((1, 8, 50, 60), 9, 1, 4, 1, "depthwise_tiles depthwise_transposed"),
        ((1, 8, 5, 6, 7, 8), 4, 2, -1, 1, "depthwise_tiles depthwise_transposed"),
    ],
)
def test_depthwise_deconvolution(shape, kernel, stride, pad, dilation, kernels, dtype):
    rank, channels = len(shape) - 2, shape[1]
    attributes = window(shape, kernel, stride, pad) | {
        "group": channels,
        "dilations": (dilation,) * rank,
        "negative_slope": 0.25,
    }
    inputs = [
        random(dtype, *sizes) for sizes in (shape, (channels, 1, *[kernel] * rank), [channels])
    ]
    check(nodes.NodeCall("Deconv", attributes, inputs), kernels, dtype)
