"""Decides whether a block may be replaced. Its name is only a hint.

The original and ours run on a copy of the block, with random inputs of several sizes and magnitudes.
The caller's own tensors are never used, since an example proves little and may be all zeros.
"""

import concurrent.futures
import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_plugins.capture import extensions, operations, samples, two_steps, watching
from trt_plugins.capture.arguments import Description, has_hooks
from trt_plugins.capture.discovery import Function, Target, accepts
from trt_plugins.capture.extensions import cannot_run_here
from trt_plugins.capture.reach import names_in
from trt_plugins.capture.rules import KNOWN_PACKAGES, Rule
from trt_plugins.capture.samples import Sampler
from trt_plugins.capture.watching import Watch
from trt_plugins.errors import first_line

THREAD_NAME = "trt_plugins trial"
# Shares of the original's largest value. In float32, a lookup's normalised grid loses this much.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FLOAT32_TOLERANCE, _TF32_TOLERANCE = 2e-4, 2e-3


@dataclass(frozen=True)
class Verdict:
    replace: bool
    reason: str
    #: The ops of ours that the replacement calls.
    ops: tuple[str, ...] = ()
    #: The types of the original's results, which ours are cast to. Empty if it cannot run.
    types: tuple[torch.dtype, ...] = ()
    #: The variables that it depends on, beside the block's settings.
    globals: tuple[watching.Global, ...] = field(default=(), compare=False)
    #: Whether it is replaced although nothing could be compared.
    is_unchecked: bool = False


@dataclass
class Case:
    """A block with one set of settings, called with one kind of arguments."""

    target: Target
    rule: Rule
    #: None for a function. The class, for a block whose first step is its constructor.
    block: Any
    arguments: Description
    #: How many of the arguments go to the first step.
    setup_count: int
    autocast: tuple[str, torch.dtype] | None
    with_gradients: bool


class _Refused(Exception):
    """The block is kept, for this reason."""


def _floats(tree: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]


def _require_same(expected: Any, actual: Any, what: str, least_tolerance: float) -> None:
    (wanted_leaves, layout), (leaves, our_layout) = map(pytree.tree_flatten, (expected, actual))
    shapes = [[getattr(x, "shape", x) for x in side] for side in (wanted_leaves, leaves)]
    if layout != our_layout or shapes[0] != shapes[1]:
        raise _Refused(f"{what} differs from ours in shape")
    for wanted, got in zip(wanted_leaves, leaves, strict=True):
        # Some copies give NaN on a map one pixel high, where ours is defined.
        if not isinstance(wanted, Tensor) or not (finite := wanted.isfinite()).any():
            continue
        wanted_values = wanted.detach()[finite].double()
        error = float((got.detach()[finite] - wanted_values).abs().max())
        largest = float(wanted_values.abs().max())
        tolerance = max(_TOLERANCES.get(x.dtype, least_tolerance) for x in (got, wanted))
        if not error <= tolerance * largest:
            raise _Refused(
                f"{what} differs from ours by {error:.3g}, on values up to {largest:.3g}"
            )


def _state_of(block: Any) -> dict[str, Any]:
    """Changes if a run stores anything on the block or its layers, or writes to their tensors."""
    parts = block.named_modules() if isinstance(block, nn.Module) else [("", block)]
    state = {}
    for prefix, part in parts:
        for name, value in getattr(part, "__dict__", {}).items():
            entries = value.values() if isinstance(value, dict) else pytree.tree_leaves(value)
            marks = [(id(entry), getattr(entry, "_version", 0)) for entry in entries]
            state[f"{prefix}.{name}".lstrip(".")] = marks
    return state


