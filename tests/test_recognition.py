"""Finding CARAFE and correlation by their arithmetic, in stock exports."""

import re

import numpy as np
import onnx
import pytest
import torch
from support import spellings
from support.onnx_files import convert_and_compare, random

CHANNELS_OF_B = {
    "carafe_by_einsum": 36,
    "carafe_by_matrix_product": 36,
    "carafe_in_groups": 72,
    "carafe_tap_by_tap": 9,
    "carafe_with_reversed_taps": 9,
    "convex_upsampling": 36,
}
SPELLINGS = [name for name in vars(spellings) if re.match("carafe|convex|correlation|stereo", name)]
# The older exporter has no `Tensor.unfold` after a pad.
NEED_DYNAMO = ["carafe_by_matrix_product", "stereo_by_flipped_windows"]
# Batch, height and width: the example's, one row, and past any slice to 64.
SIZES = [(2, 7, 10), (1, 1, 4), (3, 66, 81)]
AXES = {0: "n", 2: "h", 3: "w"}


class Pair(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


def feed(size, channels_of_b=6, dtype=np.float32):
    n, height, width = size
    both = random(n, 6 + channels_of_b, height, width, dtype=dtype)
    return {"a": both[:, :6].copy(), "b": both[:, 6:].copy()}


def stock(function, folder, example, axes=(AXES, AXES), dynamo=False, **options):
    if axes and dynamo:
        options["dynamic_shapes"] = axes
    elif axes:
        options["dynamic_axes"] = dict(zip("ab", axes, strict=True))
    path, inputs = folder / "stock.onnx", tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(
        Pair(function).eval(),
        inputs,
        path,
        input_names=["a", "b"],
        dynamo=dynamo,
        verbose=False,
        **options,
    )
    return onnx.load(path)


def op_types(model):
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def assert_found(name, folder, is_dynamic, **options):
    feeds = [feed(size, CHANNELS_OF_B.get(name, 6)) for size in SIZES[: None if is_dynamic else 1]]
    model = stock(getattr(spellings, name), folder, feeds[0], (AXES, AXES) * is_dynamic, **options)
    converted, report = convert_and_compare(model, folder, *feeds)
    op = "Carafe" if name in CHANNELS_OF_B else "Correlation"
    assert report.plugin_nodes == {op: 1 + (name == "correlation_twice")}, report
    assert len(report.replaced) == report.plugin_nodes[op] and not report.kept
    assert not {"ReduceSum", "ReduceMean", "MatMul", "Einsum"} & set(op_types(converted))
    return converted


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", [name for name in SPELLINGS if name not in NEED_DYNAMO])
def test_spellings(name, is_dynamic, tmp_path):
    if name == "correlation_by_grids" and is_dynamic:
        model = stock(spellings.correlation_by_grids, tmp_path, feed(SIZES[0]))
        _, report = convert_and_compare(model, tmp_path)
        assert not report.plugin_nodes and "size" in report.kept[0]
    else:
        assert_found(name, tmp_path, is_dynamic)


@pytest.mark.parametrize("name", [*NEED_DYNAMO, "stereo_normalised"])
def test_spellings_from_dynamo(name, tmp_path):
    assert_found(name, tmp_path, is_dynamic=True, dynamo=True)


@pytest.mark.parametrize(
    "name", ["carafe_by_einsum", "correlation_with_activations", "stereo_by_assignment"]
)
def test_nothing_else_remains(name, tmp_path):
    assert len(op_types(assert_found(name, tmp_path, is_dynamic=True))) == 1


@pytest.mark.parametrize("name", ["convex_upsampling", "stereo_normalised"])
def test_opset_11(name, tmp_path):
    assert_found(name, tmp_path, is_dynamic=True, opset_version=11)


@pytest.mark.parametrize("name", spellings.LOOK_ALIKES)
def test_look_alikes_stay_and_are_reported(name, tmp_path):
    function, reason = spellings.LOOK_ALIKES[name]
    model = stock(function, tmp_path, feed(SIZES[0]))
    converted, report = convert_and_compare(model, tmp_path, feed(SIZES[0]))
    assert op_types(converted) == op_types(model)
    (line,) = report.kept
    assert re.search(reason, line) and "trt_plugins.ops." in line
