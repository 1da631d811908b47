"""Runs a native op on PyTorch tensors."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import make_contiguous_strides_for

from trt_plugins import native
from trt_plugins.errors import PluginError
from trt_plugins.ops import _layouts

AttributeItems = tuple[tuple[str, Any], ...]
# Sizes, strides and type.
_Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
_C: Any = torch._C


def tensor_type(dtype: torch.dtype, shape: Sequence[Any]) -> native.TensorType:
    return native.TensorType(str(dtype).removeprefix("torch."), tuple(shape))


def check_devices(op: str, devices: Sequence[torch.device]) -> None:
    for position, device in enumerate(devices):
        if device != devices[0]:
            name = native.op_table()[op].input(position).name
            raise PluginError(f"{op}: {name} is on {device}, expected {devices[0]}")


@functools.lru_cache(maxsize=4096)
def _plan(
    op: str,
    attributes: AttributeItems,
    channels_last: bool,
    *inputs: tuple[torch.dtype, torch.Size, torch.device],
) -> tuple[native.Plan, list[_Layout]]:
    check_devices(op, [device for _, _, device in inputs])
    device = inputs[0][2]
    if device.type not in ("cpu", "cuda"):
        raise PluginError(f"{op}: the inputs are on {device}, expected the CPU or a CUDA device")
    types = [tensor_type(dtype, shape) for dtype, shape, _ in inputs]
    with torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext():
        node, layout = native.Node(op, dict(attributes)), native.Layout(channels_last)
        plan = native.Plan(node, types, device.type == "cuda", layout=layout)
    strides: Any = _layouts.channels_last_strides if channels_last else make_contiguous_strides_for
    return plan, [(shape, strides(shape), getattr(torch, dtype)) for dtype, shape in plan.outputs]


def _run_on_cpu(plan: native.Plan, layouts: list[_Layout], inputs: list[Tensor]) -> list[Tensor]:
    outputs = [
        inputs[0].new_empty_strided(shape, strides, dtype=dtype)
        for shape, strides, dtype in layouts
    ]
    plan.run([x.data_ptr() for x in inputs + outputs], threads=torch.get_num_threads())
    return outputs


def _run_on_cuda(plan: native.Plan, layouts: list[_Layout], inputs: list[Tensor]) -> list[Tensor]:
    """Calls what lies under PyTorch's public functions, which cost more than a small kernel."""
    device, workspace = inputs[0].get_device(), 0
    previous = _C._cuda_exchangeDevice(device)
    try:
        outputs = [_C._dynamo.guards._empty_strided_cuda(*layout) for layout in layouts]
        stream = _C._cuda_getCurrentRawStream(device)
        buffers = [x.data_ptr() for x in inputs + outputs]
        if size := plan.workspace_bytes_for(buffers):
            workspace = _C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        plan.run(buffers, stream, workspace)
    finally:
        # The allocator reuses the workspace only for later work on the same stream.
        if workspace:
            _C._cuda_cudaCachingAllocator_raw_delete(workspace)
        _C._cuda_maybeExchangeDevice(previous)
    return outputs


def arranged(op: native.Op, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The inputs as a channels-last kernel reads them. Weights and boxes stay row-major."""
    return [
        _layouts.to_channels_last(x) if op.input(at).follows_layout else x.contiguous()
        for at, x in enumerate(inputs)
    ]


def run(
    op: str, attributes: AttributeItems, inputs: Sequence[Tensor], channels_last: bool = False
) -> list[Tensor]:
    plan, layouts = _plan(
        op, attributes, channels_last, *[(x.dtype, x.shape, x.device) for x in inputs]
    )
    run_on_device = _run_on_cuda if plan.cuda else _run_on_cpu
    dense = (
        arranged(native.op_table()[op], inputs)
        if channels_last
        else [x.contiguous() for x in inputs]
    )
    return run_on_device(plan, layouts, dense)
