import torch
from torch import Tensor
from torch.nn import functional

from trt_plugins.ops._arguments import integer
from trt_plugins.ops._layouts import format_of
from trt_plugins.ops._operator import Operator, Saved


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    features, given = saved.inputs
    attributes, fused = saved.attributes, saved.attributes["from_logits"]
    if fused and torch.is_grad_enabled():
        return _differentiable_logits_gradient(saved, grad)
    masks = _MASKS(features, given, **attributes) if fused else given
    # The gradient is the largest of the tensors, so the others take its layout.
    layout = format_of(grad)
    operands = [x.contiguous(memory_format=layout) for x in (features, masks, grad)]
    unfused = {**attributes, "from_logits": 0, "memory_format": layout}
    of_features = _OF_FEATURES(*operands, **unfused) if saved.wanted[0] else None
    of_masks = _OF_MASKS(*operands, **unfused) if saved.wanted[1] else None
    if fused and of_masks is not None:
        of_masks = _OF_LOGITS(features, given, of_masks, **attributes)
    return [of_features, of_masks]


def _differentiable_logits_gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    """For `create_graph=True`: the shuffle and softmax in PyTorch's own functions."""
    (features, logits), unfused = saved.inputs, {**saved.attributes, "from_logits": 0}
    scale, by_group = unfused["scale"], (unfused["group"], -1)
    masks = functional.pixel_shuffle(logits, scale).unflatten(1, by_group).softmax(2)
    inputs = features, masks.flatten(1, 2), grad
    weighted = masks * _OF_MASKS(*inputs, **unfused).unflatten(1, by_group)
    of_shuffled = (weighted - masks * weighted.sum(2, keepdim=True)).flatten(1, 2)
    return [_OF_FEATURES(*inputs, **unfused), functional.pixel_unshuffle(of_shuffled, scale)]


# CARAFE is linear in its features and in its masks, so its second derivatives are the same three
# kernels, with the incoming gradient in the place of one input.
def _second_gradient_of_features(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    (_, masks, first), attributes = saved.inputs, saved.attributes
    return [None, _OF_MASKS(grad, masks, first, **attributes), _CARAFE(grad, masks, **attributes)]


def _second_gradient_of_masks(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    (features, _, first), attributes = saved.inputs, saved.attributes
    of_features = _OF_FEATURES(features, grad, first, **attributes)
    return [of_features, None, _CARAFE(features, grad, **attributes)]


_OP = "Carafe"
_CARAFE = Operator(_OP, _gradient, autocast=True)
_MASKS = Operator("CarafeMasks")
_OF_FEATURES = Operator("CarafeFeaturesGradient", _second_gradient_of_features)
_OF_MASKS = Operator("CarafeMasksGradient", _second_gradient_of_masks)
_OF_LOGITS = Operator("CarafeLogitsGradient")


def _attributes(kernel_size: int, group_size: int, scale_factor: int) -> dict[str, int]:
    return {
        "kernel_size": integer(_OP, "kernel_size", kernel_size),
        "group": integer(_OP, "group_size", group_size),
        "scale": integer(_OP, "scale_factor", scale_factor),
    }


def carafe(
    features: Tensor,
    masks: Tensor,
    kernel_size: int,
    group_size: int = 1,
    scale_factor: int = 2,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Upsamples `features [N, C, H, W]` with a kernel per output pixel.

    `masks` is `[N, groups * k * k, scale * H, scale * W]`, and is used as it is. As in mmcv,
    `group_size` is the number of groups.
    """
    return _CARAFE(
        features,
        masks,
        memory_format=memory_format,
        **_attributes(kernel_size, group_size, scale_factor),
    )


def carafe_logits(
    features: Tensor,
    logits: Tensor,
    kernel_size: int,
    group_size: int = 1,
    scale_factor: int = 2,
    *,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """`carafe`, with the pixel shuffle and softmax of `logits [N, groups * (k * scale)^2, H, W]`."""
    attributes = _attributes(kernel_size, group_size, scale_factor)
    return _CARAFE(features, logits, from_logits=1, memory_format=memory_format, **attributes)
