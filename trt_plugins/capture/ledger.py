"""What became of each call that a capture saw."""

import collections
import warnings
from collections.abc import Container

import torch

from trt_plugins.capture.lookups import Choice
from trt_plugins.capture.trials import Verdict


class Ledger:
    def __init__(self, warns: bool) -> None:
        """With `warns`, each block that is kept or unchecked draws one warning."""
        self._warns = warns
        self.calls: collections.Counter[tuple[str, Verdict]] = collections.Counter()
        self.volumes: collections.Counter[Choice] = collections.Counter()

    def add(self, label: str, verdict: Verdict) -> None:
        is_new = (label, verdict) not in self.calls
        self.calls[label, verdict] += 1
        if not (self._warns and is_new):
            return
        if not verdict.replace:
            warnings.warn(f"trt_plugins kept {label}: {verdict.reason}", stacklevel=2)
        elif verdict.is_unchecked:
            warnings.warn(f"trt_plugins replaced {label}, {verdict.reason}", stacklevel=2)

    def replacements(self) -> list[tuple[str, Verdict]]:
        return [(label, verdict) for label, verdict in self.calls if verdict.replace]

    def replaced(self, op_types: set[str]) -> list[str]:
        """The replacements that are in a file with these ops."""
        return [
            f"{self.calls[label, verdict]} x {label} by {', '.join(verdict.ops)}, {verdict.reason}"
            for label, verdict in self.replacements()
            if op_types.issuperset(verdict.ops)
        ]

    def lookups(self, policy: str, dtype: torch.dtype) -> list[str]:
        """The form that each replaced lookup took, and its volume's memory."""
        replaced = {label for label, _ in self.replacements()}
        return [
            f"{count} x {choice.describe(policy, dtype)}"
            for choice, count in self.volumes.items()
            if choice.label in replaced
        ]

    def kept(self, but: Container[str] = ()) -> list[str]:
        return [
            f"{label}: {verdict.reason}"
            for label, verdict in self.calls
            if not verdict.replace and label not in but
        ]
