"""Options that several commands share."""

import argparse

from trt_plugins.onnx.rewrites import DECONV_POLICIES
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
        choices=DECONV_POLICIES,
        default="auto",
        help="which ConvTranspose nodes become ours",
    )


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


def inputs_for(model: str, parsed: argparse.Namespace) -> Arrays:
    return probing.make_inputs(
        model, profiles.parse_shapes(parsed.shapes), parsed.inputs, abs(parsed.seed)
    )
