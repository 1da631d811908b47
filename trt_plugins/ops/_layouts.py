"""Row-major and channels-last memory, at any rank."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_plugins.errors import PluginError

ROW_MAJOR = torch.contiguous_format
# PyTorch has a name for channels-last only at these ranks. Ours take either name at any rank.
_FORMAT_AT_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}


class _Preference(threading.local):
    def __init__(self) -> None:
        self.memory_format = ROW_MAJOR


_preference = _Preference()


def check_memory_format(memory_format: Any) -> None:
    if memory_format not in (ROW_MAJOR, torch.preserve_format, *_FORMAT_AT_RANK.values()):
        raise PluginError(
            f"memory_format is {memory_format!r}, expected torch.contiguous_format, "
            "torch.channels_last or torch.preserve_format"
        )


def preferring(
    memory_format: torch.memory_format, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Calls `function`, whose ops give this format where they would give row-major."""
    if memory_format is ROW_MAJOR:
        return function(*args, **kwargs)
    before, _preference.memory_format = _preference.memory_format, memory_format
    try:
        return function(*args, **kwargs)
    finally:
        _preference.memory_format = before


def wants_channels_last(memory_format: torch.memory_format, first_input: Tensor) -> bool:
    if memory_format is ROW_MAJOR:
        memory_format = _preference.memory_format
        if memory_format is ROW_MAJOR:
            return False
    check_memory_format(memory_format)
    if memory_format is not torch.preserve_format:
        return True
    return first_input.dim() > 2 and first_input.stride(1) == 1 and not first_input.is_contiguous()


def format_of(x: Tensor) -> torch.memory_format:
    """The layout that a map of rank 4 has."""
    return torch.channels_last if wants_channels_last(torch.preserve_format, x) else ROW_MAJOR


def channels_last_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides, step = [1] * len(shape), 1
    for axis in (1, *range(len(shape) - 1, 1, -1), 0):
        strides[axis] = step
        step = step * torch.sym_max(shape[axis], 1)
    return tuple(strides)


def to_channels_last(x: Tensor) -> Tensor:
    if x.dim() in _FORMAT_AT_RANK:
        return x.contiguous(memory_format=_FORMAT_AT_RANK[x.dim()])
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 2 else x.contiguous()


def in_format(x: Tensor, memory_format: torch.memory_format, first_input: Tensor) -> Tensor:
    """For a result that one of PyTorch's own functions computed."""
    is_channels_last = wants_channels_last(memory_format, first_input)
    return to_channels_last(x) if is_channels_last else x.contiguous()
