"""Gradients of sliding windows at any rank, from PyTorch's own for up to three axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MOST_TORCH_AXES = 3
Margins = list[tuple[int, int]]


def margins(
    attributes: Mapping[str, Any], kernel: Sequence[int], slid_over: Tensor, windows: Tensor
) -> Margins:
    """The padding per axis that makes `slid_over` hold exactly the `windows`. It may be negative."""
    result = []
    centered = attributes.get("centered") or [0] * len(kernel)
    for axis, size in enumerate(slid_over.shape[2:]):
        span = (kernel[axis] - 1) * attributes["dilations"][axis] + 1
        last_start = (windows.shape[2 + axis] - 1) * attributes["strides"][axis]
        begin = (
            (span - 1) // 2 - (size - 1 - last_start) // 2
            if centered[axis]
            else attributes["pads"][axis]
        )
        result.append((begin, last_start + span - size - begin))
    return result


def pad(x: Tensor, amounts: Margins, sign: int = 1) -> Tensor:
    """Grows first and crops after, so that a crop may reach into the other end's padding."""
    flat = [sign * amount for pair in reversed(amounts) for amount in pair]
    for part in ([max(amount, 0) for amount in flat], [min(amount, 0) for amount in flat]):
        x = functional.pad(x, part) if any(part) else x
    return x


def convolution_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    """Of x and of the weight, for a convolution without padding."""
    if len(strides) <= MOST_TORCH_AXES:
        zeros = [0] * len(strides)
        of_x, of_weight, _ = torch.ops.aten.convolution_backward(
            grad, x, weight, None, strides, zeros, dilations, False, zeros, groups, [*wanted, False]
        )
        return of_x if wanted[0] else None, of_weight if wanted[1] else None

    # The first spatial axis joins the batch, once for each of its taps.
    def fold(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2).flatten(0, 1)

    count, folded_grad = grad.shape[2], fold(grad)
    of_x = torch.zeros_like(x) if wanted[0] else None
    of_taps = []
    for tap in range(weight.shape[2]):
        first = tap * dilations[0]
        met = slice(first, first + (count - 1) * strides[0] + 1, strides[0])
        of_met, of_tap = convolution_gradients(
            folded_grad,
            fold(x[:, :, met]),
            weight[:, :, tap],
            strides[1:],
            dilations[1:],
            groups,
            wanted,
        )
        if of_x is not None and of_met is not None:
            of_x[:, :, met] += of_met.unflatten(0, (-1, count)).transpose(1, 2)
        if of_tap is not None:
            of_taps.append(of_tap)
    return of_x, torch.stack(of_taps, 2) if of_taps else None
