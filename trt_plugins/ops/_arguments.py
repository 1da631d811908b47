"""Argument forms that several ops share."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from trt_plugins.errors import PluginError

Ints = int | Sequence[int]


def is_listed(value: Any) -> TypeGuard[Sequence[int]]:
    """Whether the value has an entry per axis, as a list, a tuple or an array does."""
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def integer(op: str, name: str, value: Any) -> int:
    """A Python int, from NumPy's or PyTorch's integers too."""
    if type(value) is int:
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise PluginError(f"{op}: {name} is {value!r}, expected an integer") from None


def per_axis(op: str, name: str, value: Ints, axes: int) -> tuple[int, ...]:
    if type(value) is int:
        return (value,) * axes
    entries = tuple(integer(op, name, entry) for entry in (value if is_listed(value) else [value]))
    if len(entries) not in (1, axes):
        raise PluginError(f"{op}: {name} has {len(entries)} entries, expected 1 or {axes}")
    return entries * axes if len(entries) == 1 else entries


def begin_and_end(op: str, padding: Ints, axes: int) -> tuple[int, ...]:
    """Padding for both ends of each axis, or in ONNX's order: all beginnings, then all ends."""
    if type(padding) is int:
        return (padding,) * (2 * axes)
    if is_listed(padding) and len(padding) == 2 * axes:
        return per_axis(op, "padding", padding, 2 * axes)
    return per_axis(op, "padding", padding, axes) * 2


def stride_or_kernel(stride: Ints | None, kernel_size: Ints) -> Ints:
    """As in PyTorch, a pooling window that is given no stride moves by its own size."""
    return kernel_size if stride is None or (is_listed(stride) and len(stride) == 0) else stride


def as_coordinates(values: Tensor) -> Tensor:
    """Boxes and coordinates are float32 whatever the features are."""
    return (
        values.float() if values.is_floating_point() and values.dtype != torch.float32 else values
    )


def as_rois(op: str, rois: Tensor | Sequence[Tensor], x: Tensor) -> Tensor:
    """`[R, 5]` boxes with a batch index, from those or from the `[K, 4]` boxes of each image of `x`."""
    if isinstance(rois, Tensor):
        return as_coordinates(rois)
    rows = []
    for image, boxes in enumerate(rois):
        if boxes.dim() != 2 or boxes.shape[1] != 4:
            raise PluginError(
                f"{op}: the boxes of image {image} have shape {list(boxes.shape)}, expected [K, 4]"
            )
        rows.append(functional.pad(as_coordinates(boxes), (1, 0), value=image))
    return torch.cat(rows) if rows else x.new_zeros((0, 5), dtype=torch.float32)


def refuse_if_deterministic(op: str, x: Tensor) -> None:
    """For gradients that add with atomics on a GPU. Raises, or warns, as PyTorch's own do."""
    if not x.is_cuda or not torch.are_deterministic_algorithms_enabled():
        return
    message = (
        f"{op}'s backward pass on CUDA does not have a deterministic implementation, "
        "but you set 'torch.use_deterministic_algorithms(True)'"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise PluginError(message)
    warnings.warn(message, stacklevel=2)
