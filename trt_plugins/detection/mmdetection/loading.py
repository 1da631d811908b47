"""Builds a model from a config and a checkpoint. mmcv's compiled extension is not needed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trt_plugins import checkpoints, compat
from trt_plugins.detection.mmdetection import pipeline
from trt_plugins.errors import PluginError
from trt_plugins.files import PathLike


def read_config(path: PathLike, overrides: Mapping[str, Any] | None = None) -> Any:
    """`path` is a file, or the name of a config that the mmdet package ships, with its folder."""
    compat.install()
    import mmdet
    from mmengine import Config

    places = Path(path), Path(mmdet.__file__).parent / ".mim" / "configs" / path
    file = next(filter(Path.is_file, places), None)
    if file is None:
        raise PluginError(f"cannot read {path}: no such file, here or among mmdet's configs")
    config = Config.fromfile(file)
    config.merge_from_dict(dict(overrides or {}))
    return config


def _class_names(config: Any, saved: Any) -> Any:
    """As the checkpoint has them, or else the config's test dataset."""
    from mmdet.registry import DATASETS

    facts, dataset = saved.get("meta") or {}, pipeline.test_dataset(config)
    kind = dataset.get("type")
    kind = DATASETS.get(kind) if isinstance(kind, str) else kind
    for place in (
        facts.get("dataset_meta"),
        facts,
        dataset.get("metainfo"),
        getattr(kind, "METAINFO", None),
    ):
        if names := place and (place.get("classes") or place.get("CLASSES")):
            return names
    return ()


def build(config: Any, checkpoint: PathLike | None = None) -> Any:
    """The model in evaluation mode, with `cfg` and `dataset_meta` as `init_detector` sets them.

    Nothing is downloaded. Without a checkpoint the weights are random.
    """
    from mmdet.registry import MODELS
    from mmengine import init_default_scope
    from mmengine.model import revert_sync_batchnorm

    init_default_scope(config.get("default_scope") or "mmdet")
    model = revert_sync_batchnorm(MODELS.build(config.model))
    if checkpoint:
        checkpoints.load_weights(model, checkpoint)
    saved = checkpoints.read(checkpoint) if checkpoint else {}
    model.cfg, model.dataset_meta = config, {"classes": _class_names(config, saved)}
    return model.eval()
