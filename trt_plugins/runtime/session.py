"""ONNX Runtime sessions that know our ops."""

import os
import sys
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
    onnxruntime = import_extra("onnxruntime")
    # ONNX Runtime shows our library only the attributes that it asks for by name.
    validation.check_attribute_names(skimming.nodes_only(path))
    available = onnxruntime.get_available_providers()
    asked = [
        _with_shim(entry)
        for entry in providers or [name for name in (CUDA, CPU) if name in available]
    ]
    on_gpu = [name for name, _ in asked if name in (CUDA, TENSORRT)]
    # Finds the CUDA and cuDNN wheels, unless PyTorch has already loaded its own.
    if (
        set(on_gpu) & set(available)
        and "torch" not in sys.modules
        and hasattr(onnxruntime, "preload_dlls")
    ):
        onnxruntime.preload_dlls()
    options = options or onnxruntime.SessionOptions()
    if options not in _registered:
        options.register_custom_ops_library(native.library_path())
        _registered.add(options)
    session = onnxruntime.InferenceSession(path, options, asked)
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
            stacklevel=2,
        )
    elif not native.has_cuda() and CUDA in on_gpu:
        warnings.warn(
            "This trt_plugins was built without CUDA, so its nodes run on the CPU.",
            RuntimeWarning,
            stacklevel=2,
        )
    return session
