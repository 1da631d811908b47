"""TensorRT engines, built and run through Polygraphy."""

import contextlib
import glob
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from trt_plugins import files, native
from trt_plugins.errors import PluginError, import_extra
from trt_plugins.onnx import storage
from trt_plugins.runtime import profiles
from trt_plugins.runtime.progress import progress_monitor

# In bytes, of every input of an engine.
_ALIGNMENT = 256


def register_plugins(trt: Any) -> None:
    """Puts our creators in TensorRT's global registry. A second load of the file would fail."""
    registry = trt.get_plugin_registry()
    probe = next(iter(native.op_table())), native.PLUGIN_VERSION, native.DOMAIN
    if registry.get_creator(*probe) is None and not registry.load_library(native.library_path()):
        raise PluginError(
            f"TensorRT {trt.__version__} could not load {native.library_path()}; it needs 10.1 or newer"
        )


@contextlib.contextmanager
def _through_polygraphy(action: str) -> Iterator[Any]:
    from polygraphy.backend import trt as backend
    from polygraphy.exception import PolygraphyException
    from polygraphy.logger import G_LOGGER

    # Polygraphy's exception says only that a step failed. TensorRT gives its reason to the log.
    try:
        with (
            G_LOGGER.verbosity(G_LOGGER.WARNING),
            mock.patch.object(G_LOGGER, "error", wraps=G_LOGGER.error) as log,
        ):
            yield backend
    except PolygraphyException as error:
        reasons = dict.fromkeys(" ".join(str(call.args[0]).split()) for call in log.call_args_list)
        raise PluginError(f"TensorRT could not {action}: {'; '.join(reasons) or error}") from None


def build_engine(
    onnx_path: files.PathLike,
    engine_path: files.PathLike,
    *,
    shapes: profiles.Ranges | None = None,
    timing_cache: files.PathLike | None = None,
    embed_library: bool = False,
    tf32: bool = True,
    progress: bool | None = None,
) -> None:
    """Builds a TensorRT engine from an ONNX file, with our plugins loaded.

    The engine is strongly typed, so its precision is the file's: export with `dtype` for a half one.

    Args:
        onnx_path: The file to read.
        engine_path: The file to write.
        shapes: For each input with a dynamic size, its smallest, usual and largest shape, as in
            `{"x": [(1, 3, 64, 64), (1, 3, 512, 512), (8, 3, 1024, 1024)]}`.
        timing_cache: A file that speeds up later builds. It is read if it exists, and written.
        embed_library: Stores our library inside the engine.
        tf32: Whether TensorRT's own float32 layers may round their inputs to TF32.
        progress: Whether to show a bar. By default, on a terminal.

    Raises:
        PluginError: If `shapes` does not fit the file, or the build fails. It gives TensorRT's reason.
    """
    model = storage.load_model(onnx_path)
    profiles.check_ranges(model, shapes or {})
    sources = [onnx_path, *storage.data_files(model)]
    del model  # TensorRT reads its own copy of the weights.
    files.refuse_overwriting(engine_path, [*sources, timing_cache])
    if timing_cache is not None:
        files.refuse_overwriting(timing_cache, sources)
    trt = import_extra("tensorrt")
    register_plugins(trt)
    cache = None if timing_cache is None else str(timing_cache)
    with (
        files.replacing(engine_path) as draft,
        _through_polygraphy(f"build {onnx_path}") as backend,
    ):
        builder, network, parser = backend.network_from_onnx_path(
            str(onnx_path), strongly_typed=True
        )
        profile, ranges = backend.Profile(), dict(shapes or {})
        for tensor in map(network.get_input, range(network.num_inputs)):
            if not tensor.is_shape_tensor:
                ranges.setdefault(tensor.name, [tensor.shape] * 3)
        for name, bounds in ranges.items():
            # Polygraphy reads a name as a pattern.
            profile.add(glob.escape(name), *map(tuple, bounds))
        # The configuration does not keep its monitor alive.
        monitor = (
            progress_monitor(trt)
            if (sys.stderr.isatty() if progress is None else progress)
            else None
        )
        readable_cache = cache if cache and Path(cache).exists() else None
        config = backend.create_config(
            builder,
            network,
            profiles=[profile],
            tf32=tf32,
            load_timing_cache=readable_cache,
            progress_monitor=monitor,
        )
        if embed_library:
            config.plugins_to_serialize = [native.library_path()]
        draft.write_bytes(
            backend.engine_bytes_from_network(
                (builder, network, parser), config, save_timing_cache=cache
            )
        )


