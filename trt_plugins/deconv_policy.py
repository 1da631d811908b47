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
    policy: str,
    groups: int,
    weight_shape: Sequence[Any],
    strides: int | Sequence[int],
    *,
    is_refused: bool = False,
    is_quantised: bool = False,
) -> str | None:
    """Decides for one transposed convolution.

    "auto" takes depthwise upsampling, where on Hopper our kernels were measured to be faster than
    cuDNN in its better layout, or within 2 µs of it on a tiny channels-last map. At stride 1, or
    with a kernel below the stride, cuDNN is as fast or faster.

    Args:
        policy: One of POLICIES.
        groups: The layer's group count.
        weight_shape: `[input channels, output channels per group, kernel...]`, as far as known.
        strides: One for all axes, or one for each.
        is_refused: Whether a runtime's own layer refuses these settings or this type.
        is_quantised: Whether Q/DQ nodes lie beside it.

    Returns:
        None if our op takes it, and otherwise the reason to leave it.
    """
    if policy != "auto":
        return None if policy == "always" else 'deconv is "never"'
    if is_quantised:
        return "it is beside Q/DQ nodes, which the runtimes fuse with it"
    if is_refused:
        return None
    if groups == 1 or tuple(weight_shape[:2]) != (groups, 1):
        return "the runtimes fuse and quantise their own dense layers"
    kernel = weight_shape[2:]
    steps = list(strides) if isinstance(strides, Sequence) else [strides]
    if all(step == 1 for step in steps):
        return "at stride 1, the runtimes' own depthwise layers are as fast"
    for size, step in zip(kernel, steps * len(kernel), strict=False):
        if isinstance(size, int) and size < step:
            return "with a kernel below the stride, the runtimes' own depthwise layers are as fast"
    return None
