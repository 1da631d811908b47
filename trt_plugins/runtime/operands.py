"""A call's inputs and outputs, as NumPy arrays or PyTorch's CUDA tensors."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trt_plugins.errors import PluginError, first_line
from trt_plugins.onnx import graphs
from trt_plugins.runtime.engine import native_array

Shape = tuple[int, ...]
# The runtime's kernels count on what its own allocator gives.
_ALIGNMENT = 256
_BFLOAT16 = ir.DataType.BFLOAT16.numpy()


@dataclass(frozen=True)
class Operand:
    """Dense, row-major memory."""

    #: The array or tensor, which keeps the memory alive.
    owner: Any
    address: int
    shape: Shape
    nbytes: int
    on_gpu: bool


#: Makes room for an output.
Allocate = Callable[[Shape, np.dtype], Operand]


@functools.lru_cache(maxsize=64)
def _type_name(dtype: Any) -> str:
    """The same for NumPy's and PyTorch's types. NumPy is slow to spell one."""
    return str(dtype).removeprefix("torch.")


def is_cuda(x: Any) -> bool:
    return bool(getattr(x, "is_cuda", False))


def to_array(x: Any) -> np.ndarray:
    """Of anything that NumPy takes, or of a PyTorch tensor on any device."""
    if not hasattr(x, "detach"):
        return native_array(x)
    torch = sys.modules["torch"]
    if x.dtype == torch.bfloat16:
        return to_array(x.detach().resolve_neg().view(torch.int16)).view(_BFLOAT16)
    return native_array(x.numpy(force=True))


def checked(value: ir.Value, given: Any) -> Any:
    """`given` as an array or a CUDA tensor. Raises a PluginError unless it fits the input `value`."""
    if not isinstance(value.type, ir.TensorType):
        return given
    try:
        x = given if is_cuda(given) else to_array(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PluginError(
            f"input '{value.name}' is neither an array nor a PyTorch tensor: {first_line(error)}"
        ) from None
    found, wanted = _type_name(x.dtype), _type_name(value.type.dtype.numpy())
    if found != wanted and value.type.dtype != ir.DataType.STRING:
        raise PluginError(f"input '{value.name}' is {found}, expected {wanted}")
    graphs.check_shape(value, tuple(x.shape))
    return x


def operand(x: Any) -> Operand:
    """Of what `checked` gave. A tensor is copied only if it is strided or not aligned."""
    if not is_cuda(x):
        return Operand(x, x.ctypes.data, x.shape, x.nbytes, on_gpu=False)
    if x.is_neg() or not x.is_contiguous() or x.data_ptr() % _ALIGNMENT:
        x = x.detach().clone(memory_format=sys.modules["torch"].contiguous_format)
    return Operand(x, x.data_ptr(), tuple(x.shape), x.nbytes, on_gpu=True)


def new_array(shape: Shape, dtype: np.dtype) -> Operand:
    return operand(np.empty(shape, dtype))


def new_tensor(device: Any, shape: Shape, dtype: np.dtype) -> Operand:
    torch = sys.modules["torch"]
    return operand(torch.empty(shape, dtype=getattr(torch, _type_name(dtype)), device=device))
