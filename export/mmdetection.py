"""What the recipes for parts of MMDetection's models share."""

from typing import Any

from trt_plugins.detection.mmdetection import loading


def detector(config: str, checkpoint: str | None, overrides: dict[str, Any] | None = None) -> Any:
    """Builds one of the configurations that the mmdet package ships."""
    model = loading.build(loading.read_config(config, overrides))
    if checkpoint:
        from mmengine.runner import load_checkpoint

        load_checkpoint(model, checkpoint, map_location="cpu", strict=True)
    return model
