"""Rewrite an ONNX file's nodes as ours, or ours as standard ones."""

import argparse

from trt_plugins.cli import _options
from trt_plugins.onnx.convert import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source")
    parser.add_argument("target")
    _options.add_rewriting(parser)
    parser.add_argument(
        "--dtype", choices=("float16", "bfloat16"), help="run the layers in half precision"
    )
    parser.add_argument(
        "--channels-last",
        action="store_true",
        help="for ONNX Runtime's CUDA provider with prefer_nhwc",
    )


def run(parsed: argparse.Namespace) -> int:
    report = convert(
        parsed.source,
        parsed.target,
        dtype=parsed.dtype,
        channels_last=parsed.channels_last,
        **_options.rewriting(parsed),
    )
    print(report)
    return 0
