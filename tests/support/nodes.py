"""The native calls behind a piece of PyTorch code, and a way to replay them between guard bytes."""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import torch

from support import cases
from support.compare import as_list
from trt_plugins import native
from trt_plugins.ops import _eager

GUARD_BYTES = 256
# As a float of any type this is NaN, so a stray read shows as surely as a stray write.
POISON = 0xFF


@dataclass
class NodeCall:
    op: str
    attributes: dict
    inputs: list

    def types(self):
        return [_eager.tensor_type(x.dtype, x.shape) for x in self.inputs]

    def to(self, device):
        return NodeCall(self.op, self.attributes, [x.to(device) for x in self.inputs])

    def __str__(self):
        return f"{self.op} {self.attributes} {[tuple(x.shape) for x in self.inputs]}"


def routed(run):
    """Sends every native call from PyTorch to run(NodeCall)."""
    return mock.patch.object(
        _eager,
        "run",
        lambda op, attributes, inputs: run(
            NodeCall(op, dict(attributes), [x.detach().contiguous() for x in inputs])
        ),
    )


@contextlib.contextmanager
def recording():
    calls, run = [], _eager.run

    def record(call):
        calls.append(call)
        return run(call.op, tuple(call.attributes.items()), call.inputs)

    with routed(record):
        yield calls


def calls_of(name, seed, dtype=torch.float32, backward=False, **kind):
    case = cases.make(name, seed, **kind)
    inputs = [x.requires_grad_(backward and x.is_floating_point()) for x in case.inputs(dtype)]
    with recording() as calls:
        output = as_list(case.ours(*inputs))[0]
        if backward:
            output.backward(torch.randn_like(output))
    return calls


class Guarded:
    """A poisoned buffer between two poisoned margins, `offset` elements past an aligned address."""

    def __init__(self, shape, dtype, device, offset=0):
        self.start = GUARD_BYTES + offset * dtype.itemsize
        self.end = self.start + math.prod(shape) * dtype.itemsize
        self.memory = torch.full(
            (self.end + GUARD_BYTES,), POISON, dtype=torch.uint8, device=device
        )
        self.tensor = self.memory[self.start : self.end].view(dtype).view(shape)

    def intact(self):
        return bool(
            (torch.cat([self.memory[: self.start], self.memory[self.end :]]) == POISON).all()
        )


def run_guarded(call, kernel="", offset=0, threads=1):
    device = call.inputs[0].device
    plan = native.Plan(
        native.Node(call.op, call.attributes), call.types(), device.type == "cuda", kernel
    )
    inputs = [Guarded(x.shape, x.dtype, device, offset) for x in call.inputs]
    outputs = [
        Guarded(shape, getattr(torch, dtype), device, offset) for dtype, shape in plan.outputs
    ]
    workspace = Guarded((plan.workspace_bytes,), torch.uint8, device)
    for buffer, x in zip(inputs, call.inputs, strict=True):
        buffer.tensor.copy_(x)
    stream = torch.cuda.current_stream().cuda_stream if plan.cuda else 0
    plan.run(
        [buffer.tensor.data_ptr() for buffer in inputs + outputs],
        stream,
        workspace.tensor.data_ptr(),
        threads,
    )
    assert all(buffer.intact() for buffer in [*inputs, *outputs, workspace]), f"stray write: {call}"
    return [buffer.tensor for buffer in outputs]


def grown(call, step):
    """The call's input types with every free spatial size, and the box count, `step` larger."""
    types = []
    for at, (dtype, shape) in enumerate(call.types()):
        name = native.op_table()[call.op].input(at).name
        factor = (
            call.attributes["scale"]
            if name == "masks" and not call.attributes.get("from_logits")
            else 1
        )
        if name == "boxes":
            shape = (shape[0] + step, 5)
        elif name not in ("weight", "bias"):
            shape = (*shape[:2], *(size + step * factor for size in shape[2:]))
        types.append(native.TensorType(dtype, shape))
    return types
