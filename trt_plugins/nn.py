"""The functions of `trt_plugins.ops` as layers.

Parameters keep their upstream names, so trained state dicts load as they are.
"""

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
    """Upsamples with a filter per output pixel, which the caller supplies. See `ops.carafe`.

    Args:
        kernel_size: k, the side of each filter, an odd number.
        group_size: G, the number of groups of channels, each with filters of its own.
        scale_factor: s, by how much the height and the width grow.
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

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
        """From `features [N, C, H, W]` and `masks [N, G * k * k, sH, sW]` to `[N, C, sH, sW]`."""
        return ops.carafe(features, masks, **self._settings())


class CARAFEPack(_Module):
    """A learned upsampling layer: CARAFE with the two convolutions that predict its masks.

    It can stand where `torch.nn.Upsample` does, and loads the weights of mmcv's `CARAFEPack`.

    Args:
        channels: C, of the input and of the result.
        scale_factor: s, by how much the height and the width grow.
        up_kernel: The side of each output pixel's filter, an odd number.
        up_group: The number of groups of channels, each with filters of its own.
        encoder_kernel: The kernel size of the convolution that predicts the masks.
        encoder_dilation: That convolution's dilation.
        compressed_channels: That convolution's input channels, which a 1 by 1 convolution makes.
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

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
        """From `x [N, C, H, W]` to `[N, C, s * H, s * W]`."""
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
    """Builds the cost volume of two maps, for optical flow or stereo. See `ops.correlation`.

    Args:
        patch_size: Ph and Pw, the number of shifts along each axis.
        options: The other keywords of `ops.correlation`.
    """

    def __init__(self, patch_size: Ints, **options: Any) -> None:
        super().__init__(patch_size=patch_size, **options)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """From `a` and `b`, both `[N, C, H, W]`, to `[N, groups * Ph * Pw, Ho, Wo]`."""
        return ops.correlation(a, b, **self._settings())


class CorrLookup(_Configured):
    """RAFT's lookup, without a stored volume. See `ops.corr_lookup`.

    Args:
        radius: Of the window, or a pair as (y, x). Its sides are `D = 2 * radius + 1`.
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

    def __init__(
        self, radius: Ints = 4, *, memory_format: torch.memory_format = torch.contiguous_format
    ) -> None:
        super().__init__(radius=radius, memory_format=memory_format)

    def forward(self, fmap1: Tensor, pyramid: Sequence[Tensor], coords: Tensor) -> Tensor:
        """Compares each pixel with the window around its position in each level.

        Args:
            fmap1: `[N, C, H, W]`.
            pyramid: The levels `[N, C, Hl, Wl]`, from `ops.corr_pyramid`.
            coords: `[N, 2, H, W]` as absolute (x, y), or `[N, 1, H, W]` as x for stereo.

        Returns:
            `[N, levels * Dx * Dy, H, W]`.
        """
        return ops.corr_lookup(fmap1, pyramid, coords, **self._settings())


class VolumeLookup(_Configured):
    """RAFT's lookup in volumes that are already stored. See `ops.volume_lookup`.

    Args:
        radius: Of the window, or a pair as (y, x). Its sides are `D = 2 * radius + 1`.
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

    def __init__(
        self, radius: Ints = 4, *, memory_format: torch.memory_format = torch.contiguous_format
    ) -> None:
        super().__init__(radius=radius, memory_format=memory_format)

    def forward(self, volumes: Sequence[Tensor], coords: Tensor) -> Tensor:
        """Samples the window around each pixel's position in each level.

        Args:
            volumes: One per level, as from `ops.volume_pyramid`: `[N, H, W, Hl, Wl]` or
                `[N, H, W, C, Hl, Wl]` for flow, and `[N, H, W, C, Wl]` for stereo.
            coords: `[N, 2, H, W]` as absolute (x, y) for flow, or `[N, 1, H, W]` as x for stereo.

        Returns:
            `[N, levels * C * Dx * Dy, H, W]`.
        """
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
        """Draws the weight and the bias anew, from the distribution of PyTorch's own convolutions."""
        bound = 1 / math.sqrt(self.weight[0].numel())
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)


class ConvTranspose(_Convolution):
    """`torch.nn.ConvTranspose2d` over 1 to 6 spatial axes. See `ops.conv_transpose`.

    Args:
        in_channels: Cin.
        out_channels: Cout.
        kernel_size: One integer, or one per axis, as are the other sizes.
        stride: How far apart neighbouring inputs land in the output.
        padding: How much is cut from both ends of each axis.
        output_padding: How much is added at the end of each axis.
        groups: Into how many independent groups the channels are split. It must divide both counts.
        bias: Whether the layer has one.
        dilation: The distance between the kernel's elements.
        activation: "relu" or "relu6", applied after the bias.
        dims: The number of spatial axes. By default, as many as `kernel_size` has entries, or 2.
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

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
        """From `x [N, Cin, spatial...]` to `[N, Cout, spatial...]`."""
        return ops.conv_transpose(x, self.weight, self.bias, **self._settings())


class Conv(_Convolution):
    """`torch.nn.Conv2d` over 1 to 6 spatial axes. See `ops.conv`.

    Args:
        in_channels: Cin.
        out_channels: Cout.
        kernel_size: One integer, or one per axis, as are the other sizes.
        stride: The step between windows.
        padding: Zeros at both ends of each axis, or "valid", or "same" at stride 1.
        dilation: The distance between the kernel's elements.
        groups: Into how many independent groups the channels are split. It must divide both counts.
        bias: Whether the layer has one.
        activation: "relu" or "relu6", applied after the bias.
        dims: The number of spatial axes. By default, as many as `kernel_size` has entries, or 2.
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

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
        """From `x [N, Cin, spatial...]` to `[N, Cout, spatial...]`."""
        return ops.conv(x, self.weight, self.bias, **self._settings())


