"""Runs a native op on PyTorch tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trt_plugins import native
from trt_plugins.errors import PluginError

AttributeItems = tuple[tuple[str, Any], ...]


def tensor_type(dtype: torch.dtype, shape: Sequence[Any]) -> native.TensorType:
    return native.TensorType(str(dtype).removeprefix("torch."), tuple(shape))


def check_devices(op: str, devices: Sequence[torch.device]) -> None:
    for position, device in enumerate(devices):
        if device != devices[0]:
            name = native.op_table()[op].input(position).name
            raise PluginError(f"{op}: {name} is on {device}, expected {devices[0]}")


@functools.lru_cache(maxsize=4096)
def _plan(
    op: str, attributes: AttributeItems, *inputs: tuple[torch.dtype, torch.Size, torch.device]
) -> tuple[native.Plan, list[tuple[torch.dtype, tuple[int, ...]]]]:
    check_devices(op, [device for _, _, device in inputs])
    device = inputs[0][2]
    if device.type not in ("cpu", "cuda"):
        raise PluginError(f"{op}: the inputs are on {device}, expected the CPU or a CUDA device")
    types = [tensor_type(dtype, shape) for dtype, shape, _ in inputs]
    plan = native.Plan(native.Node(op, dict(attributes)), types, device.type == "cuda")
    return plan, [(getattr(torch, dtype), shape) for dtype, shape in plan.outputs]


def run(op: str, attributes: AttributeItems, inputs: Sequence[Tensor]) -> list[Tensor]:
    plan, output_types = _plan(op, attributes, *[(x.dtype, x.shape, x.device) for x in inputs])
    inputs = [x.contiguous() for x in inputs]
    first = inputs[0]
    outputs = [first.new_empty(shape, dtype=dtype) for dtype, shape in output_types]
    buffers = [x.data_ptr() for x in inputs + outputs]
    if not plan.cuda:
        plan.run(buffers, threads=torch.get_num_threads())
        return outputs
    # The caching allocator reuses the workspace only for later work on the same stream.
    workspace = (
        first.new_empty(plan.workspace_bytes, dtype=torch.uint8) if plan.workspace_bytes else None
    )
    # What torch.cuda.device and current_stream do, at a tenth of their cost.
    device = first.get_device()
    previous = torch._C._cuda_exchangeDevice(device)
    try:
        stream = torch._C._cuda_getCurrentRawStream(device)
        plan.run(buffers, stream, 0 if workspace is None else workspace.data_ptr())
    finally:
        torch._C._cuda_maybeExchangeDevice(previous)
    return outputs
