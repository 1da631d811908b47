"""Options that several commands share."""

import argparse
import math
from typing import Any

import onnx_ir as ir

from trt_plugins import deconv_policy
from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs, storage
from trt_plugins.runtime import probing, profiles
from trt_plugins.runtime.runtimes import Arrays


def add_shapes(parser: argparse.ArgumentParser, *flags: str, help: str) -> None:
    parser.add_argument(
        *flags, nargs="+", action="extend", default=[], metavar="NAME:SHAPE", help=help
    )


def add_rewriting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--portable", action="store_true", help="write standard operators only")
    parser.add_argument(
        "--deconv",
        choices=deconv_policy.POLICIES,
        default="auto",
        help="which ConvTranspose nodes become ours",
    )
    parser.add_argument(
        "--no-recognise",
        dest="recognise",
        action="store_false",
        help="do not look for our ops in standard operators",
    )


def rewriting(parsed: argparse.Namespace) -> dict[str, Any]:
    """The options of `add_rewriting`, as `export` and `convert` take them."""
    return {"portable": parsed.portable, "deconv": parsed.deconv, "recognise": parsed.recognise}


def add_inputs(parser: argparse.ArgumentParser) -> None:
    add_shapes(
        parser,
        "--shapes",
        "--input-shapes",
        help="of generated inputs, as x:1x3x64x64 or x:[1,3,64,64]",
    )
    parser.add_argument(
        "--inputs", metavar="FILE.npz", help="inputs by name; the rest are generated"
    )
    parser.add_argument("--seed", type=int, default=0)


def require_finite(flag: str, number: float | None) -> None:
    if number is not None and not 0 <= number < math.inf:
        raise PluginError(f"{flag} is {number}, expected a finite number of at least 0")


def load_with_same_inputs(path: str, other: str | None) -> list[ir.Model]:
    """One model, or two whose inputs have the same names."""
    models = [storage.load_model(given) for given in (path, other) if given is not None]
    names = [sorted(map(graphs.name_of, graphs.graph_inputs(model))) for model in models]
    if names[0] != names[-1]:
        raise PluginError(f"{other} has the inputs {names[1]}, but {path} has {names[0]}")
    return models


def inputs_for(model: str, parsed: argparse.Namespace) -> Arrays:
    return probing.make_inputs(
        model, profiles.parse_shapes(parsed.shapes), parsed.inputs, abs(parsed.seed)
    )


def print_inputs(feed: Arrays) -> None:
    print("Inputs: " + ", ".join(f"{name} {list(x.shape)}" for name, x in feed.items()))
