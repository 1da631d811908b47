"""Applies the rules to one model: first to check each replacement, then to use those that passed."""

import collections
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
from trt_plugins.capture.rules import Rule
from trt_plugins.errors import PluginError
from trt_plugins.ops import _operator

Run = Callable[[], Any]
Trials = Callable[[], Sequence[tuple[Run, Run]]]
# A label, and the module if each instance is judged on its own.
Site = tuple[str, Any]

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
        self._targets, self._deconv, self._exporting = (
            discovery.find_targets(model),
            deconv,
            deconv is None,
        )
        self._verdicts: dict[Site, Verdict] = {}
        self._checked_calls: collections.Counter[Site] = collections.Counter()
        self._replaced_calls: collections.Counter[Site] = collections.Counter()
        self._ops: dict[Site, set[str]] = collections.defaultdict(set)
        self._prepared: dict[int, tuple[Any, _Prepared]] = {}
        self._checking, self._thread, self._paused = False, 0, False

    @contextlib.contextmanager
    def applied(self, checking: bool) -> Iterator[None]:
        """While `checking`, originals give the results wherever they can run."""
        with _PATCHING, contextlib.ExitStack() as undo:
            self._checking, self._thread = checking, threading.get_ident()
            self._replaced_calls.clear()
            undo.callback(self._prepared.clear)
            for target in self._targets:
                for owner, name, value in self._patches(target):
                    restore = (
                        (setattr, owner, name, vars(owner)[name])
                        if name in vars(owner)
                        else (delattr, owner, name)
                    )
                    undo.callback(*restore)
                    setattr(owner, name, value)
            undo.enter_context(
                Functions(self._choose_function, self._deconv, self._exporting and not checking)
            )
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
            original = getattr(subject, method)
            if setup is None:
                yield (
                    subject,
                    method,
                    self._intercept(original, functools.partial(self._call, target)),
                )
                continue
            first = getattr(subject, setup)
            yield subject, setup, self._intercept(first, functools.partial(self._set_up, target))
            yield (
                subject,
                method,
                self._intercept(original, functools.partial(self._use, target, first)),
            )

    def _intercept(
        self, original: Callable[..., Any], handle: Callable[..., Any]
    ) -> Callable[..., Any]:
        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(original, *args, **kwargs)
            if self._paused or threading.get_ident() != self._thread:
                return run()
            return handle(original, run, _in_order(original, args, kwargs))

        return stand_in

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _choose(self, site: Site, original: Run, ours: Run, trials: Trials) -> Any:
        verdict = self._verdicts.get(site)
        if (verdict is None and not self._exporting) or (
            self._checking and (verdict is None or verdict.replace)
        ):
            with self._pause(), torch.no_grad(), _operator.watching(self._ops[site]):
                verdict = self._verdicts[site] = checks.judge(trials())
        if verdict is None or not verdict.replace:
            return original()
        if not self._checking:
            self._replaced_calls[site] += 1
            return ours()
        self._checked_calls[site] += 1
        with self._pause():
            try:
                return original()
            except Exception:
                return ours()

    def _choose_function(self, label: str, original: Run, ours: Run) -> Any:
        def values(run: Run) -> Run:
            return lambda: result[0] if isinstance(result := run(), tuple) else result

        return (
            original()
            if self._paused
            else self._choose(
                (label, None), original, ours, lambda: [(values(original), values(ours))]
            )
        )

    def _rule_for(self, target: discovery.Target, block: Any, two_steps: bool) -> Rule | None:
        for rule in target.rules:
            if bool(rule.setup) == two_steps and all(
                hasattr(block, name) for name in rule.attributes
            ):
                return rule
        self._verdicts[target.label, None] = Verdict(
            False, "it has a known name, but not that block's attributes"
        )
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

        return self._choose(
            (
                target.label,
                id(blocks[0]) if blocks and isinstance(blocks[0], torch.nn.Module) else None,
            ),
            run,
            ours,
            trials,
        )

    def _set_up(
        self, target: discovery.Target, _: Callable[..., Any], run: Run, arguments: list[Any]
    ) -> None:
        block, verdict = arguments[0], self._verdicts.get((target.label, None))
        rule = self._rule_for(target, block, True)
        if rule is None:
            run()
            return
        prepared = _Prepared(rule, arguments[1:], None)
        self._prepared[id(block)] = block, prepared
        if self._checking or verdict is None or not verdict.replace:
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
            other, first, second = (
                scrambler.block(block),
                scrambler.arguments(prepared.arguments),
                scrambler.arguments(inputs, rule.coordinates),
            )

            def both_steps() -> Any:
                setup(other, *first)
                return original(other, *second)

            # Trials record no gradients, so they must not leave their own state in `prepared`.
            return [
                (run, lambda: rule.replacement(block, *prepared.arguments)(*inputs)),
                (both_steps, lambda: rule.replacement(other, *first)(*second)),
            ]

        return self._choose((target.label, None), run, ours, trials)

    def require_in(self, op_types: set[str]) -> None:
        """Raises unless every replacement of the check also reached the exported graph."""
        for site, count in self._checked_calls.items():
            if self._verdicts[site].replace and (
                self._replaced_calls[site] < count or not self._ops[site] <= op_types
            ):
                raise PluginError(
                    f"{site[0]} was captured as {', '.join(sorted(self._ops[site]))}, "
                    "but is missing from the exported graph. "
                    "The model takes another path while it is exported, or no output depends on that call."
                )

    def summary(self) -> tuple[list[str], list[str]]:
        """What was replaced, and what was kept."""
        replaced, kept = collections.Counter[str](), collections.Counter[str]()
        for site, verdict in self._verdicts.items():
            if verdict.replace:
                replaced[
                    f"{site[0]} by {', '.join(sorted(self._ops[site]))}, {verdict.reason}"
                ] += self._checked_calls[site]
            else:
                kept[f"{site[0]}: {verdict.reason}"] += 1
        return [f"{count} x {text}" for text, count in replaced.items()], list(kept)
