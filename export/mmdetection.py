"""What the MMDetection recipes share. mmcv's compiled extension is not needed."""

from pathlib import Path
from typing import Any

import trt_plugins


def detector(config: str, checkpoint: str | None, overrides: dict[str, Any] | None = None) -> Any:
    """Builds one of the configurations that the mmdet package ships."""
    trt_plugins.compat.install()
    import mmdet
    from mmdet.registry import MODELS
    from mmengine import Config, init_default_scope
    from mmengine.runner import load_checkpoint

    settings = Config.fromfile(Path(mmdet.__file__).parent / ".mim" / "configs" / config)
    settings.merge_from_dict(overrides or {})
    init_default_scope("mmdet")
    model = MODELS.build(settings.model)
    if checkpoint:
        load_checkpoint(model, checkpoint, map_location="cpu", strict=True)
    return model.eval()
