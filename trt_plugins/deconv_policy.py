"""Which transposed convolutions become our op. `convert`, `export` and `accelerate` all ask here."""

from collections.abc import Sequence
from typing import Any

from trt_plugins.errors import PluginError

POLICIES = ("auto", "always", "never")


def check(policy: str) -> None:
    """Raises a PluginError unless `policy` is one of POLICIES."""
    if policy not in POLICIES:
        raise PluginError(f"deconv is {policy!r}, expected one of {', '.join(POLICIES)}")


def why_kept(
    policy: str, groups: int, weight_shape: Sequence[Any], runs_elsewhere: bool = True
) -> str | None:
    """Decides for one transposed convolution.

    Args:
        policy: One of POLICIES.
        groups: The layer's group count.
        weight_shape: `[input channels, output channels per group, kernel...]`, as far as known.
        runs_elsewhere: False if the runtime's own layer refuses these settings.

    Returns:
        None if our op takes it, and otherwise the reason to leave it.
    """
    if policy == "never":
        return 'deconv is "never"'
    depthwise = groups > 1 and tuple(weight_shape[:2]) == (groups, 1)
    if policy == "always" or depthwise or not runs_elsewhere:
        return None
    return "the runtimes fuse and quantise their own dense layers"
