import warnings
from typing import Any, TypeVar

import torch

from trt_plugins.capture.session import Capture
from trt_plugins.errors import PluginError

Model = TypeVar("Model", bound=torch.nn.Module)


class _Forward:
    """A class rather than a closure, so that the model can still be copied and pickled."""

    def __init__(self, model: torch.nn.Module, deconv: str) -> None:
        self.model, self.deconv = model, deconv
        self._capture: Capture | None = None
        self._reported: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Forward, (self.model, self.deconv)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._capture = self._capture or Capture(self.model, self.deconv)
        with self._capture.applied(checking=False):
            result = type(self.model).forward(self.model, *args, **kwargs)
        for kept in set(self._capture.ledger.kept()) - self._reported:
            self._reported.add(kept)
            warnings.warn(f"trt_plugins kept {kept}", stacklevel=2)
        return result


def is_accelerated(model: torch.nn.Module) -> bool:
    return isinstance(vars(model).get("forward"), _Forward)


def accelerate(model: Model, *, deconv: str = "auto") -> Model:
    """Makes `model(...)` run its known blocks on our kernels, for inference and training.

    Each block is checked against its original on its first call, and kept with a warning if they
    disagree. `deconv` takes the depthwise transposed convolutions ("auto"), all ("always") or none
    ("never"). The model is changed in place and returned; `del model.forward` undoes it.
    """
    if deconv not in ("auto", "always", "never"):
        raise PluginError(f"deconv is {deconv!r}, expected one of auto, always, never")
    model.forward = _Forward(model, deconv)
    return model
