"""Export a whole detector of MMDetection or torchvision, for `detect`."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

import trt_plugins
from trt_plugins import files
from trt_plugins.cli import _options, _user_code
from trt_plugins.detection import preparing
from trt_plugins.detection.description import TORCHVISION
from trt_plugins.errors import PluginError, import_extra
from trt_plugins.images import read_image

_NOISE_SIZE = (480, 640)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="an MMDetection config, a model of torchvision (as maskrcnn_resnet50_fpn), or MODULE:NAME "
        "of a model or of a function that gives one",
    )
    parser.add_argument("target")
    parser.add_argument(
        "--weights",
        "--checkpoint",
        help="a checkpoint; or for torchvision DEFAULT, which it downloads",
    )
    parser.add_argument("--image", help="a photo with objects, on which the file is checked")
    parser.add_argument(
        "--classes", type=Path, help="a text file with the name of each label, one a line"
    )
    parser.add_argument(
        "--size",
        type=int,
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="fixes the input at one image of this size. By default MMDetection's batch and size are "
        "free, and torchvision's size is its min_size by its max_size",
    )
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32")
    parser.add_argument("--paste-masks", action="store_true", help="masks of the size of the input")
    parser.add_argument(
        "--no-check", action="store_true", help="do not run the file against the model"
    )
    _options.add_rewriting(parser)


def _model(reference: str, weights: str | None) -> tuple[Any, list[str]]:
    """Also gives class names, where the model itself does not hold them."""
    from trt_plugins import checkpoints
    from trt_plugins.detection import torchvision_loading
    from trt_plugins.detection.mmdetection import loading

    if ":" in reference and not Path(reference).is_file():
        trt_plugins.compat.install()
        model = _user_code.make(reference)
        if weights:
            checkpoints.load_weights(model, weights)
        return model, []
    if not weights:
        print("No --weights were given, so the weights are random")
    if Path(reference).suffix:
        return loading.build(loading.read_config(reference), weights), []
    return torchvision_loading.build(reference, weights)


def _read_names(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").rstrip().splitlines()]
    except UnicodeDecodeError:
        raise PluginError(f"cannot read {path}: it is not UTF-8 text") from None


def _example(detector: Any, rgb: np.ndarray, size: list[int] | None) -> tuple[tuple[Any, ...], Any]:
    """The inputs, and their free axes."""
    torch, description = import_extra("torch"), detector.description
    names = ["images", "sizes", "scales"]
    if any(step["step"] == "centre" for step in description.steps):
        names.append("border")
    if description.framework == TORCHVISION:
        transform = detector.model.transform
        names, size = ["images"], size or [transform.min_size[-1], transform.max_size]
    canvas = (size[0], size[1]) if size else (None, None)
    given = preparing.prepare(rgb, description, canvas).inputs(description)
    # The exporter fixes an axis whose example is 1.
    example = tuple(torch.from_numpy(given[name].repeat(1 if size else 2, 0)) for name in names)
    free = torch.export.Dim.DYNAMIC
    axes = [dict.fromkeys((0, 2, 3) if name == "images" else (0,), free) for name in names]
    return example, None if size else axes


def run(parsed: argparse.Namespace) -> int:
    torch = import_extra("torch")
    if parsed.size and min(parsed.size) < 1:
        raise PluginError(f"--size is {parsed.size}, expected sides of at least 1")
    noise = np.random.default_rng(0).integers(0, 256, (*_NOISE_SIZE, 3))
    rgb = read_image(parsed.image) if parsed.image else noise
    given_names = _read_names(parsed.classes) if parsed.classes else []
    with _user_code.errors_in_one_line(parsed.model):
        with _user_code.files_read() as inputs:
            model, own_names = _model(parsed.model, parsed.weights)
        files.refuse_overwriting_by_model(
            parsed.target, [parsed.weights, parsed.image, parsed.classes, *inputs]
        )
        detector = trt_plugins.detector(model, paste_masks=parsed.paste_masks)
        description = detector.description
        description.class_names = given_names or own_names or description.class_names
        example, free_axes = _example(detector, rgb, parsed.size)
        report = trt_plugins.export(
            detector,
            example,
            parsed.target,
            dtype=getattr(torch, parsed.dtype),
            check=not parsed.no_check,
            dynamic_shapes=free_axes,
            **_options.rewriting(parsed),
        )
    print(report)
    return 0
