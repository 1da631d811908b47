"""Runs a model on ONNX Runtime's CUDA provider, through a CUDA graph for each common shape.

We capture the graphs, and not the provider. Its own belong to one thread and one stream, while ours
can be launched on any caller's stream.
"""

import collections
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from trt_plugins import files
from trt_plugins.errors import PluginError, first_line, import_extra
from trt_plugins.onnx import graphs, layout, rewrites, storage
from trt_plugins.onnx.report import Report
from trt_plugins.runtime import cuda, operands, tuning
from trt_plugins.runtime.operands import Allocate, Operand, Shape
from trt_plugins.runtime.session import CPU, CUDA, open_session, quiet_options

CHANNELS_LAST, GRAPHS = "channels-last", "CUDA graphs"
Feed = Mapping[str, Operand]
Shapes = tuple[Shape, ...]

# A graph takes seconds to make. A shape earns one by this many of the last calls.
_REMEMBERED_CALLS, _CALLS_TO_FILL, _CALLS_TO_EVICT = 32, 2, 8
# A new session waits for the whole device, which would break another thread's capture.
_setting_up = threading.RLock()


def _run_options(wait: bool) -> Any:
    options = quiet_options(import_extra("onnxruntime").RunOptions())
    options.add_run_config_entry("gpu_graph_id", "-1")
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not wait)))
    return options


def _hand_out(values: Mapping[str, Any], allocate: Allocate | None, stream: int) -> dict[str, Any]:
    """Copies the runtime's outputs to memory that the caller will own."""
    if allocate is None:
        return {}
    results = {}
    for name, value in values.items():
        result = allocate(tuple(value.shape()), ir.DataType(value.element_type()).numpy())
        cuda.copy(result.address, value.data_ptr(), result.nbytes, stream)
        results[name] = result.owner
    return results


class _Capture:
    """A CUDA graph, with the buffers and the session whose memory it uses."""

    def __init__(self, session: Any, inputs: dict[str, Any], stream: int, device: int) -> None:
        self._session, self.inputs, binding = session, inputs, session.io_binding()
        names = [info.name for info in session.get_outputs()]
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name in names:
            binding.bind_output(name, "cuda", device)
        # The first run chooses the kernels and allocates, which a capture could not.
        session.run_with_iobinding(binding, _run_options(wait=True))
        # What `get_outputs` gives are references into the binding.
        self._binding, self.outputs = binding, dict(zip(names, binding.get_outputs(), strict=True))
        run = functools.partial(session.run_with_iobinding, binding, _run_options(wait=False))
        self.graph = cuda.capture(stream, run)


