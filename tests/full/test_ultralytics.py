"""Ultralytics' YOLOv8, with each of the two CARAFE modules that its forks put in place of Upsample."""

import pytest
import torch
from support import hosts
from support.capture import ops_run_by
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree

import trt_plugins

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error:.*(departs|not fully checked)")]


def by_unfold(channels):
    from ultralytics.nn.modules import Conv

    class CARAFE(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.comp, self.enc = 2, Conv(channels, 64), Conv(64, 100, k=3, act=False)
            self.shuffle, self.enlarge = nn.PixelShuffle(2), nn.Upsample(scale_factor=2)
            self.unfold = nn.Unfold(5, dilation=2, padding=4)

        def forward(self, x):
            batch, _, height, width = x.size()
            masks = self.shuffle(self.enc(self.comp(x))).softmax(1)
            windows = self.unfold(self.enlarge(x)).view(batch, channels, -1, 2 * height, 2 * width)
            return torch.einsum("bkhw,bckhw->bchw", masks, windows)

    return CARAFE()


def by_matmul(channels):
    class CARAFE(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel_size, self.up_factor = 3, 2
            self.down, self.out = nn.Conv2d(channels, 16, 1), nn.Conv2d(channels, channels, 1)
            self.encoder = nn.Conv2d(16, 36, 3, padding=1)

        def forward(self, x):
            batch, _, height, width = x.size()
            masks = functional.pixel_shuffle(self.encoder(self.down(x)), 2).softmax(1)
            masks = masks.unfold(2, 2, 2).unfold(3, 2, 2).reshape(batch, 9, height, width, 4)
            windows = functional.pad(x, [1] * 4).unfold(2, 3, 1).unfold(3, 3, 1)
            windows = windows.reshape(batch, channels, height, width, 9).permute(0, 2, 3, 1, 4)
            y = (windows @ masks.permute(0, 2, 3, 1, 4)).reshape(batch, height, width, -1)
            return self.out(functional.pixel_shuffle(y.permute(0, 3, 1, 2), 2))

    return CARAFE()


@pytest.fixture(params=[by_unfold, by_matmul])
def yolo(request, monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolov8n.yaml", verbose=False)
    for at, channels in ((10, 256), (13, 128)):
        block, upsample = request.param(channels), model.model[at]
        block.i, block.f, block.type = upsample.i, upsample.f, "CARAFE"
        model.model[at] = block
    # Fresh statistics let the features fade, and the outputs would not depend on the image.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        model.train()(torch.rand(2, 3, 160, 160))
    # What Ultralytics' own exporter sets for a file of any size.
    model.model[-1].dynamic = True
    return model.eval()


def assert_same(actual, expected):
    for got, wanted in zip(actual, pytree.tree_leaves(expected), strict=True):
        assert (got - wanted).norm() <= 1e-4 * wanted.norm()


def test_exports_and_matches_at_two_sizes(yolo, tmp_path):
    free = (dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC),)
    path = tmp_path / "yolo.onnx"
    report = trt_plugins.export(yolo, torch.rand(1, 3, 160, 224), path, dynamic_shapes=free)
    assert (report.plugin_nodes, report.kept) == ({"Carafe": 2}, [])
    session = hosts.session(path)
    for image in (torch.rand(1, 3, 160, 224), torch.rand(1, 3, 288, 128)):
        assert_same(hosts.run_session(session, [image]), yolo(image))


def test_accelerates(yolo):
    image = torch.rand(1, 3, 96, 128)
    expected = yolo(image)
    assert_same(pytree.tree_leaves(trt_plugins.accelerate(yolo)(image)), expected)
    assert ops_run_by(yolo, image) == {"Carafe": 2}


@pytest.mark.filterwarnings("ignore")
def test_its_own_predict_runs_our_file(yolo, tmp_path):
    from ultralytics import YOLO

    path, image = tmp_path / "yolo.onnx", torch.rand(1, 3, 160, 160)
    # As in Ultralytics' own exporter, the head gives only its decoded boxes.
    yolo.model[-1].export, yolo.model[-1].format = True, "onnx"
    assert trt_plugins.export(yolo, image, path, dynamo=False).plugin_nodes == {"Carafe": 2}
    with trt_plugins.patch_onnxruntime():
        (result,) = YOLO(path, task="detect").predict(image, imgsz=160, conf=1e-6, verbose=False)
    best_score = yolo(image)[0, 4:].max().item()
    assert result.boxes.conf[0].item() == pytest.approx(best_score, rel=1e-3)
