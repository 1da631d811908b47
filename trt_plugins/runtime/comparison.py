"""Compares a runtime's results with a reference: a whole file, or one of our nodes."""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trt_plugins import native
from trt_plugins.onnx import graphs, layout, storage
from trt_plugins.onnx.report import Report
from trt_plugins.runtime import runtimes
from trt_plugins.runtime.runtimes import Arrays


class Tolerance(NamedTuple):
    """The errors that rounding explains, as shares of the largest expected value."""

    #: One node's results differ only by the order of its sums.
    node: float
    #: A whole network's differ by that of every layer.
    file: float


#: By the name of the type that is computed in. Integers must be equal.
TOLERANCES = {
    "float64": Tolerance(node=1e-10, file=1e-8),
    "float32": Tolerance(node=1e-4, file=2e-3),
    "float16": Tolerance(node=2e-3, file=2e-2),
    "bfloat16": Tolerance(node=2e-2, file=1e-1),
}


def file_tolerance(model: ir.Model) -> float:
    """That of the coarsest type in the file, and at least float32's."""
    values = [value for node in graphs.every_node(model) for value in graphs.inputs_of(node)]
    types = {value.dtype for value in [*values, *model.graph.outputs]}
    types |= {tensor.dtype for tensor in map(graphs.constant_tensor, values) if tensor is not None}
    casts = (node for node in graphs.every_node(model) if graphs.is_standard(node, "Cast"))
    types |= {graphs.attributes_of(node).get("to") for node in casts}
    names = {name for dtype, name in graphs.TYPE_NAMES.items() if dtype in types}
    return max(TOLERANCES[name].file for name in {"float32", *names} & TOLERANCES.keys())


def has_values(array: np.ndarray) -> bool:
    """Whether a comparison with this array could show a difference in a number."""
    return bool(array.size) and (array.dtype.kind != "f" or bool(np.isfinite(array).any()))


def tensors_of(outputs: dict[str, Any]) -> Arrays:
    """Gives each tensor of a sequence a name of its own. A missing output counts as empty."""
    tensors: Arrays = {}
    for name, y in outputs.items():
        if isinstance(y, list) and y:
            tensors |= {f"{name}[{at}]": np.asarray(item) for at, item in enumerate(y)}
        else:
            tensors[name] = np.asarray([] if y is None else y)
    return tensors


@dataclass
class Difference:
    name: str
    error: float
    largest: float
    tolerance: float
    #: False if the expected array is empty, or has no finite value.
    has_values: bool = True

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance * self.largest

    def __str__(self) -> str:
        if self.passed and not self.has_values:
            return f"{self.name}: no finite value to compare"
        verdict = "" if self.passed else "  MISMATCH"
        return f"{self.name}: error {self.error:.3g} on values up to {self.largest:.3g}{verdict}"


def nonzero_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The size of each error between arrays of one shape. A misplaced NaN or infinity is infinite."""
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    differing = (got != wanted) & ~(np.isnan(got) & np.isnan(wanted))
    return np.nan_to_num(np.abs(got[differing] - wanted[differing]), nan=np.inf, posinf=np.inf)


def difference(name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float) -> Difference:
    """NaN and infinity must sit in the same places."""
    if "O" in (actual.dtype.kind, expected.dtype.kind):
        return Difference(name, 0 if np.array_equal(actual, expected) else np.inf, 0, 0)
    got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
    if got.shape != wanted.shape:
        return Difference(
            f"{name} of shape {got.shape}, expected {wanted.shape}", np.inf, largest, tolerance
        )
    return Difference(
        name,
        float(nonzero_errors(got, wanted).max(initial=0)),
        largest,
        0 if expected.dtype.kind in "iub" else tolerance,
        has_values(wanted),
    )


def node_tolerance(arrays: Iterable[np.ndarray], uses_tf32: bool) -> float:
    """For one node on these inputs. TF32 has the precision of float16."""
    names = [x.dtype.name for x in arrays] + ["float16"] * uses_tf32
    return max(TOLERANCES[name].node for name in names if name in TOLERANCES)


def run_plain(node: native.Node, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """By the op's plain CPU kernel, which no runtime takes where a tuned one applies."""
    arrays = list(map(np.ascontiguousarray, arrays))
    types = [native.TensorType(x.dtype.name, x.shape) for x in arrays]
    plan = native.Plan(node, types, cuda=False, kernel="plain")
    outputs = [np.empty(shape, dtype) for dtype, shape in plan.outputs]
    plan.run([x.ctypes.data for x in arrays + outputs], threads=os.cpu_count() or 1)
    return outputs


def plain_results(node: ir.Node, values: Arrays) -> Arrays:
    """`run_plain` of a graph's node, with its inputs and outputs by name."""
    arrays = [values[graphs.name_of(x)] for x in graphs.inputs_of(node)]
    outputs = run_plain(native.Node(node.op_type, graphs.attributes_of(node)), arrays)
    return dict(zip(map(graphs.name_of, node.outputs), outputs, strict=True))


def _carry_bfloat16_as_float32(graph: ir.Graph) -> None:
    """Casts a graph's inputs and outputs, since a session's `run` cannot take or give bfloat16."""
    narrow, wide = ir.DataType.BFLOAT16, ir.DataType.FLOAT
    for x in (x for x in graph.inputs if x.dtype == narrow):
        uses, cast = list(x.uses()), ir.node("Cast", [x], {"to": narrow})
        graph.insert_before(graph[0], cast)
        for user, position in uses:
            user.replace_input_with(position, cast.outputs[0])
        x.type = ir.TensorType(wide)
    for at, y in enumerate(graph.outputs):
        if y.dtype == narrow:
            name, y.name = y.name, f"{y.name}_bfloat16"
            widened = ir.Value(name=name, type=ir.TensorType(wide), shape=y.shape)
            graph.append(ir.node("Cast", [y], {"to": wide}, outputs=[widened]))
            graph.outputs[at] = widened


def compare_node(
    runtime: str, node: ir.Node, values: Arrays, expected: Arrays, channels_last: bool = False
) -> Difference:
    """Runs the node alone, or its channels-last form between Transposes, and gives its worst output."""
    feed = {name: values[name] for name in map(graphs.name_of, graphs.inputs_of(node))}
    uses_tf32 = bool(graphs.attributes_of(node).get("allow_tf32")) and runtime != runtimes.ORT_CPU
    tolerance = node_tolerance(feed.values(), uses_tf32)
    model = graphs.single_node_model(
        node, {name: native.TensorType(x.dtype.name, x.shape) for name, x in feed.items()}
    )
    if channels_last:
        layout.to_channels_last(model, Report(""))
    _carry_bfloat16_as_float32(model.graph)
    feed |= {name: x.astype("float32") for name, x in feed.items() if x.dtype.name == "bfloat16"}
    with tempfile.TemporaryDirectory() as folder:
        storage.write_model(model, path := Path(folder, "node.onnx"))
        actual = runtimes.load(runtime, path, feed).run()
    differences = [
        difference(graphs.label(node), actual[name], expected[name], tolerance) for name in actual
    ]
    return min(differences, key=lambda found: (found.passed, -found.error))
