"""A module per op. Parameters keep their upstream names, so trained state dicts load as they are."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trt_plugins import ops
from trt_plugins.errors import PluginError
from trt_plugins.ops._arguments import Ints, is_listed
from trt_plugins.ops._layouts import check_memory_format


class _Module(nn.Module):
    #: Of the outputs, as in `trt_plugins.ops`. Every constructor takes it as a keyword.
    memory_format = torch.contiguous_format

    def __init__(self, memory_format: torch.memory_format = torch.contiguous_format) -> None:
        super().__init__()
        check_memory_format(memory_format)
        if memory_format is not torch.contiguous_format:
            self.memory_format = memory_format


class _Configured(_Module):
    """Keeps a function's keyword arguments as attributes."""

    def __init__(
        self, memory_format: torch.memory_format = torch.contiguous_format, **settings: Any
    ) -> None:
        super().__init__(memory_format)
        self._setting_names = tuple(settings)
        self.__dict__.update(settings)

    def _settings(self) -> dict[str, Any]:
        names = (*self._setting_names, "memory_format")
        return {name: getattr(self, name) for name in names}

    def extra_repr(self) -> str:
        given = {name: value for name, value in self._settings().items() if name in vars(self)}
        return ", ".join(f"{name}={value!r}" for name, value in given.items())


class CARAFE(_Configured):
    def __init__(
        self,
        kernel_size: int,
        group_size: int = 1,
        scale_factor: int = 2,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            group_size=group_size,
            scale_factor=scale_factor,
            memory_format=memory_format,
        )

    def forward(self, features: Tensor, masks: Tensor) -> Tensor:
        return ops.carafe(features, masks, **self._settings())


