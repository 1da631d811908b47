"""Forces each kernel of the library in turn, and compares it with the op's plain CPU kernel.

No runtime takes part: a runtime would reach only the fastest kernel for a shape.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_plugins import native
from trt_plugins.errors import PluginError, first_line
from trt_plugins.onnx import graphs
from trt_plugins.runtime import comparison, cuda, samples

TYPES = ("float32", "float16", "bfloat16")
#: TensorRT pads channels-last pixels to a multiple of 8 channels.
LAYOUTS = {
    "row-major": native.ROW_MAJOR,
    "channels-last": native.CHANNELS_LAST,
    "padded channels-last": native.Layout(True, 8),
}
# As a float of any type this byte is NaN, so unwritten results and read padding both show.
_POISON = 0xFF


@dataclass
class Check:
    """One kernel on one sample."""

    op: str
    kernel: str
    dtype: str
    layout: str
    #: The input shapes and the attributes.
    call: str
    #: None if the results agree.
    problem: str | None

    def __str__(self) -> str:
        return f"{self.op}'s kernel {self.kernel} in {self.dtype}, {self.layout}, on {self.call}"


@dataclass
class _Call:
    op: native.Op
    attributes: dict[str, Any]
    arrays: list[np.ndarray]

    def __str__(self) -> str:
        return f"{[x.shape for x in self.arrays]}, {self.attributes}"

    @functools.cached_property
    def node(self) -> native.Node:
        return native.Node(self.op.name, self.attributes)

    @property
    def types(self) -> list[native.TensorType]:
        return [native.TensorType(x.dtype.name, x.shape) for x in self.arrays]

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        return comparison.run_plain(self.node, self.arrays)

    def layouts(self, layout: native.Layout) -> list[native.Layout]:
        """Of the inputs, then of the outputs. Only features are ever padded."""
        ports = [*map(self.op.input, range(len(self.arrays))), *self.op.outputs]
        unpadded = native.Layout(layout.channels_last)
        return [
            (layout if port.role == "features" else unpadded)
            if port.follows_layout
            else native.ROW_MAJOR
            for port in ports[: len(self.arrays) + len(self.expected)]
        ]


def feature_types(op: native.Op) -> tuple[str, ...]:
    """An op without features has one form."""
    return TYPES if any(port.role == "features" for port in op.inputs) else TYPES[:1]


def has_maps(op: native.Op) -> bool:
    return any(port.follows_layout for port in op.inputs)


def tuned_kernels(on_gpu: bool) -> list[tuple[str, str]]:
    """The op and the name of each."""
    return [
        (op.name, kernel)
        for op in native.op_table().values()
        for kernel in (op.cuda_kernels if on_gpu else op.cpu_kernels)
        if kernel != "plain"
    ]


def _calls(op: native.Op, dtype: str) -> Iterator[_Call]:
    """A gradient op's name begins with its forward op's, and it takes that op's samples."""
    forward = next(name for name in native.op_table() if op.name.startswith(name))
    known = {spec.name for spec in op.attributes}
    for node, feed in samples.all_samples(forward, dtype):
        attributes, arrays = graphs.plugin_attributes(node), list(feed.values())
        if not op.deployed:
            if attributes.get("from_logits"):
                continue
            result = _Call(native.op_table()[forward], attributes, arrays).expected[0]
            grad = np.random.default_rng(1).standard_normal(result.shape).astype(dtype)
            arrays = [*arrays[: len(op.inputs) - 1], grad]
        yield _Call(op, {name: attributes[name] for name in attributes if name in known}, arrays)


def _buffer(tensor: native.TensorType, layout: native.Layout) -> tuple[np.ndarray, np.ndarray]:
    """Poisoned memory for a tensor, and a view of it with the tensor's own sizes."""
    dtype, shape = tensor
    if layout.channels_last:
        pitch = math.ceil(shape[1] / layout.channel_multiple) * layout.channel_multiple
        memory = np.empty((shape[0], *shape[2:], pitch), dtype)
        view = np.moveaxis(memory[..., : shape[1]], -1, 1)
    else:
        memory = view = np.empty(shape, dtype)
    memory.view(np.uint8).fill(_POISON)
    return memory, view


def _run_on_gpu(plan: native.Plan, buffers: list[np.ndarray]) -> None:
    with contextlib.ExitStack() as stack:
        workspace = stack.enter_context(cuda.allocated(plan.workspace_bytes))
        addresses = [stack.enter_context(cuda.allocated(x.nbytes)) for x in buffers]
        for address, x in zip(addresses, buffers, strict=True):
            cuda.copy(address, x.ctypes.data, x.nbytes, 0)
        plan.run(addresses, workspace=workspace)
        for address, x in zip(addresses, buffers, strict=True):
            cuda.copy(x.ctypes.data, address, x.nbytes, 0)
        cuda.synchronize_stream(0)


def _problem(call: _Call, plan: native.Plan, layouts: list[native.Layout]) -> str | None:
    memories, views = zip(*map(_buffer, call.types + plan.outputs, layouts), strict=True)
    for view, x in zip(views, call.arrays, strict=False):
        view[...] = x
    if plan.cuda:
        _run_on_gpu(plan, list(memories))
    else:
        plan.run([x.ctypes.data for x in memories], threads=2)
    uses_tf32 = plan.cuda and bool(call.attributes.get("allow_tf32"))
    tolerance = comparison.node_tolerance(call.arrays, uses_tf32)
    results = zip(call.op.outputs, views[len(call.arrays) :], call.expected, strict=False)
    for port, actual, expected in results:
        if not (found := comparison.difference(port.name, actual, expected, tolerance)).passed:
            return str(found)
    return None


def _checks_of(call: _Call, dtype: str, kernel: str, on_gpu: bool) -> Iterator[Check]:
    for name, layout in LAYOUTS.items():
        if layout.channels_last and not (has_maps(call.op) and call.op.takes_channels_last):
            continue
        layouts = call.layouts(layout)
        try:
            plan = native.Plan(call.node, call.types, on_gpu, kernel, layouts)
            problem = _problem(call, plan, layouts)
        except PluginError as error:
            if "no kernel named" in str(error):
                continue
            problem = first_line(error)
        yield Check(call.op.name, kernel, dtype, name, str(call), problem)


def run_checks(on_gpu: bool) -> Iterator[Check]:
    """Each tuned kernel, and each plain CUDA one, on every sample, type and layout that it takes."""
    tuned = tuned_kernels(on_gpu)
    with cuda.on_device(0) if on_gpu else contextlib.nullcontext():
        for op in native.op_table().values():
            kernels = [kernel for name, kernel in tuned if name == op.name]
            kernels += ["plain"] * (on_gpu and op.deployed)
            for dtype in feature_types(op) if kernels else ():
                for call in _calls(op, dtype):
                    for kernel in kernels:
                        yield from _checks_of(call, dtype, kernel, on_gpu)
