"""What a verdict depends on: a block's settings, and a call's arguments apart from their sizes.

Both are described by nested tuples of constants, which `torch.compile` can trace and guard.
"""

import argparse
import contextlib
import functools
import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

Description = tuple[Any, ...]
# The names that lead from a block to one of its attributes, through its layers.
Path = tuple[str, ...]
Settings = tuple[tuple[Path, Any], ...]
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_CONFIGURATIONS = (dict, types.SimpleNamespace, argparse.Namespace)
_DEEPEST_SETTING = 4
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, functools.partial)
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}


class Undescribable(Exception):
    """No trial could make an argument like this one."""


def is_setting(value: Any) -> bool:
    """Whether it is a plain number or text, or a small collection of those."""
    if isinstance(value, _CONSTANTS):
        return True
    if isinstance(value, (tuple, list)):
        return len(value) > 0 and all(map(is_setting, value))
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0


def _frozen(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple([_frozen(entry) for entry in value])
    # With dynamic shapes, `torch.compile` lets plain numbers vary too, unless it is told to guard them.
    is_number = torch.compiler.is_dynamo_compiling() and isinstance(value, (int, float))
    return guard_scalar(value) if is_number else value


def has_hooks(layer: nn.Module) -> bool:
    tables = (
        layer._forward_hooks,
        layer._forward_pre_hooks,
        layer._backward_hooks,
        layer._backward_pre_hooks,
    )
    return any(len(table) > 0 for table in tables)


def settings_of(block: Any, path: Path = ()) -> Settings:
    """The block's plain attributes and training mode, and those of its layers and configurations."""
    settings: list[tuple[Path, Any]] = []
    attributes = block if isinstance(block, dict) else getattr(block, "__dict__", {})
    for name, value in attributes.items():
        if name in _MODULE_TABLES:
            continue
        if is_setting(value):
            settings.append(((*path, name), _frozen(value)))
        elif isinstance(value, _CONFIGURATIONS) and len(path) < _DEEPEST_SETTING:
            settings += settings_of(value, (*path, name))
    for name, layer in block._modules.items() if isinstance(block, nn.Module) else ():
        settings += settings_of(layer, (*path, name))
    return tuple(settings)


def _entry(owner: Any, name: str) -> Any:
    return owner[name] if isinstance(owner, dict) else getattr(owner, name)


def settings_at(block: Any, paths: Sequence[Path]) -> Settings:
    """The same for known paths, in a way that `torch.compile` can follow and guard."""
    return tuple((path, _frozen(functools.reduce(_entry, path, block))) for path in paths)


def structure_of(block: Any) -> Description:
    """What a block and its layers are made of: kinds, functions, weights that are present, hooks."""
    held = [value for value in getattr(block, "__dict__", {}).values() if type(value) in _FUNCTIONS]
    if not isinstance(block, nn.Module):
        return type(block).__name__, *held
    tables = (*block._parameters.items(), *block._buffers.items())
    weights = [name for name, tensor in tables if tensor is not None]
    layers = [
        (has_hooks(layer), structure_of(layer))
        for layer in block._modules.values()
        if layer is not None
    ]
    return type(block).__name__, *held, *weights, *layers


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hides what runs meanwhile from TorchScript's tracer, under which even sizes are tensors."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def _sizes(x: Tensor) -> list[Any]:
    if torch.compiler.is_dynamo_compiling():
        return list(x.shape)
    # An export must not learn a constraint from being looked at, so this reads the example's sizes.
    with untraced():
        return [size if type(size) is int else size.node.hint or 1 for size in x.shape]  # type: ignore[attr-defined]


def _describe_shape(x: Tensor, first_map: Tensor) -> Description:
    """Each axis is a fixed size, or (an axis of the first map, a whole multiple of its size)."""
    sizes, reference = _sizes(x), _sizes(first_map)
    follows = (
        not isinstance(x, nn.Parameter)
        and len(sizes) == len(reference)
        and sizes[0] == reference[0]
    )
    axes: list[Any] = []
    for axis, size in enumerate(sizes):
        if follows and axis != 1 and size == reference[axis]:
            axes.append((axis, 1))
        elif follows and axis != 1 and reference[axis] > 0 and size % reference[axis] == 0:
            axes.append((axis, operator.index(size // reference[axis])))
        else:
            axes.append(operator.index(size))
    return tuple(axes)


def _describe(value: Any, first_map: Tensor, holds_places: bool) -> Description:
    if isinstance(value, torch.SymInt) or (
        isinstance(value, Tensor) and value.dim() == 0 and value.dtype == torch.int64
    ):
        # A size that the model computed. It becomes an attribute of our node, so it is fixed.
        return "constant", operator.index(value)
    if isinstance(value, Tensor):
        if not value.is_floating_point():
            raise Undescribable(f"it is given a tensor of {value.dtype}")
        kind = value.dtype, value.device, value.requires_grad and torch.is_grad_enabled()
        if holds_places and value.dim() == 2:
            return "boxes", kind, operator.index(_sizes(value)[1])
        role = "coordinates" if holds_places else "features"
        return role, kind, _describe_shape(value, first_map)
    if isinstance(value, (tuple, list)):
        entries = tuple(_describe(entry, first_map, holds_places) for entry in value)
        return "list" if isinstance(value, list) else "tuple", entries
    if is_setting(value):
        return "constant", _frozen(value)
    if type(value) is dict and all(is_setting(entry) for entry in value.values()):
        return "settings", tuple((key, _frozen(entry)) for key, entry in value.items())
    raise Undescribable(f"it is given a {type(value).__name__}")


def describe(arguments: Sequence[Any], coordinates: Sequence[int]) -> Description:
    """`coordinates` has the positions of the arguments that hold boxes or places on a map."""
    maps = [
        x
        for value in arguments
        for x in (value if isinstance(value, (tuple, list)) else [value])
        if isinstance(x, Tensor) and x.dim() >= 2
    ]
    if len(maps) == 0:
        raise Undescribable("it is given no feature map")
    return tuple(_describe(value, maps[0], at in coordinates) for at, value in enumerate(arguments))