def native_array(data: Any) -> np.ndarray:
    """Row-major and in this machine's byte order, since the runtimes read the raw bytes."""
    array = np.asarray(data)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return np.asarray(array, dtype, order="C")


def _bindable(x: Any) -> Any:
    """An input whose address TensorRT will take: aligned, and not null."""
    if not hasattr(x, "detach"):
        return native_array(x)
    x = x.detach().contiguous()
    if not x.numel():
        # On the GPU it would have no address. For data on the host, the runner lends one.
        return x.cpu()
    return x.clone() if x.is_cuda and x.data_ptr() % _ALIGNMENT else x


class Engine:
    """A TensorRT engine that is ready to call, from `load_engine`. It serves one thread at a time.

    Attributes:
        input_names: The inputs that each call must give.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self.input_names = list(runner.get_input_metadata(use_numpy_dtypes=False))
        self._last_was_for_pytorch: bool | None = None

    def _suit_buffers(self, for_pytorch: bool) -> None:
        """The runner keeps the kind of output buffer that its first call needed, until it restarts."""
        if self._last_was_for_pytorch not in (None, for_pytorch) and self._runner.is_active:
            self._runner.deactivate()
            self._runner.activate()
        self._last_was_for_pytorch = for_pytorch

    def __call__(self, inputs: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Any]:
        """Runs the engine, and waits for it. Shapes may change from call to call, within its ranges.

        Args:
            inputs: Each input by name, as a NumPy array or a PyTorch tensor.
            named: The same, as keywords.

        Returns:
            Each output by name, as a copy. NumPy arrays give arrays, and CUDA tensors give CUDA tensors.

        Raises:
            PluginError: If an input is missing or unknown, or TensorRT refuses it.
        """
        feed = {**(inputs or {}), **named}
        if set(feed) != set(self.input_names):
            raise PluginError(f"got the inputs {sorted(feed)}, expected {self.input_names}")
        tensors = [x for x in feed.values() if getattr(x, "is_cuda", False)]
        feed = {name: _bindable(x) for name, x in feed.items()}
        # The runner has a stream of its own, and reuses its output buffers.
        wait = sys.modules["torch"].cuda.current_stream().synchronize if tensors else lambda: None
        wait()
        with _through_polygraphy("run the engine"):
            self._suit_buffers(for_pytorch=any(hasattr(x, "detach") for x in feed.values()))
            outputs = self._runner.infer(feed, copy_outputs_to_host=not tensors)
        copies = {
            name: y.clone() if hasattr(y, "clone") else y.copy() for name, y in outputs.items()
        }
        wait()
        return copies

    def close(self) -> None:
        """Frees the execution context and its buffers now. Results that were given stay valid."""
        if self._runner.is_active:
            self._runner.deactivate()

    def __del__(self) -> None:
        self.close()


def load_engine(engine_path: files.PathLike) -> Engine:
    """Loads a TensorRT engine, with our plugins, so that it can be called like a function.

    An engine may hold code, our embedded library for one, so load only files that you trust.

    Args:
        engine_path: A file from `build_engine`, or from another tool that builds engines.

    Returns:
        An Engine. Call it with each input by name, and it gives each output by name.

    Raises:
        PluginError: If the file cannot be read, or TensorRT refuses it.
    """
    try:
        serialized = Path(engine_path).read_bytes()
    except OSError as error:
        raise PluginError(f"cannot read {engine_path}: {error.strerror}") from None
    register_plugins(import_extra("tensorrt"))
    with _through_polygraphy(f"load {engine_path}") as backend:
        runner = backend.TrtRunner(backend.engine_from_bytes(serialized))
        runner.activate()
        return Engine(runner)
