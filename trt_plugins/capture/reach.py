"""What a module's `forward` may call, read from its code without running it.

`accelerate` changes only the modules that can reach something of ours. A miss here costs speed, and
never a result.
"""

import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from trt_plugins.capture.discovery import without_stand_in

_LIBRARIES = {"torch", "numpy", "einops", "trt_plugins", *sys.stdlib_module_names}
# Using an object calls these without naming them.
_IMPLIED = {"__init__", "__call__", "forward"}


def is_library(module_name: str | None) -> bool:
    """Whether code from this module is a framework's rather than a model's."""
    return (module_name or "").partition(".")[0] in _LIBRARIES


def class_of(value: Any) -> type:
    """A class itself, or an object's class."""
    return value if issubclass(type(value), type) else type(value)


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals, attributes and keywords that the code, or a function nested in it, spells out."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
        elif isinstance(constant, tuple):
            yield from (entry for entry in constant if isinstance(entry, str))
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def local_names(steps: Iterable[dis.Instruction], action: str) -> set[str]:
    """The variables that these instructions load or store. Some Pythons do two in one instruction."""
    named = [step.argval for step in steps if action in step.opname]
    return {name for entry in named for name in (entry if isinstance(entry, tuple) else [entry])}


def _attributes(owner: Any) -> dict[str, Any]:
    if isinstance(owner, types.ModuleType):
        return dict(vars(owner))
    classes = class_of(owner).__mro__
    found: dict[str, Any] = {}
    # Every class's version of a method, since one may call the next through super().
    for kind in (kind for kind in classes if not is_library(kind.__module__)):
        for name, value in vars(kind).items():
            found.setdefault(name, []).append(value)
    if not isinstance(owner, type):
        found |= getattr(owner, "__dict__", {})
    return found | (dict(owner._modules) if isinstance(owner, nn.Module) else {})


class Reach:
    """Follows names from `forward` through globals, closures, attributes and containers."""

    def __init__(self, module: nn.Module, own_forward: Any = None) -> None:
        """`own_forward` is a `forward` that was set on the instance."""
        self.names: set[str] = set()
        #: Every function, class and object that was met, by its id.
        self.values: dict[int, Any] = {}
        self._unexplored: list[dict[str, Any]] = []
        self._visit(module)
        self._visit(own_forward)
        self._visit([vars(kind).get("forward") for kind in type(module).__mro__])
        while named := [
            attributes.pop(name)
            for attributes in self._unexplored
            for name in self.names & attributes.keys()
        ]:
            self._visit(named)

    def _visit(self, value: Any) -> None:
        # type() rather than isinstance(), which would wake lazy proxies.
        kind = type(value)
        if id(value) in self.values or issubclass(kind, (Tensor, str, int, float)):
            return
        self.values[id(value)] = value
        for part in self._parts(value, kind):
            self._visit(part)

    def _parts(self, value: Any, kind: type) -> list[Any]:
        if issubclass(kind, (list, tuple, dict)):
            return list(value.values() if issubclass(kind, dict) else value)
        if kind is types.FunctionType:
            return self._parts_of_function(value)
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind in (types.MethodType, types.BuiltinMethodType):
            return [getattr(value, "__func__", None), value.__self__]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if kind is property:
            return [value.fget]
        is_package = issubclass(kind, types.ModuleType)
        defined_in = value.__name__ if is_package else class_of(value).__module__
        if is_library(defined_in) and not issubclass(kind, nn.Module):
            return []
        attributes = _attributes(value)
        self._unexplored.append(attributes)
        implied = [attributes.pop(name) for name in _IMPLIED & attributes.keys()]
        # A module's own `forward` is looked at when its turn comes.
        return [] if issubclass(kind, nn.Module) else implied

    def _parts_of_function(self, function: types.FunctionType) -> list[Any]:
        if without_stand_in(function) is not function:
            return [without_stand_in(function)]
        wrapped = [vars(function).get("__wrapped__")]
        if is_library(function.__globals__.get("__name__")):
            self.names.add(function.__name__)
            return wrapped
        names = set(names_in(function.__code__))
        self.names |= names
        # A cell is empty until its variable is assigned.
        cells = [
            cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()
        ]
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        return [*wrapped, *cells, *used, function.__defaults__]
