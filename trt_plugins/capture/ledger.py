"""What became of each call that a capture saw."""

import collections
import warnings
from collections.abc import Container

from trt_plugins.capture.trials import Verdict


class Ledger:
    def __init__(self, warns: bool) -> None:
        """With `warns`, each block that is kept or unchecked draws one warning."""
        self._warns = warns
        self.calls: collections.Counter[tuple[str, Verdict]] = collections.Counter()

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

    def kept(self, but: Container[str] = ()) -> list[str]:
        return [
            f"{label}: {verdict.reason}"
            for label, verdict in self.calls
            if not verdict.replace and label not in but
        ]