class GpuRunner:
    """Calls take turns, on the host and on the GPU, since they share the bound buffers."""

    def __init__(
        self, model: ir.Model, path: files.PathLike, device: int, max_graphs: int, tf32: bool
    ) -> None:
        """`model` is what `path` holds, and is changed."""
        self._stream = 0
        self.why_not: dict[str, str] = {}
        self._device, self._max_graphs, self._tf32 = device, max_graphs, tf32
        self._types = {graphs.name_of(x): x.dtype for x in graphs.graph_inputs(model)}
        self._unread = {x.name for x in graphs.graph_inputs(model) if not graphs.is_used(x)}
        self._is_fixed = all(
            x.shape is not None and None not in graphs.sizes_of(x)
            for x in graphs.graph_inputs(model)
        )
        self._lock = threading.Lock()
        self._captures: collections.OrderedDict[Shapes, _Capture] = collections.OrderedDict()
        self._recent: collections.deque[Shapes] = collections.deque(maxlen=_REMEMBERED_CALLS)
        self._general: Any = None
        if reason := tuning.why_no_graphs(model) if max_graphs else "max_graphs is 0":
            self.why_not[GRAPHS] = reason
        with cuda.on_device(device):
            self._stream, self._finished = cuda.create_stream(), cuda.create_event()
            self._load(model, path)

    def _load(self, model: ir.Model, path: files.PathLike) -> None:
        self._source: bytes | files.PathLike = path
        if not storage.fits_one_message(model):
            self.why_not[CHANNELS_LAST] = "a model of 2 GiB or more cannot be rewritten in memory"
        else:
            tuning.sample_in_float32(model)
            rewrites.to_top_scores(model)
            self._source = storage.to_bytes(model)
            self._try_channels_last(model)
        self.general_session()

    def _try_channels_last(self, model: ir.Model) -> None:
        if not tuning.has_convolutions(model):
            self.why_not[CHANNELS_LAST] = "the model has no standard convolution to gain from it"
            return
        layout.to_channels_last(model, Report(""))
        row_major, self._source = self._source, storage.to_bytes(model)
        try:
            self.general_session()
        except Exception as error:  # ONNX Runtime's errors share no other base class.
            self.why_not[CHANNELS_LAST] = f"ONNX Runtime refuses it: {first_line(error)}"
            self._source = row_major

    def _open(self, source: bytes | files.PathLike, extra: dict[str, int]) -> Any:
        settings = {
            "user_compute_stream": self._stream,
            "use_tf32": int(self._tf32),
            "prefer_nhwc": int(CHANNELS_LAST not in self.why_not),
            **extra,
        }
        # Naming a device makes ONNX Runtime log a needless warning.
        settings |= {"device_id": self._device} if self._device else {}
        options = quiet_options()
        # That plan would allocate again on the second run of each shape.
        options.enable_mem_pattern = False
        with _setting_up:
            return open_session(source, [(CUDA, settings), CPU], options, enable_fallback=0)

    def general_session(self) -> Any:
        """The session that takes any shape, without a graph."""
        if self._general is None:
            self._general = self._open(self._source, {})
        return self._general

    @property
    def captured_shapes(self) -> list[dict[str, Shape]]:
        with self._lock:
            return [dict(zip(self._types, shapes, strict=True)) for shapes in self._captures]

    def _upload(self, feed: Feed, stream: int) -> dict[str, Any]:
        """The inputs in new buffers on the GPU."""
        make = import_extra("onnxruntime").OrtValue.ortvalue_from_shape_and_type
        buffers = {}
        for name, x in feed.items():
            buffers[name] = make(x.shape, int(self._types[name] or 0), "cuda", self._device)
            cuda.copy(buffers[name].data_ptr(), x.address, x.nbytes, stream)
        cuda.synchronize_stream(stream)
        return buffers

    def _session_for(self, feed: Feed) -> Any:
        # We never let the provider capture. This makes it refuse control flow and work on the CPU.
        settings = {"enable_cuda_graph": 1}
        if not isinstance(self._source, bytes):
            return self._open(self._source, settings)
        model = tuning.specialise(self._source, {name: x.shape for name, x in feed.items()})
        # cuDNN compiles such kernels for each shape, which is too slow for the general session.
        settings["fuse_conv_bias"] = int(model.fuses_biases)
        return self._open(model.serialized, settings)

    def _capture(self, feed: Feed, stream: int) -> _Capture:
        session = self._session_for(feed)
        ports = [*session.get_inputs(), *session.get_outputs()]
        places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
        for port, place in zip(ports, places, strict=True):
            if place.name != "Cuda" and port.name not in self._unread:
                raise PluginError(f"ONNX Runtime keeps '{port.name}' on the CPU")
        inputs = self._upload(feed, stream)
        with _setting_up:
            return _Capture(session, inputs, self._stream, self._device)

    def _has_earned_a_graph(self, shapes: Shapes) -> bool:
        if GRAPHS in self.why_not or any(0 in shape for shape in shapes):
            return False
        calls = self._recent.count(shapes)
        if len(self._captures) < self._max_graphs:
            return self._is_fixed or calls >= _CALLS_TO_FILL
        return calls >= _CALLS_TO_EVICT and next(iter(self._captures)) not in self._recent

    def _evict_oldest(self) -> None:
        cuda.synchronize_event(self._finished)
        cuda.destroy_graph(self._captures.popitem(last=False)[1].graph)

    def _run_without_graph(
        self, feed: Feed, allocate: Allocate | None, stream: int
    ) -> dict[str, Any]:
        session = self.general_session()
        binding, names = session.io_binding(), [info.name for info in session.get_outputs()]
        # Binding may already read an input, and does so on no stream of ours.
        cuda.synchronize_stream(stream)
        for name, x in feed.items():
            # An empty tensor has no address, which ONNX Runtime would refuse.
            x = x if x.nbytes else operands.new_array(x.shape, np.dtype(np.uint8))
            place = ("cuda", self._device) if x.on_gpu else ("cpu", 0)
            binding.bind_input(name, *place, int(self._types[name] or 0), x.shape, x.address)
        for name in names:
            binding.bind_output(name, "cuda", self._device)
        session.run_with_iobinding(binding, _run_options(wait=True))
        results = _hand_out(dict(zip(names, binding.get_outputs(), strict=True)), allocate, stream)
        cuda.synchronize_stream(stream)
        return results

    def _run(self, feed: Feed, allocate: Allocate | None, stream: int) -> dict[str, Any]:
        shapes = tuple(feed[name].shape for name in self._types)
        self._recent.append(shapes)
        if shapes not in self._captures and self._has_earned_a_graph(shapes):
            if len(self._captures) == self._max_graphs:
                self._evict_oldest()
            try:
                self._captures[shapes] = self._capture(feed, stream)
            except Exception as error:
                reason = first_line(error)
            if shapes not in self._captures:
                # If this fails too, the inputs are at fault, and later calls may still get a graph.
                results = self._run_without_graph(feed, allocate, stream)
                self.why_not[GRAPHS] = reason
                return results
            if self._is_fixed:
                self._general = None
        if (capture := self._captures.get(shapes)) is None:
            return self._run_without_graph(feed, allocate, stream)
        self._captures.move_to_end(shapes)
        cuda.wait_for_event(stream, self._finished)
        try:
            for name, x in feed.items():
                cuda.copy(capture.inputs[name].data_ptr(), x.address, x.nbytes, stream)
            cuda.launch_graph(capture.graph, stream)
            return _hand_out(capture.outputs, allocate, stream)
        finally:
            cuda.record_event(self._finished, stream)

    def run(self, feed: Feed, allocate: Allocate | None, stream: int | None) -> dict[str, Any]:
        """Runs the model.

        Args:
            feed: Each input, by name.
            allocate: Makes room for each output. With None, no output is given.
            stream: The caller's, on which the work is queued. With None, the call waits for it.
        """
        with self._lock, cuda.on_device(self._device):
            if not self._stream:
                raise PluginError("the model is closed")
            used = self._stream if stream is None else stream
            results = self._run(feed, allocate, used)
            # The caller may change an array as soon as we return.
            if stream is None or not all(x.on_gpu for x in feed.values()):
                cuda.synchronize_stream(used)
            return results

    def repeater(self, feed: Feed) -> Callable[[], Any]:
        """For timing: a function that runs on these inputs, with nothing copied to or from the host."""
        with self._lock, cuda.on_device(self._device):
            buffers = self._upload(feed, self._stream)
        resident = {
            name: Operand(buffers[name], buffers[name].data_ptr(), x.shape, x.nbytes, on_gpu=True)
            for name, x in feed.items()
        }
        return functools.partial(self.run, resident, None, None)

    def close(self) -> None:
        with self._lock, cuda.on_device(self._device):
            while self._captures:
                self._evict_oldest()
            self._general, self._source = None, b""
            if self._stream:
                cuda.destroy_event(self._finished)
                cuda.destroy_stream(self._stream)
                self._stream = 0

    def __del__(self) -> None:
        if self._stream and not sys.is_finalizing():
            self.close()
