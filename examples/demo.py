"""Exports a stereo network, runs it on every runtime present, and saves a picture of the result."""

import argparse
import json
import sys
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import skimage
import torch
from matplotlib.patches import Rectangle
from torch.nn import functional

import trt_plugins
from models.stereo import StereoNet
from trt_plugins import PluginError, files
from trt_plugins.errors import first_line
from trt_plugins.images import read_image
from trt_plugins.runtime import runtimes

# Things in the motorcycle picture, as shares of its width and height.
BOXES = np.array(
    [
        [0.15, 0.42, 0.39, 0.8],
        [0.68, 0.5, 0.92, 0.9],
        [0.45, 0.3, 0.63, 0.55],
        [0.04, 0.04, 0.3, 0.2],
        [0.72, 0.03, 0.95, 0.2],
    ]
)
BAD_PIXELS = 2


def load_pair(paths: list[Path]) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    if not paths:
        return skimage.data.stereo_motorcycle()
    left, right = map(read_image, paths)
    if left.shape != right.shape or min(left.shape[:2]) < 16:
        raise PluginError(
            f"the images are {left.shape[:2]} and {right.shape[:2]}, expected one size of at least 16 x 16"
        )
    return left, right, None


def as_input(image: np.ndarray) -> torch.Tensor:
    x = torch.tensor(image).permute(2, 0, 1)[None] / 255
    return functional.pad(
        x, [0, -x.shape[3] % 4, 0, -x.shape[2] % 4], mode="replicate"
    ).contiguous()


def bad_share(disparity: np.ndarray, truth: np.ndarray) -> float:
    known = np.isfinite(truth)
    return float((np.abs(disparity - truth)[known] > BAD_PIXELS).mean())


def plugin_providers(path: Path, feed: runtimes.Arrays) -> list[str]:
    """Where ONNX Runtime ran each of our nodes, from its own profile."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(path.with_suffix(""))
    session = trt_plugins.ort_session(path, options=options)
    session.run(None, feed)
    profile = Path(session.end_profiling())
    events = [event.get("args", {}) for event in json.loads(profile.read_text())]
    profile.unlink()
    return [
        event["provider"]
        for event in events
        if event.get("op_name") in trt_plugins.native.op_table()
    ]


def draw(
    path: Path,
    image: np.ndarray,
    disparity: np.ndarray,
    truth: np.ndarray | None,
    boxes: np.ndarray,
    nearest: np.ndarray,
) -> None:
    figure, axes = plt.subplots(
        1, 4, figsize=(14, 3.5 * image.shape[0] / image.shape[1] + 0.4), layout="constrained"
    )
    axes[0].imshow(image / 255)
    axes[1].imshow(disparity, cmap="turbo", vmin=0)
    error_title = "Error: no ground truth"
    if truth is not None:
        axes[2].imshow(
            np.where(np.isfinite(truth), np.abs(disparity - truth), 0),
            cmap="magma",
            vmax=4 * BAD_PIXELS,
        )
        error_title = f"Error: {bad_share(disparity, truth):.1%} off by more than {BAD_PIXELS}"
    axes[3].imshow(image / 255)
    for (x1, y1, x2, y2), value in zip(boxes, nearest, strict=True):
        axes[3].add_patch(
            Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color="yellow", linewidth=2)
        )
        axes[3].text(x1, y1, f"{value:.0f}", va="top", bbox={"color": "yellow", "pad": 1})
    for axis, title in zip(
        axes, ("Left image", "Disparity", error_title, "Nearest disparity per box"), strict=True
    ):
        axis.set_title(title)
        axis.set_axis_off()
    figure.savefig(path, dpi=100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "images",
        nargs="*",
        type=Path,
        help="a rectified left and right image; by default Middlebury's motorcycle",
    )
    parser.add_argument("--disparities", type=int, default=64)
    parser.add_argument("--output", type=Path, default=Path("demo_output"))
    arguments = parser.parse_args()
    if len(arguments.images) not in (0, 2):
        parser.error("give two images, or none")
    if arguments.disparities < 1:
        parser.error("--disparities must be at least 1")
    try:
        run(arguments)
    except (PluginError, OSError) as error:
        print(first_line(error), file=sys.stderr)
        return 2
    return 0


def run(arguments: argparse.Namespace) -> None:
    for name in ("stereo.onnx", "stereo.png"):
        files.refuse_overwriting(arguments.output / name, arguments.images)
    left, right, truth = load_pair(arguments.images)
    height, width = left.shape[:2]
    boxes = BOXES * [width, height, width, height]
    inputs = {
        "left": as_input(left),
        "right": as_input(right),
        "boxes": functional.pad(torch.tensor(boxes).float(), [1, 0]),
    }

    arguments.output.mkdir(parents=True, exist_ok=True)
    model, path = StereoNet(arguments.disparities).eval(), arguments.output / "stereo.onnx"
    print(
        trt_plugins.export(
            model,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["disparity", "nearest"],
        ),
        end="\n\n",
    )
    start = time.perf_counter()
    expected, nearest = (y.numpy() for y in model(*inputs.values()))

    def report(name: str, milliseconds: float, disparity: np.ndarray) -> None:
        error = (
            "no ground truth"
            if truth is None
            else f"{bad_share(disparity[0, 0, :height, :width], truth):.1%} off by more than {BAD_PIXELS}"
        )
        print(
            f"{name:22}{milliseconds:8.1f} ms   "
            f"{(disparity != expected).mean():.3%} of pixels differ from PyTorch   {error}"
        )

    report("PyTorch CPU", 1000 * (time.perf_counter() - start), expected)
    feed = {name: x.numpy() for name, x in inputs.items()}
    for runtime, missing in runtimes.survey().items():
        if missing:
            print(f"{runtime:22} skipped: {missing}")
            continue
        loaded = runtimes.load_fastest(runtime, path, feed, tf32=False)
        report(runtime, loaded.milliseconds(), loaded.run()["disparity"])
        for feature, reason in loaded.why_not.items():
            print(f"{'':22} without {feature}: {reason}")
        if runtime == runtimes.ORT_CUDA:
            placed = plugin_providers(path, feed)
            print(
                f"{'':22} {placed.count('CUDAExecutionProvider')} of {len(placed)} plugin nodes ran on the GPU"
            )
    draw(
        arguments.output / "stereo.png",
        left,
        expected[0, 0, :height, :width],
        truth,
        boxes,
        nearest,
    )
    print(f"\nSaved {arguments.output / 'stereo.png'}")


if __name__ == "__main__":
    sys.exit(main())
