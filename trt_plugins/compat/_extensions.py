"""The small extensions that RAFT, RAFT-Stereo and CornerNet compile for themselves, on our ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trt_plugins import ops


def _gradient(function: Callable[[Tensor], list[Tensor]], x: Tensor, grad: Tensor) -> list[Tensor]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return list(torch.autograd.grad(function(x), x, grad))


def corner_pool(mode: str) -> dict[str, Any]:
    """The functions of CornerNet's `top_pool`, or of one of its three siblings."""

    def forward(x: Tensor) -> list[Tensor]:
        return [ops.corner_pool(x, mode)]

    return {"forward": forward, "backward": functools.partial(_gradient, forward)}


def _sample_rows(volume: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """`volume` is `[N, H, W, W2]`."""
    return [ops.volume_lookup([volume.unsqueeze(3)], coords[:, :1], (0, radius))]


def _sample_rows_backward(
    volume: Tensor, coords: Tensor, grad: Tensor, radius: int
) -> list[Tensor]:
    return _gradient(lambda x: _sample_rows(x, coords, radius), volume, grad)


def _sum_around(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """Maps are `[N, H, W, C]` and `coords` is `[N, 1, H, W, 2]`. Gives unscaled sums."""
    fmap1, fmap2, places = (x.permute(0, 3, 1, 2) for x in (fmap1, fmap2, coords.squeeze(1)))
    return [ops.corr_lookup(fmap1, [fmap2], places, radius)[:, None] * fmap1.shape[1] ** 0.5]


#: RAFT-Stereo's.
CORR_SAMPLER = {"forward": _sample_rows, "backward": _sample_rows_backward}
#: RAFT's.
ALT_CUDA_CORR = {"forward": _sum_around}
