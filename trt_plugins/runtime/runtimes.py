"""The runtimes that this machine has, behind one interface."""

import ctypes
import functools
import importlib.util
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trt_plugins import files, native
from trt_plugins.errors import PluginError, import_extra
from trt_plugins.runtime import engine
from trt_plugins.runtime.cuda import find_gpu
from trt_plugins.runtime.onnx_model import load_onnx
from trt_plugins.runtime.session import CPU, CUDA, TENSORRT, Provider, ort_session, quiet_options

Arrays = dict[str, np.ndarray]
ORT_CPU, ORT_CUDA, ORT_TENSORRT, ENGINE = (
    "ONNX Runtime CPU",
    "ONNX Runtime CUDA",
    "ONNX Runtime TensorRT",
    "TensorRT engine",
)
_PROVIDERS = {ORT_CPU: [CPU], ORT_CUDA: [CUDA, CPU], ORT_TENSORRT: [TENSORRT, CUDA, CPU]}


def _has_tensorrt_libraries() -> bool:
    if importlib.util.find_spec("tensorrt"):
        import_extra("tensorrt")
    try:
        ctypes.CDLL("libnvinfer.so.10")
    except OSError:
        return False
    return True


def why_no_gpu() -> str | None:
    """None if our CUDA kernels have a GPU to run on."""
    if isinstance(gpu := find_gpu(), str):
        return gpu
    return None if native.has_cuda() else "this library was built without CUDA"


def why_missing(runtime: str) -> str | None:
    """None if the runtime is present."""
    if runtime != ORT_CPU and (reason := why_no_gpu()):
        return reason
    if runtime == ENGINE:
        return (
            None
            if importlib.util.find_spec("tensorrt")
            else "TensorRT is not installed (the [tensorrt] extra)"
        )
    if not importlib.util.find_spec("onnxruntime"):
        return "ONNX Runtime is not installed (the [cpu] or [cuda] extra)"
    if _PROVIDERS[runtime][0] not in import_extra("onnxruntime").get_available_providers():
        return f"this ONNX Runtime has no {_PROVIDERS[runtime][0]} (the [cuda] extra)"
    if runtime == ORT_TENSORRT and not _has_tensorrt_libraries():
        return "TensorRT 10, which that provider links, is not installed"
    return None


def survey() -> dict[str, str | None]:
    """Every runtime, with the reason if it is missing."""
    return {runtime: why_missing(runtime) for runtime in (ORT_CPU, ORT_CUDA, ORT_TENSORRT, ENGINE)}


@dataclass
class Loaded:
    """A file on one runtime, with its inputs."""

    run: Callable[[], Arrays]
    #: As `run`, but in ONNX Runtime the inputs and outputs stay on the device.
    run_in_place: Callable[[], Any]
    #: What `load_onnx` runs without, and why. It may learn more from the first runs.
    why_not: dict[str, str] = field(default_factory=dict)

    def milliseconds(self, seconds: float = 1.0) -> float:
        """The median of as many runs as fit, after two to warm up."""
        times: list[float] = []
        while len(times) < 5 or sum(times[2:]) < seconds:
            start = time.perf_counter()
            self.run_in_place()
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times[2:])


def _in_session(
    runtime: str, path: files.PathLike, inputs: Arrays, tf32: bool, options: Any
) -> Loaded:
    onnxruntime = import_extra("onnxruntime")
    providers: list[Provider] = [
        (name, {"use_tf32": int(tf32)}) if name == CUDA else name for name in _PROVIDERS[runtime]
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        session = ort_session(path, providers, quiet_options(options))
    if session.get_providers()[0] != _PROVIDERS[runtime][0]:
        raise PluginError(
            f"{_PROVIDERS[runtime][0]} did not start: its CUDA, cuDNN or TensorRT libraries failed to load"
        )
    session.disable_fallback()
    names, device = (
        [info.name for info in session.get_outputs()],
        "cpu" if runtime == ORT_CPU else "cuda",
    )

    @functools.cache
    def binding() -> Any:
        bound = session.io_binding()
        for name, x in inputs.items():
            bound.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(x, device, 0))
        for name in names:
            bound.bind_output(name, device)
        return bound

    return Loaded(
        lambda: dict(zip(names, session.run(None, inputs), strict=True)),
        lambda: session.run_with_iobinding(binding()),
    )


def load(
    runtime: str, path: files.PathLike, inputs: Arrays, tf32: bool = True, options: Any = None
) -> Loaded:
    """An engine is built for the inputs' shapes, saved, and loaded again."""
    if runtime != ENGINE:
        return _in_session(runtime, path, inputs, tf32, options)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.engine")
        engine.build_engine(
            path, saved, shapes={name: [x.shape] * 3 for name, x in inputs.items()}, tf32=tf32
        )
        run = functools.partial(engine.load_engine(saved), inputs)
    return Loaded(run, run)


def load_fastest(runtime: str, path: files.PathLike, inputs: Arrays, tf32: bool = True) -> Loaded:
    """As `load`, but through `load_onnx` on the runtimes that it serves."""
    if runtime not in (ORT_CPU, ORT_CUDA):
        return load(runtime, path, inputs, tf32)
    model = load_onnx(path, device="cpu" if runtime == ORT_CPU else "cuda", tf32=tf32)
    why_not = model.why_not if runtime == ORT_CUDA else {}
    return Loaded(functools.partial(model, inputs), model.repeater(inputs), why_not)
