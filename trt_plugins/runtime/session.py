"""ONNX Runtime sessions that know our ops."""

import functools
import os
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from trt_plugins import native
from trt_plugins.errors import import_extra
from trt_plugins.onnx import validation
from trt_plugins.runtime import skimming

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
Provider = str | tuple[str, dict[str, Any]]

# ONNX Runtime refuses a domain that is added twice to the same options.
_registered: weakref.WeakSet[Any] = weakref.WeakSet()


def _with_shim(provider: Provider) -> tuple[str, dict[str, Any]]:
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
    """An `onnxruntime.InferenceSession` of a file, or of a serialized model.

    By default it runs on CUDA if the installed ONNX Runtime has that provider, else on the CPU.
    It warns if a GPU provider was asked for and not obtained, and raises a PluginError if one of our
    nodes has an unknown attribute.
    """
    # ONNX Runtime shows our library only the attributes that it asks for by name.
    validation.check_attribute_names(skimming.nodes_only(path))
    return open_session(path, providers, options)


def quiet_options() -> Any:
    """Session options that log nothing, for callers that report the errors themselves."""
    options = import_extra("onnxruntime").SessionOptions()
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
    asked = [
        _with_shim(entry)
        for entry in providers or [name for name in (CUDA, CPU) if name in available]
    ]
    on_gpu = [name for name, _ in asked if name in (CUDA, TENSORRT)]
    if set(on_gpu) & set(available):
        _load_cuda_libraries()
    options = options or onnxruntime.SessionOptions()
    if options not in _registered:
        options.register_custom_ops_library(native.library_path())
        _registered.add(options)
    session = onnxruntime.InferenceSession(path, options, asked, **keywords)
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
