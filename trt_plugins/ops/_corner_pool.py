from torch import Tensor

from trt_plugins.ops._operator import Operator, Saved


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    return [_OF_X(*saved.inputs, grad, **saved.attributes)]


_POOL = Operator("CornerPool", _gradient)
_OF_X = Operator("CornerPoolGradient")


def corner_pool(x: Tensor, mode: str) -> Tensor:
    """A running maximum that travels towards the "top", "bottom", "left" or "right" edge."""
    return _POOL(x, mode=mode)
