import importlib
from typing import Any

_EXTRAS = {
    "PIL": "[photos]",
    "onnxruntime": "[cpu] or [cuda]",
    "onnxscript": "[export]",
    "tensorrt": "[tensorrt]",
    "torch": "[export]",
}


class PluginError(RuntimeError):
    """What this package raises for bad input or a failed step. The message names the cause."""


def import_extra(module: str) -> Any:
    """Imports an optional dependency, or says which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        message = f"{module} is not installed; it comes with trt_plugins' {_EXTRAS[module]} extra"
        raise ModuleNotFoundError(message, name=module) from None


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
