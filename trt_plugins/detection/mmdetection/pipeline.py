"""Reads class names and the test pipeline from what MMDetection's `init_detector` leaves on a model."""

from collections.abc import Mapping
from typing import Any

from trt_plugins.detection.description import MMDETECTION, Description

_WITHOUT_EFFECT = ("LoadImageFromNDArray", "LoadAnnotations", "PackDetInputs")
# The settings that a step's description covers, or that do nothing to a photo.
_KNOWN_SETTINGS = {
    "LoadImageFromFile": {"backend_args", "to_float32", "imdecode_backend"},
    "Resize": {"scale", "keep_ratio", "clip_object_border"},
    "Pad": {"size", "size_divisor", "pad_to_square", "pad_val"},
    "RandomCenterCropPad": {
        "crop_size", "ratios", "border", "mean", "std", "to_rgb", "test_mode", "test_pad_mode",
        "test_pad_add_pix",
    },
}  # fmt: skip


def test_dataset(config: Any) -> Mapping[str, Any]:
    """The config's test dataset, inside any wrappers. Empty if it has none."""
    dataset = (config.get("test_dataloader") or {}).get("dataset") or {}
    while "pipeline" not in dataset and (dataset.get("dataset") or dataset.get("datasets")):
        dataset = dataset.get("dataset") or dataset["datasets"][0]
    return dataset


def _padding(given: Mapping[str, Any]) -> dict[str, Any]:
    colour = given.get("pad_val", 0)
    colour = colour.get("img", 0) if isinstance(colour, Mapping) else colour
    return {
        "step": "pad",
        "size": given.get("size") and list(given["size"][::-1]),
        "square": given.get("pad_to_square", False),
        "multiple": given.get("size_divisor") or 1,
        "colour": list(colour) if isinstance(colour, tuple | list) else [colour] * 3,
    }


def _centring(given: Mapping[str, Any]) -> dict[str, Any]:
    mode, number = given.get("test_pad_mode", ("logical_or", 127))
    step = {"step": "centre", "colour": list(given["mean"][:: -1 if given["to_rgb"] else 1])}
    if mode == "logical_or":
        return step | {"bits": number, "extra": given.get("test_pad_add_pix", 0)}
    return step | {"multiple": number}


def _step(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """Sizes become height and width. `detect` refuses a step that is "unknown"."""
    kind = getattr(given["type"], "__name__", given["type"]).rpartition(".")[2]
    if kind in _WITHOUT_EFFECT:
        return None
    if kind not in _KNOWN_SETTINGS:
        return {"step": "unknown", "name": kind}
    if others := sorted(set(given) - {"type", *_KNOWN_SETTINGS[kind]}):
        return {"step": "unknown", "name": f"{kind} with {', '.join(others)}"}
    if kind == "Resize":
        scale = given["scale"]
        size = [scale, scale] if isinstance(scale, int) else list(scale[::-1])
        return {"step": "resize", "size": size, "keep_ratio": given.get("keep_ratio", False)}
    if kind == "Pad":
        return _padding(given)
    return _centring(given) if kind == "RandomCenterCropPad" else None


def describe(model: Any) -> Description:
    """A model that was built without its config has no names, and takes photos at their own size."""
    names = (getattr(model, "dataset_meta", None) or {}).get("classes") or []
    names = [names] if isinstance(names, str) else names
    pipeline = test_dataset(getattr(model, "cfg", None) or {}).get("pipeline", [])
    steps = [step for step in map(_step, pipeline) if step]
    background = next((step["colour"] for step in steps if step["step"] == "centre"), [0.0] * 3)
    return Description(MMDETECTION, list(map(str, names)), steps, background)
