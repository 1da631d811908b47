"""Our files in ONNX Runtime's own tools, and `convert`'s half precision for people with only a file."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import InferenceSession, quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from support import hosts, onnx_files
from torch import nn

import trt_plugins
from trt_plugins import PluginError, ops
from trt_plugins.cli import main

CPU = ["CPUExecutionProvider"]


@pytest.fixture
def upsampler(tmp_path):
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), trt_plugins.nn.CARAFEPack(16, 2), nn.Conv2d(16, 4, 3)
    path, x = tmp_path / "float.onnx", torch.randn(1, 3, 12, 12)
    trt_plugins.export(nn.Sequential(*layers), x, path, input_names=["x"], dynamo=False)
    return path


def relative_error(path, reference, **feed):
    (actual, *_), (expected, *_) = (onnx_files.run(file, **feed) for file in (path, reference))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def opens(path):
    try:
        InferenceSession(path, providers=CPU)
    except Exception as error:
        assert "trt_plugins:Carafe" in str(error)
        return False
    return True


def test_patch_lasts_until_the_last_one_ends(upsampler):
    assert not opens(upsampler)
    lasting = trt_plugins.patch_onnxruntime()
    with pytest.raises(KeyError), trt_plugins.patch_onnxruntime():
        raise KeyError
    assert opens(upsampler) and trt_plugins.ort_session(upsampler, CPU)
    with trt_plugins.patch_onnxruntime():
        lasting.undo()
        lasting.undo()
        assert opens(upsampler)
    assert not opens(upsampler)


def test_patch_keeps_the_callers_arguments(upsampler):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    with trt_plugins.patch_onnxruntime():
        session = InferenceSession(upsampler, options, CPU, [{}])
        InferenceSession(path_or_bytes=upsampler.read_bytes(), sess_options=options)
    session.set_providers(CPU)
    assert session.get_session_options().intra_op_num_threads == 3


def test_static_int8_quantizer(upsampler):
    class Images(quantization.CalibrationDataReader):
        images = iter(torch.randn(8, 1, 3, 12, 12).numpy())

        def get_next(self):
            return next(({"x": x} for x in self.images), None)

    with trt_plugins.patch_onnxruntime():
        quantization.quantize_static(upsampler, path := upsampler.with_name("int8.onnx"), Images())
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert kinds.count("Carafe") == 1 and "QuantizeLinear" in kinds
    assert 1e-3 < relative_error(path, upsampler, x=torch.randn(1, 3, 12, 12).numpy()) < 0.05


@pytest.mark.parametrize("dtype", ["float16", torch.float16, np.float16, np.dtype("float16")])
def test_convert_to_float16(dtype, upsampler):
    report = trt_plugins.convert(upsampler, path := upsampler.with_name("half.onnx"), dtype=dtype)
    assert report.plugin_nodes == {"Carafe": 1} and "float16's range" in report.not_compared[0]
    assert {x.data_type for x in onnx.load(path).graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert 1e-5 < relative_error(path, upsampler, x=torch.randn(1, 3, 12, 12).numpy()) < 2e-3


def test_convert_refuses_other_types(upsampler):
    with pytest.raises(PluginError, match="dtype is 'int8', expected one of float32, float16"):
        trt_plugins.convert(upsampler, upsampler, dtype="int8")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_convert_keeps_the_boxes_of_a_stock_file_exact(dtype, tmp_path):
    text = """g (float[1, 2, 1, 3000] x, float[1, 5] boxes) => (float[1, 2, 1, 1] y) {
        features = Conv(x, w)  y = MaxRoiPool<pooled_shape = [1, 1]>(features, boxes) }"""
    identity = np.eye(2, dtype=np.float32)[..., None, None]
    onnx.save(onnx_files.parse(text, 13, w=identity), stock := tmp_path / "stock.onnx")
    path = tmp_path / "half.onnx"
    assert main(["convert", str(stock), str(path), "--dtype", dtype]) == 0
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    (pool,) = (node for node in model.graph.node if node.op_type == "RoiMaxPool")
    assert pool.input[1] == "boxes"
    assert model.graph.initializer[0].data_type == getattr(onnx.TensorProto, dtype.upper())


def by_onnxruntimes_converter(function, inputs, folder):
    names = [f"x{at}" for at in range(len(inputs))]
    trt_plugins.export(hosts.Function(function), inputs, folder / "a.onnx", input_names=names)
    halved = convert_float_to_float16(onnx.load(folder / "a.onnx"), keep_io_types=True)
    onnx.save(halved, folder / "b.onnx")
    report = trt_plugins.convert(folder / "b.onnx", folder / "c.onnx")
    assert not trt_plugins.convert(folder / "c.onnx", folder / "d.onnx").repaired
    feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
    return report, onnx_files.run(folder / "c.onnx", **feed)


def test_boxes_that_another_converter_cast_are_exact_again(tmp_path):
    """Float16 would round the box to the next column."""
    x, boxes = torch.randn(1, 2, 1, 3000).half().float(), torch.tensor([[0, 2049.0, 0, 2049, 0]])
    report, (y,) = by_onnxruntimes_converter(
        lambda x, at: ops.roi_pool(x, at, 1), (x, boxes), tmp_path
    )
    assert "stay rounded" not in report.repaired[0]
    np.testing.assert_array_equal(y.ravel(), x[0, :, 0, 2049])


def test_scores_that_it_computed_in_float16_are_reported(tmp_path):
    def keep(boxes, scores):
        return ops.nms(boxes, 2 * scores, max_count=2)

    boxes, scores = torch.tensor([[[0.0, 0, 4, 4], [9, 9, 12, 12]]]), torch.tensor([[0.25, 0.5]])
    report, (kept, indices) = by_onnxruntimes_converter(keep, (boxes, scores), tmp_path)
    assert ["stay rounded" in line for line in report.repaired] == [False, True]
    assert (kept.tolist(), indices.tolist()) == ([[1, 0.5]], [[1, 0]])
