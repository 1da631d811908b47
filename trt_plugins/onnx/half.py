"""Half precision for export, without a GPU and without rounding boxes or coordinates.

Layers with weights, and our ops, compute in the half type. Everything else follows PyTorch's type
promotion, so whatever meets a float32 input, buffer or grid is float32 again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trt_plugins import native

_LAYERS = (
    nn.modules.conv._ConvNd,
    nn.modules.batchnorm._NormBase,
    nn.Linear,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.PReLU,
)
_IN_HALF = {
    getattr(functional, name)
    for name in ["linear", "prelu", "batch_norm", "group_norm", "instance_norm", "layer_norm"]
    + [f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)]
}
# These refuse mixed types rather than promote them.
_STRICT = {
    "__matmul__", "addmm", "baddbmm", "bmm", "einsum", "grid_sample", "lerp", "matmul", "mm",
    "multi_head_attention_forward", "roi_align", "scaled_dot_product_attention",
}  # fmt: skip
# The ops that gain from half precision. Pooling only selects, and follows its input.
_COMPUTING = ("carafe", "correlation", "corr_lookup", "deconv", "conv_nd", "roi_max_pool")


def cast_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Gives each layer new tables of half-precision tensors. The old tensors are not touched."""
    for layer in model.modules():
        if isinstance(layer, _LAYERS):
            layer._parameters = {
                name: value if value is None else nn.Parameter(value.detach().to(dtype))
                for name, value in layer._parameters.items()
            }
            layer._buffers = cast(dict(layer._buffers), dtype)


def cast(tree: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(
        Tensor, lambda x: x.to(dtype) if x.is_floating_point() and x.dtype != dtype else x, tree
    )


class HalfPrecision(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").split(".")[0]
        if getattr(func, "namespace", None) == native.DOMAIN:
            dtype = self.dtype if name in _COMPUTING else args[0].dtype
            ports = [argument.name for argument in func._schema.arguments]  # type: ignore[attr-defined]
            return func(
                *(
                    value if port in ("boxes", "coords") else cast(value, dtype)
                    for port, value in zip(ports, args, strict=True)
                )
            )
        if func in _IN_HALF:
            args, kwargs = cast((args, kwargs), self.dtype)
        elif name in _STRICT:
            if any(
                getattr(x, "dtype", None) == torch.float32
                for x in pytree.tree_leaves((args, kwargs))
            ):
                args, kwargs = cast((args, kwargs), torch.float32)
        else:
            # A float32 model asks for the half type only to follow a feature map's, as it does for
            # its grids and anchors. Those get the float32 that they were written for.
            followed = {"type_as": 1, "to": 1, "new_tensor": 0}.get(name, -1)
            args = [
                cast(x, torch.float32)
                if at == followed
                else torch.float32
                if x is self.dtype
                else x
                for at, x in enumerate(args)
            ]
            kwargs = {
                key: torch.float32 if value is self.dtype else value
                for key, value in kwargs.items()
            }
        return func(*args, **kwargs)
