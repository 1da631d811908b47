"""Makes the sessions that other tools open know our ops."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from trt_plugins import native
from trt_plugins.errors import import_extra
from trt_plugins.runtime import session

_lock = threading.Lock()
_patches: list["Patch"] = []


def _with_our_ops(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def patched(
        self: Any,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        **keywords: Any,
    ) -> None:
        sess_options = sess_options or import_extra("onnxruntime").SessionOptions()
        sess_options.register_custom_ops_library(native.library_path())
        if providers and provider_options:
            pairs = map(session.with_shim, zip(providers, provider_options, strict=True))
            provider_options = [settings for _, settings in pairs]
        elif providers:
            providers = list(map(session.with_shim, providers))
        initialise(self, path_or_bytes, sess_options, providers, provider_options, **keywords)

    return patched


class Patch:
    """What `patch_onnxruntime` returns. It is in force until `undo`, or the end of its `with` block."""

    def __init__(self) -> None:
        # The class is changed, not its name, since tools import that name before we could rebind it.
        self._sessions = import_extra("onnxruntime").InferenceSession
        with _lock:
            if _patches:
                self._original: Callable[..., None] = _patches[0]._original
            else:
                self._original = self._sessions.__init__
                self._sessions.__init__ = _with_our_ops(self._original)
            _patches.append(self)

    def undo(self) -> None:
        """Ends this patch, and restores ONNX Runtime if it was the last. Open sessions keep our ops."""
        with _lock:
            if self in _patches:
                _patches.remove(self)
                if not _patches:
                    self._sessions.__init__ = self._original

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch_onnxruntime() -> Patch:
    """Adds our ops to every `onnxruntime.InferenceSession` that this process opens, on any thread.

    It is for tools that open their own sessions, such as ONNX Runtime's quantizer, onnxsim and
    Ultralytics. Call it once, or write `with patch_onnxruntime():` to limit it to a block.

    Returns:
        A context manager, whose `undo()` also ends the patch.
    """
    return Patch()
