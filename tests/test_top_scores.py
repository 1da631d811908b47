"""TopScores against a stable sort, and as the replacement of a TopK."""

import math

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from support import hosts, nodes
from support.compare import assert_matches

import trt_plugins
from trt_plugins import PluginError, native, ops
from trt_plugins.onnx import rewrites, storage

pytestmark = pytest.mark.sanitized
SCORES = {
    "distinct": lambda shape: torch.randn(shape),
    "rising": lambda shape: torch.randn(shape).sort().values,
    "few values": lambda shape: torch.randn(shape).round(),
    "one value": lambda shape: torch.full(shape, -math.inf),
    "unusual": lambda shape: torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45])[
        torch.randint(6, shape)
    ],
}


def reference(scores, count):
    return [y[:, :count] for y in scores.sort(descending=True, stable=True)]


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(
    ("rows", "length", "count"),
    [(3, 1, 1), (2, 77, 77), (3, 2049, 5), (2, 16385, 6144), (1, 201600, 1000), (2, 70000, 6000)],
)
def test_every_kernel_matches_a_stable_sort(rows, length, count, kind, device):
    scores, op = SCORES[kind]((rows, length)), native.op_table()["TopScores"]
    call = nodes.NodeCall("TopScores", {"count": count}, [scores]).to(device)
    for kernel in op.cuda_kernels if device == "cuda" else op.cpu_kernels:
        assert_matches(nodes.run_guarded(call, kernel), reference(scores, count), exact=True)


@pytest.mark.parametrize("host", hosts.HOSTS)
@pytest.mark.parametrize("count", [40, 7000])
def test_one_session_takes_other_sizes(host, count, device):
    def call_of(shape):
        return nodes.NodeCall("TopScores", {"count": count}, [torch.randn(shape)]).to(device)

    run = hosts.opened(host, call_of((2, 20000)))
    for call in map(call_of, [(2, 20000), (1, count), (0, count)]):
        assert_matches(run(call), reference(call.inputs[0], count), exact=True)


def test_too_short_a_row_is_refused():
    with pytest.raises(PluginError, match="TopScores: the number of scores in a row is 3"):
        ops.top_scores(torch.zeros(1, 3), 4)


def top_k_file(path, count, **attributes):
    graph = helper.make_graph(
        [helper.make_node("TopK", ["x", "k"], ["top", "places"], **attributes)],
        "top",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, "length"])],
        [
            helper.make_tensor_value_info("top", TensorProto.FLOAT, [2, count]),
            helper.make_tensor_value_info("places", TensorProto.INT64, [2, count]),
        ],
        [numpy_helper.from_array(np.array([count]), "k")],
    )
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


@pytest.mark.parametrize(
    ("count", "largest", "is_taken", "is_rejected"),
    [(3840, 1, False, False), (3841, 1, True, False), (3841, 0, False, True)],
)
def test_convert_takes_what_tensorrt_refuses(count, largest, is_taken, is_rejected, tmp_path):
    source, ours = (
        top_k_file(tmp_path / "stock.onnx", count, largest=largest),
        tmp_path / "ours.onnx",
    )
    report = trt_plugins.convert(source, ours)
    assert report.plugin_nodes == ({"TopScores": 1} if is_taken else {})
    assert len(report.rejected_by_tensorrt) == len(report.kept) == is_rejected
    back = trt_plugins.convert(ours, tmp_path / "back.onnx", portable=True)
    assert not back.plugin_nodes and len(back.rejected_by_tensorrt) == (count > 3840)
    feed = {"x": SCORES["few values"]((2, 5000)).numpy()}
    expected, *others = (
        trt_plugins.ort_session(path, ["CPUExecutionProvider"]).run(None, feed)
        for path in (source, ours, back.path)
    )
    for actual in others:
        np.testing.assert_equal(actual, expected)


def test_a_short_top_k_becomes_ours_for_the_gpu(tmp_path):
    model = storage.load_model(top_k_file(tmp_path / "stock.onnx", 100))
    rewrites.to_top_scores(model)
    assert [node.op_type for node in model.graph] == ["TopScores"]


@pytest.mark.gpu
def test_load_onnx_gives_the_results_of_top_k(tmp_path):
    model = trt_plugins.load_onnx(top_k_file(tmp_path / "stock.onnx", 100), device="cuda")
    for _ in range(3):
        scores = SCORES["few values"]((2, 30000)).cuda()
        assert_matches(list(model(x=scores).values()), reference(scores, 100), exact=True)
    assert model.captured_shapes
