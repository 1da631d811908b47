"""Vision operators for TensorRT, ONNX Runtime and PyTorch, from one native library.

Importing this package loads neither PyTorch nor a runtime. Each name imports what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trt_plugins.errors import PluginError
from trt_plugins.native import library_path

if TYPE_CHECKING:
    from trt_plugins import capture, compat, nn, ops
    from trt_plugins.capture import accelerate
    from trt_plugins.detection.families import detector
    from trt_plugins.exporting.torch_trt import register_torch_tensorrt
    from trt_plugins.onnx.convert import convert
    from trt_plugins.onnx.export import export
    from trt_plugins.runtime.engine import build_engine, load_engine
    from trt_plugins.runtime.onnx_model import load_onnx
    from trt_plugins.runtime.patching import patch_onnxruntime
    from trt_plugins.runtime.session import ort_session

__version__ = "0.1.0"
__all__ = [
    "PluginError",
    "accelerate",
    "build_engine",
    "capture",
    "compat",
    "convert",
    "detector",
    "export",
    "library_path",
    "load_engine",
    "load_onnx",
    "nn",
    "ops",
    "ort_session",
    "patch_onnxruntime",
    "register_torch_tensorrt",
]

_TORCH_MODULES = ("capture", "compat", "nn", "ops")
_FUNCTIONS = {
    "accelerate": "capture",
    "build_engine": "runtime.engine",
    "convert": "onnx.convert",
    "detector": "detection.families",
    "export": "onnx.export",
    "load_engine": "runtime.engine",
    "load_onnx": "runtime.onnx_model",
    "ort_session": "runtime.session",
    "patch_onnxruntime": "runtime.patching",
    "register_torch_tensorrt": "exporting.torch_trt",
}


def __getattr__(name: str) -> Any:
    from trt_plugins.errors import import_extra

    if name in (*_TORCH_MODULES, "accelerate", "detector", "export", "register_torch_tensorrt"):
        import_extra("torch")
    if name in _TORCH_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FUNCTIONS:
        return getattr(importlib.import_module(f"{__name__}.{_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
