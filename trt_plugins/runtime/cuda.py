"""The few calls of NVIDIA's driver that `load_onnx` and `doctor` need, so that they work without PyTorch."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from trt_plugins.errors import PluginError

_STREAM_NON_BLOCKING, _EVENT_WITHOUT_TIMING = 1, 2
# A capture in this mode leaves other threads free to allocate.
_CAPTURE_RELAXED = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    """Handles, addresses and sizes are all given as Python ints."""
    words = (ctypes.c_void_p(x) if isinstance(x, int) else x for x in arguments)
    if status := getattr(_driver(), name)(*words):
        text = ctypes.c_char_p(b"unknown error")
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise PluginError(f"{name} failed with CUDA error {status}: {(text.value or b'').decode()}")


def _create(name: str, *arguments: Any) -> int:
    """For a call that gives a handle through its first argument."""
    handle = ctypes.c_void_p()
    _call(name, ctypes.byref(handle), *arguments)
    return handle.value or 0


@dataclass
class Gpu:
    name: str
    capability: tuple[int, int]
    #: The newest CUDA that the driver supports, as in 13000.
    driver: int


@functools.cache
def find_gpu(index: int = 0) -> Gpu | str:
    """That GPU, or why there is none."""
    try:
        driver = _driver()
    except OSError:
        return "no NVIDIA driver is installed"
    device, version, major, minor = (ctypes.c_int() for _ in range(4))
    if status := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index):
        return f"the NVIDIA driver finds no GPU{f' {index}' if index else ''} (CUDA error {status})"
    name = ctypes.create_string_buffer(128)
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDriverGetVersion(ctypes.byref(version))
    driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    return Gpu(name.value.decode(), (major.value, minor.value), version.value)


@functools.cache
def _primary_context(index: int) -> int:
    """The context that PyTorch and ONNX Runtime use too."""
    return _create("cuDevicePrimaryCtxRetain", _create("cuDeviceGet", index))


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    """Every call below needs this. The thread's own device is restored afterwards."""
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _create("cuCtxPopCurrent_v2")


@contextlib.contextmanager
def allocated(size: int) -> Iterator[int]:
    """The address of that many bytes on the device."""
    address = _create("cuMemAlloc_v2", max(size, 1))
    try:
        yield address
    finally:
        _call("cuMemFree_v2", address)


def create_stream() -> int:
    return _create("cuStreamCreate", _STREAM_NON_BLOCKING)


def create_event() -> int:
    return _create("cuEventCreate", _EVENT_WITHOUT_TIMING)


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Either address may be on the host."""
    if size:
        _call("cuMemcpyAsync", target, source, size, stream)


def wait_for_event(stream: int, event: int) -> None:
    """Makes the stream wait, and not the host."""
    _call("cuStreamWaitEvent", stream, event, 0)


def capture(stream: int, enqueue: Callable[[], None]) -> int:
    """Gives a graph of the work that `enqueue` puts on the stream. None of that work is run."""
    graph = ctypes.c_void_p()
    _call("cuStreamBeginCapture_v2", stream, _CAPTURE_RELAXED)
    try:
        try:
            enqueue()
        except BaseException:
            # The capture must end, and its own error would only hide this one.
            with contextlib.suppress(PluginError):
                _call("cuStreamEndCapture", stream, ctypes.byref(graph))
            raise
        _call("cuStreamEndCapture", stream, ctypes.byref(graph))
        return _create("cuGraphInstantiateWithFlags", graph, 0)
    finally:
        if graph:
            _call("cuGraphDestroy", graph)


launch_graph = functools.partial(_call, "cuGraphLaunch")
record_event = functools.partial(_call, "cuEventRecord")
synchronize_event = functools.partial(_call, "cuEventSynchronize")
synchronize_stream = functools.partial(_call, "cuStreamSynchronize")
destroy_event = functools.partial(_call, "cuEventDestroy_v2")
destroy_graph = functools.partial(_call, "cuGraphExecDestroy")
destroy_stream = functools.partial(_call, "cuStreamDestroy_v2")
