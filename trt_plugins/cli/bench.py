"""Time one or two ONNX files on every runtime present."""

import argparse

from trt_plugins.cli import _options
from trt_plugins.errors import first_line
from trt_plugins.runtime import runtimes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument(
        "other", nargs="?", help="a file with the same inputs, such as a portable export"
    )
    _options.add_inputs(parser)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each")


def run(parsed: argparse.Namespace) -> int:
    _options.require_finite("--seconds", parsed.seconds)
    _options.load_with_same_inputs(parsed.model, parsed.other)
    feed = _options.inputs_for(parsed.model, parsed)
    paths = list(filter(None, (parsed.model, parsed.other)))
    _options.print_inputs(feed)

    failed = False
    for runtime, missing in runtimes.survey().items():
        if missing:
            print(f"{runtime}: skipped, {missing}")
            continue
        note = ", with copies to and from the GPU" if runtime == runtimes.ENGINE else ""
        print(f"{runtime}{note}:")
        times: list[float] = []
        for path in paths:
            try:
                loaded = runtimes.load_fastest(runtime, path, feed)
                times.append(loaded.milliseconds(parsed.seconds))
            except Exception as error:
                print(f"  {path}: FAILED, {first_line(error)}")
                failed = True
                continue
            print(
                f"  {path}: {times[-1]:.3f} ms"
                + (f", {times[1] / times[0]:.2f} times the first" if len(times) > 1 else "")
            )
            for feature, reason in loaded.why_not.items():
                print(f"    Without {feature}: {reason}")
    return int(failed)
