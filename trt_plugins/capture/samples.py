"""Random inputs for a trial, and a copy of the block that may be run freely."""

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trt_plugins.capture.arguments import Description
from trt_plugins.capture.watching import Watch

_BOX_COUNT = 24
# Boxes come in an image's pixels, so they must suit maps of up to this stride.
_LARGEST_STRIDE = 64


class Sampler:
    """Makes tensors for a first map of `batch` x channels x `height` x `width`.

    They are float32 unless `own_types`. Features are multiplied by `magnitude`.
    """

    def __init__(
        self, batch: int, height: int, width: int, magnitude: float = 1, own_types: bool = False
    ) -> None:
        self._batch, self._height, self._width = batch, height, width
        self._magnitude, self.own_types = magnitude, own_types
        self._generator = torch.Generator().manual_seed(batch + height + width)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _placed(self, values: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        return values.to(device, dtype if self.own_types else torch.float32)

    def like(self, x: Tensor) -> Tensor:
        """Signed values, large enough that a softmax of them is far from uniform."""
        return (2 * self._normal(*x.shape)).to(x.device, x.dtype)

    def weight_like(self, x: Tensor) -> Tensor:
        """Neither 0 nor 1, at which a fresh gain or bias would hide. Positive, as a variance is."""
        if not x.is_floating_point():
            return x.clone() if type(x) is Tensor else torch.zeros(x.shape, dtype=x.dtype)
        return self._placed(0.2 + 0.6 * self._uniform(*x.shape), x.dtype, x.device)

    def _shape(self, axes: Description) -> list[int]:
        free = [self._batch, 0, *[3] * (len(axes) - 4), self._height, self._width]
        free = [self._batch, 0, self._width] if len(axes) == 3 else free
        return [axis if isinstance(axis, int) else free[axis[0]] * axis[1] for axis in axes]

    def _boxes(self, columns: int) -> Tensor:
        corners = self._uniform(_BOX_COUNT, 2, 2).sort(1).values
        strides = _LARGEST_STRIDE ** self._uniform(_BOX_COUNT, 1, 1)
        corners = (corners * strides * torch.tensor([self._width, self._height])).flatten(1)
        images = (self._uniform(_BOX_COUNT, 1) * self._batch).floor()
        return torch.cat([images, corners], 1)[:, -columns:]

    def _coordinates(self, shape: list[int]) -> Tensor:
        """Anywhere on the map or a little outside it, x first, and off the whole numbers."""
        places = self._uniform(*shape)
        places[:, :1] *= self._width + 4
        places[:, 1:] *= self._height + 4
        return places - 2

    def argument(self, description: Description) -> Any:
        role, *details = description
        if role == "constant":
            return details[0]
        if role == "settings":
            return dict(details[0])
        if role in ("list", "tuple"):
            entries = [self.argument(entry) for entry in details[0]]
            return entries if role == "list" else tuple(entries)
        (dtype, device, requires_grad), shape = details
        if role == "boxes":
            values = self._boxes(shape)
        elif role == "coordinates":
            values = self._coordinates(self._shape(shape))
        else:
            values = self._magnitude * self._normal(*self._shape(shape))
        return self._placed(values, dtype, device).requires_grad_(requires_grad)


def copy_block(block: Any, sampler: Sampler) -> Any:
    """A copy with random weights and no hooks, that shares no state with the block."""

    def copied(value: Any) -> Any:
        if isinstance(value, nn.Parameter) and value.is_floating_point():
            return nn.Parameter(sampler.weight_like(value))
        if isinstance(value, Tensor):
            return sampler.weight_like(value)
        if isinstance(value, nn.Module):
            return copy_block(value, sampler)
        if type(value) in (dict, collections.OrderedDict):
            return type(value)((key, copied(entry)) for key, entry in value.items())
        if type(value) is list:
            return [copied(entry) for entry in value]
        return copy.copy(value) if type(value) is set else value

    twin = object.__new__(type(block))
    for name, value in vars(block).items():
        if isinstance(block, nn.Module) and "_hooks" in name:
            vars(twin)[name] = type(value)()
        # What `accelerate` and `compile` add is bound to the block itself.
        elif not type(value).__module__.startswith("trt_plugins.capture"):
            vars(twin)[name] = None if name == "_compiled_call_impl" else copied(value)
    return twin


class SharedLayers:
    """The layers of a block that our replacement calls too, such as CARAFE's mask encoder.

    What they do is no part of the comparison. Both sides get the same random results from them, so
    that a wrong order of taps cannot hide behind nearly uniform masks, and must give them the same
    inputs.
    """

    def __init__(self, block: Any, sampler: Sampler) -> None:
        self._sampler = sampler
        #: By a layer's name and the number of its call.
        self.results: dict[tuple[str, int], Any] = {}
        self.inputs: dict[tuple[str, int], Any] = {}
        self.names: set[str] = set()
        self._watch, self._is_ours = Watch(), False
        layers = list(block.named_modules())[1:] if isinstance(block, nn.Module) else []
        for name, layer in layers:
            layer.forward = self._forward(name, layer.forward)

    def begin_run(self, watch: Watch, is_ours: bool) -> None:
        self._watch, self._is_ours, self.inputs = watch, is_ours, {}

    def _random_result(self, x: Tensor) -> Tensor:
        return self._sampler.like(x).requires_grad_() if x.is_floating_point() else x

    def _forward(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def shared_forward(*args: Any, **kwargs: Any) -> Any:
            if self._watch.is_paused or not (self._is_ours or name in self.names):
                return forward(*args, **kwargs)
            self.names.add(name)
            call = name, sum(called == name for called, _ in self.inputs)
            with self._watch.paused():
                self.inputs[call] = cloned((args, kwargs))
                if call not in self.results:
                    with torch.no_grad():
                        real = forward(*cloned(args), **kwargs)
                    self.results[call] = pytree.tree_map_only(Tensor, self._random_result, real)
                return cloned(self.results[call])

        return shared_forward


def cloned(tree: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.clone, tree)
