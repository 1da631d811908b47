"""Build a strongly typed TensorRT engine from an ONNX file."""

import argparse

from trt_plugins.cli import _options
from trt_plugins.runtime import profiles
from trt_plugins.runtime.engine import build_engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("engine")
    for bound, meaning in (("min", "smallest"), ("opt", "usual"), ("max", "largest")):
        flags = (
            f"--{bound}-shapes",
            f"--{bound}Shapes",
            f"--trt-{bound}-shapes",
            *["--shapes"] * (bound == "opt"),
        )
        _options.add_shapes(
            parser, *flags, help=f"the {meaning} shapes, as a:1x3x8x8,b:4x5 or a:[1,3,8,8] b:[4,5]"
        )
    parser.add_argument(
        "--timing-cache", "--timingCacheFile", metavar="FILE", help="read if it exists, and written"
    )
    parser.add_argument(
        "--embed-library", action="store_true", help="put our library inside the engine"
    )
    parser.add_argument(
        "--no-tf32", "--noTF32", action="store_true", help="keep TF32 out of TensorRT's own layers"
    )


def run(parsed: argparse.Namespace) -> int:
    shapes = profiles.combine(
        *map(profiles.parse_shapes, (parsed.min_shapes, parsed.opt_shapes, parsed.max_shapes))
    )
    build_engine(
        parsed.model,
        parsed.engine,
        shapes=shapes,
        timing_cache=parsed.timing_cache,
        embed_library=parsed.embed_library,
        tf32=not parsed.no_tf32,
    )
    print(f"Wrote {parsed.engine}")
    return 0
