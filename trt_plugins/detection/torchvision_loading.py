"""Builds one of torchvision's detectors by its name."""

from typing import Any

from trt_plugins import checkpoints
from trt_plugins.errors import PluginError

# The argument of a builder, and the bias whose length it is.
_COUNTS = {
    "num_classes": "box_predictor.cls_score.bias",
    "num_keypoints": "keypoint_predictor.kps_score_lowres.bias",
}


def build(name: str, weights: str | None) -> tuple[Any, list[str]]:
    """Gives the model and its class names, if they are known.

    Args:
        name: A builder of `torchvision.models.detection`, as "maskrcnn_resnet50_fpn".
        weights: A checkpoint, which also decides the number of classes; or the name of published
            weights, as "DEFAULT", which torchvision downloads; or None for random ones.
    """
    from torchvision import models

    names = [name for name in models.list_models(models.detection) if "rcnn" in name]
    if name not in names:
        raise PluginError(
            f"cannot read {name!r}: expected an MMDetection config, MODULE:NAME, or one of {', '.join(names)}"
        )
    published = models.get_model_weights(name).__members__
    if weights in published:
        model = models.get_model(name, weights=published[weights])
        return model.eval(), list(published[weights].meta["categories"])
    counts = {
        argument: len(tensor)
        for _, state in checkpoints.state_dicts(checkpoints.read(weights) if weights else {})
        for key, tensor in state.items()
        for argument, bias in _COUNTS.items()
        if key.endswith(bias)
    }
    model = models.get_model(name, weights=None, weights_backbone=None, **counts)
    if weights:
        checkpoints.load_weights(model, weights)
    return model.eval(), []
