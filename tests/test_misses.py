"""A block with a name like one of ours gets our node, or a line that says that it did not."""

import pytest
import torch
from support import blocks, hosts
from torch import nn
from torch.nn import functional

import trt_plugins
from trt_plugins.capture.names import call_like

both_exporters = pytest.mark.parametrize("dynamo", [False, True])


@pytest.fixture
def export(tmp_path):
    def run(function, dynamo=False):
        inputs = tuple(torch.randn(2, 1, 4, 6, 7))
        path = tmp_path / "model.onnx"
        return trt_plugins.export(hosts.Function(function), inputs, path, dynamo=dynamo)

    return run


def lines_about(report, name):
    return [line for line in report.kept if line.partition(": ")[0].endswith(f".{name}")]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("CARAFE2", "ops.carafe("),
        ("CARAFEplus", "ops.carafe("),
        ("MyCorrBlock", "ops.corr_lookup("),
        ("CorrBlock_v2", "ops.corr_lookup("),
        ("build_gwc_volume_norm", "compat.gwcnet.build_gwc_volume("),
        ("correlation_volume", "ops.correlation("),
        ("CostVolumeLayer", "ops.correlation("),
        ("CascadeCornerPooling", "ops.corner_pool("),
        ("PrRoIPool2D", "ops.roi_pool("),
        ("Unpool", "ops.max_unpool("),
    ],
)
def test_names_like_ours(name, call):
    assert call_like(name).startswith(f"trt_plugins.{call}")


@pytest.mark.parametrize("name", ["ColourCorrection", "corrupt", "StopPool", "RoIAlign", "cost"])
def test_other_names(name):
    assert call_like(name) is None


class Gate(nn.Module):
    def forward(self, a, b):
        return a * b.sigmoid()


class CARAFE2(Gate):
    pass


class MyCorrBlock:
    def __init__(self, a, b):
        self.products = self.multiply(a, b)

    @staticmethod
    def multiply(a, b):
        return a * b

    def __call__(self):
        return self.products.tanh()


def get_corr_block(a, b):
    return MyCorrBlock(a, b)


def unused_correlation(a, b):
    return a * b


@both_exporters
def test_each_block_that_got_no_node_has_one_line(export, dynamo):
    upsample = CARAFE2()

    def network(a, b):
        unused_correlation(a, b)
        return upsample(a, b) + upsample(b, a) + get_corr_block(a, b)()

    report = export(network, dynamo)
    assert len(report.kept) == 2
    assert "call trt_plugins.ops.carafe(" in lines_about(report, "CARAFE2")[0]
    assert "call trt_plugins.ops.corr_lookup(" in lines_about(report, "MyCorrBlock")[0]


def correlate(a, b):
    return blocks.build_gwc_volume(a, b, 3, 2).relu()


def corner_pooling(x):
    return x.cummax(2).values * x


@both_exporters
def test_block_around_one_of_our_nodes_has_no_line(export, dynamo):
    report = export(lambda a, b: (correlate(a, b), corner_pooling(a)), dynamo)
    assert (report.plugin_nodes, report.kept) == ({"Correlation": 1, "CornerPool": 1}, [])


def build_gwc_volume(left, right, disparities, groups, limit):
    shifted = (functional.pad(right, (d, -d)) for d in range(disparities))
    products = [left * x if limit is None else (left * x).clamp(max=limit) for x in shifted]
    return torch.stack([x.unflatten(1, (groups, -1)).mean(2) for x in products], 2)


def test_known_name_with_other_arguments(export):
    report = export(lambda a, b: build_gwc_volume(a, b, 3, 2, 100.0))
    (line,) = lines_about(report, "build_gwc_volume")
    assert "not that block's arguments" in line and "compat.gwcnet.build_gwc_volume(" in line


class CorrBlock:
    def __init__(self, fmap1, fmap2, num_levels=1, radius=1):
        self.products = fmap1 * fmap2

    def __call__(self, coords, dilation):
        return self.products + dilation * coords[:, :1]


def test_lookup_whose_second_step_has_other_arguments(export):
    report = export(lambda a, b: CorrBlock(a, b)(a[:, :2], 2))
    assert "not that block's arguments" in lines_about(report, "CorrBlock")[0]


def correlation_volume(a, b):
    return torch.stack([(a * functional.pad(b, (d, -d))).mean(1) for d in range(3)], 1)


def rolled_correlation(a, b):
    return torch.stack([(a * b.roll(d, 3)).mean(1) for d in range(3)], 1)


@both_exporters
def test_block_that_is_found_in_the_graph_has_no_line(export, dynamo):
    def network(a, b):
        known = build_gwc_volume(a.sin(), b.sin(), 3, 2, None)
        return known, correlation_volume(a.cos(), b.cos()), rolled_correlation(a, b)

    report = export(network, dynamo)
    assert report.plugin_nodes == {"Correlation": 2}
    assert lines_about(report, "rolled_correlation")
    assert not lines_about(report, "correlation_volume") + lines_about(report, "build_gwc_volume")


def all_pairs_correlation(a, b):
    return torch.einsum("ncyx,ncvu->nyxvu", a, b) / 2


def test_block_that_builds_the_volume_of_our_lookup_has_no_line(export):
    def network(a, b):
        return trt_plugins.ops.volume_lookup([all_pairs_correlation(a, b)], a[:, :2], 1)

    assert not export(network).kept
    assert export(all_pairs_correlation).kept


def compute_cost_volume(a, b, settings):
    reach, (height, width) = settings["max_disp"], a.shape[2:]
    padded, shifts = functional.pad(b, [reach] * 4), range(2 * reach + 1)
    windows = [padded[..., y : y + height, x : x + width] for y in shifts for x in shifts]
    return torch.stack([(a * window).mean(1) for window in windows], 1)


def test_block_that_takes_its_settings_in_a_dict(export):
    report = export(lambda a, b: compute_cost_volume(a, b, {"max_disp": 1, "pad_size": 1}))
    assert "compute_cost_volume by Correlation, checked" in report.replaced[0]
    assert report.max_difference < 1e-5 and not report.kept
