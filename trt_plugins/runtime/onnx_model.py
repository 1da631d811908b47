"""`load_onnx`: a file in ONNX Runtime at its fastest, called like an engine."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from trt_plugins import files
from trt_plugins.errors import PluginError, first_line, import_extra
from trt_plugins.onnx import graphs, storage
from trt_plugins.runtime import cuda, operands
from trt_plugins.runtime.gpu_runner import GRAPHS, GpuRunner
from trt_plugins.runtime.session import CPU, CUDA, open_session, quiet_options

GPU = "GPU"


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except (PluginError, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime's errors share no other base class.
        raise PluginError(f"ONNX Runtime could not {action}: {first_line(error)}") from None


def _why_no_gpu(index: int) -> str | None:
    if isinstance(gpu := cuda.find_gpu(index), str):
        return gpu
    if CUDA not in import_extra("onnxruntime").get_available_providers():
        return f"this ONNX Runtime has no {CUDA} (the [cuda] extra)"
    return None


def _holds_numbers(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype != ir.DataType.STRING


def _without_data(value: ir.Value) -> ir.Value:
    """A copy that does not keep the model's graph and weights alive."""
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


class OnnxModel:
    """An ONNX file that is ready to call, from `load_onnx`. Any thread may call it.

    Attributes:
        input_names: The inputs that each call must give.
        output_names: The keys of each result, in order.
        device: Where it runs: "cpu", or as in "cuda:0".
        why_not: Each of "GPU", "channels-last" and "CUDA graphs" that is not used, with the reason.
    """

    def __init__(
        self, path: files.PathLike, device: str | None, max_graphs: int, tf32: bool
    ) -> None:
        self._gpu: GpuRunner | None = None
        self._session: Any = None
        if not (parsed := re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(device or "cuda"))):
            raise PluginError(f'device is {device!r}, expected "cpu", "cuda" or as in "cuda:1"')
        if not isinstance(max_graphs, int) or max_graphs < 0:
            raise PluginError(f"max_graphs is {max_graphs!r}, expected an integer of at least 0")
        import_extra("onnxruntime")
        model, index = storage.load_model(path), int(parsed[1] or 0)
        self._inputs = {graphs.name_of(x): _without_data(x) for x in graphs.graph_inputs(model)}
        self.input_names = list(self._inputs)
        self.output_names = list(map(graphs.name_of, model.graph.outputs))
        self.device = f"cuda:{index}"
        self.why_not: dict[str, str] = {}

        with _explained(f"load {path}"):
            reason = 'device is "cpu"' if parsed[0] == "cpu" else _why_no_gpu(index)
            reason = reason or self._start_on_gpu(model, path, index, max_graphs, tf32)
            if reason and device and parsed[0] != "cpu":
                raise PluginError(f"cannot run on {device}: {reason}")
            if reason:
                self.device, self.why_not = "cpu", {GPU: reason}
                self._session = open_session(path, [CPU], quiet_options())

    def _start_on_gpu(
        self, model: ir.Model, path: files.PathLike, index: int, max_graphs: int, tf32: bool
    ) -> str | None:
        """Gives the reason if the provider did not start."""
        others = [
            x for x in [*self._inputs.values(), *model.graph.outputs] if not _holds_numbers(x)
        ]
        self._gpu = GpuRunner(model, path, index, max_graphs, tf32)
        if CUDA not in self._gpu.general_session().get_providers():
            self.close()
            return f"the CUDA or cuDNN libraries of {CUDA} failed to load"
        self.why_not = self._gpu.why_not
        if others:
            self.why_not[GRAPHS] = f"'{others[0].name}' is not a tensor of numbers"
            self._session = self._gpu.general_session()
        return None

    @property
    def captured_shapes(self) -> list[dict[str, tuple[int, ...]]]:
        """The input shapes that have a CUDA graph now, the least recently used first."""
        return self._gpu.captured_shapes if self._gpu else []

    def _checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if set(feed) != set(self.input_names):
            raise PluginError(
                f"got the inputs {sorted(map(str, feed))}, expected {self.input_names}"
            )
        return {name: operands.checked(value, feed[name]) for name, value in self._inputs.items()}

    def _run_through_host(self, session: Any, feed: dict[str, Any], device: Any) -> dict[str, Any]:
        arrays = {
            name: operands.to_array(x) if operands.is_cuda(x) else x for name, x in feed.items()
        }
        outputs = dict(zip(self.output_names, session.run(None, arrays), strict=True))
        for name, y in outputs.items() if device else ():
            if isinstance(y, np.ndarray) and y.dtype.kind != "O":
                outputs[name] = sys.modules["torch"].from_numpy(y).to(device)
        return outputs

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Runs the model.

        Args:
            inputs: Each input by name, as a NumPy array or a PyTorch tensor.
            named: The same, as keywords.

        Returns:
            Each output by name, which no later call overwrites. NumPy arrays give arrays. CUDA tensors
            give CUDA tensors, in order with the current stream.

        Raises:
            PluginError: If an input is missing or does not fit the file, or the model is closed.
        """
        if not isinstance(inputs, Mapping | None):
            raise PluginError(
                f"give the inputs by name, as keywords or a mapping: {self.input_names}"
            )
        feed = self._checked({**(inputs or {}), **named})
        devices = {name: x.device for name, x in feed.items() if operands.is_cuda(x)}
        device, session, gpu = next(iter(devices.values()), None), self._session, self._gpu
        with _explained("run the model"):
            if session is not None:
                return self._run_through_host(session, feed, device)
            if gpu is None:
                raise PluginError("the model is closed")
            for name, place in devices.items():
                if str(place) != self.device:
                    raise PluginError(f"input '{name}' is on {place}, expected {self.device}")
            dense = {name: operands.operand(x) for name, x in feed.items()}
            if device is None:
                return gpu.run(dense, operands.new_array, None)
            stream = sys.modules["torch"].cuda.current_stream(device).cuda_stream
            return gpu.run(dense, functools.partial(operands.new_tensor, device), stream)

    def repeater(self, inputs: Mapping[str, Any]) -> Callable[[], Any]:
        """Prepares a call for timing. On a GPU, the data then stays there.

        Args:
            inputs: Each input by name.

        Returns:
            A function without arguments, which runs the model on those inputs and waits for it.
        """
        if self._gpu is None or self._session is not None:
            return functools.partial(self, inputs)
        feed = {name: operands.to_array(x) for name, x in self._checked(inputs).items()}
        return self._gpu.repeater({name: operands.operand(x) for name, x in feed.items()})

    def close(self) -> None:
        """Frees the sessions and graphs now. Results that were given stay valid."""
        gpu, self._gpu, self._session = self._gpu, None, None
        if gpu is not None:
            gpu.close()


def load_onnx(
    path: files.PathLike, *, device: str | None = None, max_graphs: int = 4, tf32: bool = True
) -> OnnxModel:
    """Loads a file into ONNX Runtime, with the settings that run it fastest. The file is not changed.

    Args:
        path: The ONNX file.
        device: "cpu", "cuda", or as in "cuda:1". By default the first GPU, or the CPU if there is none.
        max_graphs: For how many input shapes a CUDA graph is kept. Each has a copy of the weights.
        tf32: Whether ONNX Runtime's own float32 layers may round their inputs to TF32.

    Returns:
        An OnnxModel. Call it with each input by name, and it gives each output by name. Its `why_not`
        says which of the GPU, channels-last layers and CUDA graphs it runs without, and why.

    Raises:
        PluginError: If the file cannot be loaded, or `device` names a GPU that cannot be used.
    """
    return OnnxModel(path, device, max_graphs, tf32)
