"""The native calls behind a piece of PyTorch code, and a way to replay them between guard bytes."""

import contextlib
import functools
import itertools
import math
import random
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
# TensorRT's channels-last formats, for half precision and for float32.
PADDED, FEATURES_ONLY = native.Layout(True, 8), "features only"


@dataclass
class NodeCall:
    op: str
    attributes: dict
    inputs: list

    def types(self):
        return [_eager.tensor_type(x.dtype, x.shape) for x in self.inputs]

    def to(self, device):
        return NodeCall(self.op, self.attributes, [x.to(device) for x in self.inputs])

    @property
    def features(self):
        """The input that sets the type and the layout."""
        return self.inputs[self.op.startswith("RoiPyramid")]

    def ports(self):
        """Of the inputs, then of every output that the op has."""
        op = native.op_table()[self.op]
        return [*map(op.input, range(len(self.inputs))), *op.outputs]

    def layouts(self, layout):
        """One per port. Where features have one of TensorRT's layouts, nothing else follows them."""
        mixed = layout in (PADDED, FEATURES_ONLY)
        layout = native.CHANNELS_LAST if layout == FEATURES_ONLY else layout
        roles = ("features",) if mixed else ("features", "coordinates", "indices")
        return [
            layout if port.follows_layout and port.role in roles else native.ROW_MAJOR
            for port in self.ports()
        ]

    def version(self):
        return native.Node(self.op, self.attributes).version(len(self.inputs))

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


def first_calls(name, count, dtype=torch.float32, device="cpu"):
    """The first `count` native calls that a case makes, over its seeds in order."""
    found = (call for seed in range(99) for call in calls_of(name, seed, dtype))
    return [call.to(device) for call in itertools.islice(found, count)]


def with_epilogue(call, seed):
    """The call with a random choice of what its op can do to a result before it is stored."""
    draw, attributes, inputs = random.Random(seed), dict(call.attributes), list(call.inputs)
    if call.op == "Carafe":
        (batch, channels, *sizes), scale = inputs[0].shape, attributes.get("scale", 2)
        cropped = [max(size * scale - draw.choice([0, 0, 1, 2, 9]), 1) for size in sizes]
        inputs.append(torch.randn(batch, channels, *cropped).to(inputs[0]))
    if call.op in ("Correlation", "Deconv", "ConvND"):
        attributes["negative_slope"] = draw.choice([0.0, 0.1, 2.5])
    if call.op == "Correlation":
        attributes["output_scale"] = draw.choice([1.0, 0.3])
        attributes["channel_multiple"] = draw.choice([1, 8, 8, 3])
    return NodeCall(call.op, attributes, inputs)


def as_channels_last_node(call):
    """The same call by the attribute `channels_last`, on maps with the channels moved last."""
    inputs = [
        x.movedim(1, -1).contiguous() if port.follows_layout else x
        for x, port in zip(call.inputs, call.ports(), strict=False)
    ]
    return NodeCall(call.op, call.attributes | {"channels_last": 1}, inputs)


class Guarded:
    """A poisoned buffer between two poisoned margins, `offset` elements past an aligned address."""

    def __init__(self, shape, dtype, device, offset=0, layout=native.ROW_MAJOR):
        stored, multiple = shape, layout.channel_multiple
        if layout.channels_last:
            stored = (shape[0], *shape[2:], math.ceil(shape[1] / multiple) * multiple)
        self.start = GUARD_BYTES + offset * dtype.itemsize
        self.end = self.start + math.prod(stored) * dtype.itemsize
        self.memory = torch.full(
            (self.end + GUARD_BYTES,), POISON, dtype=torch.uint8, device=device
        )
        self.tensor = self.memory[self.start : self.end].view(dtype).view(stored)
        self.padding = self.tensor[:0]
        if layout.channels_last:
            self.padding = self.tensor[..., shape[1] :]
            self.tensor = self.tensor[..., : shape[1]].movedim(-1, 1)

    def intact(self):
        return bool(
            (torch.cat([self.memory[: self.start], self.memory[self.end :]]) == POISON).all()
        )


def run_between_guards(call, output_types, layouts, workspace_bytes, run, offset=0):
    """Calls run(addresses, stream, workspace) on guarded copies, and gives the outputs."""
    device, count = call.inputs[0].device, len(call.inputs)
    buffers = [
        Guarded(shape, getattr(torch, dtype), device, offset, layout)
        for (dtype, shape), layout in zip(call.types() + output_types, layouts, strict=False)
    ]
    workspace = Guarded((workspace_bytes,), torch.uint8, device)
    for buffer, x in zip(buffers[:count], call.inputs, strict=True):
        buffer.tensor.copy_(x)
    stream = torch.cuda.current_stream().cuda_stream if device.type == "cuda" else 0
    run([buffer.tensor.data_ptr() for buffer in buffers], stream, workspace.tensor.data_ptr())
    assert all(buffer.intact() for buffer in [*buffers, workspace]), f"stray write: {call}"
    assert all((y.padding == 0).all() for y in buffers[count:]), f"padding is not 0: {call}"
    return [y.tensor for y in buffers[count:]]


def run_guarded(call, kernel="", offset=0, threads=1, layout=native.ROW_MAJOR):
    node = native.Node(call.op, call.attributes)
    layouts = call.layouts(layout)[: len(call.inputs) + len(node.infer(call.types()))]
    plan = native.Plan(node, call.types(), call.inputs[0].is_cuda, kernel, layouts)
    run = functools.partial(plan.run, threads=threads)
    return run_between_guards(call, plan.outputs, layouts, plan.workspace_bytes, run, offset)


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
        elif name == "levels" and call.op == "VolumeLookup":
            shape = (shape[0], shape[1] + step, shape[2] + step, *shape[3:])
        elif name not in ("weight", "bias"):
            shape = (*shape[:2], *(size + step * factor for size in shape[2:]))
        types.append(native.TensorType(dtype, shape))
    return types
