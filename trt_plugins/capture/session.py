"""One model's capture: gives each call of a known block to ours or to the original."""

import collections
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_plugins.capture import arguments, extensions, lookups, samples, trials, two_steps
from trt_plugins.capture.arguments import Description, Undescribable
from trt_plugins.capture.discovery import Target
from trt_plugins.capture.ledger import Ledger
from trt_plugins.capture.prechecks import Prechecks
from trt_plugins.capture.rules import Rule
from trt_plugins.capture.trials import Verdict
from trt_plugins.capture.two_steps import Pending
from trt_plugins.capture.watching import Global
from trt_plugins.ops._layouts import ROW_MAJOR, preferring
from trt_plugins.ops._operator import is_transformed

# A block whose settings change on every call would otherwise be tried on every call.
_MOST_VERDICTS_PER_BLOCK = 64
# `torch.compile` hands only constants to a function that it runs while tracing, so captures and
# blocks reach those functions by their ids.
_by_id: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _id_of(value: Any) -> str:
    """Text, since `torch.compile` may take a number for a size that varies."""
    return "" if value is None else str(id(value))


def make_known(value: Any) -> None:
    _by_id[_id_of(value)] = value


@torch.compiler.assume_constant_result
def _setting_paths(block_id: str) -> Any:
    return tuple(path for path, _ in arguments.settings_of(_by_id.get(block_id)))


@torch.compiler.assume_constant_result
def _decide_while_compiling(capture_id: str, block_id: str, traced: Any, question: Any) -> Any:
    # Trials need the real block, which has not yet seen what the traced code assigned to it.
    block = _by_id.get(block_id)
    is_current = (block is not None or not block_id) and arguments.settings_of(block) == traced
    return _by_id[capture_id].decide(block, question) if is_current else None


@torch.compiler.assume_constant_result
def _drop_while_compiling(block_id: str, names: Any) -> bool:
    """On the real block, since a trace still sees what it deleted itself."""
    for name in names if block_id in _by_id else ():
        vars(_by_id[block_id]).pop(name, None)
    return True


@torch.compiler.assume_constant_result
def _keep(capture_id: str, label: str, reason: str) -> bool:
    _by_id[capture_id].ledger.add(label, Verdict(False, reason))
    return True


