"""The native library: its op table, shape inference and calls. Needs no PyTorch."""

import ctypes
import functools
import json
import math
import operator
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from trt_plugins.errors import PluginError

DOMAIN = "trt_plugins"
PLUGIN_VERSION = "1"
# What TensorRT's parser matches a version-1 node on, beside its name. See `Node.identity`.
NODE_IDENTITY = {"plugin_version": PLUGIN_VERSION, "plugin_namespace": DOMAIN}
# ONNX's numbers. Any other type is passed as 0, which every op refuses.
TYPE_CODES = {"float32": 1, "int32": 6, "int64": 7, "float16": 10, "float64": 11, "bfloat16": 16}

_TYPE_NAMES = {code: name for name, code in TYPE_CODES.items()}
_MAX_RANK, _MAX_OUTPUTS, _MAX_STEPS = 8, 4, 256
_LAUNCH = struct.Struct("iiPPNP")


class _Attribute(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("kind", ctypes.c_int32),
        ("length", ctypes.c_int32),
        ("data", ctypes.c_char_p),
    )


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("sizes", ctypes.c_int64 * _MAX_RANK),
    )


class _Formula(ctypes.Structure):
    _fields_ = (
        ("unknowns", ctypes.c_int32),
        ("step_count", ctypes.c_int32),
        ("steps", ctypes.c_int64 * 3 * _MAX_STEPS),
    )


def library_path() -> str:
    """Finds the native library, for a program that loads it itself, such as trtexec or Triton.

    Returns:
        The absolute path of `libtrt_plugins.so`, or of the file that `TRT_PLUGINS_LIBRARY` names.

    Raises:
        PluginError: If that file is missing.
    """
    bundled = Path(__file__).parent / "lib" / "libtrt_plugins.so"
    path = Path(os.environ.get("TRT_PLUGINS_LIBRARY", bundled))
    if not path.is_file():
        raise PluginError(f"{path} is missing: run `make` in the checkout, or install the package")
    return str(path.absolute())


def shim_path() -> str:
    """The file for hosts that only open a library and expect it to register itself."""
    return str(Path(library_path()).with_name("libtrt_plugins_register.so"))


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(library_path())
    for name in ("describe", "last_error", "last_kernel", "plan_kernel"):
        getattr(loaded, f"trt_plugins_{name}").restype = ctypes.c_char_p
    loaded.trt_plugins_plan_aligned_workspace.restype = ctypes.c_size_t
    return loaded


def last_kernel() -> str:
    """The name of the kernel that this thread's last call took."""
    return str(library().trt_plugins_last_kernel().decode())


def _check(status: int) -> None:
    if status:
        raise PluginError(library().trt_plugins_last_error().decode(errors="replace"))


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: str
    least: float
    most: float
    fallback: float | None
    choices: list[str]
    # The first version of the op that has it.
    since: int = 1

    @property
    def default(self) -> Any:
        """None if the attribute is required. A list that is left empty fills itself."""
        if self.fallback is None:
            return None
        if self.kind == "string":
            return self.choices[0]
        return {"int": int(self.fallback), "float": float(self.fallback)}.get(self.kind, ())


@dataclass(frozen=True)
class Port:
    name: str
    role: str
    presence: str
    # Whether it is a map, [N, C, spatial...], which may be channels-last.
    follows_layout: bool = True
    since: int = 1
    least_rank: int = 0
    most_rank: int = 8


@dataclass(frozen=True)
class Op:
    name: str
    deployed: bool
    attributes: list[Attribute]
    inputs: list[Port]
    outputs: list[Port]
    cpu_kernels: list[str]
    cuda_kernels: list[str]
    version: int = 1
    # Those of the tuned kernels that take channels-last maps. The plain one takes either layout.
    channels_last_kernels: Sequence[str] = ()

    @property
    def takes_channels_last(self) -> bool:
        """A gradient op takes that layout only if it lists a kernel for it."""
        return self.deployed or bool(self.channels_last_kernels)

    def at_version(self, version: int) -> "Op":
        """The op without the attributes and inputs that later versions added."""
        return replace(
            self,
            version=min(version, self.version),
            attributes=[spec for spec in self.attributes if spec.since <= version],
            inputs=[port for port in self.inputs if port.since <= version],
        )

    def input(self, position: int) -> Port:
        return self.inputs[min(position, len(self.inputs) - 1)]


