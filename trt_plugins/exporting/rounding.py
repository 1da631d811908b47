"""Runs a model with noise where a runtime would round differently, to see how much it amplifies."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trt_plugins import native

# The relative noise that stands for one layer's rounding. In float32 the order of a long sum matters
# more than the last bit.
NOISE = {"float32": 4e-6, "float16": 5e-4, "bfloat16": 4e-3}
# These compute in the file's type.
_LAYERS = {"convolution", "addmm", "mm", "bmm", "baddbmm"}
# These sum or interpolate, in float32 at least.
_INEXACT = (
    "sum",
    "mean",
    "cumsum",
    "softmax",
    "norm",
    "grid_sampler",
    "upsample_bi",
    "attention",
    "fft",
    "rnn",
)
# Runtimes approximate these to an absolute error, not a relative one.
_APPROXIMATED = {"sigmoid", "tanh", "erf"}
_APPROXIMATION_ERROR = 1e-7


class Rounding(TorchDispatchMode):
    def __init__(self, precision: str, seed: int) -> None:
        super().__init__()
        self._share, self._seed = NOISE[precision], seed
        self._generator = torch.Generator().manual_seed(seed)

    def __enter__(self) -> Any:
        # A runtime draws other random numbers than the model did, so this run does too.
        torch.rand(1 + self._seed, device="cpu")
        return super().__enter__()

    def _noise_like(self, x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=self._generator, device="cpu").to(x)

    def with_noise(self, tree: Any, share: float) -> Any:
        """Whole numbers stay as they are: they are exact everywhere, and may be used as indices."""

        def disturbed(x: Tensor) -> Tensor:
            if not x.is_floating_point() or x.layout != torch.strided:
                return x
            return torch.where(x == x.round(), x, x + share * x * self._noise_like(x))

        return pytree.tree_map_only(Tensor, disturbed, tree)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func._schema.is_mutable or func.is_view:
            return func(*args, **kwargs)
        if func.namespace == native.DOMAIN:
            return self.with_noise(func(*args, **kwargs), self._share)
        if name in _LAYERS:
            return self.with_noise(func(*self.with_noise(args, self._share), **kwargs), self._share)
        if any(word in name for word in _INEXACT):
            share = NOISE["float32"]
            return self.with_noise(func(*self.with_noise(args, share), **kwargs), share)
        result = func(*args, **kwargs)
        if name in _APPROXIMATED:
            return result + _APPROXIMATION_ERROR * self._noise_like(result)
        return result
