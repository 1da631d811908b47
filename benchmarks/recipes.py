"""Each export recipe in ONNX Runtime on the CPU, with and without our nodes.

PYTHONPATH=build/third-party python -m benchmarks.recipes
"""

import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import trt_plugins
from benchmarks import sessions
from trt_plugins.onnx import graphs, storage
from trt_plugins.runtime import runtimes

# name: (module, its arguments, size, whether the model runs without a compiled extension)
RECIPES: dict[str, tuple[str, dict[str, Any], tuple[int, int], bool]] = {
    "mmdet_carafe_rpn": ("mmdet_carafe_rpn", {}, (256, 384), False),
    "mmdet_carafe_mask": ("mmdet_carafe_mask", {}, (14, 14), False),
    "mmdet_cornernet": ("mmdet_cornernet", {}, (256, 256), False),
    "mmdet_roi_extractor": ("mmdet_roi_extractor", {}, (400, 672), False),
    "torchvision_raft": ("torchvision_raft", {}, (256, 384), True),
    "ptlflow_models pwcnet": ("ptlflow_models", {"variant": "pwcnet"}, (256, 384), True),
    "ptlflow_models flownetc": ("ptlflow_models", {"variant": "flownetc"}, (256, 384), True),
    "ptlflow_models raft": ("ptlflow_models", {"variant": "raft"}, (256, 384), True),
    "segnet": ("segnet", {}, (256, 384), True),
}


def describe(path: Path, inputs: tuple[Any, ...]) -> str:
    model = storage.load_model(path)
    feed = {
        graphs.name_of(info): x.numpy()
        for info, x in zip(graphs.graph_inputs(model), pytree.tree_leaves(inputs), strict=True)
    }
    milliseconds = runtimes.load(runtimes.ORT_CPU, path, feed).milliseconds()
    return f"{len(list(model.graph.all_nodes()))} nodes, {milliseconds:.0f} ms"


def measure(name: str, folder: Path) -> str:
    module, arguments, size, exports_alone = RECIPES[name]
    recipe = importlib.import_module(f"export.{module}").build(**arguments)
    inputs, ours, other = recipe.inputs(*size), folder / "ours.onnx", folder / "other.onnx"
    dynamo = recipe.options.get("dynamo", True)
    report = trt_plugins.export(
        recipe.model, inputs, ours, lookup="on_demand", check=False, dynamo=dynamo
    )
    if exports_alone:
        torch.onnx.export(recipe.model.eval(), (*inputs, {}), other, verbose=False)
    else:
        sessions.write_fastest_standard_form(ours, other)
    counts = ", ".join(f"{count} `{op}`" for op, count in report.plugin_nodes.items())
    without = ("" if exports_alone else "portable: ") + describe(other, inputs)
    return f"| `{name}` | {size[0]}x{size[1]} | {counts} | {describe(ours, inputs)} | {without} |"


if __name__ == "__main__":
    # ptlflow goes first, so that it takes its own pure-PyTorch correlation and not our stand-in.
    importlib.import_module("ptlflow")
    for chosen in sys.argv[1:] or RECIPES:
        with tempfile.TemporaryDirectory() as temporary:
            print(measure(chosen, Path(temporary)), flush=True)
