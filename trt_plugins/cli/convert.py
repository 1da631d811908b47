"""Rewrite an ONNX file's nodes as ours, or ours as standard ones."""

import argparse

from trt_plugins.cli import _options
from trt_plugins.onnx.convert import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source")
    parser.add_argument("target")
    _options.add_rewriting(parser)


def run(parsed: argparse.Namespace) -> int:
    print(convert(parsed.source, parsed.target, portable=parsed.portable, deconv=parsed.deconv))
    return 0
