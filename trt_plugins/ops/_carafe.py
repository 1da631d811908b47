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
    """Upsamples a feature map with CARAFE: each output pixel has its own small filter.

    An output pixel is a weighted sum of the k by k input pixels around its source, with zeros
    outside the map. Feature pyramids and mask heads use it in place of interpolation.

    Args:
        features: `[N, C, H, W]`.
        masks: The weights, `[N, G * k * k, s * H, s * W]`. They are used as they are, with no softmax.
        kernel_size: k, an odd number.
        group_size: G. As in mmcv, this is the number of groups. Each group of channels has its own
            masks, so G must divide C.
        scale_factor: s, by how much the height and the width grow.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `features`.

    Returns:
        `[N, C, s * H, s * W]`, which has a gradient for `features` and `masks`.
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
    """`carafe` on a convolution's raw output, with the pixel shuffle and the softmax fused in.

    This is the second half of mmcv's `CARAFEPack`.

    Args:
        features: `[N, C, H, W]`.
        logits: `[N, G * k * k * s * s, H, W]`. A pixel shuffle by s, and then a softmax over each
            run of k * k channels, make them the masks of `carafe`.
        kernel_size: k, an odd number.
        group_size: G, the number of groups. It must divide C.
        scale_factor: s, by how much the height and the width grow.
        memory_format: Of the result: `torch.contiguous_format`, `torch.channels_last`, or
            `torch.preserve_format` to follow `features`.

    Returns:
        `[N, C, s * H, s * W]`, which has a gradient for `features` and `logits`.
    """
    attributes = _attributes(kernel_size, group_size, scale_factor)
    return _CARAFE(features, logits, from_logits=1, memory_format=memory_format, **attributes)
