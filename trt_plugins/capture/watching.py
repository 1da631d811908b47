"""Watches an original run, for what comparing its results might not show.

A clamp or a dropout may change nothing on the inputs that were tried, and a branch may wait for a
larger image. So every operation that it runs is noted, and every question that it asks of a size.
"""

import collections
import contextlib
import copy
import dis
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trt_plugins import native
from trt_plugins.capture.arguments import is_setting
from trt_plugins.capture.reach import is_library, local_names
from trt_plugins.ops._operator import OP_NAMES

# One instruction of one function.
Place = tuple[types.CodeType, int]
READS_VALUES = "_local_scalar_dense"
_SIZE_GETTERS = (Tensor.shape.__get__, Tensor.size, Tensor.numel, torch.numel)  # type: ignore[attr-defined]
_VALUE_GETTERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


@dataclass
class Question:
    """A comparison of a size, or (with no answer) its conversion to a plain number."""

    #: The sizes of tensors from which both sides were computed.
    sources: tuple[int, ...]
    answer: bool | None
    #: Whether trials at other sizes, among them 1, are enough to settle it.
    is_settled_by_trials: bool = False


@dataclass
class Global:
    """A module's plain variable that a run may have read, with its value then."""

    namespace: dict[str, Any]
    name: str
    value: Any

    def has_changed(self) -> bool:
        now = self.namespace.get(self.name)
        return now is not self.value and not (is_setting(now) and now == self.value)


def _random_states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


@dataclass
class Watch:
    """What one run did. The comparison at `overruled`, if any, gets the opposite answer."""

    overruled: Place | None = None
    operations: set[str] = field(default_factory=set)
    our_ops: set[str] = field(default_factory=set)
    questions: dict[Place, list[Question]] = field(
        default_factory=lambda: collections.defaultdict(list)
    )
    globals: dict[tuple[int, str], Global] = field(default_factory=dict)
    is_paused: bool = True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.is_paused, random_states = False, _random_states()
        sys.setprofile(self._note_globals)
        try:
            with _Operations(self), _Sizes(self):
                yield
        finally:
            sys.setprofile(None)
            self.is_paused = True
            if pickle.dumps(random_states) != pickle.dumps(_random_states()):
                self.operations.add("a random choice")
                random.setstate(random_states[0])
                np.random.set_state(random_states[1])

    def _note_globals(self, frame: types.FrameType, event: str, _: Any) -> None:
        if event != "call" or self.is_paused or is_library(frame.f_globals.get("__name__")):
            return
        for name in frame.f_code.co_names:
            if name in frame.f_globals and is_setting(value := frame.f_globals[name]):
                self.globals[id(frame.f_globals), name] = Global(
                    frame.f_globals, name, copy.copy(value)
                )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def note(self, frame: types.FrameType, question: Question) -> bool:
        """Gives the answer that the asker gets."""
        place = frame.f_code, frame.f_lasti
        if self.is_paused or is_library(frame.f_globals.get("__name__")):
            return bool(question.answer)
        self.questions[place].append(question)
        return bool(question.answer) != (place == self.overruled)


