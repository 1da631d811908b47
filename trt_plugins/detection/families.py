"""Chooses the adapter for a model."""

from torch import nn

from trt_plugins.detection import known
from trt_plugins.detection.base import Detector
from trt_plugins.detection.mmdetection.adapter import MMDetection
from trt_plugins.detection.torchvision_rcnn import TorchvisionRcnn
from trt_plugins.errors import PluginError


def detector(model: nn.Module, *, paste_masks: bool = False) -> Detector:
    """Wraps an unedited detector, so that it gives outputs of a fixed size and can be exported whole.

    Args:
        model: A Faster, Mask or Keypoint R-CNN of torchvision, or a model of MMDetection. Its weights
            are shared and its settings are used.
        paste_masks: Gives masks of the size of the image, instead of a small one for each box.

    Returns:
        A module that takes `images [N, 3, H, W]`, and for MMDetection also `sizes`, `scales` and
        `border`. It gives a dict of `count [N]`, `boxes [N, K, 4]`, `scores [N, K]` and `labels [N, K]`,
        with `masks` or `keypoints` if there are any. K is the model's limit per image, and the first
        `count` rows are detections, best first.

    Raises:
        PluginError: If the model, or one of its heads, is not one that we know.
    """
    if known.inherits(model, "torchvision", "GeneralizedRCNN"):
        return TorchvisionRcnn(model, paste_masks)
    if known.inherits(model, "mmdet", "BaseDetector"):
        return MMDetection(model, paste_masks)
    raise PluginError(
        f"{type(model).__name__} is not a detector that trt_plugins knows: expected a Faster, Mask or "
        "Keypoint R-CNN of torchvision, or a model of MMDetection"
    )
