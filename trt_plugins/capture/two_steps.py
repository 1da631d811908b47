"""Blocks that are given their inputs in two steps, as RAFT's lookup is.

The first step builds a volume that ours does not need, so it is put off. It runs after all as soon as
anything reads or sets one of the block's attributes, and the original takes over from there.
"""

import contextlib
import dis
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trt_plugins.capture.discovery import Target, without_stand_in
from trt_plugins.capture.rules import Rule

_PENDING = "_trt_plugins_pending"


class Pending:
    """A first step that has not run, and our state in its place."""

    def __init__(
        self, capture: Any, target: Target, rule: Rule, arguments: list[Any], ours: Any
    ) -> None:
        self.capture, self.target, self.rule = capture, target, rule
        #: In order, without `self`.
        self.arguments = arguments
        self.ours = ours
        self.has_run = False
        #: What stopped the first step, if it has run and lacked an extension or a GPU.
        self.failure: Exception | None = None
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast = autocast_for(arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model does not need the last call's tensors.
        return type(None), ()


def autocast_for(arguments: list[Any]) -> tuple[str, torch.dtype] | None:
    """The device and type of the autocast that acts on these arguments, if any does."""
    for x in arguments:
        if isinstance(x, Tensor) and x.device.type in ("cpu", "cuda"):
            device = x.device.type
            if torch.is_autocast_enabled(device):
                return device, torch.get_autocast_dtype(device)
    return None


def _steps_of_setup(target: Target) -> list[dis.Instruction]:
    assert target.setup is not None
    return list(dis.get_instructions(inspect.unwrap(target.setup.original)))


def stored_names(target: Target) -> tuple[str, ...]:
    """The attributes that the first step assigns."""
    return tuple(
        {step.argval: None for step in _steps_of_setup(target) if step.opname == "STORE_ATTR"}
    )


def is_cumulative(target: Target) -> bool:
    """Whether the first step reads what its last run stored, as a counter or a cache does."""
    first_uses: dict[str, str] = {}
    for step in _steps_of_setup(target):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            first_uses.setdefault(step.argval, step.opname)
    return any(first_uses[name] != "STORE_ATTR" for name in stored_names(target))


def pending_on(block: Any) -> Pending | None:
    return block.__dict__.get(_PENDING)


def put_off(block: Any, pending: Pending, stale: tuple[str, ...]) -> None:
    """`stale` names what an earlier first step left on the block."""
    for name in stale:
        if name in block.__dict__:
            delattr(block, name)
    block.__dict__[_PENDING] = pending


def forget(block: Any) -> None:
    if pending_on(block) is not None:
        block.__dict__[_PENDING] = None
        if not torch.compiler.is_dynamo_compiling():
            del block.__dict__[_PENDING]


def assigned_since(block: Any, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name in block.__dict__]


def catch_up(block: Any, pending: Pending) -> None:
    """Runs the first step as it would have run then, and keeps what was assigned since."""
    forget(block)
    assert pending.target.setup is not None
    if pending.has_run:
        return
    names = pending.capture.stored[pending.target.key]
    later = {name: block.__dict__[name] for name in assigned_since(block, names)}
    device = next(x.device.type for x in pending.arguments if isinstance(x, Tensor))
    dtype = pending.autocast[1] if pending.autocast else None
    # A checkpoint that began since will not run this step again, so it must not see it.
    outside_checkpoints = (
        contextlib.nullcontext()
        if torch.compiler.is_compiling()
        else torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    )
    with (
        torch.set_grad_enabled(pending.grad_enabled),
        torch.autocast(device, dtype, enabled=dtype is not None),
        outside_checkpoints,
    ):
        pending.target.setup.call_in_order([block, *pending.arguments])
    for name, value in later.items():
        setattr(block, name, value)


def attribute_finder(subject: type) -> Callable[[Any, str], Any]:
    """A `__getattr__` for the block's class, which runs a pending first step."""
    own = without_stand_in(vars(subject).get("__getattr__"))

    def find(block: Any, name: str) -> Any:
        pending = pending_on(block)
        is_registered = isinstance(block, torch.nn.Module) and (
            name in block._modules or name in block._parameters or name in block._buffers
        )
        if (
            pending is not None
            and not pending.has_run
            and not (is_registered or name.startswith("__"))
        ):
            pending.capture.keep(pending.target, f"the model reads its attribute '{name}'")
            catch_up(block, pending)
            return getattr(block, name)
        if own is not None:
            return own(block, name)
        # A subclass may bring in another base, such as nn.Module, after this class.
        inherited = getattr(super(subject, block), "__getattr__", None)
        if inherited is None:
            raise AttributeError(f"'{type(block).__name__}' object has no attribute '{name}'")
        return inherited(name)

    return find
