"""Which replacements passed their check, and how often each was used."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from trt_plugins.capture import checks
from trt_plugins.capture.checks import Verdict
from trt_plugins.errors import PluginError
from trt_plugins.ops import _operator

Run = Callable[[], Any]
Trials = Callable[[], Sequence[tuple[Run, Run]]]
# A label, and the module if each instance is judged on its own.
Site = tuple[str, Any]


class Ledger:
    def __init__(self, exporting: bool) -> None:
        """An export judges every call of its checking pass. Otherwise a site's first call decides."""
        self.exporting = exporting
        # While paused, a trial or an original is running, and nothing inside it is replaced.
        self.checking, self.paused = False, False
        self.verdicts: dict[Site, Verdict] = {}
        self._checked_calls: collections.Counter[Site] = collections.Counter()
        self._replaced_calls: collections.Counter[Site] = collections.Counter()
        self._ops: dict[Site, set[str]] = collections.defaultdict(set)

    def begin_pass(self, checking: bool) -> None:
        self.checking = checking
        self._replaced_calls.clear()

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def _needs_trial(self, site: Site) -> bool:
        if site not in self.verdicts:
            return self.checking or not self.exporting
        return self.checking and self.verdicts[site].replace

    def replaces(self, site: Site) -> bool:
        return site in self.verdicts and self.verdicts[site].replace

    def choose(self, site: Site, original: Run, ours: Run, trials: Trials) -> Any:
        if self._needs_trial(site):
            with self._pause(), torch.no_grad(), _operator.watching(self._ops[site]):
                self.verdicts[site] = checks.judge(trials())
        if not self.replaces(site):
            return original()
        if not self.checking:
            self._replaced_calls[site] += 1
            return ours()
        self._checked_calls[site] += 1
        with self._pause():
            try:
                return original()
            except Exception:
                return ours()

    def _op_names(self, site: Site) -> str:
        return ", ".join(sorted(self._ops[site]))

    def require_in(self, op_types: set[str]) -> None:
        """Raises unless every replacement of the check also reached the exported graph."""
        for site in filter(self.replaces, self._checked_calls):
            skipped = self._replaced_calls[site] < self._checked_calls[site]
            if skipped or not self._ops[site] <= op_types:
                raise PluginError(
                    f"{site[0]} was captured as {self._op_names(site)}, "
                    "but is missing from the exported graph. "
                    "The model takes another path while it is exported, or no output depends on that call."
                )

    def replaced(self) -> list[str]:
        counts = collections.Counter[str]()
        for site in filter(self.replaces, self.verdicts):
            text = f"{site[0]} by {self._op_names(site)}, {self.verdicts[site].reason}"
            counts[text] += self._checked_calls[site]
        return [f"{count} x {text}" for text, count in counts.items()]

    def kept(self) -> list[str]:
        texts = (
            f"{label}: {verdict.reason}"
            for (label, _), verdict in self.verdicts.items()
            if not verdict.replace
        )
        return list(dict.fromkeys(texts))