class RoIPool(_Configured):
    """Cuts each box from a map, by the maximum of each of its bins. See `ops.roi_pool`.

    Args:
        output_size: The number of bins, or a pair as (height, width).
        spatial_scale: From the boxes' units to the map's cells.
        convention: How boxes are rounded: "torchvision", "mmcv" or "cntk_relative".
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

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
        """From `x [N, C, H, W]` and `rois [R, 5]`, or a list of `[K, 4]`, to `[R, C, height, width]`."""
        return ops.roi_pool(x, rois, **self._settings())


class RoIAlign(_Configured):
    """Cuts each box from a map, by averages of bilinear samples. See `ops.roi_align`.

    Args:
        output_size: The number of bins, or a pair as (height, width).
        spatial_scale: From the boxes' units to the map's cells.
        sampling_ratio: Samples along each side of a bin. With 0 or less, about one per cell.
        aligned: Whether boxes move by half a cell. The default is mmcv's; torchvision's is False.
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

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
        """From `x [N, C, H, W]` and `rois [R, 5]`, or a list of `[K, 4]`, to `[R, C, height, width]`."""
        return ops.roi_align(x, rois, **self._settings())


class RoIPyramid(_Configured):
    """Cuts each box from the level of a feature pyramid that suits its area. See `ops.roi_pyramid`.

    Args:
        output_size: The number of bins, or a pair as (height, width).
        spatial_scales: Of each level, from the boxes' units to its cells.
        area_thresholds: For each level after the first, the least area of its boxes.
        options: The other keywords of `ops.roi_pyramid`.
    """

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
        """From `maps`, one `[N, C, H, W]` per level, and `rois [R, 5]` to `[R, C, height, width]`."""
        return ops.roi_pyramid(maps, rois, **self._settings())


class NMS(_Configured):
    """Non-maximum suppression with a result of fixed size. See `ops.nms`.

    Args:
        max_count: K, the most boxes to keep of each image.
        iou_threshold: How much a box may overlap a better one.
        options: The other keywords of `ops.nms`.
    """

    def __init__(self, max_count: int, iou_threshold: float = 0.5, **options: Any) -> None:
        super().__init__(max_count=max_count, iou_threshold=iou_threshold, **options)

    def forward(
        self, boxes: Tensor, scores: Tensor, groups: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Keeps the best of each set of overlapping boxes.

        Args:
            boxes: `[N, M, 4]`, as (x1, y1, x2, y2).
            scores: `[N, M]`.
            groups: `[N, M]` integers, such as classes. A box suppresses only those of its own group.

        Returns:
            The kept scores and their indices, both `[N, K]`, best first, padded with -inf and -1.
        """
        settings = {name: getattr(self, name) for name in self._setting_names}
        return ops.nms(boxes, scores, groups, **settings)


class CornerPool(_Configured):
    """CornerNet's running maximum. See `ops.corner_pool`.

    Args:
        mode: The edge that it travels towards: "top", "bottom", "left" or "right".
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

    def __init__(
        self, mode: str, *, memory_format: torch.memory_format = torch.contiguous_format
    ) -> None:
        super().__init__(mode=mode, memory_format=memory_format)

    def forward(self, x: Tensor) -> Tensor:
        """From `x [N, C, H, W]` to a map of the same shape."""
        return ops.corner_pool(x, **self._settings())


class _Pool(_Configured):
    def __init__(
        self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0, **options: Any
    ) -> None:
        super().__init__(kernel_size=kernel_size, stride=stride, padding=padding, **options)


class MaxPool(_Pool):
    """`torch.nn.MaxPool2d` over 1 to 6 spatial axes. See `ops.max_pool`.

    Args:
        kernel_size: The window: one integer, or one per axis.
        stride: The step between windows. By default, `kernel_size`.
        padding: At both ends of each axis.
        options: The other keywords of `ops.max_pool`, such as `return_indices`.
    """

    def forward(self, x: Tensor) -> Any:
        """From `x [N, C, spatial...]` to its windows' maxima, paired with their indices if asked."""
        return ops.max_pool(x, **self._settings())


class AvgPool(_Pool):
    """`torch.nn.AvgPool2d` over 1 to 6 spatial axes. See `ops.avg_pool`.

    Args:
        kernel_size: The window: one integer, or one per axis.
        stride: The step between windows. By default, `kernel_size`.
        padding: At both ends of each axis.
        options: The other keywords of `ops.avg_pool`, such as `count_include_pad`.
    """

    def forward(self, x: Tensor) -> Tensor:
        """From `x [N, C, spatial...]` to its windows' averages."""
        return ops.avg_pool(x, **self._settings())


class MaxUnpool(_Pool):
    """`torch.nn.MaxUnpool2d` over 1 to 6 spatial axes. See `ops.max_unpool`.

    Args:
        kernel_size: That of the pooling which it undoes.
        stride: That of the pooling. By default, `kernel_size`.
        padding: That of the pooling.
        options: `index_scope` and `memory_format`, as in `ops.max_unpool`.
    """

    def forward(
        self,
        x: Tensor,
        indices: Tensor,
        output_size: Sequence[int] | None = None,
        *,
        like: Tensor | None = None,
    ) -> Tensor:
        """Puts each value back where its maximum was, and zeros elsewhere.

        Args:
            x: `[N, C, spatial...]`.
            indices: From `MaxPool`, with the shape of `x`.
            output_size: The result's spatial sizes, or its whole shape.
            like: In place of `output_size`, a tensor with those spatial sizes.

        Returns:
            `[N, C, spatial...]`.
        """
        return ops.max_unpool(x, indices, output_size=output_size, like=like, **self._settings())
