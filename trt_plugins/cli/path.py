"""Print the path of the library, the registration shim or the CMake package."""

import argparse
from pathlib import Path

from trt_plugins import native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--shim",
        action="store_true",
        help="for trtexec --staticPlugins and Triton's TensorRT back end",
    )
    which.add_argument("--cmake", action="store_true", help="the folder for -Dtrt_plugins_DIR")


def run(parsed: argparse.Namespace) -> int:
    library = Path(native.library_path())
    if parsed.shim:
        print(native.shim_path())
    elif parsed.cmake:
        print(library.parent / "cmake" / "trt_plugins")
    else:
        print(library)
    return 0
