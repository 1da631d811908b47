"""Finds where the rules' functions and classes live."""

import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trt_plugins.capture.names import with_advice
from trt_plugins.capture.rules import RULES, Rule

# An autograd.Function's `apply` is either, depending on PyTorch's version.
_METHODS = (types.MethodType, types.BuiltinMethodType)
# These have the name and attributes of another package's block. What they call is known by identity.
_NAMESAKES = ("torchvision.ops.",)
# The attribute by which one of our stand-ins points to the function that it stands in for.
ORIGINAL = "_trt_plugins_original"
_OTHER_KERNEL = (
    "several blocks have its name, and its module holds no kernel that shows which it is"
)


class Function:
    """One of a block's functions, with what it takes to put a call's arguments in order."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        owner: Any = _autograd_class(original)
        described = types.MethodType(owner.forward, object()) if owner else original
        parameters = inspect.signature(described).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = tuple(p.name for p in named)
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self.keyword_only = tuple(p.name for p in named if p.kind is p.KEYWORD_ONLY)

    def variables(self) -> dict[str, Any]:
        """The global variables of its module."""
        return getattr(inspect.unwrap(self.original), "__globals__", {})

    def in_order(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any] | None:
        """With defaults filled in. None if the call has other arguments than the named ones."""
        rest = self.names[len(args) :]
        given = {**self.defaults, **kwargs}
        fits = (
            len(args) <= len(self.names) - len(self.keyword_only)
            and all(name in rest for name in kwargs)
            and all(name in given for name in rest)
        )
        return [*args, *[given[name] for name in rest]] if fits else None

    def call_in_order(self, arguments: Sequence[Any]) -> Any:
        count = len(arguments) - len(self.keyword_only)
        keywords = dict(zip(self.keyword_only, arguments[count:], strict=True))
        return self.original(*arguments[:count], **keywords)


@dataclass(eq=False)
class Target:
    """A function, or a class with one of its methods, and the rules whose arguments fit it."""

    subject: Any
    label: str
    rules: list[Rule]
    #: The name of the method, or None for a function.
    method: str | None
    function: Function
    #: For a block that is given its inputs in two steps: the first.
    setup_name: str | None = None
    setup: Function | None = None
    #: The (module, name) pairs by which a function is reached.
    places: list[tuple[Any, str]] = field(default_factory=list)
    #: Whether a rule fits its arguments, but lacks evidence.
    lacks_evidence: bool = False

    def __post_init__(self) -> None:
        self.key = (
            f"{id(self.function.original if self.method is None else self.subject)}.{self.method}"
        )
        # The reasons for keeping it when no rule fits.
        name, lacks = self.label.rpartition(".")[2], "it has a known name, but not that block's"
        self.other_attributes = with_advice(f"{lacks} attributes", name)
        self.other_arguments = with_advice(
            _OTHER_KERNEL if self.lacks_evidence else f"{lacks} arguments", name
        )


def without_stand_in(value: Any) -> Any:
    return vars(value).get(ORIGINAL, value) if type(value) is types.FunctionType else value


def _autograd_class(value: Any) -> type | None:
    """The class, if the value is an `autograd.Function`'s `apply`."""
    owner = value.__self__ if type(value) in _METHODS else None
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def _method(subject: type, name: str) -> Function | None:
    method = without_stand_in(inspect.getattr_static(subject, name, None))
    is_own = inspect.isfunction(method) and method.__module__ != torch.nn.Module.__module__
    return Function(method) if is_own else None


def accepts(replacement: Callable[..., Any], arguments: Sequence[Any]) -> bool:
    try:
        inspect.signature(replacement).bind(*arguments)
    except TypeError:
        return False
    return True


def _targets_of(subject: Any, label: str, rules: list[Rule]) -> Iterator[Target]:
    for method, setup_name in dict.fromkeys((rule.method, rule.setup) for rule in rules):
        # State is kept on a block between its two steps, which a class with slots has no room for.
        if isinstance(subject, type) == (method is None) or (
            setup_name and "__dict__" not in dir(subject)
        ):
            continue
        function = Function(subject) if method is None else _method(subject, method)
        setup = _method(subject, setup_name) if setup_name else None
        if function is None or (setup_name and setup is None):
            continue
        fitting = [
            rule
            for rule in rules
            if (rule.method, rule.setup) == (method, setup_name)
            and accepts(rule.replacement, (setup or function).names)
        ]
        shown = [
            rule for rule in fitting if not rule.evidence or rule.evidence(function.variables())
        ]
        lacks_evidence = bool(fitting) and not shown
        yield Target(
            subject,
            label,
            shown,
            method,
            function,
            setup_name,
            setup,
            lacks_evidence=lacks_evidence,
        )


def _named_values(classes: Iterable[type]) -> Iterator[tuple[Any, str, Any]]:
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if issubclass(type(module), types.ModuleType) and package not in ("torch", "trt_plugins"):
            yield from ((module, key, value) for key, value in list(vars(module).items()))
    yield from ((None, base.__name__, base) for kind in classes for base in kind.__mro__)


def find_targets(classes: Iterable[type]) -> list[Target]:
    """Looks through every imported module, and `classes`, which may be defined inside a function."""
    rule_names = {rule.name for rule in RULES}
    names: dict[Any, set[str]] = {}
    places: dict[Any, list[tuple[Any, str]]] = {}
    for module, key, value in _named_values(classes):
        # type() rather than isinstance(), which would wake lazy proxies.
        if type(value) not in (types.FunctionType, type) and not (
            issubclass(type(value), type) or _autograd_class(value)
        ):
            continue
        subject = without_stand_in(value)
        if known := {key, (_autograd_class(subject) or subject).__name__} & rule_names:
            names.setdefault(subject, set()).update(known)
            places.setdefault(subject, []).extend([(module, key)] if module else [])

    targets = []
    for subject, known in names.items():
        named = _autograd_class(subject) or subject
        label = f"{named.__module__}.{named.__qualname__}"
        if label.startswith(("trt_plugins.", *_NAMESAKES)):
            continue
        for target in _targets_of(subject, label, [rule for rule in RULES if rule.name in known]):
            target.places = places[subject]
            targets.append(target)
    return targets
