"""Applies the rules to one model: first to check each replacement, then to use those that passed."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trt_plugins.capture import checks, discovery
from trt_plugins.capture.checks import Verdict
from trt_plugins.capture.functions import Functions
from trt_plugins.capture.ledger import Ledger, Run
from trt_plugins.capture.rules import Rule

# Classes and globals belong to the whole process, so one thread patches them at a time.
_PATCHING = threading.RLock()


@dataclass
class _Prepared:
    """A two-step block after its first step."""

    rule: Rule
    arguments: list[Any]
    ours: Callable[..., Any] | None


def _in_order(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Any]:
    bound = discovery.signature_of(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return [*bound.args, *bound.kwargs.values()]


class Capture:
    def __init__(self, model: torch.nn.Module, deconv: str | None) -> None:
        """`deconv` is None for an export, which checks every call and then replays them."""
        self.ledger = Ledger(exporting=deconv is None)
        self._targets, self._deconv = discovery.find_targets(model), deconv
        self._prepared: dict[int, tuple[Any, _Prepared]] = {}
        self._thread = 0

    @contextlib.contextmanager
    def applied(self, checking: bool) -> Iterator[None]:
        """While `checking`, originals give the results wherever they can run."""
        with _PATCHING, contextlib.ExitStack() as undo:
            self._thread = threading.get_ident()
            self.ledger.begin_pass(checking)
            undo.callback(self._prepared.clear)
            for target in self._targets:
                for owner, name, value in self._patches(target):
                    if name in vars(owner):
                        undo.callback(setattr, owner, name, vars(owner)[name])
                    else:
                        undo.callback(delattr, owner, name)
                    setattr(owner, name, value)
            tracing = self.ledger.exporting and not checking
            undo.enter_context(Functions(self._choose_function, self._deconv, tracing))
            yield

    def _patches(self, target: discovery.Target) -> Iterator[tuple[Any, str, Any]]:
        subject = target.subject
        if not isinstance(subject, type):
            if target.rules:
                stand_in = self._intercept(subject, functools.partial(self._call, target))
                yield from ((module, name, stand_in) for module, name in target.places)
            return
        for method, setup in {(rule.method, rule.setup) for rule in target.rules}:
            assert method is not None
            original, handle = getattr(subject, method), functools.partial(self._call, target)
            if setup is not None:
                first = getattr(subject, setup)
                handle = functools.partial(self._use, target, first)
                yield (
                    subject,
                    setup,
                    self._intercept(first, functools.partial(self._set_up, target)),
                )
            yield subject, method, self._intercept(original, handle)

    def _intercept(
        self, original: Callable[..., Any], handle: Callable[..., Any]
    ) -> Callable[..., Any]:
        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, *args, **kwargs)
            if self.ledger.paused or threading.get_ident() != self._thread:
                return run()
            return handle(original, run, _in_order(original, args, kwargs))

        return stand_in

    def _choose_function(self, label: str, original: Run, ours: Run) -> Any:
        def values(run: Run) -> Run:
            return lambda: result[0] if isinstance(result := run(), tuple) else result

        if self.ledger.paused:
            return original()
        trials = [(values(original), values(ours))]
        return self.ledger.choose((label, None), original, ours, lambda: trials)

    def _rule_for(self, target: discovery.Target, block: Any, two_steps: bool) -> Rule | None:
        for rule in target.rules:
            has_attributes = all(hasattr(block, name) for name in rule.attributes)
            if bool(rule.setup) == two_steps and has_attributes:
                return rule
        reason = "it has a known name, but not that block's attributes"
        self.ledger.verdicts[target.label, None] = Verdict(False, reason)
        return None

    def _call(
        self, target: discovery.Target, original: Callable[..., Any], run: Run, arguments: list[Any]
    ) -> Any:
        blocks = arguments[: isinstance(target.subject, type)]
        rule = self._rule_for(target, blocks[0] if blocks else None, False)
        if rule is None:
            return run()
        ours = functools.partial(rule.replacement, *arguments)

        def trials() -> list[tuple[Run, Run]]:
            scrambler = checks.Scrambler()
            other = [
                *map(scrambler.block, blocks),
                *scrambler.arguments(arguments[len(blocks) :], rule.coordinates),
            ]
            return [(run, ours), (lambda: original(*other), lambda: rule.replacement(*other))]

        instance = id(blocks[0]) if blocks and isinstance(blocks[0], torch.nn.Module) else None
        return self.ledger.choose((target.label, instance), run, ours, trials)

    def _set_up(
        self, target: discovery.Target, _: Callable[..., Any], run: Run, arguments: list[Any]
    ) -> None:
        block = arguments[0]
        rule = self._rule_for(target, block, True)
        if rule is None:
            run()
            return
        prepared = _Prepared(rule, arguments[1:], None)
        self._prepared[id(block)] = block, prepared
        if self.ledger.checking or not self.ledger.replaces((target.label, None)):
            run()

    def _use(
        self,
        target: discovery.Target,
        setup: Callable[..., Any],
        original: Callable[..., Any],
        run: Run,
        arguments: list[Any],
    ) -> Any:
        block, *inputs = arguments
        if id(block) not in self._prepared:
            return run()
        prepared = self._prepared[id(block)][1]
        rule = prepared.rule

        def ours() -> Any:
            prepared.ours = prepared.ours or rule.replacement(block, *prepared.arguments)
            return prepared.ours(*inputs)

        def trials() -> list[tuple[Run, Run]]:
            scrambler = checks.Scrambler()
            other = scrambler.block(block)
            first = scrambler.arguments(prepared.arguments)
            second = scrambler.arguments(inputs, rule.coordinates)

            def both_steps() -> Any:
                setup(other, *first)
                return original(other, *second)

            # Trials record no gradients, so they must not leave their own state in `prepared`.
            return [
                (run, lambda: rule.replacement(block, *prepared.arguments)(*inputs)),
                (both_steps, lambda: rule.replacement(other, *first)(*second)),
            ]

        return self.ledger.choose((target.label, None), run, ours, trials)
