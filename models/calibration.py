"""Random weights with which a detector finds things."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

# The deviation of a layer's results, by the end of its name. Others get 1.
DEVIATIONS = {
    ("cls_logits", "rpn_cls"): 1.5,
    ("bbox_pred", "rpn_reg", "retina_reg", "atss_reg"): 0.2,
    ("cls_score", "fc_cls", "mask_fcn_logits", "conv_logits"): 3,
    ("conv_offset", "fc_reg"): 0.5,
}


@contextlib.contextmanager
def calibrating(model: nn.Module) -> Iterator[None]:
    """Default weights give scores that differ only by rounding. Within this, the first call of each
    layer centres and scales its results.
    """

    def calibrate(layer: Any, inputs: Any, y: Tensor) -> Tensor:
        name = waiting.pop(layer, None)
        if name is None:
            return y
        wanted = next((size for ends, size in DEVIATIONS.items() if name.endswith(ends)), 1)
        mean = y.mean([0, *range(2, y.dim())]) * (layer.bias is not None)
        y = y - mean.view(-1, *[1] * (y.dim() - 2))
        gain = wanted / y.std()
        layer.weight.mul_(gain)
        if layer.bias is not None:
            layer.bias.copy_(-mean * gain)
        return y * gain

    kinds = nn.Conv2d | nn.ConvTranspose2d | nn.Linear
    waiting = {layer: name for name, layer in model.named_modules() if isinstance(layer, kinds)}
    with torch.no_grad(), contextlib.ExitStack() as hooks:
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            elif name.endswith("bias"):
                parameter.zero_()
        for layer in waiting:
            hooks.enter_context(layer.register_forward_hook(calibrate))
        yield
