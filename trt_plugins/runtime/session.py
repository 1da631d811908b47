"""ONNX Runtime sessions that know our ops."""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

from trt_plugins import native
from trt_plugins.errors import import_extra
from trt_plugins.onnx import validation
from trt_plugins.runtime import skimming

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
Provider = str | tuple[str, dict[str, Any]]


def with_shim(provider: Provider) -> tuple[str, dict[str, Any]]:
    """A provider's name and settings. TensorRT's also loads our plugins."""
    name, settings = (provider, {}) if isinstance(provider, str) else provider
    if name != TENSORRT:
        return name, settings
    key = "trt_extra_plugin_lib_paths"
    return name, {**settings, key: ";".join(filter(None, [settings.get(key), native.shim_path()]))}


def ort_session(
    path: str | os.PathLike[str] | bytes,
    providers: Sequence[Provider] | None = None,
    options: Any = None,
) -> Any:
    """Opens an ordinary ONNX Runtime session that knows our ops.

    Use it where code needs the session itself. `load_onnx` also chooses the fastest settings. It warns
    if a GPU provider was asked for and not obtained.

    Args:
        path: The ONNX file, or its bytes.
        providers: As for `InferenceSession`. By default, those that `options` holds; or else CUDA if
            the installed ONNX Runtime has that provider, and the CPU.
        options: An `onnxruntime.SessionOptions`, to which our library is added unless it is there.

    Returns:
        An `onnxruntime.InferenceSession`.

    Raises:
        PluginError: If one of our nodes has an unknown attribute.
    """
    # ONNX Runtime shows our library only the attributes that it asks for by name.
    validation.check_attribute_names(skimming.nodes_only(path))
    return open_session(path, providers, options)


def quiet_options(options: Any = None) -> Any:
    """Makes session or run options log nothing, for callers that report the errors themselves.

    By default they are new session options.
    """
    options = options or import_extra("onnxruntime").SessionOptions()
    options.log_severity_level = 4
    return options


@functools.cache
def _load_cuda_libraries() -> None:
    """Finds the CUDA and cuDNN wheels. PyTorch loads only some of them, and those stay in use."""
    onnxruntime = import_extra("onnxruntime")
    if hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()


def open_session(
    path: str | os.PathLike[str] | bytes,
    providers: Sequence[Provider] | None,
    options: Any,
    **keywords: Any,
) -> Any:
    """`ort_session` for a model that was checked already. `keywords` go to `InferenceSession`."""
    onnxruntime = import_extra("onnxruntime")
    available = onnxruntime.get_available_providers()
    options = options or onnxruntime.SessionOptions()
    # Before 1.22, options held no providers.
    if not providers and not getattr(options, "has_providers", bool)():
        providers = [name for name in (CUDA, CPU) if name in available]
    asked = list(map(with_shim, providers or []))
    on_gpu = [name for name, _ in asked if name in (CUDA, TENSORRT)]
    if set(on_gpu) & set(available):
        _load_cuda_libraries()
    options.register_custom_ops_library(native.library_path())
    session = onnxruntime.InferenceSession(path, options, asked or None, **keywords)
    if missing := [name for name in on_gpu if name not in session.get_providers()]:
        cause = (
            "its libraries or the GPU failed to load"
            if missing[0] in available
            else "this ONNX Runtime build lacks it"
        )
        warnings.warn(
            f"{missing[0]} was asked for and not obtained ({cause}), so the session runs on "
            f"{session.get_providers()[0]}. `trt-plugins doctor` says more.",
            RuntimeWarning,
            stacklevel=3,
        )
    elif not native.has_cuda() and CUDA in on_gpu:
        warnings.warn(
            "This trt_plugins was built without CUDA, so its nodes run on the CPU.",
            RuntimeWarning,
            stacklevel=3,
        )
    return session
