"""The benchmark's stock blocks become our nodes, and those take over their neighbours."""

import onnx_ir as ir
import pytest
import torch
from support import hosts

import trt_plugins
from models import networks, stock_networks

pytestmark = pytest.mark.filterwarnings("error:.*departs")


def pyramid_step(block, coarse, fine):
    return fine + networks.crop_like(block(coarse), fine)


def cost_volume(block, first, second):
    means = block(first, second).flatten(1, 2) / first.shape[1]
    return torch.nn.functional.leaky_relu(means, 0.1)


STEPS = {
    "Carafe": (lambda: stock_networks.CARAFEPack(12), pyramid_step, (1, 12, 3, 4)),
    "Correlation": (stock_networks.SpatialCorrelationSampler, cost_volume, (1, 12, 5, 8)),
}


class BetweenLayers(torch.nn.Module):
    def __init__(self, block, step):
        super().__init__()
        self.block, self.step = block, step
        self.before, self.after = torch.nn.Conv2d(12, 12, 1), torch.nn.LazyConv2d(4, 1)

    def forward(self, first, second):
        return self.after(self.step(self.block, self.before(first), self.before(second)))


@pytest.mark.parametrize("op", STEPS)
def test_only_our_node_is_left_between_the_layers(op, tmp_path):
    make, step, shape = STEPS[op]
    model, inputs = BetweenLayers(make(), step), (torch.randn(shape), torch.randn(1, 12, 5, 8))
    expected = model(*inputs)
    report = trt_plugins.export(model, inputs, path := tmp_path / "m.onnx", dtype=torch.float16)
    assert report.plugin_nodes == {op: 1} and len(report.fused) == 1
    others = [node.op_type for node in ir.load(path).graph if node.op_type not in (op, "Conv")]
    assert others == ["Cast"] * 3
    (actual,) = hosts.run_session(hosts.session(path), inputs)
    torch.testing.assert_close(actual, expected, atol=4e-3, rtol=0)
