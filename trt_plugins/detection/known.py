"""An adapter stands for certain methods of certain classes, and refuses a model that has others."""

from collections.abc import Iterable
from typing import Any

from trt_plugins.errors import PluginError


def _is(kind: type, package: str, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.partition(".")[0] == package


def inherits(part: Any, package: str, name: str) -> bool:
    """As `isinstance`, without importing the package."""
    return any(_is(kind, package, name) for kind in type(part).__mro__)


def _own_method(part: Any, name: str) -> Any:
    """What was set on the instance. `accelerate` sets a `forward` that computes the same."""
    method = vars(part).get(name)
    return getattr(method, "previous", None) if inherits(method, "trt_plugins", "_Swap") else method


def refusal(part: Any, reason: str) -> PluginError:
    return PluginError(f"detector does not know {type(part).__name__}: {reason}")


def require(part: Any, package: str, name: str, methods: Iterable[str]) -> None:
    """Raises a PluginError unless `part` has these methods just as the package's class `name` does."""
    ancestors = type(part).__mro__
    expected = next((kind for kind in ancestors if _is(kind, package, name)), None)
    if expected is None:
        raise refusal(part, f"it is not {package}'s {name}")
    for method in methods:
        if _own_method(part, method) is not None:
            raise refusal(part, f"its {method} was replaced")
        if getattr(type(part), method) is not getattr(expected, method):
            owner = next(kind for kind in ancestors if method in vars(kind))
            raise refusal(part, f"{owner.__name__} overrides {name}.{method}")