class CARAFEPack(_Module):
    """CARAFE with the two convolutions that predict its masks, as in mmcv."""

    def __init__(
        self,
        channels: int,
        scale_factor: int,
        up_kernel: int = 5,
        up_group: int = 1,
        encoder_kernel: int = 3,
        encoder_dilation: int = 1,
        compressed_channels: int = 64,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(memory_format)
        self.channels, self.compressed_channels = channels, compressed_channels
        self.scale_factor, self.up_kernel, self.up_group = scale_factor, up_kernel, up_group
        self.encoder_kernel, self.encoder_dilation = encoder_kernel, encoder_dilation
        self.channel_compressor = nn.Conv2d(channels, compressed_channels, 1)
        self.content_encoder = nn.Conv2d(
            compressed_channels,
            up_group * (up_kernel * scale_factor) ** 2,
            encoder_kernel,
            padding=(encoder_kernel - 1) * encoder_dilation // 2,
            dilation=encoder_dilation,
        )
        self.init_weights()

    def init_weights(self) -> None:
        """Starts with nearly uniform masks."""
        nn.init.xavier_uniform_(self.channel_compressor.weight)
        nn.init.normal_(self.content_encoder.weight, std=0.001)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.content_encoder(self.channel_compressor(x))
        return ops.carafe_logits(
            x,
            logits,
            self.up_kernel,
            self.up_group,
            self.scale_factor,
            memory_format=self.memory_format,
        )


class Correlation(_Configured):
    """Takes the keywords of `ops.correlation`."""

    def __init__(self, patch_size: Ints, **options: Any) -> None:
        super().__init__(patch_size=patch_size, **options)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return ops.correlation(a, b, **self._settings())


class CorrLookup(_Configured):
    def __init__(
        self, radius: Ints = 4, *, memory_format: torch.memory_format = torch.contiguous_format
    ) -> None:
        super().__init__(radius=radius, memory_format=memory_format)

    def forward(self, fmap1: Tensor, pyramid: Sequence[Tensor], coords: Tensor) -> Tensor:
        return ops.corr_lookup(fmap1, pyramid, coords, **self._settings())


class VolumeLookup(_Configured):
    def __init__(
        self, radius: Ints = 4, *, memory_format: torch.memory_format = torch.contiguous_format
    ) -> None:
        super().__init__(radius=radius, memory_format=memory_format)

    def forward(self, volumes: Sequence[Tensor], coords: Tensor) -> Tensor:
        return ops.volume_lookup(volumes, coords, **self._settings())


class _Convolution(_Configured):
    def __init__(
        self,
        sizes: tuple[int, int],
        kernel_size: Ints,
        dims: int | None,
        bias: int,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        kernel: tuple[Any, ...] = (
            tuple(kernel_size) if is_listed(kernel_size) else (kernel_size,) * (dims or 2)
        )
        groups = settings["groups"]
        if groups < 1 or sizes[0] % groups or sizes[1] % groups:
            raise PluginError(
                f"{type(self).__name__}: the channel counts {sizes} do not divide into {groups} groups"
            )
        if len(kernel) != (dims or len(kernel)):
            raise PluginError(
                f"{type(self).__name__}: kernel_size has {len(kernel)} entries, expected {dims}"
            )
        self.weight = nn.Parameter(torch.empty(sizes[0], sizes[1] // groups, *kernel))
        self.bias = nn.Parameter(torch.empty(bias)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The distribution of PyTorch's own convolutions."""
        bound = 1 / math.sqrt(self.weight[0].numel())
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)


class ConvTranspose(_Convolution):
    """`torch.nn.ConvTranspose2d`, with `dims` axes or as many as `kernel_size` has entries."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        *,
        activation: str | None = None,
        dims: int | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        geometry = dict(
            stride=stride, padding=padding, output_padding=output_padding, dilation=dilation
        )
        super().__init__(
            (in_channels, out_channels),
            kernel_size,
            dims,
            bias * out_channels,
            groups=groups,
            activation=activation,
            memory_format=memory_format,
            **geometry,
        )

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv_transpose(x, self.weight, self.bias, **self._settings())


class Conv(_Convolution):
    """`torch.nn.Conv2d`, with `dims` axes or as many as `kernel_size` has entries."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        activation: str | None = None,
        dims: int | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        geometry = dict(stride=stride, padding=padding, dilation=dilation)
        super().__init__(
            (out_channels, in_channels),
            kernel_size,
            dims,
            bias * out_channels,
            groups=groups,
            activation=activation,
            memory_format=memory_format,
            **geometry,
        )

    def forward(self, x: Tensor) -> Tensor:
        return ops.conv(x, self.weight, self.bias, **self._settings())


class RoIPool(_Configured):
    def __init__(
        self,
        output_size: Ints,
        spatial_scale: float = 1.0,
        convention: str = "torchvision",
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            convention=convention,
            memory_format=memory_format,
        )

    def forward(self, x: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ops.roi_pool(x, rois, **self._settings())


class RoIAlign(_Configured):
    def __init__(
        self,
        output_size: Ints,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        aligned: bool = True,
        *,
        memory_format: torch.memory_format = torch.contiguous_format,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scale=spatial_scale,
            sampling_ratio=sampling_ratio,
            aligned=aligned,
            memory_format=memory_format,
        )

    def forward(self, x: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ops.roi_align(x, rois, **self._settings())


class RoIPyramid(_Configured):
    """Takes the keywords of `ops.roi_pyramid`."""

    def __init__(
        self,
        output_size: Ints,
        spatial_scales: Sequence[float],
        area_thresholds: Sequence[float] = (),
        **options: Any,
    ) -> None:
        super().__init__(
            output_size=output_size,
            spatial_scales=spatial_scales,
            area_thresholds=area_thresholds,
            **options,
        )

    def forward(self, maps: Sequence[Tensor], rois: Tensor | Sequence[Tensor]) -> Tensor:
        return ops.roi_pyramid(maps, rois, **self._settings())


class NMS(_Configured):
    """Takes the keywords of `ops.nms`."""

    def __init__(self, max_count: int, iou_threshold: float = 0.5, **options: Any) -> None:
        super().__init__(max_count=max_count, iou_threshold=iou_threshold, **options)

    def forward(
        self, boxes: Tensor, scores: Tensor, groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        settings = {name: getattr(self, name) for name in self._setting_names}
        return ops.nms(boxes, scores, groups, **settings)


class CornerPool(_Configured):
    def __init__(
        self, mode: str, *, memory_format: torch.memory_format = torch.contiguous_format
    ) -> None:
        super().__init__(mode=mode, memory_format=memory_format)

    def forward(self, x: Tensor) -> Tensor:
        return ops.corner_pool(x, **self._settings())


class _Pool(_Configured):
    def __init__(
        self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0, **options: Any
    ) -> None:
        super().__init__(kernel_size=kernel_size, stride=stride, padding=padding, **options)


class MaxPool(_Pool):
    """Takes the keywords of `ops.max_pool`."""

    def forward(self, x: Tensor) -> Any:
        return ops.max_pool(x, **self._settings())


class AvgPool(_Pool):
    """Takes the keywords of `ops.avg_pool`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.avg_pool(x, **self._settings())


class MaxUnpool(_Pool):
    def forward(
        self,
        x: Tensor,
        indices: Tensor,
        output_size: Sequence[int] | None = None,
        *,
        like: Tensor | None = None,
    ) -> Tensor:
        return ops.max_unpool(x, indices, output_size=output_size, like=like, **self._settings())
