"""PyTorch's and torchvision's own functions that are our ops. These are known by identity."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trt_plugins import ops

_CORNERS = {(2, False): "bottom", (2, True): "top", (3, False): "right", (3, True): "left"}
_FEATURE_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_AXES = (1, 2, 3)
# Runs a function's original or ours, and says which: (label, original, ours) -> result.
Choose = Callable[[str, Callable[[], Any], Callable[[], Any]], Any]


class _OnDemand(Tensor):
    """A tensor that is computed only if something uses it, as cummax's indices seldom are."""

    compute: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: Tensor, compute: Callable[[], Tensor]) -> Any:
        result = Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=torch.int64, device=like.device
        )
        result.compute = compute
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = torch.utils._pytree.tree_map_only(
            cls, lambda x: x.compute(), (args, kwargs or {})
        )
        return func(*args, **kwargs)


def _max_pool(axes: int) -> Callable[..., Any]:
    def ours(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = True,
    ) -> Any:
        return ops.max_pool(
            input, _kernel(kernel_size, axes), stride, padding, dilation, ceil_mode, True
        )

    return ours


def _max_unpool(axes: int) -> Callable[..., Tensor]:
    return lambda input, indices, kernel_size, *rest, **named: ops.max_unpool(
        input, indices, _kernel(kernel_size, axes), *rest, **named
    )


def _kernel(size: Any, axes: int) -> Any:
    """With one entry per axis, which is how our ops tell an input that has no batch axis."""
    sizes = list(size) if isinstance(size, Sequence) else [size]
    return sizes * axes if len(sizes) == 1 else sizes


def _roi_pool(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int
) -> tuple[Tensor, None]:
    return ops.roi_pool(x, rois, (height, width), scale), None


_EQUIVALENTS = {
    getattr(functional, f"max_pool{axes}d_with_indices"): _max_pool(axes) for axes in _AXES
}
_EQUIVALENTS |= {getattr(functional, f"max_unpool{axes}d"): _max_unpool(axes) for axes in _AXES}
_DECONVOLUTIONS = {getattr(functional, f"conv_transpose{axes}d") for axes in _AXES}


class Functions(TorchFunctionMode):
    """`deconv` is `accelerate`'s policy. An export passes None, and rewrites those nodes in the file."""

    def __init__(self, choose: Choose, deconv: str | None, exporting: bool) -> None:
        super().__init__()
        self._choose, self._deconv, self._exporting = choose, deconv, exporting
        # The last flip: its result, its input, its axis, and both tensors' versions at the time.
        self._flip: tuple[Tensor, Tensor, int, tuple[int, int]] | None = None
        self._pooled: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        if func in (torch.flip, Tensor.flip):
            return self._flipped(
                lambda: func(*args, **kwargs), args[0], [*args[1:], *kwargs.values()]
            )
        ours = self._equivalent(func, args, kwargs)
        if ours is None or args[0].dtype not in _FEATURE_TYPES:
            return func(*args, **kwargs)
        label = getattr(func, "_qualified_op_name", f"torch::{func.__name__}").replace("::", ".")
        return self._choose(label, lambda: func(*args, **kwargs), lambda: ours(*args, **kwargs))

    def _equivalent(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Callable[..., Any] | None:
        if func in (torch.cummax, Tensor.cummax):
            axis = [*args[1:], kwargs.get("dim")][0]
            return (
                self._corner_pool
                if args[0].dim() == 4 and axis in (2, 3, -2, -1) and "out" not in kwargs
                else None
            )
        if func in _DECONVOLUTIONS and self._deconv in ("auto", "always") and len(args) > 1:
            groups = args[6] if len(args) > 6 else kwargs.get("groups", 1)
            depthwise = groups > 1 and tuple(args[1].shape[:2]) == (groups, 1)
            return ops.conv_transpose if depthwise or self._deconv == "always" else None
        return (
            _roi_pool
            if getattr(func, "_qualified_op_name", "") == "torchvision::roi_pool"
            else _EQUIVALENTS.get(func)
        )

    def _source_of(self, x: Tensor, axis: int) -> Tensor | None:
        """The tensor that x is the flip of, if neither has been written to since."""
        if self._flip is None or self._flip[0] is not x or self._flip[2] != axis:
            return None
        source = self._flip[1]
        return source if self._flip[3] == (x._version, source._version) else None

    def _flipped(self, flip: Callable[[], Tensor], x: Tensor, dims: list[Any]) -> Tensor:
        dims = list(dims[0]) if dims and isinstance(dims[0], Sequence) else dims
        if x.dim() != 4 or len(dims) != 1 or torch.is_inference_mode_enabled() or x.is_inference():
            return flip()
        axis = dims[0] % 4
        if (source := self._source_of(x, axis)) is not None and source is self._pooled:
            self._flip = None
            return source
        result = flip()
        self._flip = result, x, axis, (result._version, x._version)
        return result

    def _corner_pool(self, x: Tensor, dim: int) -> Any:
        """flip, cummax, flip becomes one reversed scan. An export drops the flips that go unused."""
        axis = dim % 4
        source = self._source_of(x, axis)
        values = ops.corner_pool(
            x if source is None else source, _CORNERS[axis, source is not None]
        )
        if source is not None:
            pooled = self._pooled = values
            values = self._flipped(lambda: pooled.flip(axis), pooled, [axis])
        indices = (
            x.cummax(axis).indices
            if self._exporting
            else _OnDemand(x, lambda: x.cummax(axis).indices)
        )
        return torch.return_types.cummax((values, indices))