@functools.cache
def op_table() -> dict[str, Op]:
    table = {}
    for entry in json.loads(library().trt_plugins_describe())["ops"]:
        for key, kind in (("attributes", Attribute), ("inputs", Port), ("outputs", Port)):
            entry[key] = [kind(**fields) for fields in entry[key]]
        table[entry["name"]] = Op(**entry)
    return table


def has_cuda() -> bool:
    return any(op.cuda_kernels for op in op_table().values())


class TensorType(NamedTuple):
    """An element type's name and a shape. For inference, a size may be symbolic, or None."""

    dtype: str
    shape: tuple[Any, ...]


class Layout(NamedTuple):
    """How a map with the sizes [N, C, spatial...] lies in memory.

    A channels-last feature map may pad each pixel to a multiple of `channel_multiple` channels.
    """

    channels_last: bool
    channel_multiple: int = 1


ROW_MAJOR, CHANNELS_LAST = Layout(False), Layout(True)


def _encode(op: str, name: str, value: Any) -> _Attribute:
    if isinstance(value, str):
        value = value.encode()
    if isinstance(value, bytes):
        return _Attribute(name.encode(), 3, len(value), value)
    try:
        if isinstance(value, float):
            return _Attribute(name.encode(), 2, 1, struct.pack("f", value))
        if isinstance(value, Sequence) and any(isinstance(entry, float) for entry in value):
            return _Attribute(name.encode(), 4, len(value), struct.pack(f"{len(value)}f", *value))
        if isinstance(value, Sequence):
            return _Attribute(name.encode(), 1, len(value), struct.pack(f"{len(value)}q", *value))
        return _Attribute(name.encode(), 0, 1, struct.pack("q", value))
    except (struct.error, OverflowError) as error:
        raise PluginError(f"{op}: attribute {name} is {value!r}: {error}") from None


class Node:
    """An op with its attributes, checked by the library."""

    def __init__(self, op: str, attributes: Mapping[str, Any]) -> None:
        self.op = op
        self.handle = ctypes.c_void_p()
        self._destroy = library().trt_plugins_destroy
        encoded = [_encode(op, name, value) for name, value in attributes.items()]
        listed = (_Attribute * len(encoded))(*encoded)
        _check(
            library().trt_plugins_create(
                op.encode(), listed, len(listed), ctypes.byref(self.handle)
            )
        )

    def __del__(self) -> None:
        if self.handle:
            self._destroy(self.handle)

    def version(self, input_count: int) -> int:
        """The lowest version of the op that can run this node with so many inputs."""
        version = ctypes.c_int32()
        _check(
            library().trt_plugins_lowest_version(self.handle, input_count, ctypes.byref(version))
        )
        return version.value

    def identity(self, input_count: int) -> dict[str, str]:
        """The attributes plugin_version and plugin_namespace, as a file should state them."""
        return NODE_IDENTITY | {"plugin_version": str(self.version(input_count))}

    def workspace_bound(self, inputs: Sequence[TensorType]) -> int:
        """Bytes enough on any GPU for these row-major inputs and all smaller ones."""
        bound = ctypes.c_size_t()
        ask = library().trt_plugins_workspace_size
        _check(ask(self.handle, self.describe(inputs), len(inputs), ctypes.byref(bound)))
        return bound.value

    def describe(self, tensors: Sequence[TensorType]) -> "ctypes.Array[_Tensor]":
        for _, shape in tensors:
            if len(shape) > _MAX_RANK:
                raise PluginError(
                    f"{self.op}: an input has rank {len(shape)}, expected at most {_MAX_RANK}"
                )
        return (_Tensor * len(tensors))(
            *(
                _Tensor(TYPE_CODES.get(dtype, 0), len(shape), tuple(shape))
                for dtype, shape in tensors
            )
        )

    def infer(
        self,
        inputs: Sequence[TensorType],
        minimum: Callable[[Any, Any], Any] = min,
        maximum: Callable[[Any, Any], Any] = max,
    ) -> list[TensorType]:
        """Checks the inputs and gives the outputs. Sizes that are not ints stay symbolic."""
        symbols: list[Any] = []

        def term(size: Any) -> int:
            if isinstance(size, int):
                if size < 0:
                    raise PluginError(f"{self.op}: an input has the negative size {size}")
                return size
            symbols.append(size)
            return -len(symbols)

        def size(term: int) -> Any:
            return term if term >= 0 else symbols[-1 - term]

        described = self.describe(
            [TensorType(dtype, tuple(map(term, shape))) for dtype, shape in inputs]
        )
        formula, outputs, count = (
            _Formula(len(symbols)),
            (_Tensor * _MAX_OUTPUTS)(),
            ctypes.c_int32(),
        )
        infer = library().trt_plugins_infer
        _check(
            infer(
                self.handle,
                described,
                len(inputs),
                outputs,
                ctypes.byref(count),
                ctypes.byref(formula),
            )
        )
        operations = (operator.add, operator.sub, operator.mul, operator.floordiv, minimum, maximum)
        for operation, left, right in formula.steps[: formula.step_count]:
            a, b = size(left), size(right)
            symbols.append(None if a is None or b is None else operations[operation](a, b))
        return [
            TensorType(_TYPE_NAMES[output.type], tuple(map(size, output.sizes[: output.rank])))
            for output in outputs[: count.value]
        ]


