"""Compact networks with the published structure, written on our ops. Their weights are random."""

import itertools
from collections.abc import Callable
from typing import ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_plugins import nn as layers
from trt_plugins import ops


def conv(
    inputs: int, outputs: int, stride: int = 1, dilation: int = 1, slope: float = 0
) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation)
    nn.init.kaiming_normal_(layer.weight, slope)
    return nn.Sequential(layer, nn.LeakyReLU(slope) if slope else nn.ReLU())


def conv_norm(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def crop_like(x: Tensor, like: Tensor) -> Tensor:
    """Doubling a size that was rounded up gives one row or column too many."""
    return x.narrow(2, 0, like.shape[2]).narrow(3, 0, like.shape[3])


def warp(x: Tensor, flow: Tensor) -> Tensor:
    height, width = x.shape[2:]
    columns = (2 * (torch.arange(width, device=x.device) + flow[:, 0].float()) + 1) / width - 1
    rows = (
        2 * (torch.arange(height, device=x.device)[:, None] + flow[:, 1].float()) + 1
    ) / height - 1
    return functional.grid_sample(x, torch.stack([columns, rows], -1), align_corners=False)


class FlowDecoder(nn.Module):
    """One level of PWC-Net: densely connected convolutions, then the flow."""

    def __init__(
        self, inputs: int, widths: tuple[int, ...], upsampler: Callable[..., nn.Module] | None
    ) -> None:
        super().__init__()
        sizes = list(itertools.accumulate(widths, initial=inputs))
        self.outputs = sizes[-1]
        self.layers = nn.ModuleList(
            conv(size, width, slope=0.1) for size, width in zip(sizes, widths, strict=False)
        )
        self.flow = nn.Conv2d(self.outputs, 2, 3, padding=1)
        if upsampler:
            self.up_flow, self.up_features = (
                upsampler(size, 2, 4, 2, 1) for size in (2, self.outputs)
            )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for layer in self.layers:
            x = torch.cat([layer(x), x], 1)
        return self.flow(x), x


class PWCNet(nn.Module):
    """Sun et al., 2018. Gives the flow at a quarter of the images' size."""

    upsampler: ClassVar[type[nn.Module]] = layers.ConvTranspose

    def __init__(
        self,
        pyramid: tuple[int, ...] = (16, 32, 64, 96, 128, 196),
        decoder: tuple[int, ...] = (128, 128, 96, 64, 32),
    ) -> None:
        super().__init__()
        self.pyramid = nn.ModuleList(
            nn.Sequential(
                conv(inputs, width, 2, slope=0.1),
                conv(width, width, slope=0.1),
                conv(width, width, slope=0.1),
            )
            for inputs, width in itertools.pairwise((3, *pyramid))
        )
        inputs = [81, *(81 + width + 4 for width in pyramid[-2:0:-1])]
        decoders = [
            FlowDecoder(size, decoder, self.upsampler if at + 1 < len(inputs) else None)
            for at, size in enumerate(inputs)
        ]
        self.decoders = nn.ModuleList(decoders)
        widths = itertools.pairwise((decoders[-1].outputs, decoder[0], *decoder))
        context = [
            conv(*pair, dilation=step, slope=0.1)
            for pair, step in zip(widths, (1, 2, 4, 8, 16, 1), strict=False)
        ]
        self.context = nn.Sequential(*context, nn.Conv2d(decoder[-1], 2, 3, padding=1))

    def correlate(self, first: Tensor, second: Tensor) -> Tensor:
        return ops.correlation(first, second, 9)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        levels = []
        for stage in self.pyramid:
            first, second = stage(first), stage(second)
            levels.append((first, second))
        above: list[Tensor] = []
        for at, decoder in enumerate(cast(list[FlowDecoder], self.decoders)):
            first, second = levels.pop()
            if above:
                above = [first, *(crop_like(x, first) for x in above)]
                second = warp(second, above[1] * (20 / 2 ** (len(levels) + 1)))
            cost = functional.leaky_relu(self.correlate(first, second), 0.1)
            flow, features = decoder(torch.cat([cost, *above], 1))
            if at + 1 < len(self.decoders):
                above = [decoder.up_flow(flow), decoder.up_features(features)]
        return flow + self.context(features)


class CarafeFPN(nn.Module):
    """Wang et al., 2019: a feature pyramid that upsamples with CARAFE, on a small backbone."""

    def __init__(self, stages: tuple[int, ...] = (64, 128, 256, 512), width: int = 256) -> None:
        super().__init__()
        self.stem = conv(3, stages[0] // 2, 2)
        self.stages = nn.ModuleList(
            conv(*pair, 2) for pair in itertools.pairwise((stages[0] // 2, *stages))
        )
        self.laterals = nn.ModuleList(nn.Conv2d(size, width, 1) for size in stages)
        self.upsamplers = nn.ModuleList(layers.CARAFEPack(width, 2) for _ in stages[1:])
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in stages)
        # Trained masks are far from the uniform ones that a fresh encoder gives.
        for name, parameter in self.upsamplers.named_parameters():
            if name.endswith("content_encoder.weight"):
                nn.init.normal_(parameter, std=0.05)

    def forward(self, image: Tensor) -> list[Tensor]:
        x, levels = self.stem(image), []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            x = stage(x)
            levels.append(lateral(x))
        for at in reversed(range(len(self.upsamplers))):
            levels[at] = levels[at] + crop_like(self.upsamplers[at](levels[at + 1]), levels[at])
        return [output(level) for output, level in zip(self.outputs, levels, strict=True)]


class FastRCNNHead(nn.Module):
    """Girshick, 2015. Gives class scores and box offsets."""

    def __init__(self, channels: int = 512, hidden: int = 4096, classes: int = 21) -> None:
        super().__init__()
        self.pool = layers.RoIPool(7, 1 / 16)
        self.hidden = nn.Sequential(
            nn.Flatten(),
            nn.Linear(49 * channels, hidden),
            nn.ReLU(),
            nn.Linear(hidden, hidden),
            nn.ReLU(),
        )
        self.scores, self.offsets = nn.Linear(hidden, classes), nn.Linear(hidden, 4 * classes)

    def forward(self, features: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        x = self.hidden(self.pool(features, boxes))
        return self.scores(x).softmax(1), self.offsets(x)


class PoseHead(nn.Sequential):
    """Xiao et al., 2018: three deconvolutions, with their norms folded in, then a heat map per joint."""

    def __init__(self, channels: int = 2048, width: int = 256, joints: int = 17) -> None:
        upsamplers = [
            layers.ConvTranspose(size, width, 4, 2, 1, activation="relu")
            for size in (channels, width, width)
        ]
        super().__init__(*upsamplers, nn.Conv2d(width, joints, 1))


class CornerBlock(nn.Module):
    def __init__(self, channels: int, modes: tuple[str, str]) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(conv_norm(channels, channels // 2), nn.ReLU(), layers.CornerPool(mode))
            for mode in modes
        )
        self.merge, self.skip = conv_norm(channels // 2, channels), conv_norm(channels, channels, 1)
        self.output = nn.Sequential(nn.ReLU(), conv_norm(channels, channels), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.merge(self.branches[0](x) + self.branches[1](x)) + self.skip(x))


class CornerNetHead(nn.Module):
    """Law and Deng, 2018. Gives heat maps, embeddings and offsets for both corners."""

    def __init__(self, channels: int = 256, classes: int = 80) -> None:
        super().__init__()
        self.corners = nn.ModuleList(
            CornerBlock(channels, modes) for modes in (("top", "left"), ("bottom", "right"))
        )
        self.heads = nn.ModuleList(
            nn.Sequential(conv(channels, channels), nn.Conv2d(channels, size, 1))
            for _ in self.corners
            for size in (classes, 1, 2)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        pooled = [corner(x) for corner in self.corners]
        return [head(pooled[at // 3]) for at, head in enumerate(self.heads)]


class SegNet(nn.Module):
    """Badrinarayanan et al., 2017. With `stock`, it pools and unpools by PyTorch's own functions."""

    def __init__(
        self,
        widths: tuple[int, ...] = (64, 128, 256, 512, 512),
        classes: int = 12,
        stock: bool = False,
    ) -> None:
        super().__init__()
        self.pool = (nn.MaxPool2d if stock else layers.MaxPool)(2, return_indices=True)
        self.unpool = (nn.MaxUnpool2d if stock else layers.MaxUnpool)(2)
        depths = (2, 2, 3, 3, 3)
        ins, outs = (3, *widths), (widths[0], *widths)
        self.encoders = nn.ModuleList(
            self._block(ins[at], *[width] * depths[at]) for at, width in enumerate(widths)
        )
        self.decoders = nn.ModuleList(
            self._block(*[width] * depths[at], outs[at]) for at, width in enumerate(widths)
        )
        self.classifier = nn.Conv2d(widths[0], classes, 3, padding=1)

    @staticmethod
    def _block(*sizes: int) -> nn.Sequential:
        return nn.Sequential(
            *(nn.Sequential(conv_norm(*pair), nn.ReLU()) for pair in itertools.pairwise(sizes))
        )

    def forward(self, x: Tensor) -> Tensor:
        remembered = []
        for encoder in self.encoders:
            size = x.shape[2:]
            x, indices = self.pool(encoder(x))
            remembered.append((indices, size))
        for decoder in self.decoders[::-1]:
            x = decoder(self.unpool(x, *remembered.pop()))
        return self.classifier(x)
