"""Trains a small optical-flow network on the CPU, exports it, and validates the file."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import trt_plugins
from models.networks import conv, warp
from trt_plugins import ops

SIZE, REACH = 48, 5


class TinyFlow(nn.Module):
    """Matches at a quarter of the size, then goes up by a deconvolution and by CARAFE."""

    def __init__(self, width: int = 24) -> None:
        super().__init__()
        self.features = nn.Sequential(
            conv(1, width // 2, 2),
            conv(width // 2, width, 2),
            nn.Conv2d(width, width, 3, padding=1),
        )
        self.decoder = nn.Sequential(conv(25, 2 * width), conv(2 * width, width))
        self.deconv = trt_plugins.nn.ConvTranspose(width, 8, 4, 2, 1, activation="relu")
        self.carafe = trt_plugins.nn.CARAFEPack(8, 2, up_kernel=3, compressed_channels=8)
        self.flow = nn.Conv2d(8, 2, 1)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        a, b = (functional.normalize(self.features(image)) for image in (first, second))
        return REACH * self.flow(
            self.carafe(self.deconv(self.decoder(ops.correlation(a, b, 5, reduction="sum"))))
        )


def batch(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Random textures, and copies of them moved by a smooth flow."""
    second = functional.interpolate(
        torch.randn(count, 1, SIZE // 4, SIZE // 4), SIZE, mode="bicubic"
    )
    flow = functional.interpolate(
        REACH * (2 * torch.rand(count, 2, 2, 2) - 1), SIZE, mode="bilinear"
    )
    return warp(second, flow), second, flow


def endpoint_error(predicted: Tensor, flow: Tensor) -> Tensor:
    return (predicted - flow).norm(dim=1).mean()


def train(steps: int) -> dict[str, float]:
    """The validation error in pixels: before training, after it, and from the exported file."""
    torch.manual_seed(0)
    model, (first, second, flow) = TinyFlow(), batch(64)
    errors = {"untrained": endpoint_error(model(first, second), flow).item()}
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(steps):
        *images, target = batch(16)
        optimizer.zero_grad()
        endpoint_error(model(*images), target).backward()
        optimizer.step()
        schedule.step()
    errors["PyTorch"] = endpoint_error(model(first, second), flow).item()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "flow.onnx")
        print(trt_plugins.export(model, (first, second), path))
        (deployed,) = trt_plugins.ort_session(path).run(
            None, {"first": first.numpy(), "second": second.numpy()}
        )
    return errors | {"ONNX Runtime": endpoint_error(torch.from_numpy(deployed), flow).item()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    for name, error in train(parser.parse_args().steps).items():
        print(f"Validation error, {name}: {error:.4f} pixels")