class _Trial:
    """One copy of the block and one set of inputs, for both sides."""

    def __init__(self, case: Case, sampler: Sampler) -> None:
        self._case, self.own_types = case, sampler.own_types
        self._inputs = [sampler.argument(entry) for entry in case.arguments]
        is_instance = case.block is not None and not isinstance(case.block, type)
        self.block = samples.copy_block(case.block, sampler) if is_instance else None
        self.layers = samples.SharedLayers(self.block, sampler)
        self.our_watch, self.watch = Watch(), Watch()

    @contextlib.contextmanager
    def _running(self, watch: Watch, is_ours: bool) -> Iterator[list[Any]]:
        """Gives the call's arguments in order, `self` first."""
        case, inputs = self._case, samples.cloned(self._inputs)
        block = object.__new__(case.block) if isinstance(case.block, type) else self.block
        self.layers.begin_run(watch, is_ours)
        versions = [x._version for x in _floats(inputs)]
        with contextlib.ExitStack() as modes:
            if case.autocast and self.own_types:
                modes.enter_context(torch.autocast(*case.autocast))
            modes.enter_context(watch.running())
            yield inputs if block is None else [block, *inputs]
        if versions != [x._version for x in _floats(inputs)]:
            raise _Refused("it changes its input in place")

    def run_ours(self) -> Any:
        count = self._case.setup_count + 1
        with self._running(self.our_watch, is_ours=True) as given:
            if self._case.target.setup is None:
                return self._case.rule.replacement(*given)
            second_step = self._case.rule.replacement(*given[:count])
            if not accepts(second_step, given[count:]):
                raise _Refused(self._case.target.other_arguments)
            return second_step(*given[count:])

    def run_original(self) -> Any:
        target, count = self._case.target, self._case.setup_count + 1
        with self._running(self.watch, is_ours=False) as given:
            if target.setup is not None:
                self._run_first_step(target.setup, given[:count])
                given = [given[0], *given[count:]]
            return self._run_step(target.function, given, may_store=())

    def _run_first_step(self, step: Function, given: list[Any]) -> None:
        target = self._case.target
        # Only what it assigns by name is watched for reads while this step is put off.
        noticed = None if self.block is None else two_steps.stored_names(target)
        try:
            self._run_step(step, given, noticed)
        except NotImplementedError as error:
            if not (watching.is_deliberate(error) and cannot_run_here(error)):
                raise
            # RAFT-Stereo has such a block, with the name of RAFT's, though it is to search one row.
            raise _Refused(
                f"its {target.setup_name} raises NotImplementedError, so nothing shows what it computes"
            ) from None

    def _run_step(self, step: Function, given: list[Any], may_store: tuple[str, ...] | None) -> Any:
        """With `may_store` None, it may store anything."""
        with self.watch.paused():
            before = _state_of(given[0])
        result = step.call_in_order(given)
        with self.watch.paused():
            stored = [
                name for name, mark in _state_of(given[0]).items() if mark != before.get(name)
            ]
        if may_store is not None and (others := [name for name in stored if name not in may_store]):
            raise _Refused(f"it stores '{others[0]}', which the model may read")
        return result

    def gradients(self, results: Any) -> list[Tensor]:
        """Of a fixed mixture of the results, by everything that training would ask for."""
        parameters = list(self.block.parameters()) if isinstance(self.block, nn.Module) else []
        candidates = _floats([self._inputs, self.layers.results, parameters])
        sources = [x for x in candidates if x.requires_grad]
        mixer = Sampler(1, 1, 1)
        total = sum((y * mixer.like(y)).sum() for y in _floats(results))
        if not sources or not isinstance(total, Tensor) or not total.requires_grad:
            return [torch.zeros_like(x) for x in sources]
        # A GPU's own autograd thread may be the caller, and waiting for this trial.
        with torch.autograd.set_multithreading_enabled(False):
            return list(torch.autograd.grad(total, sources, materialize_grads=True))


