"""Compares a runtime's results with a reference: a whole file, or one of our nodes."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from trt_plugins import native
from trt_plugins.onnx import graphs
from trt_plugins.runtime import runtimes
from trt_plugins.runtime.runtimes import Arrays

# Shares of the largest expected value. A node's results differ only by the order of its sums, and a
# whole network's by that of every layer.
NODE_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}
FILE_TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 1e-1}


@dataclass
class Difference:
    name: str
    error: float
    largest: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance * self.largest

    def __str__(self) -> str:
        verdict = "" if self.passed else "  MISMATCH"
        return f"{self.name}: error {self.error:.3g} on values up to {self.largest:.3g}{verdict}"


def difference(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Difference:
    """NaN and infinity must sit in the same places."""
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    if got.shape != wanted.shape:
        return Difference(
            f"{name} of shape {got.shape}, expected {wanted.shape}", np.inf, largest, tolerance
        )
    differing = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    errors = np.nan_to_num(np.abs(got[differing] - wanted[differing]), nan=np.inf, posinf=np.inf)
    return Difference(
        name,
        float(errors.max(initial=0)),
        largest,
        0 if expected.dtype.kind in "iub" else tolerance,
    )


def plain_results(node: onnx.NodeProto, values: Arrays) -> Arrays:
    """By the op's plain CPU kernel, which no runtime takes where a tuned one applies."""
    arrays = [np.ascontiguousarray(values[name]) for name in node.input if name]
    types = [native.TensorType(x.dtype.name, x.shape) for x in arrays]
    plan = native.Plan(
        native.Node(node.op_type, graphs.attributes_of(node)), types, cuda=False, kernel="plain"
    )
    outputs = [np.empty(shape, dtype) for dtype, shape in plan.outputs]
    plan.run([x.ctypes.data for x in arrays + outputs], threads=os.cpu_count() or 1)
    return dict(zip(node.output, outputs, strict=True))


def compare_node(
    runtime: str, node: onnx.NodeProto, values: Arrays, expected: Arrays
) -> Difference:
    """Runs the node alone, and gives its worst output."""
    feed = {name: values[name] for name in node.input if name}
    model = graphs.single_node_model(
        node, {name: native.TensorType(x.dtype.name, x.shape) for name, x in feed.items()}
    )
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "node.onnx"))
        actual = runtimes.load(runtime, path, feed).run()
    rounded = graphs.attributes_of(node).get("allow_tf32") and runtime != runtimes.ORT_CPU
    tolerance = max(
        NODE_TOLERANCES[values[node.input[0]].dtype.name],
        NODE_TOLERANCES["float16"] if rounded else 0,
    )
    differences = [
        difference(graphs.label(node), actual[name], expected[name], tolerance)
        for name in node.output
    ]
    return min(differences, key=lambda found: (found.passed, -found.error))