class _Operations(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, watch = func.overloadpacket.__name__, self._watch
        if not watch.is_paused and func.namespace == native.DOMAIN:
            watch.our_ops.add(OP_NAMES[name])
        elif not watch.is_paused and not func.is_view:
            watch.operations.add(name.removesuffix("_"))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        # The model's next random numbers must be those that it would have drawn without us.
        with torch.random.fork_rng([x.device for x in args if getattr(x, "is_cuda", False)]):
            return func(*args, **(kwargs or {}))


class _Sizes(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, asker = func(*args, **(kwargs or {})), sys._getframe(1)
        if self._watch.is_paused:
            return result
        if func in _VALUE_GETTERS:
            self._watch.operations.add(READS_VALUES)
        if func is Tensor.__len__:
            while asker.f_back and asker.f_globals["__name__"].startswith("torch."):
                asker = asker.f_back
            self._watch.note(asker, Question((result,), None))
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            for size, bound in _fixed_bounds(args[0], args[1]):
                self._watch.note(asker, _against_constant((size,), size, bound))
        if func not in _SIZE_GETTERS or is_library(asker.f_globals.get("__name__")):
            return result
        if isinstance(result, int):
            return _Size(result, self._watch)
        return torch.Size([_Size(size, self._watch) for size in result])


def _against_constant(sources: tuple[int, ...], size: int, constant: int) -> Question:
    """Slicing to 64, or dividing by it, does something new once a size reaches 64."""
    return Question(sources, size < constant, is_settled_by_trials=size >= constant)


def _fixed_bounds(x: Tensor, index: Any) -> Iterator[tuple[int, int]]:
    """Each slice's bounds that come from no size, with the size of the axis that it cuts."""
    entries = [
        entry for entry in (index if isinstance(index, tuple) else (index,)) if entry is not None
    ]
    axis = 0
    for entry in entries:
        if isinstance(entry, slice) and axis < x.dim():
            bounds = [bound for bound in (entry.start, entry.stop) if type(bound) is int]
            yield from ((x.shape[axis], abs(bound)) for bound in bounds)
        axis += x.dim() - len(entries) + 1 if entry is Ellipsis else 1


def _arithmetic(name: str) -> Callable[..., Any]:
    def compute(size: "_Size", *others: Any) -> Any:
        if others and isinstance(others[0], float):
            size.watch.note(sys._getframe(1), Question(size.sources, None))
        if name in ("__floordiv__", "__mod__", "__divmod__") and type(others[0]) is int:
            size.watch.note(
                sys._getframe(1), _against_constant(size.sources, int.__int__(size), others[0])
            )
        result = getattr(int, name)(size, *others)
        sources = size.sources + (getattr(others[0], "sources", ()) if others else ())
        if type(result) is int:
            return _Size(result, size.watch, sources)
        if result is not NotImplemented:
            size.watch.note(sys._getframe(1), Question(sources, None))
        return result

    return compute


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[..., Any]:
    def ask(size: "_Size", other: Any = 0) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = int.__int__(size), int.__int__(other) if isinstance(other, int) else other
        if isinstance(other, _Size):
            sources = size.sources + other.sources
            is_settled = compare in (operator.eq, operator.ne) and left == right
        else:
            sources, is_settled = size.sources, size.is_direct and right <= 1
        return size.watch.note(
            sys._getframe(1), Question(sources, compare(left, right), is_settled)
        )

    return ask


class _Size(int):
    """A tensor's size, or a number computed from sizes, that reports the questions asked of it."""

    watch: Watch
    sources: tuple[int, ...]
    is_direct: bool

    def __new__(cls, value: int, watch: Watch, sources: tuple[int, ...] = ()) -> "_Size":
        size = super().__new__(cls, value)
        size.watch, size.sources, size.is_direct = watch, sources or (value,), not sources
        return size

    def __int__(self) -> int:
        self.watch.note(sys._getframe(1), Question(self.sources, None))
        return int.__int__(self)

    __hash__ = int.__hash__
    __bool__ = _comparison(operator.ne)


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "divmod", "pow", "and", "rshift"):
    setattr(_Size, f"__{_name}__", _arithmetic(f"__{_name}__"))
    setattr(_Size, f"__r{_name}__", _arithmetic(f"__r{_name}__"))
for _name in ("neg", "abs", "float"):
    setattr(_Size, f"__{_name}__", _arithmetic(f"__{_name}__"))
for _name in ("lt", "le", "eq", "ne", "ge", "gt"):
    setattr(_Size, f"__{_name}__", _comparison(getattr(operator, _name)))


def _is_compared_later(place: Place) -> bool:
    """Whether the number that a size became at `place` reaches a comparison, `min` or `max`.

    It is followed line by line, through variables and plain arithmetic.
    """
    code, offset = place
    lines: dict[Any, list[dis.Instruction]] = collections.defaultdict(list)
    for step in dis.get_instructions(code):
        lines[step.positions and step.positions.lineno].append(step)
    holders: set[str] = set()
    for steps in lines.values():
        is_start = any(step.offset == offset for step in steps)
        if not (is_start or holders & local_names(steps, "LOAD_FAST")):
            continue
        called = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        if called & {"min", "max"} or any(step.opname == "COMPARE_OP" for step in steps):
            return True
        if is_start or not any(step.opname.startswith("CALL") for step in steps):
            holders |= local_names(steps, "STORE_FAST")
    return False


def open_branches(watches: Sequence[Watch]) -> Iterator[tuple[Place, int | None]]:
    """The places where a size may pick a path that no run took.

    The first two runs must differ in every free size. Each place comes with the number of a run that
    reached it, or with None if the size was no longer watched by the time that it mattered.
    """
    places = {place for watch in watches for place in watch.questions}
    for place in places:
        by_run = [watch.questions.get(place, []) for watch in watches]
        sources = [[question.sources for question in questions] for questions in by_run]
        if len(sources) > 1 and sources[0] and sources[0] == sources[1]:
            continue
        asked = [question for questions in by_run for question in questions]
        answers = {question.answer for question in asked}
        if None in answers:
            if _is_compared_later(place):
                yield place, None
        elif len(answers) == 1 and not all(question.is_settled_by_trials for question in asked):
            yield place, next(at for at, questions in enumerate(by_run) if questions)


def is_deliberate(error: Exception) -> bool:
    """Whether a model's own `raise` or `assert` ended the run, rather than a failing operation."""
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    return (
        step is not None
        and not is_library(step.tb_frame.f_globals.get("__name__"))
        and step.tb_frame.f_code.co_code[step.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    )
