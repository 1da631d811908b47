"""Five whole networks in stock PyTorch, as a user would have them. Their weights are random."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
from torch import Tensor, nn

from export.torchvision_raft import FinalFlow
from models import networks, stock


class CARAFEPack(nn.Module):
    """mmcv's module, with its kernel in the form that `torch.compile` runs fastest."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.scale_factor, self.up_kernel, self.up_group = 2, 5, 1
        self.channel_compressor = nn.Conv2d(channels, 64, 1)
        self.content_encoder = nn.Conv2d(64, 100, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        masks = stock.carafe_masks(self.content_encoder(self.channel_compressor(x)), 5, 2)
        return stock.carafe_by_taps(x, masks.to(x.dtype), 5)


class ResNet50(nn.Module):
    """Gives the maps of its four stages."""

    def __init__(self) -> None:
        super().__init__()
        layers = list(torchvision.models.resnet50().children())
        self.stem, self.stages = nn.Sequential(*layers[:4]), nn.ModuleList(layers[4:8])

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = [self.stem(image)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class ResNetCarafeFPN(nn.Module):
    """Wang et al., 2019."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = ResNet50()
        self.laterals = nn.ModuleList(nn.Conv2d(size, 256, 1) for size in (256, 512, 1024, 2048))
        self.upsamplers = nn.ModuleList(CARAFEPack(256) for _ in range(3))
        self.outputs = nn.ModuleList(nn.Conv2d(256, 256, 3, padding=1) for _ in range(4))

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = self.backbone(image)
        levels = [lateral(x) for lateral, x in zip(self.laterals, maps, strict=True)]
        for at in (2, 1, 0):
            upsampled = self.upsamplers[at](levels[at + 1])
            levels[at] = levels[at] + networks.crop_like(upsampled, levels[at])
        return [output(level) for output, level in zip(self.outputs, levels, strict=True)]


class SimplePose(nn.Module):
    """Xiao et al., 2018: ResNet-50, three deconvolutions, and a heat map per joint."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = ResNet50()
        upsamplers = [
            nn.Sequential(
                nn.ConvTranspose2d(size, 256, 4, 2, 1, bias=False), nn.BatchNorm2d(256), nn.ReLU()
            )
            for size in (2048, 256, 256)
        ]
        self.head = nn.Sequential(*upsamplers, nn.Conv2d(256, 17, 1))

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.backbone(image)[-1])


class SpatialCorrelationSampler(nn.Module):
    """That package's module for 9 x 9 shifts, in a form that `torch.compile` fuses.

    A strided view of the shifts is no faster, and PyTorch 2.11 compiles it wrongly in this network.
    """

    def __init__(self) -> None:
        super().__init__()
        self.patch_size, self.stride, self.padding, self.dilation_patch = 9, 1, 0, 1

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        batch, channels, height, width = second.shape
        shifted = nn.functional.unfold(second, 9, padding=4)
        shifted = shifted.view(batch, channels, 9, 9, height, width)
        return (first[:, :, None, None] * shifted).sum(1)


class PWCNet(networks.PWCNet):
    upsampler = nn.ConvTranspose2d

    def __init__(self) -> None:
        super().__init__()
        self.sampler = SpatialCorrelationSampler()

    def correlate(self, first: Tensor, second: Tensor) -> Tensor:
        return self.sampler(first, second).flatten(1, 2) / first.shape[1]


@dataclass(frozen=True)
class Network:
    make: Callable[[], nn.Module]
    #: The shape of each input image.
    shapes: list[tuple[int, ...]]
    #: The ops that its export must have.
    ops: set[str]

    def build(self) -> nn.Module:
        """The same weights each time. The norms have seen data, so no signal dies away."""
        torch.manual_seed(0)
        model = self.make()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = None
            # As trained, a residual block changes its input only a little.
            if isinstance(module, torchvision.models.resnet.Bottleneck):
                nn.init.constant_(module.bn3.weight, 0.2)
        with torch.no_grad():
            model(*(torch.randn(1, 3, 128, 128) for _ in self.shapes))
        return model.eval()

    def inputs(self) -> list[Tensor]:
        generator = torch.Generator().manual_seed(1)
        return [torch.randn(shape, generator=generator) for shape in self.shapes]


NETWORKS = {
    "fpn_carafe": Network(ResNetCarafeFPN, [(1, 3, 800, 1344)], {"Carafe"}),
    "segnet": Network(
        lambda: networks.SegNet(stock=True), [(1, 3, 360, 480)], {"PoolND", "UnpoolND"}
    ),
    "pwcnet": Network(PWCNet, [(1, 3, 448, 1024)] * 2, {"Correlation"}),
    "raft": Network(
        lambda: FinalFlow(torchvision.models.optical_flow.raft_large(), 12),
        [(1, 3, 440, 1024)] * 2,
        {"VolumeLookup"},
    ),
    "pose": Network(SimplePose, [(32, 3, 256, 192)], set()),
}
