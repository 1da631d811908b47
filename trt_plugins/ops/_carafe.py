from torch import Tensor

from trt_plugins.ops._operator import Operator, Saved


def _gradient(saved: Saved, grad: Tensor) -> list[Tensor | None]:
    features, given = saved.inputs
    attributes, fused = saved.attributes, saved.attributes["from_logits"]
    masks = _MASKS(features, given, **attributes) if fused else given
    unfused = {**attributes, "from_logits": 0}
    grad = grad.contiguous()
    of_features = _OF_FEATURES(features, masks, grad, **unfused) if saved.wanted[0] else None
    of_masks = _OF_MASKS(features, masks, grad, **unfused) if saved.wanted[1] else None
    if fused and of_masks is not None:
        of_masks = _OF_LOGITS(features, given, of_masks, **attributes)
    return [of_features, of_masks]


_CARAFE = Operator("Carafe", _gradient, autocast=True)
_MASKS = Operator("CarafeMasks")
_OF_FEATURES = Operator("CarafeFeaturesGradient")
_OF_MASKS = Operator("CarafeMasksGradient")
_OF_LOGITS = Operator("CarafeLogitsGradient")


def carafe(
    features: Tensor, masks: Tensor, kernel_size: int, group_size: int = 1, scale_factor: int = 2
) -> Tensor:
    """Upsamples `features [N, C, H, W]` with a kernel per output pixel.

    `masks` is `[N, groups * k * k, scale * H, scale * W]`, and is used as it is. As in mmcv,
    `group_size` is the number of groups.
    """
    return _CARAFE(features, masks, kernel_size=kernel_size, group=group_size, scale=scale_factor)


def carafe_logits(
    features: Tensor, logits: Tensor, kernel_size: int, group_size: int = 1, scale_factor: int = 2
) -> Tensor:
    """`carafe`, with the pixel shuffle and softmax of `logits [N, groups * (k * scale)^2, H, W]`."""
    return _CARAFE(
        features,
        logits,
        kernel_size=kernel_size,
        group=group_size,
        scale=scale_factor,
        from_logits=1,
    )
