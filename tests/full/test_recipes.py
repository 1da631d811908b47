"""Each recipe, on its unedited upstream package."""

import importlib
import sys

import pytest
import torch
from support import hosts, nodes
from torch.utils import _pytree as pytree

import trt_plugins
from models import stock

pytestmark = pytest.mark.full

# name: (module, its arguments, export size, a second size, plugin nodes)
RECIPES = {
    "carafe_rpn": ("mmdet_carafe_rpn", {}, (128, 192), (256, 128), {"Carafe": 4}),
    "carafe_mask": ("mmdet_carafe_mask", {}, (14, 14), (9, 17), {"Carafe": 1}),
    "cornernet": ("mmdet_cornernet", {}, (256, 384), (384, 256), {"CornerPool": 8}),
    "roi_extractor": ("mmdet_roi_extractor", {}, (160, 256), (336, 208), {"RoiMaxPool": 1}),
    "torchvision_raft": (
        "torchvision_raft",
        {"updates": 3},
        (136, 160),
        (168, 144),
        {"Carafe": 1, "CorrLookup": 3},
    ),
    "ptlflow_pwcnet": (
        "ptlflow_models",
        {"variant": "pwcnet"},
        (128, 192),
        None,
        {"Correlation": 5},
    ),
    "ptlflow_flownetc": (
        "ptlflow_models",
        {"variant": "flownetc"},
        (128, 192),
        None,
        {"Correlation": 1},
    ),
    "ptlflow_raft": (
        "ptlflow_models",
        {"variant": "raft"},
        (128, 160),
        None,
        {"Carafe": 1, "VolumeLookup": 32},
    ),
    "segnet": ("segnet", {}, (64, 96), (101, 75), {"PoolND": 5, "UnpoolND": 5}),
}


@pytest.fixture
def plain_extension(monkeypatch):
    """mmcv's missing extension as plain formulas, so that no reference runs a kernel of ours."""
    trt_plugins.compat.install()

    def carafe_forward(features, masks, *buffers, **settings):
        buffers[-1].copy_(stock.carafe(features, masks, **settings))

    def roi_pool_forward(x, rois, output, argmax, pooled_height, pooled_width, spatial_scale):
        output.copy_(stock.roi_pool(x, rois, (pooled_height, pooled_width), spatial_scale, "mmcv"))

    def correlation_forward(a, b, output, patchH, patchW, dilation_patchH, dilation_patchW, **_):
        steps = dilation_patchH, dilation_patchW
        output.copy_(
            stock.correlation(
                a, b, (patchH, patchW), dilation_patch=steps, reduction="sum"
            ).view_as(output)
        )

    for function in (carafe_forward, correlation_forward, roi_pool_forward):
        monkeypatch.setattr(sys.modules["mmcv._ext"], function.__name__, function)
    # With this stand-in, ptlflow would not take its own pure-PyTorch form.
    monkeypatch.setitem(sys.modules, "spatial_correlation_sampler", None)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, plain_extension, tmp_path):
    module, arguments, size, second_size, counts = RECIPES[name]
    build = importlib.import_module(f"export.{module}").build
    recipe, path = build(**arguments), tmp_path / "model.onnx"
    for key, parameter in recipe.model.eval().named_parameters():
        if key.endswith("content_encoder.weight"):
            torch.nn.init.normal_(parameter, std=0.05)
    report = recipe.export(path, size)
    assert report.plugin_nodes == counts
    assert not report.rejected_by_tensorrt
    assert "unchecked" not in str(report) and report.max_difference is not None

    session = hosts.session(path)
    for tested in filter(None, (size, second_size)):
        inputs = recipe.inputs(*tested)
        with torch.no_grad(), nodes.recording() as calls:
            expected = pytree.tree_leaves(recipe.model(*pytree.tree_map(torch.clone, inputs)))
        assert not calls
        for actual, wanted in zip(
            hosts.run_session(session, pytree.tree_leaves(inputs)), expected, strict=True
        ):
            assert (actual - wanted).norm() <= 1e-3 * wanted.norm()


@pytest.mark.parametrize("name", ["carafe_mask", "torchvision_raft", "ptlflow_pwcnet", "segnet"])
def test_checkpoint_is_loaded(name, plain_extension, tmp_path):
    from export import mmdetection

    module, arguments, *_ = RECIPES[name]
    build = importlib.import_module(f"export.{module}").build
    if name == "carafe_mask":
        trained = mmdetection.detector("carafe/mask-rcnn_r50_fpn-carafe_1x_coco.py", None)
        stored, part = {"state_dict": trained.state_dict()}, trained.roi_head.mask_head
    else:
        part = build(**arguments).model
        stored = getattr(part, "raft", part).state_dict()
        stored = {"state_dict": stored} if "ptlflow" in name else stored
    torch.save(stored, tmp_path / "weights.ckpt")
    loaded = build(**arguments, checkpoint=str(tmp_path / "weights.ckpt")).model
    assert all(map(torch.equal, loaded.state_dict().values(), part.state_dict().values()))


def test_mmcvs_own_functions_and_modules(plain_extension, tmp_path):
    import mmcv.ops

    held_in_a_list = [
        mmcv.ops.CARAFE(3, 1, 2),
        mmcv.ops.Correlation(max_displacement=2, dilation_patch=2),
    ]

    def network(x, masks, boxes):
        upsampled = held_in_a_list[0](x, masks) + mmcv.ops.carafe(x.sin(), masks, 3, 1, 2)
        return upsampled, held_in_a_list[1](x, x.cos()), mmcv.ops.roi_pool(x, boxes, 2, 0.5)

    inputs = torch.randn(1, 4, 6, 7), torch.randn(1, 9, 12, 14), torch.tensor([[0, 1.0, 2, 9, 8]])
    report = trt_plugins.export(hosts.Function(network), inputs, tmp_path / "model.onnx")
    assert report.plugin_nodes == {"Carafe": 2, "Correlation": 1, "RoiMaxPool": 1}
    assert report.max_difference < 1e-4 and "unchecked" not in str(report)
