"""Marks, in a trace, the nodes that come from a block with a name like one of ours.

The graph's own passes may yet find such a block by its arithmetic. The marks show whether they did.
"""

import contextlib
import sys
import types
from collections.abc import Iterator, Set

import torch
from torch.fx import traceback as fx_traceback

from trt_plugins.capture.names import call_like
from trt_plugins.capture.reach import is_library

_ENTRY_POINTS = ("__init__", "__call__", "forward")
_OUR_CODE = ("trt_plugins.ops.", "trt_plugins.compat.")


def mark_of(label: str) -> str:
    """Text that ends up in a node's name or in its metadata, depending on the exporter."""
    return f"[{label}]"


def _labels_of(frame: types.FrameType) -> Iterator[str]:
    """What the running function may be called: by its object's classes, its own class, or itself."""
    code, module = frame.f_code, frame.f_globals.get("__name__")
    if code.co_name in _ENTRY_POINTS and code.co_argcount:
        kinds = type(frame.f_locals.get(code.co_varnames[0])).__mro__
        yield from (
            f"{kind.__module__}.{kind.__qualname__}"
            for kind in kinds
            if not is_library(kind.__module__)
        )
    owner = code.co_qualname.rpartition(".")[0]
    if owner:
        yield f"{module}.{owner}"
    yield f"{module}.{code.co_qualname}"


class Suspects:
    """The blocks that one trace ran, among those that have a rule's name or one like it."""

    def __init__(self, known: Set[str]) -> None:
        self._known = known
        #: For each, the labels of the blocks that it ran within, and its own.
        self.within: dict[str, set[str]] = {}
        #: Those that called our ops.
        self.served: set[str] = set()

    def _running(self) -> list[str]:
        """The innermost first."""
        labels: list[str] = []
        is_in_ours, frame = False, sys._getframe().f_back
        while frame is not None and frame.f_code.co_name != "run_replaced":
            module = frame.f_globals.get("__name__") or ""
            is_in_ours |= module.startswith(_OUR_CODE)
            if not is_library(module):
                labels += filter(self._is_suspect, _labels_of(frame))
            frame = frame.f_back
        if is_in_ours:
            self.served.update(labels)
        return labels

    def _is_suspect(self, label: str) -> bool:
        return label in self._known or call_like(label.rpartition(".")[2]) is not None

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """Around one call of a function of PyTorch's."""
        labels = self._running()
        if not labels:
            yield
            return
        self.within.setdefault(labels[0], set()).update(labels)
        with _marked(mark_of(labels[0])):
            yield


@contextlib.contextmanager
def _marked(mark: str) -> Iterator[None]:
    tracer = torch._C._get_tracing_state()
    if tracer is not None:
        tracer.push_scope(f"Block::{mark}")
        try:
            yield
        finally:
            tracer.pop_scope()
        return
    with fx_traceback.preserve_node_meta():
        fx_traceback.set_stack_trace([mark])
        yield
