"""Our ops take some calls that PyTorch refuses, and a captured model must still raise on those."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_MOST_KINDS_OF_CALL = 256


class Prechecks:
    """Gives each new kind of call to PyTorch's own function first."""

    def __init__(self) -> None:
        self._accepted: frozenset[tuple[Any, ...]] = frozenset()

    def run(
        self, op: str, original: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        """Raises what `original` raises, unless it has accepted such shapes and settings before."""
        values = [*args, *kwargs.values()]
        kind = op, *(x.shape if isinstance(x, Tensor) else repr(x) for x in values)
        if kind in self._accepted or len(self._accepted) >= _MOST_KINDS_OF_CALL:
            return
        accepted, self._accepted = self._accepted, frozenset()
        with torch.no_grad(), torch._C.DisableTorchFunction():
            original(*args, **kwargs)
        # Whether indices fit an unpooling depends on the size of the map that was pooled.
        stale = {other for other in accepted if op == "PoolND" and other[0] == "UnpoolND"}
        self._accepted = accepted - stale | {kind}
