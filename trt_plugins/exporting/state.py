"""Puts a model back as it was, whatever its `forward` did to it."""

import collections
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from trt_plugins.capture.reach import is_library

_SEQUENCES = (list, set, collections.deque)


def _entries(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _identities(container: Any, entries: list[Any]) -> list[Any]:
    if isinstance(container, dict):
        return [(key, id(value)) for key, value in entries]
    return [id(value) for value in entries]


class Snapshot:
    """The attributes of some modules, the containers and helpers in them, and every tensor's values."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._containers: list[tuple[Any, list[Any]]] = []
        # Each tensor, the memory that it pointed to, and a copy of that.
        self._tensors: list[tuple[Tensor, Tensor, Tensor]] = []
        waiting: list[Any] = list(modules)
        seen: dict[int, Any] = {}
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                waiting += self._record(value)

    def _record(self, value: Any) -> Iterable[Any]:
        """Gives what the value holds."""
        kind = type(value)
        if issubclass(kind, Tensor):
            if value.layout == torch.strided and not (nn.parameter.is_lazy(value) or value.is_meta):
                self._tensors.append((value, value.data, value.data.to("cpu", copy=True)))
            return ()
        if issubclass(kind, (dict, *_SEQUENCES)):
            self._containers.append((value, _entries(value)))
            return value.values() if isinstance(value, dict) else value
        if issubclass(kind, tuple):
            return value
        is_part = issubclass(kind, (nn.Module, types.SimpleNamespace)) or not is_library(
            kind.__module__
        )
        is_shared = issubclass(kind, (type, types.ModuleType))
        return [vars(value)] if is_part and not is_shared and hasattr(value, "__dict__") else ()

    def restore(self) -> None:
        for container, entries in self._containers:
            if _identities(container, _entries(container)) != _identities(container, entries):
                container.clear()
                if isinstance(container, dict | set):
                    container.update(entries)
                else:
                    container.extend(entries)
        for tensor, memory, values in self._tensors:
            if not tensor.is_set_to(memory):
                tensor.data = memory
            if not torch.equal(memory.cpu(), values):
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)
