"""Export a PyTorch model to ONNX with our nodes."""

import argparse
import importlib
import inspect
import pickle
import sys
from pathlib import Path
from typing import Any

import trt_plugins
from trt_plugins.cli import _options
from trt_plugins.errors import PluginError, import_extra
from trt_plugins.runtime import profiles


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODULE:NAME",
        help="a module or .py file, and in it a model, or a class or function that takes no arguments "
        "and gives a model or (model, example inputs)",
    )
    parser.add_argument("target")
    _options.add_shapes(
        parser,
        "--shapes",
        "--input-shapes",
        help="names and shapes of random example inputs, in order",
    )
    parser.add_argument(
        "--dynamic",
        nargs="+",
        default=[],
        metavar="NAME:AXIS,...",
        help="the dynamic axes of those inputs, as x:0,2,3",
    )
    parser.add_argument("--weights", help="a state dict to load")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--opset", type=int)
    parser.add_argument(
        "--stand-ins", action="store_true", help="call compat.install() before the import"
    )
    parser.add_argument(
        "--no-check", action="store_true", help="do not run the file against the model"
    )
    _options.add_rewriting(parser)


def _find(reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    if not place:
        raise PluginError(f"cannot read {reference!r}: expected MODULE:NAME or FILE.py:NAME")
    file = Path(place)
    if file.suffix == ".py" and not file.is_file():
        raise PluginError(f"cannot read {file}: no such file")
    sys.path.insert(0, str(file.parent if file.suffix == ".py" else Path.cwd()))
    module = importlib.import_module(file.stem if file.suffix == ".py" else place)
    if not hasattr(module, name):
        raise PluginError(f"{place} has no '{name}'")
    return getattr(module, name)


def _dynamic_shapes(
    words: list[str], shapes: dict[str, profiles.Shape], free: Any
) -> tuple[dict[int, Any], ...]:
    axes: dict[str, dict[int, Any]] = {name: {} for name in shapes}
    for word in words:
        name, _, listed = word.rpartition(":")
        if not set(listed.split(",")) <= set(map(str, range(len(shapes.get(name, ()))))):
            raise PluginError(
                f"cannot read --dynamic {word!r}: expected an input of --shapes and its axes, as x:0,2,3"
            )
        axes[name] |= dict.fromkeys(map(int, listed.split(",")), free)
    return tuple(axes.values())


def run(parsed: argparse.Namespace) -> int:
    torch, shapes = import_extra("torch"), profiles.parse_shapes(parsed.shapes)
    if parsed.stand_ins:
        trt_plugins.compat.install()
    found = _find(parsed.model)
    made = found() if inspect.isclass(found) or inspect.isfunction(found) else found
    model, example = (
        made
        if isinstance(made, tuple)
        else (made, tuple(torch.randn(shape) for shape in shapes.values()))
    )
    if not isinstance(made, tuple) and not shapes:
        raise PluginError(f"{parsed.model} gives no example inputs, so --shapes must describe them")
    if parsed.weights:
        try:
            state = torch.load(parsed.weights, map_location="cpu", weights_only=True)
            model.load_state_dict(state.get("state_dict", state))
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise PluginError(
                f"cannot load {parsed.weights}: {' '.join(str(error).split())[:300]}"
            ) from None

    options: dict[str, Any] = {"input_names": list(shapes) or None} | (
        {"opset_version": parsed.opset} if parsed.opset else {}
    )
    if parsed.dynamic:
        options["dynamic_shapes"] = _dynamic_shapes(
            parsed.dynamic, shapes, torch.export.Dim.DYNAMIC
        )
    settings = {
        "dtype": getattr(torch, parsed.dtype),
        "portable": parsed.portable,
        "deconv": parsed.deconv,
    }
    print(
        trt_plugins.export(
            model, example, parsed.target, check=not parsed.no_check, **settings, **options
        )
    )
    return 0
