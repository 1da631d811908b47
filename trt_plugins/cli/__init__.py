"""The `trt-plugins` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from trt_plugins import __version__
from trt_plugins.cli import (
    bench,
    build,
    convert,
    detect,
    doctor,
    export,
    export_detector,
    path,
    verify,
)
from trt_plugins.errors import PluginError, first_line


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 on a mismatch or a failed check, and 2 on bad input."""
    parser = argparse.ArgumentParser(
        prog="trt-plugins", description="Export, build and check models with trt_plugins nodes."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (export, export_detector, convert, build, detect, verify, bench, doctor, path):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2].replace("_", "-"),
            help=module.__doc__,
            description=module.__doc__,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    parsed = parser.parse_args(arguments)
    try:
        return int(parsed.run(parsed))
    except (PluginError, ModuleNotFoundError, OSError, MemoryError) as error:
        print(f"trt-plugins {parsed.command}: {first_line(error)}", file=sys.stderr)
        return 2