class Plan:
    """A node at fixed shapes and layouts, with its kernel chosen, ready to run on any buffers.

    Args:
        node: The op and its attributes.
        inputs: Types and sizes. A map's are [N, C, spatial...] in either layout.
        cuda: Whether it runs on the current CUDA device, rather than on the CPU.
        kernel: A kernel to force. By default it is the fastest that applies.
        layout: That of every port which `follows_layout`, or one for each input and output. The
            feature maps must agree.
    """

    def __init__(
        self,
        node: Node,
        inputs: Sequence[TensorType],
        cuda: bool,
        kernel: str = "",
        layout: Layout | Sequence[Layout] = ROW_MAJOR,
    ) -> None:
        self.node, self.cuda = node, cuda
        self._handle = ctypes.c_void_p()
        self._destroy = library().trt_plugins_destroy_plan
        self.outputs = node.infer(inputs)
        tensors = node.describe([*inputs, *self.outputs])
        if isinstance(layout, Layout):
            op = op_table()[node.op]
            ports = [*map(op.input, range(len(inputs))), *op.outputs[: len(self.outputs)]]
            layout = [layout if port.follows_layout else ROW_MAJOR for port in ports]
        if len(layout) != len(tensors):
            raise PluginError(f"{node.op}: got {len(layout)} layouts for {len(tensors)} tensors")
        needed = ctypes.c_size_t()
        _check(
            library().trt_plugins_create_plan(
                node.handle,
                tensors,
                b"".join(struct.pack("ii", *entry) for entry in layout),
                len(inputs),
                len(self.outputs),
                cuda,
                kernel.encode(),
                ctypes.byref(self._handle),
                ctypes.byref(needed),
            )
        )
        self.workspace_bytes = needed.value
        self._aligned_workspace: int = library().trt_plugins_plan_aligned_workspace(self._handle)
        self.kernel: str = library().trt_plugins_plan_kernel(self._handle).decode()
        self._pack_buffers = struct.Struct(f"{len(tensors)}P").pack
        self._run = functools.partial(library().trt_plugins_run_plan, self._handle)

    def __del__(self) -> None:
        self._destroy(self._handle)

    def workspace_bytes_for(self, buffers: Sequence[int]) -> int:
        """`workspace_bytes`, or less where these addresses need no kernel for unaligned ones."""
        if self._aligned_workspace == self.workspace_bytes or math.gcd(*buffers) % 16:
            return self.workspace_bytes
        return self._aligned_workspace

    def run(
        self, buffers: Sequence[int], stream: int = 0, workspace: int = 0, threads: int = 1
    ) -> None:
        """`buffers` holds the addresses of the inputs, then of the outputs."""
        size = self.workspace_bytes_for(buffers)
        launch = _LAUNCH.pack(self.cuda, threads, stream, workspace, size, 0)
        _check(self._run(self._pack_buffers(*buffers), launch))
