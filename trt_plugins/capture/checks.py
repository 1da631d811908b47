"""Holds a replacement to its original. A name proves nothing."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_plugins.errors import first_line

# Shares of the original's largest value. In float32 there is room for a peer that used TF32.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FLOAT32_TOLERANCE = 2e-3


@dataclass
class Verdict:
    replace: bool
    reason: str


def disagreement(original: Any, ours: Any) -> str | None:
    expected, actual = pytree.tree_leaves(original), pytree.tree_leaves(ours)
    if [getattr(x, "shape", None) for x in expected] != [x.shape for x in actual]:
        return "its result has another shape than ours"
    for wanted, got in zip(expected, actual, strict=True):
        # Some copies give NaN on a map one pixel high, where ours is defined.
        finite = wanted.isfinite()
        if not finite.any():
            continue
        error, largest = (
            (got[finite].double() - wanted[finite]).abs().max(),
            wanted[finite].abs().max(),
        )
        tolerance = max(_TOLERANCES.get(x.dtype, _FLOAT32_TOLERANCE) for x in (got, wanted))
        if not error <= tolerance * largest:
            return (
                f"it differs from ours by {float(error):.3g}, on values up to {float(largest):.3g}"
            )
    return None


class Scrambler:
    """Random inputs and large weights, since fresh masks are nearly uniform and hide a wrong tap order."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def like(self, x: Any, spread: float = 1) -> Any:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return x
        return (spread * torch.randn(x.shape, generator=self._generator)).to(x)

    def arguments(self, arguments: Sequence[Any], coordinates: Sequence[int] = ()) -> list[Any]:
        """Positions on a map move off the whole numbers. Boxes stay as they are."""
        return [
            self.like(x) if at not in coordinates else x + self.like(x) if x.dim() == 4 else x
            for at, x in enumerate(arguments)
        ]

    def block(self, block: Any) -> Any:
        if not isinstance(block, nn.Module) or next(block.parameters(), None) is None:
            return copy.copy(block)
        block = copy.deepcopy(block)
        for parameter in block.parameters():
            if parameter.dim() > 1:
                parameter.data = self.like(parameter, 1.5 / math.sqrt(parameter[0].numel()))
        return block


def judge(trials: Sequence[tuple[Callable[[], Any], Callable[[], Any]]]) -> Verdict:
    """Each trial is a run of the original and a run of ours."""
    failure, compared = "", False
    for original, ours in trials:
        try:
            actual = ours()
        except Exception as error:
            return Verdict(False, f"our op cannot take this call ({first_line(error)})")
        try:
            expected = original()
        except Exception as error:
            failure = failure or first_line(error)
            continue
        if reason := disagreement(expected, actual):
            return Verdict(False, reason)
        compared = True
    return Verdict(
        True,
        "checked against the original"
        if compared
        else f"unchecked, since the original cannot run here ({failure})",
    )
