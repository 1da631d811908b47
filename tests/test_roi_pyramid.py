"""What the table of cases does not reach: RoiPyramid's edges, thresholds and bad input."""

import math

import onnx
import pytest
import torch
import torchvision
from support import hosts, nodes
from support.compare import assert_matches

import trt_plugins
from trt_plugins import PluginError, native, nn, ops

pytestmark = pytest.mark.sanitized


def in_every_kernel(function, device):
    with nodes.recording() as calls:
        function()
    op = native.op_table()["RoiPyramid"]
    for kernel in op.cuda_kernels if device == "cuda" else op.cpu_kernels:
        layout = native.Layout(kernel in op.channels_last_kernels)
        yield nodes.run_guarded(calls[0].to(device), kernel, layout=layout)[0]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("samples", [0, 1, 2, 3])
def test_samples_on_the_edges_match_torchvision(aligned, samples, device):
    """Boxes on half cells put samples exactly at -1 and at the map's size, which still count."""
    x, corners = torch.randn(1, 8, 4, 5), torch.randint(-6, 16, (400, 2, 2)) / 2
    boxes = torch.cat([torch.zeros(400, 1), corners.amin(1), corners.amax(1)], 1)
    expected = torchvision.ops.roi_align(x, boxes, 2, 1, samples, aligned)
    for actual in in_every_kernel(lambda: nn.RoIAlign(2, 1, samples, aligned)(x, boxes), device):
        assert_matches(actual, expected)


@pytest.mark.parametrize("channels", [261, 272])
def test_more_channels_and_bins_than_one_block_takes(channels, device, dtype):
    x, corners = torch.randn(2, channels, 16, 19).to(dtype), 20 * torch.rand(5, 2, 2)
    boxes = torch.cat([torch.arange(5)[:, None] % 2, corners.amin(1), corners.amax(1)], 1)
    expected = torchvision.ops.roi_align(x.float(), boxes, (13, 11), 1, 2, True)
    for actual in in_every_kernel(lambda: ops.roi_align(x, boxes, (13, 11), 1, 2), device):
        assert_matches(actual, expected, dtype)


def test_a_threshold_is_the_least_area_of_its_level(device):
    maps = [torch.full((1, 8, 2, 2), float(level)) for level in range(3)]
    widths = torch.tensor([1, 3.9999998, 4, 15.999999, 16, 17])
    boxes = [torch.tensor([0, 0, 0, 1.0]) + widths[:, None] * torch.tensor([0, 0, 1, 0])]
    module = nn.RoIPyramid(2, [0.1, 0.1, 0.1], [4, 16])
    for actual in in_every_kernel(lambda: module(maps, boxes), device):
        assert actual.mean((1, 2, 3)).round().tolist() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("options", [{}, {"sampling_ratio": 2}, {"mode": "max"}])
def test_unusable_boxes_give_zeros(options, device):
    good = [0, 1, 1, 3, 3]
    rows = [
        [*good[:at], value, *good[at + 1 :]]
        for at in range(5)
        for value in (math.nan, math.inf, -math.inf, 1e30, -1e30)
    ]
    boxes = torch.tensor([*rows, [-1, *good[1:]], [2, *good[1:]], good])
    x = torch.ones(2, 9, 5, 6)

    def pool(x):
        return ops.roi_pyramid([x, x], boxes.to(x.device), 2, [1, 1], [9], **options)

    for actual in in_every_kernel(lambda: pool(x), device):
        assert not actual[:-1].any() and (actual[-1] == 1).all()
    leaf = x.to(device).requires_grad_()
    pool(leaf)[:-1].sum().backward()
    assert not leaf.grad.any()


