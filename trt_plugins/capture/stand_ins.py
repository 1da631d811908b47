"""Stand-ins for the functions and methods that a model reaches by name.

Globals and classes belong to the whole process. So a stand-in calls the original, unless the calling
thread is inside a model that is being captured. It stays for as long as any capture holds it.
"""

import collections
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from trt_plugins.capture import two_steps
from trt_plugins.capture.discovery import ORIGINAL, Function, Target

_ABSENT = object()


class _Thread(threading.local):
    def __init__(self) -> None:
        #: The capture that this thread is in, and the checkpoint region in which it entered.
        self.scope: tuple[Any, Any] | None = None


_thread = _Thread()
# Guards the tables below. No model runs under it.
_lock = threading.RLock()
_holders: collections.Counter[tuple[Any, str]] = collections.Counter()
_displaced: dict[tuple[Any, str], Any] = {}
# Entries outlive their stand-ins, since a `from ... import` may have copied one meanwhile.
_targets: dict[str, Target] = {}
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]


def checkpoint_region() -> Any:
    """Differs inside and outside a region that is run again during the backward pass."""
    if torch.compiler.is_dynamo_compiling():
        return None
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def run_within(capture: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, with the stand-ins handing this thread's calls to `capture`."""
    before = _thread.scope
    _thread.scope = capture, checkpoint_region()
    try:
        return function(*args, **kwargs)
    finally:
        _thread.scope = before


def current_capture() -> Any:
    scope = _thread.scope
    if scope is None:
        return None
    # A checkpoint that began since will run this call again from outside the model, where only the
    # original is found. Both runs must take the same path.
    capture, region = scope
    return capture if region is checkpoint_region() else None


def _standing_in(function: Function, handle: Callable[..., Any]) -> Callable[..., Any]:
    stand_in = functools.wraps(function.original)(handle)
    vars(stand_in)[ORIGINAL] = function.original
    vars(stand_in)["__prepare_scriptable__"] = lambda: function.original
    return stand_in


def _begin(key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A block's only step, or its first."""
    capture, target = current_capture(), _targets[key]
    if capture is not None and key in capture.targets:
        handle = capture.call if target.setup is None else capture.set_up
        return handle(capture.targets[key], args, kwargs)
    if target.setup is None:
        return target.function.original(*args, **kwargs)
    two_steps.forget(args[0])
    return target.setup.original(*args, **kwargs)


def _use(key: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    pending = two_steps.pending_on(args[0])
    if pending is None:
        return _targets[key].function.original(*args, **kwargs)
    return pending.capture.use(pending, args, kwargs)


def _stand_ins(target: Target) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    # `torch.compile` cannot follow an object in a method's closure, so these hold only a name.
    key, first = target.key, target.setup or target.function
    _targets[key] = target

    def begin(*args: Any, **kwargs: Any) -> Any:
        return _begin(key, args, kwargs)

    def use(*args: Any, **kwargs: Any) -> Any:
        return _use(key, args, kwargs)

    if target.method is None:
        stand_in = _standing_in(first, begin)
        yield from ((module, name, stand_in) for module, name in target.places)
    elif target.setup_name is None:
        yield target.subject, target.method, _standing_in(first, begin)
    else:
        yield target.subject, target.setup_name, _standing_in(first, begin)
        yield target.subject, target.method, _standing_in(target.function, use)
        yield target.subject, "__getattr__", two_steps.attribute_finder(target.subject)


def hold(targets: Iterable[Target]) -> list[tuple[Any, str]]:
    """Puts the targets' stand-ins in place. Pass the result to `release`."""
    held = []
    with _lock:
        for owner, name, stand_in in (entry for target in targets for entry in _stand_ins(target)):
            held.append((owner, name))
            _holders[owner, name] += 1
            if _holders[owner, name] == 1:
                _displaced[owner, name] = vars(owner).get(name, _ABSENT), stand_in
                setattr(owner, name, stand_in)
    return held


def release(held: list[tuple[Any, str]]) -> None:
    with _lock:
        for owner, name in held:
            _holders[owner, name] -= 1
            if _holders[owner, name]:
                continue
            del _holders[owner, name]
            original, stand_in = _displaced.pop((owner, name))
            # The user may have put something else there since.
            if vars(owner).get(name) is not stand_in:
                continue
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
