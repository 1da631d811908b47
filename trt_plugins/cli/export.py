"""Export a PyTorch model to ONNX with our nodes."""

import argparse
from typing import Any

import trt_plugins
from trt_plugins import files, lookup_policy
from trt_plugins.cli import _options, _user_code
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
    parser.add_argument("--weights", help="a state dict, or a checkpoint that holds one")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--opset", type=int)
    parser.add_argument(
        "--stand-ins", action="store_true", help="call compat.install() before the import"
    )
    parser.add_argument(
        "--no-check", action="store_true", help="do not run the file against the model"
    )
    parser.add_argument(
        "--lookup",
        choices=lookup_policy.POLICIES,
        default="auto",
        help="whether RAFT's lookup stores its volume; auto stores a small one",
    )
    _options.add_rewriting(parser)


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


def _model_and_example(reference: str, shapes: dict[str, profiles.Shape]) -> tuple[Any, Any]:
    torch = import_extra("torch")
    made = _user_code.make(reference)
    given = made if isinstance(made, tuple) else (made, None)
    if len(given) != 2 or not callable(given[0]):
        raise PluginError(
            f"{reference} gives a {type(made).__name__}, expected a model or (model, example inputs)"
        )
    if isinstance(made, tuple):
        return given[0], given[1]
    if not shapes:
        raise PluginError(f"{reference} gives no example inputs, so --shapes must describe them")
    return made, tuple(torch.randn(shape) for shape in shapes.values())


def _load_weights(model: Any, path: str) -> None:
    from trt_plugins.checkpoints import load_weights

    # The model may be a bound method.
    if entry := load_weights(getattr(model, "__self__", model), path):
        print(f"Loaded the entry '{entry}' of {path}")


def run(parsed: argparse.Namespace) -> int:
    import_extra("torch")
    with _user_code.errors_in_one_line(parsed.model):
        return _export(parsed)


def _export(parsed: argparse.Namespace) -> int:
    torch, shapes = import_extra("torch"), profiles.parse_shapes(parsed.shapes)
    profiles.check_memory(shapes)
    if parsed.stand_ins:
        trt_plugins.compat.install()
    with _user_code.files_read() as inputs:
        model, example = _model_and_example(parsed.model, shapes)
    files.refuse_overwriting_by_model(parsed.target, [parsed.weights, *inputs])
    if parsed.weights:
        _load_weights(model, parsed.weights)

    options: dict[str, Any] = {"input_names": list(shapes) or None}
    if parsed.opset:
        options["opset_version"] = parsed.opset
    if parsed.dynamic:
        options["dynamic_shapes"] = _dynamic_shapes(
            parsed.dynamic, shapes, torch.export.Dim.DYNAMIC
        )
    report = trt_plugins.export(
        model,
        example,
        parsed.target,
        dtype=getattr(torch, parsed.dtype),
        lookup=parsed.lookup,
        check=not parsed.no_check,
        **_options.rewriting(parsed),
        **options,
    )
    print(report)
    return 0