@pytest.mark.parametrize("opset", [18, 22])
@pytest.mark.parametrize(
    "options", [{}, {"sampling_ratio": 2}, {"aligned": False}, {"mode": "max"}]
)
def test_portable_form_takes_padding_and_unusable_boxes(options, opset, tmp_path):
    rows = [[-1, 1, 1, 3, 3], [2, 1, 1, 3, 3], [0, math.nan, 1, 3, 3], [0, 1, 1, math.inf, 3]]
    boxes = torch.tensor([*rows, [0, 3, 3, 1, 1], [1, 2, 2, 2, 2], [1, -4.3, 1, 15, 4]])
    inputs = [torch.randn(2, 3, 5, 6), torch.randn(2, 3, 3, 3), boxes]

    def pool(fine, coarse, boxes):
        return ops.roi_pyramid([fine, coarse], boxes, 2, [1, 0.5], [9], **options)

    free = {"fine": [0, 2, 3], "coarse": [0, 2, 3], "boxes": [0]}
    model = hosts.legacy_export(
        pool, inputs, opset_version=18, input_names=list(free), dynamic_axes=free
    )
    model.opset_import[0].version, model.ir_version = opset, 10
    onnx.save(model, tmp_path / "ours.onnx")
    standard = tmp_path / "standard.onnx"
    assert not trt_plugins.convert(tmp_path / "ours.onnx", standard, portable=True).plugin_nodes
    for given in (inputs, [*inputs[:2], boxes[:0]]):
        assert_matches(hosts.run_session(hosts.session(standard), given), pool(*given))


def test_huge_box_visits_only_the_samples_in_the_map(device):
    """It has 2⁴⁴ samples, one per cell, of which 7 by 8 lie between -1 and the map's size."""
    x, side = torch.ones(1, 8, 6, 7), 2.0**21
    boxes = torch.tensor([[0, -side, -side, side, side]] * 8)
    for actual in in_every_kernel(lambda: ops.roi_align(x, boxes, 1, aligned=False), device):
        assert (actual * 2.0**44).unique().tolist() == [7 * 8]


def test_gradient_of_many_samples_in_few_cells_stays_accurate(device):
    boxes = torch.tensor([[0, 0.3, 0.2, 1.9, 1.7]] * 8)
    x = torch.zeros(1, 1, 2, 2, dtype=torch.float64, requires_grad=True)
    torchvision.ops.roi_align(x, boxes.double(), 2, 1, 64, False).sum().backward()
    leaf = x.detach().to(device, torch.float32).requires_grad_()
    ops.roi_align(leaf, boxes.to(device), 2, 1, 64, False).sum().backward()
    torch.testing.assert_close(leaf.grad.cpu().double(), x.grad, rtol=2e-6, atol=0)


def test_empty_level_gives_zeros(device):
    maps = [torch.ones(1, 2, 4, 4, device=device), torch.ones(1, 2, 0, 3, device=device)]
    boxes = torch.tensor([[0, 1, 1, 2, 2], [0, 0, 0, 4, 4.0]], device=device)
    assert ops.roi_pyramid(maps, boxes, 1, [1, 1], [9]).flatten().tolist() == [1, 1, 0, 0]


def test_bad_arguments():
    x, boxes = torch.zeros(1, 2, 4, 4), torch.zeros(3, 5)
    for maps, scales, thresholds, message in (
        ([], [], [], "maps must be a list"),
        (x, [1], [], "maps must be a list"),
        ([x, x], [1], [4], "spatial_scales has 1 entries"),
        ([x, x], [1, 1], [], "area_thresholds has 0 entries, expected 1"),
        ([x] * 3, [1] * 3, [4, 2], "area_thresholds must not fall"),
        ([x, x[:, :1]], [1, 1], [4], "one of the levels"),
        ([x, x.half()], [1, 1], [4], "levels is float16, expected float32"),
        ([x] * 16, [1] * 16, [4] * 15, "expected at most 16"),
    ):
        with pytest.raises(PluginError, match=f"RoiPyramid: .*{message}"):
            ops.roi_pyramid(maps, boxes, 2, scales, thresholds)