class Capture:
    def __init__(
        self,
        targets: Iterable[Target],
        exporting: bool,
        memory_format: torch.memory_format = ROW_MAJOR,
        lookup: str = "auto",
    ) -> None:
        self.targets = {target.key: target for target in targets}
        self.stored = {
            key: two_steps.stored_names(target)
            for key, target in self.targets.items()
            if target.setup
        }
        self._cumulative = {
            key for key in self.stored if two_steps.is_cumulative(self.targets[key])
        }
        self.exporting, self.memory_format = exporting, memory_format
        self.lookup = lookup
        #: Set for an exporter whose sizes look fixed even where the file leaves them free.
        self.hides_free_sizes = False
        #: While set, blocks are judged, but the originals give the results wherever they can run.
        self.is_reference = False
        self.ledger = Ledger(warns=not exporting)
        self._verdicts: dict[str, dict[Description, Verdict]] = collections.defaultdict(dict)
        self.prechecks = Prechecks()
        self.id = _id_of(self)
        make_known(self)

    def keep(self, target: Target, reason: str) -> None:
        _keep(self.id, target.label, reason)

    def decide(self, block: Any, question: Description) -> tuple[torch.dtype, ...] | None:
        """The types to give our results, or None if the original is to run."""
        key, rule_index, stores_volume, kind, *call = question
        target, verdicts, stored = self.targets[key], self._verdicts[key], self.stored.get(key, ())
        settings = tuple(
            entry for entry in arguments.settings_of(block) if entry[0][0] not in stored
        )
        question = (*question, settings, arguments.structure_of(block))
        if question in verdicts and not any(map(Global.has_changed, verdicts[question].globals)):
            verdict = verdicts[question]
        elif len(verdicts) >= _MOST_VERDICTS_PER_BLOCK:
            verdict = Verdict(False, "its settings keep changing")
        else:
            subject = kind if block is None else block
            rule = target.rules[rule_index]
            rule = lookups.storing(rule) if stores_volume else rule
            verdict = trials.judge(trials.Case(target, rule, subject, *call))
            if self.exporting and torch.float64 in verdict.types:
                verdict = Verdict(False, "no runtime has our ops in float64")
            verdicts[question] = verdict
        self.ledger.add(target.label, verdict)
        return verdict.types if verdict.replace else None

    def _takes_ours(self, types: tuple[torch.dtype, ...]) -> bool:
        original_can_run = len(types) > 0
        return not (self.is_reference and original_can_run)

    def _run_as_reference(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The blocks that it calls in turn vanish with it, so they are left out of the ledger."""
        ledger, self.ledger = self.ledger, Ledger(warns=False)
        try:
            return original(*args, **kwargs)
        finally:
            self.ledger = ledger

    def _rule_for(self, target: Target, block: Any, given: list[Any] | None) -> Rule | None:
        if len(target.rules) == 0 or given is None:
            self.keep(target, target.other_arguments)
            return None
        for rule in target.rules:
            if all(hasattr(block, name) for name in rule.attributes):
                return rule
        self.keep(target, target.other_attributes)
        return None

    def _result_types(
        self,
        target: Target,
        rule: Rule,
        block: Any,
        first: list[Any],
        second: list[Any],
        stores_volume: bool = False,
    ) -> tuple[torch.dtype, ...] | None:
        """As `decide`, for the arguments of a block's first step, if it has one, and of its call."""
        given = [*first, *second]
        try:
            described = arguments.describe(given, [len(first) + at for at in rule.coordinates])
        except Undescribable as reason:
            self.keep(target, reason.args[0])
            return None
        # A constructor starts from nothing, so its class says all.
        is_constructed = target.setup_name == "__init__"
        instance = None if is_constructed else block
        question = (
            target.key,
            next(at for at, other in enumerate(target.rules) if other is rule),
            stores_volume,
            type(block) if is_constructed else None,
            described,
            len(first),
            two_steps.autocast_for(given),
            torch.is_grad_enabled() and not self.exporting,
        )
        if not torch.compiler.is_dynamo_compiling():
            return self.decide(instance, question)
        traced = arguments.settings_at(instance, _setting_paths(_id_of(instance)))
        return _decide_while_compiling(self.id, _id_of(instance), traced, question)

    def choose(
        self, target: Target, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Callable[[], Any] | None:
        """What to run for a call of a function or a method, or None to leave it to the original."""
        if _needs_originals():
            return None
        given = target.function.in_order(args, kwargs)
        block = None if target.method is None else args[0]
        rule = self._rule_for(target, block, given)
        if rule is None or given is None:
            return None
        types = self._result_types(target, rule, block, [], given if block is None else given[1:])
        if types is None:
            return None
        if not self._takes_ours(types):
            return lambda: self._run_as_reference(target.function.original, *args, **kwargs)
        return lambda: _with_types(preferring(self.memory_format, rule.replacement, *given), types)

    def call(self, target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A method's `self` is among `args`."""
        chosen = self.choose(target, args, kwargs)
        return target.function.original(*args, **kwargs) if chosen is None else chosen()

    def set_up(self, target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The first step of a block that has two."""
        assert target.setup is not None
        block, given = args[0], target.setup.in_order(args, kwargs)
        can_put_off = self._can_put_off(target, block)
        if can_put_off and torch.compiler.is_dynamo_compiling() and target.setup_name != "__init__":
            _drop_while_compiling(_id_of(block), self.stored[target.key])
        two_steps.forget(block)
        rule = None if _needs_originals() else self._rule_for(target, block, given)
        if rule is not None and not can_put_off:
            self.keep(target, "it holds state that ours lacks")
        if rule is None or given is None or not can_put_off:
            return target.setup.original(*args, **kwargs)
        # The model may write to these before the second step.
        inputs = samples.cloned(given[1:])
        try:
            ours = preferring(self.memory_format, rule.replacement, block, *inputs)
            if lookups.has_two_forms(ours) and not self.is_reference:
                ours = self._in_chosen_form(target, ours)
        except Exception:
            self.keep(target, "our op cannot take this call")
            return target.setup.original(*args, **kwargs)
        pending = Pending(self, target, rule, inputs, ours)
        two_steps.put_off(block, pending, self.stored[target.key])
        if self.is_reference:
            _run_first_step(pending, lambda: target.setup.original(*args, **kwargs))  # type: ignore[union-attr]
        return None

    def _in_chosen_form(self, target: Target, ours: lookups.OnDemand) -> Callable[..., Any]:
        stores = lookups.stores(ours, self.lookup, self.hides_free_sizes)
        if self.exporting and not torch.compiler.is_dynamo_compiling():
            choice = lookups.Choice.of(target.label, ours, stores, self.hides_free_sizes)
            self.ledger.volumes[choice] += 1
        return lookups.Stored(ours) if stores else ours

    def _can_put_off(self, target: Target, block: Any) -> bool:
        """Only if a read of anything that the first step stores is sure to be noticed."""
        kind = type(block)
        # A subclass's constructor may have set attributes already.
        is_blank = kind.__init__ is target.subject.__init__ and not isinstance(block, nn.Module)
        is_shadowed = any(hasattr(kind, name) for name in self.stored[target.key])
        starts_afresh = (
            is_blank if target.setup_name == "__init__" else target.key not in self._cumulative
        )
        return starts_afresh and not is_shadowed

    def use(self, pending: Pending, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The second step."""
        target, block = pending.target, args[0]
        given = target.function.in_order(args, kwargs)
        assigned = (
            [] if pending.has_run else two_steps.assigned_since(block, self.stored[target.key])
        )
        if len(assigned) > 0:
            self.keep(target, f"the model sets its attribute '{assigned[0]}'")
        elif self._rule_for(target, block, given) is not None and given is not None:
            stores = isinstance(pending.ours, lookups.Stored)
            types = self._result_types(
                target, pending.rule, block, pending.arguments, given[1:], stores
            )
            if types is not None and self._takes_ours(types):
                return _with_types(preferring(self.memory_format, pending.ours, *given[1:]), types)
        if pending.failure is not None:
            raise pending.failure
        if not pending.has_run:
            two_steps.catch_up(block, pending)
        return target.function.original(*args, **kwargs)


def _run_first_step(pending: Pending, step: Callable[[], Any]) -> None:
    pending.has_run = True
    try:
        step()
    except Exception as error:
        if not extensions.cannot_run_here(error):
            raise
        pending.failure = error


def _needs_originals() -> bool:
    """Ours have no forward-mode derivatives, and no batching rules."""
    return not torch.compiler.is_compiling() and is_transformed()


def _with_types(result: Any, types: tuple[torch.dtype, ...]) -> Any:
    if len(types) == 0:
        return result
    if isinstance(result, Tensor):
        return result if result.dtype == types[0] else result.to(types[0])
    remaining = iter(types)
    return pytree.tree_map_only(
        Tensor, lambda y: y.to(next(remaining)) if y.is_floating_point() else y, result
    )
