"""Which files examples/serve.py batches, and how. tests/full/test_triton.py runs the server."""

import importlib.util

import numpy as np
import onnx
import pytest
from support import onnx_files

import trt_plugins
from examples.serving import batching, model_file
from examples.serving.batching import BatchSizes, CannotBatch
from examples.serving.model_file import FreeSize, Signature, Tensor
from trt_plugins import PluginError

ROI_POOL = "y = MaxRoiPool <pooled_shape = [2, 2]> (x, boxes)"


def saved(folder, text):
    onnx.save(onnx_files.parse(f"net {text}"), folder / "model.onnx")
    return folder / "model.onnx"


def batch_sizes(path):
    signature = model_file.read_signature(path)
    sizes = batching.sizes_from_shapes(signature, max_batch=8)
    batching.check_rows_are_independent(model_file.load(path, "cpu", 0), signature, sizes)
    return sizes


@pytest.mark.parametrize(
    ("text", "least", "most"),
    [
        ("(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Softmax <axis = 1> (x) }", 1, 8),
        ("(float16[N] a, float16[M] b) => (float16[K] y) { y = Add(a, b) }", 1, 8),
        ("(int64[N] x) => (int64[N] y) { y = Neg(x) }", 1, 8),
        ("(uint8[4, 5] x) => (float[4, 5] y) { y = Cast <to = 1> (x) }", 4, 4),
        (
            "(float[N, W] x) => (float[N] y) <int64 at = {200}> { y = Gather <axis = 1> (x, at) }",
            1,
            8,
        ),
    ],
)
def test_batched(text, least, most, tmp_path):
    assert batch_sizes(saved(tmp_path, text)) == BatchSizes(least, most)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[1, 3] x) => (float[1, 3] y) { y = Relu(x) }", "fixed at 1"),
        ("(float[N, 3] x, float k) => (float[N, 3] y) { y = Mul(x, k) }", "'k' is a scalar"),
        (
            f"(float[N, 2, 8, 8] x, float[K, 5] boxes) => (float[K, 2, 2, 2] y) {{ {ROI_POOL} }}",
            "the boxes in 'boxes' name their images",
        ),
        (
            """(float[N, 2, 8, 8] x, float[K, 5] scaled) => (float[K, 2, 2, 2] y) {
                boxes = Abs(scaled)
                y = trt_plugins.RoiPyramid <pooled_shape = [2, 2], spatial_scales = [1.0]> (boxes, x)
            }""",
            "'y' depended on the rest",
        ),
        (
            """(float[N, 2, 8, 8] x, float[K, 4] boxes, int64[K] image) => (float[K, 2, 1, 1] y) {
                y = RoiAlign(x, boxes, image)
            }""",
            "trial",
        ),
        (
            "(float[N, 3] x, float[3] k) => (float[N, 3] y) { y = Mul(x, k) }",
            "different first axes",
        ),
        ("(float[N, 3] x) => (float[N, 3] y) { y = Floor(x) }", "the same for every request"),
        ("(float[N, 3] x) => (float[3, N] y) { y = Transpose(x) }", "output 'y' is not the batch"),
        ("(float[N, 3] x) => (float[M, 3] y) { y = Concat <axis = 0> (x, x) }", "a batch of 1"),
        ("(float[N, 3] x) => (float[N, 3] y) { y = Softmax <axis = 0> (x) }", "depended on"),
        ("(float[3, 9] x) => (float[3, 9] y) { y = Softmax <axis = 0> (x) }", "depended on"),
        (
            "(float[N, 9000] x) => (float[N, 9000] y) { m = ReduceMean(x) y = Sub(x, m) }",
            "depended on",
        ),
        (
            "(float[N, 3] x) => (float[N, 3] y) { n = Neg(x) y = Sqrt(n) }",
            "the same for every request",
        ),
        (
            "(float[N, W] x) => (float[N] y) <int64 at = {999}> { y = Gather <axis = 1> (x, at) }",
            "a trial on random inputs failed",
        ),
    ],
)
def test_not_batched(text, reason, tmp_path):
    with pytest.raises(CannotBatch, match=reason):
        batch_sizes(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }", "'x' is bfloat16"),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "'y' is not a tensor"),
    ],
)
def test_what_triton_cannot_carry_is_named(text, message, tmp_path):
    with pytest.raises(PluginError, match=message):
        model_file.read_signature(saved(tmp_path, text))


def test_one_call_serves_all_requests_and_fills_a_fixed_batch():
    calls = []

    def negate(feed):
        calls.append(feed["x"].tolist())
        return {"y": -feed["x"]}

    answers = batching.run_together(negate, [{"x": np.array([1, 2])}, {"x": np.array([3])}], 5)
    assert calls == [[1, 2, 3, 3, 3]]
    assert [answer["y"].tolist() for answer in answers] == [[-1, -2], [-3]]


@pytest.mark.parametrize(("max_batch", "most"), [(2, 3), (4, 4), (8, 6)])
def test_batches_stay_within_an_engines_range(max_batch, most):
    x = Tensor("x", "float32", (FreeSize(least=3, usual=4, most=6), 2))
    signature = Signature([x], [Tensor("y", "float32", (FreeSize(), 2))])
    assert batching.sizes_from_shapes(signature, max_batch) == BatchSizes(3, most)


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="needs TensorRT's builder")
def test_engine_with_a_profile(tmp_path):
    source = saved(tmp_path, "(float[N, 3, W] x) => (float[N, 3, W] y) { y = Relu(x) }")
    engine = tmp_path / "model.engine"
    trt_plugins.build_engine(source, engine, shapes={"x": [(2, 3, 4), (4, 3, 8), (6, 3, 16)]})
    assert model_file.read_signature(engine).inputs == [
        Tensor("x", "float32", (FreeSize(2, 4, 6), 3, FreeSize(4, 8, 16)))
    ]
    assert batch_sizes(engine) == BatchSizes(2, 6)
