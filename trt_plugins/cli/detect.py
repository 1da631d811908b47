"""Find objects in photos with a detector's file or engine. Writes JSON and a picture for each."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from trt_plugins import files
from trt_plugins.cli import _options
from trt_plugins.detection import drawing
from trt_plugins.detection.photos import Arrays, Detection, PhotoDetector
from trt_plugins.errors import PluginError, first_line
from trt_plugins.images import read_image
from trt_plugins.onnx import storage
from trt_plugins.runtime.engine import load_engine
from trt_plugins.runtime.session import ort_session

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, help=f"an ONNX file, or an engine ({', '.join(_ENGINE_SUFFIXES)})"
    )
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("detections"),
        metavar="FOLDER",
        help="where photo.jpg.json and photo.jpg.png are written (default: detections)",
    )
    parser.add_argument(
        "--threshold", type=float, default=0.3, help="the least score (default: 0.3)"
    )
    parser.add_argument("--no-picture", action="store_true", help="write only the JSON")
    parser.add_argument(
        "--onnx",
        type=Path,
        help="the file that an engine was built from, which has its class names and resizing "
        "(default: the engine's name, with .onnx)",
    )


def _onnx_file(parsed: argparse.Namespace) -> Path:
    if parsed.model.suffix not in _ENGINE_SUFFIXES and not parsed.onnx:
        return parsed.model
    path = parsed.onnx or parsed.model.with_suffix(".onnx")
    if not path.exists():
        raise PluginError(
            f"cannot read {path}: an engine holds no class names or resizing, so --onnx must name the "
            "file that it was built from"
        )
    return path


def _targets(parsed: argparse.Namespace, inputs: list[Path]) -> dict[Path, list[Path]]:
    """Each photo's JSON and picture. All are checked before the first is written."""
    suffixes = ["json"] if parsed.no_picture else ["json", "png"]
    targets, by_name = {}, dict[str, Path]()
    for photo in parsed.photos:
        if not photo.exists() or photo.is_dir():
            raise PluginError(f"cannot read {photo}: no such file")
        if (other := by_name.setdefault(photo.name, photo)) != photo:
            raise PluginError(f"{other} and {photo} would be written to the same place")
        targets[photo] = [parsed.output / f"{photo.name}.{suffix}" for suffix in suffixes]
        for target in filter(Path.exists, targets[photo]):
            files.refuse_overwriting(target, inputs)
    return targets


def _session(path: Path) -> Callable[[Arrays], Arrays]:
    session = ort_session(path)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def _write(photo: Path, rgb: np.ndarray, found: list[Detection], targets: list[Path]) -> None:
    height, width = rgb.shape[:2]
    entries = [detection.as_json((height, width)) for detection in found]
    result = {"image": str(photo), "height": height, "width": width, "detections": entries}
    targets[0].parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(targets[0]) as draft:
        draft.write_text(json.dumps(result) + "\n")
    for target in targets[1:]:
        with files.replacing(target) as draft:
            drawing.drawn(rgb, found).save(draft, "PNG")


def run(parsed: argparse.Namespace) -> int:
    _options.require_finite("--threshold", parsed.threshold)
    source = _onnx_file(parsed)
    model = storage.load_model(source)
    detector = PhotoDetector(model, source)
    targets = _targets(parsed, [parsed.model, source, *storage.data_files(model), *parsed.photos])
    del model  # The runtime reads its own copy of the weights.
    runner = _session(source) if source == parsed.model else load_engine(parsed.model)
    for photo, written in targets.items():
        rgb = read_image(photo)
        try:
            found = detector.detect(runner, rgb, parsed.threshold)
        except PluginError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no other base.
            raise PluginError(f"{parsed.model} fails on {photo}: {first_line(error)}") from None
        _write(photo, rgb, found, written)
        print(f"{photo}: {len(found)} found. Wrote {' and '.join(map(str, written))}")
    return 0
