"""Measures how large each value of a float32 graph gets on the example."""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trt_plugins.exporting import check, inputs
from trt_plugins.exporting.subject import Call
from trt_plugins.onnx import graphs, storage


def largest_values(model: ir.Model, call: Call) -> dict[ir.Value, float]:
    """The largest magnitude of each float32 value of the main graph.

    The model's types must have been inferred. Raises if it cannot be run.
    """
    graph, given = model.graph, graphs.graph_inputs(model)
    values = [*given, *(value for node in graph for value in node.outputs if value.name)]
    values = [value for value in values if value.dtype == ir.DataType.FLOAT]
    probes, outputs = [], list(graph.outputs)
    for at, value in enumerate(values):
        size = ir.node("Abs", [value], outputs=[ir.Value(name=f"trt_plugins_size_{at}")])
        largest = ir.Value(name=f"trt_plugins_largest_{at}", type=value.type)
        probes += [size, ir.node("ReduceMax", size.outputs, {"keepdims": 0}, outputs=[largest])]
    graph.extend(probes)
    graph.outputs.extend(probe.outputs[0] for probe in probes[1::2])
    try:
        with tempfile.TemporaryDirectory() as folder:
            storage.write_model(model, path := Path(folder, "probed.onnx"))
            feed = inputs.feed_for(given, inputs.pairings(given, call)[0], call)
            results = check.cpu_session(path).run(None, feed)[len(outputs) :]
    finally:
        del graph.outputs[len(outputs) :]
        graph.remove(probes, safe=True)
    # An infinite value is a mask, which every type holds.
    return {value: float(y) for value, y in zip(values, results, strict=True) if np.isfinite(y)}
