import torch
from torch import Tensor

from trt_plugins.ops._operator import Operator, Saved


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    return [_OF_X(*saved.inputs, grad, **saved.attributes)]


def _second_gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    """The first gradient sends each value to its maximum's place. This fetches it from there."""
    x, mode = saved.inputs[0].detach(), saved.attributes["mode"]
    axis = 2 if mode in ("top", "bottom") else 3
    flipped = [axis] if mode in ("top", "left") else []
    places = x.flip(flipped).cummax(axis).indices
    return [None, grad.flip(flipped).gather(axis, places).flip(flipped)]


_POOL = Operator("CornerPool", _gradient)
_OF_X = Operator("CornerPoolGradient", _second_gradient)


def corner_pool(
    x: Tensor, mode: str, *, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """CornerNet's pooling: a running maximum that travels towards one edge of the map.

    A box's corner usually lies outside its object. This brings the object's features to it.

    Args:
        x: `[N, C, H, W]`.
        mode: The edge: "top", "bottom", "left" or "right". With "top", each pixel becomes the
            maximum of itself and all that lie below it.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `x`.

    Returns:
        `[N, C, H, W]`, which has a gradient for `x`.
    """
    return _POOL(x, mode=mode, memory_format=memory_format)
