"""PyTorch's and torchvision's own functions that are our ops. These are known by identity."""

import dis
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trt_plugins import deconv_policy, ops
from trt_plugins.capture.reach import local_names
from trt_plugins.capture.stand_ins import checkpoint_region
from trt_plugins.capture.trials import Verdict
from trt_plugins.errors import PluginError, first_line
from trt_plugins.ops._arguments import per_axis
from trt_plugins.ops._layouts import preferring
from trt_plugins.ops._operator import is_transformed

_FEATURE_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_AXES = (1, 2, 3)
MAX_POOLS = {getattr(functional, f"max_pool{axes}d_with_indices"): axes for axes in _AXES}
# `torch.compile` shows these instead, which give indices only if asked.
_PLAIN_MAX_POOLS = {getattr(functional, f"max_pool{axes}d"): axes for axes in _AXES}
MAX_UNPOOLS = {getattr(functional, f"max_unpool{axes}d"): axes for axes in _AXES}
DECONVOLUTIONS = {getattr(functional, f"conv_transpose{axes}d"): axes for axes in _AXES}
CUMMAX = (torch.cummax, Tensor.cummax)
#: Code that spells none of these names calls none of the functions.
NAMES = {"cummax", "roi_pool", "return_indices"} | {
    function.__name__ for function in [*MAX_POOLS, *MAX_UNPOOLS]
}
DECONVOLUTION_NAMES = {function.__name__ for function in DECONVOLUTIONS}


def _max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = True,
) -> Any:
    # One entry per axis is how our ops tell an input that has no batch axis.
    kernel = per_axis("PoolND", "kernel_size", kernel_size, axes)
    return ops.max_pool(input, kernel, stride, padding, dilation, ceil_mode, True)


def _max_unpool(
    axes: int, input: Tensor, indices: Tensor, kernel_size: Any, *rest: Any, **named: Any
) -> Tensor:
    kernel = per_axis("UnpoolND", "kernel_size", kernel_size, axes)
    return ops.max_unpool(input, indices, kernel, *rest, **named)


def _deconvolve(input: Tensor, weight: Tensor, *rest: Any, **named: Any) -> Tensor:
    return ops.conv_transpose(input, weight, *rest, **named)


def argument(
    args: Sequence[Any], kwargs: dict[str, Any], at: int, name: str, default: Any = None
) -> Any:
    return args[at] if at < len(args) else kwargs.get(name, default)


