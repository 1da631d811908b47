"""Gives a captured lookup its form. Rules make the one that stores nothing, and a policy may swap it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trt_plugins import ops
from trt_plugins.capture.arguments import untraced
from trt_plugins.capture.rules import Rule
from trt_plugins.compat import raft
from trt_plugins.lookup_policy import SMALL_VOLUME
from trt_plugins.ops._volume_lookup import all_pairs

OnDemand = raft.CorrBlock | raft.CorrBlock1D


class Stored:
    """Gives what `block` gives, from volumes that it builds once."""

    def __init__(self, block: OnDemand) -> None:
        self.along_x, self.radius = isinstance(block, raft.CorrBlock1D), block.radius
        self.volumes = all_pairs(block.fmap1, block.pyramid, self.along_x)

    def __call__(self, coords: Tensor) -> Tensor:
        if self.along_x:
            return ops.volume_lookup(self.volumes, coords[:, :1], (0, self.radius))
        return ops.volume_lookup(self.volumes, coords, self.radius)


def storing(rule: Rule) -> Rule:
    """The rule as it is when the volume is stored, so that trials compare that form."""
    return dataclasses.replace(rule, replacement=lambda *given: Stored(rule.replacement(*given)))


def has_two_forms(ours: Any) -> bool:
    return type(ours) is raft.CorrBlock or type(ours) is raft.CorrBlock1D


def _volume_size(block: OnDemand) -> Any:
    """In values. It is symbolic where the maps' sizes are."""
    along_x = isinstance(block, raft.CorrBlock1D)
    batch, _, height, width = block.fmap1.shape
    per_pixel = 0
    for level in block.pyramid:
        per_pixel += level.shape[3] if along_x else level.shape[2] * level.shape[3]
    return batch * height * width * per_pixel


def _untraced_size(block: OnDemand) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return _volume_size(block)
    with untraced():
        return _volume_size(block)


def stores(block: OnDemand, policy: str, hides_free_sizes: bool) -> bool:
    """With `hides_free_sizes`, sizes that look fixed may be free, as under TorchScript's tracer."""
    if policy != "auto":
        return policy == "volume"
    return not hides_free_sizes and statically_known_true(_untraced_size(block) <= SMALL_VOLUME)


@dataclass(frozen=True)
class Choice:
    """What a report says of one volume."""

    label: str
    is_stored: bool
    #: The volume's values on the example, and at the largest sizes. None if those have no bound.
    example: int
    most: int | None

    @staticmethod
    def of(label: str, block: OnDemand, is_stored: bool, hides_free_sizes: bool) -> "Choice":
        size = _untraced_size(block)
        if not isinstance(size, torch.SymInt):
            return Choice(label, is_stored, size, None if hides_free_sizes else size)
        node: Any = size.node
        bound = node.shape_env.bound_sympy(node.expr).upper
        return Choice(label, is_stored, node.hint, int(bound) if bound < 2**62 else None)

    def describe(self, policy: str, dtype: torch.dtype) -> str:
        def memory(values: int) -> str:
            megabytes = values * dtype.itemsize / 1e6
            return f"{megabytes / 1000:.1f} GB" if megabytes >= 999.5 else f"{megabytes:.3g} MB"

        size = f"{memory(self.example)} in {str(dtype).removeprefix('torch.')}"
        if self.most is None:
            size += " on the example, and its sizes have no bound"
        elif self.most != self.example:
            size += f" on the example, and at most {memory(self.most)}"
        if self.is_stored:
            return f'{self.label} stores its volume, which takes {size} (lookup="{policy}")'
        return f'{self.label} runs on demand. Its volume would take {size} (lookup="{policy}")'
