"""Every upstream result in the golden folder, on every host, device and type."""

import pytest
import torch
from support import hosts
from support.compare import assert_matches
from support.golden import Golden

from trt_plugins.compat import mmcv
from trt_plugins.ops._convolution import _standard_conv
from trt_plugins.ops._operator import Operator


def pytest_generate_tests(metafunc):
    folder = metafunc.config.getoption("--golden")
    paths = sorted(folder.rglob("*.npz"))
    assert paths, f"{folder} holds no .npz file"
    # test_nms.py takes those, whose results are lists of indices.
    paths = [path for path in paths if path.parent.name != "nms"]
    metafunc.parametrize("path", paths, ids=[f"{path.parent.name}/{path.stem}" for path in paths])


def only_our_nodes_in(dtype, monkeypatch):
    """ONNX Runtime lacks bfloat16 for most standard operators, so the casts go next to our nodes."""
    call = Operator.__call__

    def between_casts(self, *inputs, **attributes):
        if self.op.name == "ConvND" and _standard_conv(attributes):
            return call(self, *inputs, **attributes)
        cast = [
            x.to(dtype) if x is not None and self.op.input(at).role == "features" else x
            for at, x in enumerate(inputs)
        ]
        result = call(self, *cast, **attributes)
        return (result[0].float(), result[1]) if isinstance(result, tuple) else result.float()

    monkeypatch.setattr(Operator, "__call__", between_casts)


@pytest.mark.parametrize("host", hosts.HOSTS)
def test_result(path, host, device, dtype, monkeypatch):
    case = Golden(path)
    function, expected = case.function(dtype), case.arrays["expected"]
    if host == "onnxruntime" and dtype == torch.bfloat16:
        only_our_nodes_in(dtype, monkeypatch)
        function = case.function(torch.float32)
    actual, *indices = hosts.HOSTS[host](function, case.inputs(device))

    if case.meta["exact"]:
        # ONNX Runtime may skip the rounding between a cast and a node that it runs in float32.
        assert_matches(actual.to(dtype), expected.to(dtype), exact=True)
    elif dtype == torch.float32:
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)
    else:
        assert_matches(actual, expected, dtype)
    if indices and dtype == torch.float32:
        assert_matches(indices[0], case.arrays["expected_indices"])
    elif indices:
        # Rounding makes new ties, so an index only has to point at its maximum.
        pointed = case.arrays["x"].flatten(2).gather(2, indices[0].cpu().flatten(2))
        assert_matches(pointed.to(dtype), expected.flatten(2).to(dtype), exact=True)


def test_further_results(path, device):
    """Gradients, masks and argmax, where a file has them. The output stays the same with gradients."""
    case = Golden(path)
    inputs = [x.requires_grad_(x.is_floating_point()) for x in case.inputs(device)]
    output = hosts.in_pytorch(case.function(torch.float32), inputs)[0]
    torch.testing.assert_close(output.cpu(), case.arrays["expected"], atol=1e-4, rtol=1e-4)

    for name in case.arrays.keys() - {"expected", "expected_indices", *case.meta["inputs"]}:
        expected = case.arrays[name]
        if name.startswith("expected_grad_"):
            wanted = inputs[case.names.index(name.removeprefix("expected_grad_"))]
            (actual,) = torch.autograd.grad(output.sum(), wanted, retain_graph=True)
        elif name == "expected_masks":
            pack = mmcv.CARAFEPack(**case.attrs)
            pack.load_state_dict({key: case.arrays[key] for key in case.names[1:]})
            actual = pack.kernel_normalizer(
                pack.content_encoder(pack.channel_compressor(case.arrays["x"]))
            )
        else:
            assert name == "expected_argmax", f"unknown array {name}"
            weights = torch.randn(output.shape)
            (actual,) = torch.autograd.grad(
                output, inputs[0], weights.to(device), retain_graph=True
            )
            expected = gradient_by_argmax(
                case.arrays["x"], case.arrays["rois"], expected.long(), weights
            )
        torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)


def gradient_by_argmax(x, rois, argmax, weights):
    """No argmax is ever written, so it shows only in where each bin's gradient goes."""
    per_image = rois.dim() == 3
    images = (
        torch.arange(len(x)).repeat_interleave(rois.shape[1]) if per_image else rois[:, 0].long()
    )
    argmax, weights = (tensor.reshape(len(images), x.shape[1], -1) for tensor in (argmax, weights))
    place = images[:, None, None], torch.arange(x.shape[1])[:, None], argmax.clamp(min=0)
    return (
        torch.zeros_like(x)
        .flatten(2)
        .index_put(place, weights * (argmax >= 0), accumulate=True)
        .view_as(x)
    )