@functools.lru_cache(maxsize=1024)
def _drops_second_result(code: types.CodeType, offset: int) -> bool:
    """Whether the call at `offset` is followed by `[0]`, `.values`, or `a, unused = `."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    after = [step for step in steps if step.offset > offset and step.opname != "CALL"][:3]
    if after[0].opname == "UNPACK_SEQUENCE":
        stores = after[1:2] if isinstance(after[1].argval, tuple) else after[1:3]
        second = stores[-1].argval[-1] if len(stores) == 1 else stores[-1].argval
        is_local = all(step.opname.startswith("STORE_FAST") for step in stores)
        return (
            is_local and isinstance(second, str) and second not in local_names(steps, "LOAD_FAST")
        )
    if after[0].opname == "LOAD_ATTR":
        return after[0].argval == "values"
    return after[0].argval == 0 and (after[1].opname == "BINARY_SUBSCR" or after[1].argrepr == "[]")


def _caller_drops_second_result() -> bool:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(("torch.", "trt_plugins.")):
        frame = frame.f_back
    return _drops_second_result(frame.f_code, frame.f_lasti)


class Functions(TorchFunctionMode):
    """Gives each call to the op of ours that does the same, and notes that in the capture's ledger.

    `deconv` is the policy for transposed convolutions.
    """

    def __init__(self, capture: Any, deconv: str) -> None:
        super().__init__()
        self.capture, self.deconv = capture, deconv
        self.region = checkpoint_region()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self.take(func, args, kwargs or {})

    def take(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        equivalent = self._equivalent(func, args, kwargs)
        if equivalent is None or not self._applies(argument(args, kwargs, 0, "input")):
            return func(*args, **kwargs)
        return self._call(*equivalent, func, args, kwargs)

    def _call(
        self,
        op: str,
        ours: Callable[..., Any],
        original: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """A call of one of PyTorch's own functions, which `ours` computes too."""
        if torch.compiler.is_dynamo_compiling():
            return preferring(self.capture.memory_format, ours, *args, **kwargs)
        if not self._is_traced():
            self.capture.prechecks.run(op, original, args, kwargs)
        name = getattr(original, "_qualified_op_name", f"torch::{original.__name__}")
        try:
            result = preferring(self.capture.memory_format, ours, *args, **kwargs)
        except PluginError as error:
            result = original(*args, **kwargs)
            verdict = Verdict(False, f"our op cannot take this call ({first_line(error)})")
        else:
            verdict = Verdict(True, "known by identity", (op,))
        self.capture.ledger.add(name.replace("::", "."), verdict)
        return result

    def _applies(self, x: Tensor) -> bool:
        if x.dtype not in _FEATURE_TYPES or x.device.type not in ("cpu", "cuda"):
            return False
        return torch.compiler.is_compiling() or (
            self.region is checkpoint_region() and not is_transformed()
        )

    def _equivalent(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[str, Callable[..., Any]] | None:
        if func in MAX_POOLS:
            return "PoolND", functools.partial(_max_pool, MAX_POOLS[func])
        if func in _PLAIN_MAX_POOLS and argument(args, kwargs, 6, "return_indices"):
            return "PoolND", functools.partial(_max_pool, _PLAIN_MAX_POOLS[func])
        if func in MAX_UNPOOLS:
            return "UnpoolND", functools.partial(_max_unpool, MAX_UNPOOLS[func])
        if func in DECONVOLUTIONS:
            weight = argument(args, kwargs, 1, "weight")
            groups = argument(args, kwargs, 6, "groups", 1)
            strides = argument(args, kwargs, 3, "stride", 1)
            is_kept = self.deconv == "never" or deconv_policy.why_kept(
                self.deconv, groups, tuple(weight.shape), strides
            )
            return None if is_kept else ("Deconv", _deconvolve)
        if func in CUMMAX:
            x, axis = argument(args, kwargs, 0, "input"), argument(args, kwargs, 1, "dim")
            fits = x.dim() == 4 and axis in (2, 3, -2, -1) and "out" not in kwargs
            return ("CornerPool", self._cummax) if fits and self._first_result_is_enough() else None
        if getattr(func, "_qualified_op_name", "") == "torchvision::roi_pool":
            fits = len(args) == 5 and args[1].dtype == torch.float32
            ours = functools.partial(self._roi_pool, func)
            return ("RoiMaxPool", ours) if fits and self._first_result_is_enough() else None
        return None

    # `cummax` and `roi_pool` also give indices, which ours do not. A traced graph gets the original's,
    # and drops them if they go unused. Otherwise ours run only where the caller discards them.
    def _is_traced(self) -> bool:
        return torch.compiler.is_compiling() or torch.jit.is_tracing()

    def _first_result_is_enough(self) -> bool:
        return self._is_traced() or _caller_drops_second_result()

    def _cummax(self, input: Tensor, dim: int) -> Any:
        indices: Any = input.cummax(dim).indices if self._is_traced() else None
        return torch.return_types.cummax((self.running_maximum(input, dim % 4), indices))

    def running_maximum(self, x: Tensor, axis: int) -> Tensor:
        return ops.corner_pool(x, "bottom" if axis == 2 else "right")

    def _roi_pool(self, original: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
        x, rois, scale, height, width = args
        indices = original(*args)[1] if self._is_traced() else None
        return ops.roi_pool(x, rois, (height, width), scale), indices
