"""Sizes past 32 bits and past CUDA's grid limits, sums that overflow float16, and long runs."""

import ctypes
import functools
import gc

import onnxruntime
import pytest
import torch
from support import cases, hosts, nodes
from support.compare import assert_matches
from torch.nn import functional

from trt_plugins import ops
from trt_plugins.ops._layouts import preferring

FORMATS = (torch.contiguous_format, torch.channels_last)


def every_op(x):
    """Calls on x alone that treat its samples independently."""
    weight = torch.linspace(-1, 1, x.shape[1] * 16, device=x.device).to(x.dtype).view(-1, 1, 4, 4)

    def unpooled():
        return ops.max_unpool(*ops.max_pool(x, 2, return_indices=True), 2, like=x)

    def dense(function, *shape):
        return function(x, weight.flatten()[: 4 * x.shape[1]].view(shape), stride=2)

    return {
        "carafe": lambda: ops.carafe(x, x[:, :1].expand(-1, 9, -1, -1), 3, 1, 1),
        "correlation": lambda: ops.correlation(x, x, (3, 3)),
        "scanline": lambda: ops.correlation(x, x, (1, 5), dilation_patch=(1, -1)),
        "corr_lookup": lambda: ops.corr_lookup(x, [x], 2 + x[:, :2].float(), 1),
        "volume_lookup": lambda: ops.volume_lookup([x[:, :, :, None]], x[:, None, :, :, 0], (0, 1)),
        "depthwise": lambda: ops.conv_transpose(x, weight, None, 2, 1, groups=x.shape[1]),
        "deconv": lambda: dense(ops.conv_transpose, -1, 1, 2, 2),
        "conv": lambda: dense(functools.partial(ops.conv, centered=True), 1, -1, 2, 2),
        "top": lambda: ops.corner_pool(x, "top"),
        "left": lambda: ops.corner_pool(x, "left"),
        "pool": lambda: ops.avg_pool(x, 3, 1, 1),
        "unpool": unpooled,
    }


@pytest.mark.gpu
def test_tensors_past_two_to_the_31_elements():
    if torch.cuda.get_device_properties(0).total_memory < 60e9:
        pytest.skip("needs 60 GB of GPU memory")
    x = torch.randn(4100, 16, 128, 256, dtype=torch.float16, device="cuda")
    assert x.numel() > 2**31
    for name, call in every_op(x).items():
        expected = every_op(x[-1:].cpu())[name]()
        for memory_format in FORMATS:
            actual = preferring(memory_format, call)[-1:].cpu()
            assert_matches(actual, expected, x.dtype, note=f"{name}, {memory_format}")
    boxes = torch.tensor([[4099.0, 3, 4, 200, 100]]).repeat(33000, 1)
    y = ops.roi_pool(x, boxes.cuda(), 64)
    assert y.numel() > 2**31
    assert_matches(
        y[-1:], ops.roi_pool(x[-1:].cpu(), functional.pad(boxes[:1, 1:], [1, 0]), 64), exact=True
    )
    del x, y
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(70000, 2, 4, 8), (1, 70000, 4, 8), (1, 2, 140000, 8), (1, 2, 4, 140000)]
)
def test_axes_past_the_grid_limit(shape):
    x = torch.randn(shape)
    for name, call in every_op(x.cuda()).items():
        expected = every_op(x)[name]()
        for memory_format in FORMATS:
            assert_matches(
                preferring(memory_format, call), expected, note=f"{name}, {memory_format}"
            )
    boxes = torch.rand(70000 if shape[0] > 1 else 4, 5) * torch.tensor(
        [shape[0], 4, shape[2] / 2, shape[3], shape[2]]
    )
    assert_matches(ops.roi_pool(x.cuda(), boxes.cuda(), 2), ops.roi_pool(x, boxes, 2), exact=True)


@pytest.mark.parametrize("shape", [(1, 256, 8, 16), (2, 256, 64, 128)])
def test_float16_is_summed_in_float32(shape, device):
    x = torch.full(shape, 20, dtype=torch.float16, device=device)
    for options in ({}, {"dilation_patch": 2}, {"dilation_patch": (1, -1)}, {"dilation_patch": 3}):
        assert ops.correlation(x, x, 3, **options)[:, 4].unique().tolist() == [400]


def gpu_calls():
    return [
        call.to("cuda")
        for name in cases.TABLE
        for seed in (1, 2, 3)
        for call in nodes.calls_of(name, seed)
    ]


@pytest.mark.gpu
def test_identical_bits_over_100_runs():
    for call in gpu_calls():
        run = hosts.opened("pytorch", call)
        first = run(call)
        for _ in range(100):
            assert all(map(torch.equal, run(call), first)), str(call)


class HeapInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def memory_in_use():
    """MB allocated on the host's heap, and on the GPU. The resident size would count freed memory."""
    gc.collect()
    torch.cuda.synchronize()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapInfo
    counts, (free, total) = mallinfo().counts, torch.cuda.mem_get_info()
    mapped, allocated = counts[4], counts[7]
    return torch.tensor([mapped + allocated, total - free], dtype=torch.float64) / 1e6


def growth(open_session, runs):
    """Over 100 sessions, after others that warm the caches."""
    for count in (30, 100):
        before = memory_in_use()
        for at in range(count):
            run = open_session(at)
            for _ in range(runs):
                run()
            del run
    return memory_in_use() - before


@pytest.mark.gpu
@pytest.mark.serial
@pytest.mark.parametrize("host", hosts.HOSTS)
def test_no_growth_over_10000_runs_and_100_sessions(host):
    calls = list({call.op: call for call in gpu_calls()}.values())

    def ours(at):
        return functools.partial(hosts.opened(host, calls[at % len(calls)]), calls[at % len(calls)])

    grown = growth(ours, 100)
    if host == "onnxruntime":
        # What ONNX Runtime keeps of a session by itself, with none of our code loaded into it.
        x = [torch.ones(4)]
        model = hosts.legacy_export(torch.relu, x).SerializeToString()

        def plain(_):
            session = onnxruntime.InferenceSession(model, providers=hosts.providers("cuda"))
            return functools.partial(hosts.run_session, session, x)

        own = growth(plain, 100)
        print(f"growth in MB: {grown.tolist()}, without us {own.tolist()}")
        grown -= own
    assert grown[0] < 1 and grown[1] <= 0
