"""Check an ONNX file on every runtime present, or compare a second file with it."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import onnx_ir as ir

from trt_plugins.cli import _options
from trt_plugins.errors import PluginError, first_line
from trt_plugins.onnx import graphs
from trt_plugins.onnx.convert import convert
from trt_plugins.runtime import comparison, probing, runtimes
from trt_plugins.runtime.comparison import Difference
from trt_plugins.runtime.runtimes import ORT_CPU, Arrays


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument(
        "other", nargs="?", help="a file with the same inputs, which should give the same outputs"
    )
    _options.add_inputs(parser)
    parser.add_argument(
        "--tolerance", type=float, help="for the outputs, as a share of each one's largest value"
    )


@dataclass
class Findings:
    """Prints each comparison as it is made, and at the end what they show together."""

    differences: list[Difference] = field(default_factory=list)
    failed_to_run: bool = False

    def add(self, title: str, compare: Callable[[], list[Difference]]) -> list[Difference]:
        print(f"  {title}:")
        try:
            found = compare()
        except Exception as error:
            print(f"    FAILED: {first_line(error)}")
            self.failed_to_run = True
            return []
        print(*(f"    {difference}" for difference in found), sep="\n")
        self.differences += found
        return found

    def conclude(self, reference: Arrays, why_nothing: str) -> int:
        blank = [name for name, y in reference.items() if not comparison.has_values(y)]
        if self.failed_to_run or not all(found.passed for found in self.differences):
            print("FAILED")
        elif blank:
            print(
                f"NOT VERIFIED: output '{blank[0]}' is empty, or has no finite value. Try --inputs."
            )
        elif not any(found.has_values for found in self.differences):
            print(f"NOT VERIFIED: nothing was compared, since {why_nothing}.")
        else:
            print("OK")
            return 0
        return 1


def _compare_outputs(actual: Arrays, expected: Arrays, tolerance: float) -> list[Difference]:
    """By name, or in order where the names differ."""
    if len(actual) != len(expected):
        raise PluginError(f"it gives {len(actual)} outputs, expected {len(expected)}")
    names = expected if actual.keys() == expected.keys() else actual
    return [
        comparison.difference(f"output '{name}'", actual[name], wanted, tolerance)
        for name, wanted in zip(names, expected.values(), strict=True)
    ]


def _compare_file(
    runtime: str, path: str, feed: Arrays, expected: Arrays, tolerance: float
) -> list[Difference]:
    outputs = runtimes.load(runtime, path, feed, tf32=False).run()
    return _compare_outputs(comparison.tensors_of(outputs), expected, tolerance)


def _compare_nodes(
    runtime: str, nodes: list[ir.Node], values: Arrays, plain: list[Arrays]
) -> list[Difference]:
    return [
        comparison.compare_node(runtime, node, values, expected)
        for node, expected in zip(nodes, plain, strict=True)
    ]


def _present_runtimes() -> Iterator[str]:
    for runtime, missing in runtimes.survey().items():
        print(f"{runtime}: skipped, {missing}" if missing else f"{runtime}:")
        if not missing:
            yield runtime


def _portable_outputs(path: str, feed: Arrays) -> Arrays | None:
    """The file's outputs with standard operators in place of ours, which share no code with them."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            convert(path, portable := Path(folder, "portable.onnx"), portable=True)
            return comparison.tensors_of(runtimes.load(ORT_CPU, portable, feed).run())
        except Exception as error:
            print(f"  Outputs are not compared, for lack of a portable form: {first_line(error)}")
            return None


def _verify_one(path: str, model: ir.Model, feed: Arrays, tolerance: float) -> int:
    nodes, findings = list(filter(graphs.is_ours, model.graph)), Findings()
    operands = [graphs.name_of(value) for node in nodes for value in graphs.inputs_of(node)]
    values = probing.values_inside(path, operands, feed)
    outputs = comparison.tensors_of(
        {name: values[name] for name in map(graphs.name_of, model.graph.outputs)}
    )
    plain = [comparison.plain_results(node, values) for node in nodes]
    if nested := sum(map(graphs.is_ours, graphs.every_node(model))) - len(nodes):
        print(
            f"{nested} plugin nodes in subgraphs or functions are compared only through the outputs."
        )

    for runtime in _present_runtimes():
        whole, each = [], []
        if runtime != ORT_CPU:
            whole = findings.add(
                f"Outputs against those of {ORT_CPU}",
                partial(_compare_file, runtime, path, feed, outputs, tolerance),
            )
        elif not nodes and not nested:
            print("  The file runs. Its outputs here are the reference for the other runtimes.")
        elif (standard := _portable_outputs(path, feed)) is not None:
            whole = findings.add(
                "Outputs against those of the file's portable form",
                partial(_compare_outputs, outputs, standard, tolerance),
            )
        if nodes:
            each = findings.add(
                "Each plugin node against its plain CPU kernel, on the same inputs",
                partial(_compare_nodes, runtime, nodes, values, plain),
            )
        if departing := next((found for found in each if not found.passed), None):
            print(f"  The first node that departs is {departing.name}.")
        elif each and not all(found.passed for found in whole):
            print(
                "  Those nodes all agree: the network amplifies rounding, or another node departs."
            )
    return findings.conclude(
        outputs,
        "no second runtime is present and no plugin node could be checked. Give a second file",
    )


def _verify_two(path: str, other: str, feed: Arrays, tolerance: float) -> int:
    expected, findings = comparison.tensors_of(probing.run_on_cpu(path, feed)), Findings()
    for runtime in _present_runtimes():
        if runtime != ORT_CPU or not Path(path).samefile(other):
            findings.add(
                f"Outputs of {other} against those of {path} on {ORT_CPU}",
                partial(_compare_file, runtime, other, feed, expected, tolerance),
            )
    return findings.conclude(expected, "both names are one file")


def run(parsed: argparse.Namespace) -> int:
    _options.require_finite("--tolerance", parsed.tolerance)
    models = _options.load_with_same_inputs(parsed.model, parsed.other)
    feed, tolerance = _options.inputs_for(parsed.model, parsed), parsed.tolerance
    if tolerance is None:
        tolerance = max(map(comparison.file_tolerance, models))
    _options.print_inputs(feed)
    if parsed.other:
        return _verify_two(parsed.model, parsed.other, feed, tolerance)
    return _verify_one(parsed.model, models[0], feed, tolerance)
