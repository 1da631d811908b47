from collections.abc import Sequence

import torch
from torch import Tensor

from trt_plugins.errors import PluginError
from trt_plugins.ops._arguments import Ints, begin_and_end, per_axis, stride_or_kernel
from trt_plugins.ops._operator import Operator, Saved
from trt_plugins.ops._pool import is_unbatched


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    """As in PyTorch, every value gets its target's gradient, also one that lost a collision."""
    indices = saved.inputs[1]
    first = 0 if saved.attributes["index_scope"] == "tensor" else 2
    targets = grad.flatten(first)
    ignored = (indices < 0) | (indices >= targets.shape[-1])
    gathered = targets.gather(-1, indices.masked_fill(ignored, 0).flatten(first))
    return [gathered.view(indices.shape).masked_fill(ignored, 0)]


_OP = "UnpoolND"
_UNPOOL = Operator(_OP, _gradient)


def max_unpool(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
    *,
    like: Tensor | None = None,
    index_scope: str = "plane",
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Undoes `max_pool`: puts each value back where its maximum was, and zeros elsewhere.

    It is `torch.nn.functional.max_unpool2d` over 1 to 6 spatial axes, as SegNet's decoder uses it. Of
    several values with one target the last wins, and an index out of range is ignored.

    Args:
        input: `[N, C, spatial...]`. N may be left out if `kernel_size` has an entry per axis.
        indices: From `max_pool`: int64, with the shape of `input`.
        kernel_size: That of the pooling.
        stride: That of the pooling. By default, `kernel_size`.
        padding: That of the pooling.
        output_size: The result's spatial sizes, or its whole shape. It may be dynamic.
        like: In place of `output_size`, a tensor with those spatial sizes, such as the pooling's
            input. Its values are not read.
        index_scope: "plane" or "tensor", as given to `max_pool`.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `input`.

    Returns:
        `[N, C, spatial...]`, which has a gradient for `input`. Without `output_size` or `like`, an axis
        of size L becomes `(L - 1) * stride + kernel_size`, less its padding.
    """
    if is_unbatched(input, kernel_size):
        arguments = input[None], indices[None], kernel_size, stride, padding, output_size
        return max_unpool(
            *arguments,
            like=None if like is None else like[None],
            index_scope=index_scope,
            memory_format=memory_format,
        ).squeeze(0)
    axes = max(input.dim() - 2, 1)
    if output_size is not None:
        if like is not None or not axes <= len(output_size) <= axes + 2:
            raise PluginError(
                f"{_OP}: output_size has {len(output_size)} entries, expected {axes} or {axes + 2} and no `like`"
            )
        # Both exporters keep a size dynamic only as the shape of a tensor.
        like = input.new_zeros((1, 1, *output_size[-axes:]))
    return _UNPOOL(
        input,
        indices,
        None if like is None else like.detach().to(input.dtype),
        kernel_shape=per_axis(_OP, "kernel_size", kernel_size, axes),
        strides=per_axis(_OP, "stride", stride_or_kernel(stride, kernel_size), axes),
        pads=begin_and_end(_OP, padding, axes),
        index_scope=index_scope,
        memory_format=memory_format,
    )