class _Judge:
    def __init__(self, case: Case, is_lent: bool) -> None:
        """`is_lent` says that its extension is missing, and that it has our stand-in for now."""
        self._case, self._is_lent = case, is_lent
        self._is_known = case.target.label.startswith(KNOWN_PACKAGES)
        # The size and the watch of each trial in which the original ran.
        self._passed: list[tuple[tuple[Any, ...], Watch]] = []
        self._failure: Exception | None = None
        self._ops: set[str] = set()
        self._shared_layers: set[str] = set()
        self._types: tuple[torch.dtype, ...] = ()

    def _plan(self) -> list[list[tuple[Any, ...]]]:
        """Each trial as `Sampler`'s arguments, then others for a block that needs a larger map."""
        maps = [entry[2] for entry in self._case.arguments if entry[0] == "features"]
        channels = maps[0][1] if maps and len(maps[0]) > 1 else 1
        long = min(max(2**16 // max(channels, 1), 130), 1100)
        return [
            [(2, 9, 11), (2, 19, 22), (2, 35, 70)],
            [(1, 24, 24, 1e5), (1, 64, 64, 1e5)],
            [(3, 5, 4, 1e-4), (3, 17, 16, 1e-4), (3, 33, 66, 1e-4)],
            [(1, 1, 5)],
            [(1, 5, 1)],
            [(1, 2, long), (1, 17, 130)],
            [(1, long, 2), (1, 130, 17)],
            [(1, 6, 7, 1, True), (1, 18, 21, 1, True), (1, 34, 66, 1, True)],
        ]

    def _require_expected_operations(self, trial: _Trial) -> None:
        expected = operations.expected_of(self._ops) | trial.our_watch.operations
        unexpected = trial.watch.operations - expected - set(self._case.rule.operations)
        if self._is_known or not unexpected:
            return
        if watching.READS_VALUES in unexpected:
            raise _Refused("it reads a tensor's values in Python, and may branch on them")
        raise _Refused(f"it differs from ours: it also runs {', '.join(sorted(unexpected))}")

    def _try(self, size: tuple[Any, ...], is_last: bool) -> bool:
        """False if the original needs a larger map: it fails at this size, or gives NaN."""
        sampler, our_error, ours = Sampler(*size), None, None
        trial = _Trial(self._case, sampler)
        try:
            ours = trial.run_ours()
        except _Refused:
            raise
        except Exception as error:
            our_error = error
        our_layer_inputs = trial.layers.inputs
        self._ops |= trial.our_watch.our_ops
        self._shared_layers |= trial.layers.names
        try:
            theirs = trial.run_original()
        except _Refused:
            raise
        except Exception as error:
            self._failure = self._failure or error
            if not cannot_run_here(error):
                return False
            theirs = None
        if our_error and (theirs is not None or not self._ops):
            raise _Refused(f"our op cannot take this call ({first_line(our_error)})")
        self._require_expected_operations(trial)
        if theirs is None:
            return False
        self._compare(trial, (theirs, trial.layers.inputs), (ours, our_layer_inputs))
        if not is_last and not all(y.isfinite().all() for y in _floats(theirs)):
            return False
        self._passed.append((size, trial.watch))
        if sampler.own_types:
            self._types = tuple(y.dtype for y in _floats(theirs))
        return True

    def _compare(self, trial: _Trial, theirs: tuple[Any, Any], ours: tuple[Any, Any]) -> None:
        on_gpu = any(y.is_cuda for y in _floats(ours))
        tolerance = _TF32_TOLERANCE if on_gpu else _FLOAT32_TOLERANCE
        if self._case.autocast and trial.own_types:
            tolerance = _TOLERANCES[self._case.autocast[1]]
        _require_same(theirs[0], ours[0], "it", tolerance)
        for call in sorted(theirs[1].keys() | ours[1].keys()):
            what = f"the input of its layer '{call[0]}'"
            _require_same(theirs[1].get(call), ours[1].get(call), what, tolerance)
        if not self._case.with_gradients or self._passed:
            return
        in_order = [(result, sorted(inputs.items())) for result, inputs in (theirs, ours)]
        try:
            expected = trial.gradients(in_order[0])
        except Exception as error:
            if cannot_run_here(error):
                return
            raise
        _require_same(expected, trial.gradients(in_order[1]), "its gradient", tolerance)

    def _require_no_open_branch(self) -> None:
        for place, run in watching.open_branches([watch for _, watch in self._passed]):
            if run is None or not self._only_raises(place, self._passed[run][0]):
                raise _Refused(f"{place[0].co_qualname} branches on the size of a tensor")

    def _only_raises(self, place: watching.Place, size: tuple[Any, ...]) -> bool:
        """Whether the other side of a comparison is an error, as with an `assert`."""
        trial = _Trial(self._case, Sampler(*size))
        trial.watch.overruled = place
        try:
            trial.run_original()
        except Exception as error:
            return watching.is_deliberate(error)
        return False

    def _require_no_skipped_hooks(self) -> None:
        block = self._case.block
        for name, layer in list(block.named_modules())[1:] if isinstance(block, nn.Module) else []:
            is_shared = any(f"{name}.".startswith(f"{shared}.") for shared in self._shared_layers)
            if has_hooks(layer) and not is_shared:
                raise _Refused(f"its layer '{name}' has hooks, and ours does not call that layer")

    def _require_nothing_more_in_its_code(self) -> None:
        """For an original that stops early: what the rest of its code names must be expected."""
        code = getattr(inspect.unwrap(self._case.target.function.original), "__code__", None)
        expected = operations.expected_of(self._ops) | self._shared_layers
        expected |= {*self._case.rule.operations, *self._case.rule.attributes}
        for name in names_in(code) if code and not self._is_known else ():
            is_layer = name in getattr(self._case.block, "_modules", ())
            if name.removesuffix("_") not in expected and (is_layer or _changes_values(name)):
                raise _Refused(f"it cannot run here, and its code also calls {name}")

    def verdict(self) -> Verdict:
        for sizes in self._plan():
            any(self._try(size, size is sizes[-1]) for size in sizes)
            if self._failure and not self._passed and cannot_run_here(self._failure):
                self._require_nothing_more_in_its_code()
                missing = extensions.what_is_missing(self._failure)
                reason = f"unchecked, since the original cannot run here ({missing})"
                return Verdict(True, reason, tuple(sorted(self._ops)), is_unchecked=True)
        if self._failure and (len(self._passed) < 3 or not self._types):
            raise _Refused(f"it does not run on other inputs ({first_line(self._failure)})")
        self._require_no_skipped_hooks()
        if not self._is_known:
            self._require_no_open_branch()
        read = {key: seen for _, watch in self._passed for key, seen in watch.globals.items()}
        reason = "checked against the original"
        calls_ours = bool(self._passed[0][1].our_ops)
        if calls_ours and self._is_lent:
            reason += f", with our op in place of {self._case.rule.extension}"
            self._types = ()
        elif calls_ours:
            reason += ", which itself calls our op"
        return Verdict(True, reason, tuple(sorted(self._ops)), self._types, tuple(read.values()))


def _changes_values(name: str) -> bool:
    """Whether PyTorch has an elementwise or random function of this name."""
    if not any(hasattr(home, name) for home in (Tensor, nn.functional)):
        return False
    overload = getattr(getattr(torch.ops.aten, name, None), "default", None)
    tags = getattr(overload, "tags", ())
    return torch.Tag.pointwise in tags or torch.Tag.nondeterministic_seeded in tags


def judge(case: Case) -> Verdict:
    """Has no side effects, and may be called in the middle of a forward pass or a trace."""

    def decide() -> Verdict:
        try:
            with (
                torch.set_grad_enabled(case.with_gradients),
                extensions.lent(case.rule.extension, case.target.function.variables()) as is_lent,
            ):
                return _Judge(case, is_lent).verdict()
        except _Refused as reason:
            return Verdict(False, str(reason))
        except Exception as error:
            return Verdict(False, f"it could not be compared with ours ({first_line(error)})")

    # A new thread has none of the caller's modes: no tracer, autocast, checkpoint or no_grad.
    with concurrent.futures.ThreadPoolExecutor(1, THREAD_NAME) as fresh_thread:
        return fresh_thread.submit(decide).result()
