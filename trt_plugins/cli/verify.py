"""Run an ONNX file on every runtime present, and compare its outputs and each of our nodes."""

import argparse

import onnx

from trt_plugins import files, native
from trt_plugins.cli import _options
from trt_plugins.errors import first_line
from trt_plugins.onnx import graphs
from trt_plugins.runtime import comparison, probing, runtimes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model")
    _options.add_inputs(parser)
    parser.add_argument(
        "--tolerance", type=float, help="for the outputs, as a share of each one's largest value"
    )


def _precision(model: onnx.ModelProto) -> str:
    types = set(graphs.Facts(model).types.values())
    return next(
        (name for name in ("bfloat16", "float16") if native.TYPE_CODES[name] in types), "float32"
    )


def run(parsed: argparse.Namespace) -> int:
    model = files.load_model(parsed.model, weights=False)
    feed, nodes = (
        _options.inputs_for(parsed.model, parsed),
        list(filter(graphs.is_ours, model.graph.node)),
    )
    values = probing.values_inside(
        parsed.model, [name for node in nodes for name in node.input], feed
    )
    plain = [comparison.plain_results(node, values) for node in nodes]
    tolerance = (
        comparison.FILE_TOLERANCES[_precision(model)]
        if parsed.tolerance is None
        else parsed.tolerance
    )
    print("Inputs: " + ", ".join(f"{name} {list(x.shape)}" for name, x in feed.items()))
    print(
        f"Outputs are compared with {runtimes.ORT_CPU}'s, and each node with its plain CPU kernel on the same inputs."
    )
    if nested := sum(map(graphs.is_ours, graphs.all_nodes(model))) - len(nodes):
        print(f"{nested} nodes inside subgraphs are compared only through the outputs.")

    failed = False
    for runtime, missing in runtimes.survey().items():
        print(f"{runtime}: skipped, {missing}" if missing else f"{runtime}:")
        if missing:
            continue
        try:
            outputs = runtimes.load(runtime, parsed.model, feed, tf32=False).run()
            whole = [
                comparison.difference(f"output '{name}'", y, values[name], tolerance)
                for name, y in outputs.items()
            ]
            each = [
                comparison.compare_node(runtime, node, values, expected)
                for node, expected in zip(nodes, plain, strict=True)
            ]
        except Exception as error:
            print(f"  FAILED: {first_line(error)}")
            failed = True
            continue
        print(*(f"  {found}" for found in whole + each), sep="\n")
        if departing := next((found for found in each if not found.passed), None):
            print(f"  The first node that departs is {departing.name}.")
        elif each and not all(found.passed for found in whole):
            print(
                "  Every plugin node agrees: the network amplifies rounding, or a standard node departs."
            )
        failed |= not all(found.passed for found in whole + each)
    print("FAILED" if failed else "OK")
    return int(failed)
