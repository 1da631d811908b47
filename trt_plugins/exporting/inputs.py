"""Inputs for the check: the example, fresh values like it, and those at a second size."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trt_plugins.exporting.subject import Call
from trt_plugins.onnx import graphs

# For each of the file's inputs, its position among a call's leaves.
Pairing = tuple[int, ...]
# From an axis, counted from the end unless it is the first, and its size, to another size.
Resize = Callable[[int, int], int]
_MOST_PAIRINGS = 16
# Past this size the second size is a smaller one, since a model's memory may grow with its square.
_LARGE = 256


def _fits(value: ir.Value, leaf: Any) -> bool:
    if isinstance(leaf, int | float):
        return not value.shape
    if not isinstance(leaf, Tensor) or value.dtype is None:
        return False
    sizes = graphs.sizes_of(value)
    return (
        value.dtype.is_floating_point() == leaf.is_floating_point()
        and len(sizes) == leaf.dim()
        and all(size in (None, given) for size, given in zip(sizes, leaf.shape, strict=True))
    )


def pairings(inputs: Sequence[ir.Value], call: Call) -> list[Pairing]:
    """An exporter keeps the order, but may drop unused inputs. That can leave several readings."""
    leaves = call.leaves()

    def extend(chosen: Pairing) -> Iterator[Pairing]:
        if len(chosen) == len(inputs):
            yield chosen
            return
        last = len(leaves) - (len(inputs) - len(chosen))
        for at in range(chosen[-1] + 1 if chosen else 0, last + 1):
            if _fits(inputs[len(chosen)], leaves[at]):
                yield from extend((*chosen, at))

    return list(itertools.islice(extend(()), _MOST_PAIRINGS))


def to_numpy(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, Tensor):
        return np.asarray(leaf)
    leaf = torch.view_as_real(leaf) if leaf.is_complex() else leaf
    return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)


def feed_for(inputs: Sequence[ir.Value], pairing: Pairing, call: Call) -> dict[str, np.ndarray]:
    leaves = call.leaves()
    return {
        graphs.name_of(value): to_numpy(leaves[at]).astype(value.dtype.numpy())  # type: ignore[union-attr]
        for value, at in zip(inputs, pairing, strict=True)
    }


def _fresh_values(x: Tensor, generator: torch.Generator) -> Tensor:
    """Other values that a model which takes x is likely to take too."""
    noise = torch.rand(x.shape, generator=generator, device="cpu").to(x.device)
    is_table = x.dim() < 2 or (x.dim() < 4 and x.shape[-1] <= 5)
    if x.numel() == 0 or x.is_complex():
        return x
    if x.dtype == torch.uint8 and not is_table:
        return (256 * noise).to(x.dtype)
    if not x.is_floating_point():
        # Sizes and indices have rules that are unknown here. Tokens and masks may be in any order.
        may_shuffle = x.dtype == torch.bool or (x.dim() == 2 and not is_table)
        return x.flatten()[noise.flatten().argsort()].view(x.shape) if may_shuffle else x
    low, high = x.nan_to_num(0, 0, 0).aminmax()
    if low == high:
        fresh = noise * (high if high != 0 else 1)
    elif is_table:
        # Boxes, points and camera matrices keep their zeros and stay on the image.
        fresh = x * (1 - 0.2 * noise)
    else:
        fresh = low + (high - low) * noise
        fresh = fresh.round() if torch.equal(x, x.round()) else fresh
    if x.dim() == 2 and x.shape[1] == 5:
        # A box's first field is the number of its image.
        fresh[:, 0] = x[:, 0]
    return fresh.to(x.dtype)


def fresh_like(call: Call) -> Call:
    """No two tensors get the same values, even if the example's were the same."""
    generator = torch.Generator().manual_seed(0)
    leaves = [_fresh_values(x, generator) if isinstance(x, Tensor) else x for x in call.leaves()]
    return call.with_leaves(leaves)


def _resizings(largest: int) -> list[Resize]:
    """Ratios keep sizes that are equal, or multiples of each other, that way. Best first."""

    def scaled(size: int, numerator: int, denominator: int) -> int:
        return size * numerator // denominator if size % denominator == 0 else size + 1

    last, other = ((1, 2), (3, 4)) if largest > _LARGE else ((2, 1), (3, 2))
    return [
        lambda axis, size: (
            size + 1 if axis == 0 else scaled(size, *(last if axis == -1 else other))
        ),
        lambda axis, size: 2 * size if axis == 0 else scaled(size, *last),
        lambda axis, size: size if axis == 0 else scaled(size, *last),
        lambda axis, size: 2 * size if axis == 0 else size,
    ]


def declared_ranges(options: Mapping[str, Any]) -> dict[str, tuple[int, Any]]:
    """The least and greatest size of each named `torch.export.Dim`."""
    dims = pytree.tree_leaves(options.get("dynamic_shapes"))
    return {dim.__name__: (dim.min, dim.max) for dim in dims if isinstance(dim, torch.export.Dim)}


def _tiled(x: Tensor, axis: int, size: int) -> Tensor:
    if x.shape[axis] == 0:
        return x.new_zeros([size if at == axis else old for at, old in enumerate(x.shape)])
    return x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])


def at_other_sizes(
    inputs: Sequence[ir.Value], pairing: Pairing, call: Call, ranges: Mapping[str, tuple[int, Any]]
) -> Iterator[Call]:
    """Fresh calls whose dynamic axes have other sizes, until the caller finds one that the model takes."""
    example = call.leaves()
    free = [
        (at, axis, getattr(size, "value", None) or f"{at}.{axis}")
        for value, at in zip(inputs, pairing, strict=True)
        for axis, size in enumerate(value.shape or ())
        if not isinstance(size, int)
    ]
    for resize in _resizings(max((example[at].shape[axis] for at, axis, _ in free), default=0)):
        leaves, sizes = list(example), dict[str, int]()
        for at, axis, name in free:
            old, (least, most) = example[at].shape[axis], ranges.get(name, (1, np.inf))
            wanted = resize(axis and axis - example[at].dim(), old)
            if not least <= wanted <= most:
                wanted = int(most if wanted > most > old else least)
            leaves[at] = _tiled(leaves[at], axis, sizes.setdefault(name, wanted))
        if any(leaves[at].shape != example[at].shape for at, _, _ in free):
            yield fresh_like(call.with_leaves(leaves))
