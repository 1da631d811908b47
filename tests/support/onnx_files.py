"""Small ONNX files from text, and what ONNX Runtime computes for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

import trt_plugins


def parse(text, opset=18, ir_version=10, **weights):
    domains = f'"": {opset}, "trt_plugins": 1, "local": 1, "mmcv": 1'
    model = parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{domains}]>\n{text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def random(*shape, dtype=np.float32):
    return (4 * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def run(path, **feed):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return trt_plugins.ort_session(path, ["CPUExecutionProvider"], options).run(None, feed)


def assert_same(actual, expected, note=""):
    for got, wanted in zip(actual, expected, strict=True):
        share = 4e-3 if wanted.dtype == np.float16 else 2e-5 if wanted.dtype.kind == "f" else 0
        allowed = share * np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=0)
        np.testing.assert_allclose(got, wanted, 0, allowed, err_msg=note, strict=True)


def convert_and_compare(model, folder, *feeds, **options):
    """Converts the model, checks the result on each feed, and gives it with the report."""
    source, target = folder / "source.onnx", folder / "target.onnx"
    onnx.save(model, source)
    report = trt_plugins.convert(source, target, **options)
    onnx.checker.check_model(target)
    for feed in feeds:
        assert_same(run(target, **feed), run(source, **feed))
    return onnx.load(target), report
