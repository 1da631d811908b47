"""onnxsim checks its work in sessions of its own."""

import onnx
import pytest
import torch
from support import hosts
from support.compare import assert_matches

import trt_plugins

pytestmark = pytest.mark.full


def test_simplifies_and_checks_our_file(tmp_path):
    import onnxsim

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), trt_plugins.nn.CARAFEPack(8, 2)).eval()
    x, path = torch.randn(1, 3, 6, 7), tmp_path / "model.onnx"
    trt_plugins.export(model, x, path, dynamo=False)
    with pytest.raises(Exception, match="trt_plugins:Carafe"):
        onnxsim.simplify(onnx.load(path), check_n=2)
    with trt_plugins.patch_onnxruntime():
        simplified, is_same = onnxsim.simplify(onnx.load(path), check_n=2)
    assert is_same and hosts.plugin_nodes(simplified) == ["Carafe"]
    assert_matches(hosts.run_session(hosts.session(simplified), [x]), model(x))
