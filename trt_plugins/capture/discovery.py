"""Finds where the rules' functions and classes live."""

import inspect
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trt_plugins.capture.rules import RULES, Rule

# An autograd.Function's `apply` is either, depending on PyTorch's version.
_METHODS = (types.MethodType, types.BuiltinMethodType)


@dataclass
class Target:
    """A function or a class, the rules that may apply, and the (owner, name) pairs that reach it."""

    subject: Any
    rules: list[Rule]
    places: list[tuple[Any, str]]

    @property
    def label(self) -> str:
        named = _autograd_class(self.subject) or self.subject
        return f"{named.__module__}.{named.__qualname__}"


def _autograd_class(value: Any) -> type | None:
    """The class, if the value is an `autograd.Function`'s `apply`."""
    owner = value.__self__ if type(value) in _METHODS else None
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    owner: Any = _autograd_class(function)
    return inspect.signature(types.MethodType(owner.forward, object()) if owner else function)


def _accepts(replacement: Callable[..., Any], original: Callable[..., Any]) -> bool:
    try:
        inspect.signature(replacement).bind(*signature_of(original).parameters)
    except (TypeError, ValueError):
        return False
    return True


def _applies(rule: Rule, value: Any) -> bool:
    if rule.method is None:
        return not isinstance(value, type) and _accepts(rule.replacement, value)
    methods: list[Any] = [
        getattr(value, name, None) for name in filter(None, (rule.setup, rule.method))
    ]
    return (
        isinstance(value, type)
        and all(map(inspect.isfunction, methods))
        and _accepts(rule.replacement, methods[0])
    )


def _globals(model: torch.nn.Module) -> Iterator[tuple[Any, str, Any]]:
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and name.partition(".")[0] not in (
            "torch",
            "trt_plugins",
        ):
            yield from ((module, key, value) for key, value in list(vars(module).items()))
    # Classes that were defined inside a function, and the bases that a subclass may call.
    yield from (
        (None, kind.__name__, kind) for module in model.modules() for kind in type(module).__mro__
    )


def find_targets(model: torch.nn.Module) -> list[Target]:
    names, targets = {rule.name for rule in RULES}, {}
    for module, key, value in _globals(model):
        # type() rather than isinstance(), which would wake lazy proxies.
        if type(value) not in (types.FunctionType, *_METHODS) and not issubclass(type(value), type):
            continue
        named = _autograd_class(value) or value
        known = {key, getattr(named, "__name__", key)} & names
        if not known or str(named.__module__).partition(".")[0] == "trt_plugins":
            continue
        if value not in targets:
            targets[value] = Target(
                value, [rule for rule in RULES if rule.name in known and _applies(rule, value)], []
            )
        if module is not None:
            targets[value].places.append((module, key))
    return list(targets.values())
