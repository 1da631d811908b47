"""What every adapter is."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from trt_plugins.detection.description import Description


class Detector(nn.Module):
    """What `detector` returns: a model, with decoding whose sizes never depend on the data.

    Attributes:
        model: The model that was given.
        output_names: The keys of the result, in order.
        description: The class names and how photos are prepared. `export` stores it in the file.
    """

    def __init__(
        self, model: nn.Module, extra_outputs: Sequence[str], description: Description
    ) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self.output_names = ["count", "boxes", "scores", "labels", *extra_outputs]
        self.description = description

    @contextlib.contextmanager
    def predicting(self) -> Iterator[None]:
        """A `with` block in evaluation mode and without gradients. It restores each module's mode."""
        training = [module for module in self.model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True
