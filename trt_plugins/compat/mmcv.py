"""The operators of `mmcv.ops`."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import Module, functional

from trt_plugins import nn, ops
from trt_plugins.compat.spatial_correlation_sampler import spatial_correlation_sample
from trt_plugins.ops._arguments import per_axis

carafe = carafe_naive = ops.carafe
CARAFE = CARAFENaive = nn.CARAFE
CornerPool = nn.CornerPool


class CARAFEPack(nn.CARAFEPack):
    """mmcv's learned upsampling layer: `trt_plugins.nn.CARAFEPack`, with two more of mmcv's methods.

    Its forward pass is fused. The two separate steps are kept for code that calls them.

    Args:
        channels: C, of the input and of the result.
        scale_factor: s, by how much the height and the width grow.
        up_kernel: k, the side of each output pixel's filter, an odd number.
        up_group: G, the number of groups of channels, each with filters of its own.
        encoder_kernel: The kernel size of the convolution that predicts the masks.
        encoder_dilation: That convolution's dilation.
        compressed_channels: That convolution's input channels, which a 1 by 1 convolution makes.
        memory_format: Of the result, as in `trt_plugins.ops`.
    """

    def kernel_normalizer(self, mask: Tensor) -> Tensor:
        """From the logits `mask [N, G * k * k * s * s, H, W]` to weights, `[N, G * k * k, sH, sW]`."""
        shuffled = functional.pixel_shuffle(mask, self.scale_factor)
        return shuffled.unflatten(1, (-1, self.up_kernel**2)).softmax(2).flatten(1, 2)

    def feature_reassemble(self, x: Tensor, mask: Tensor) -> Tensor:
        """From `x [N, C, H, W]` and the weights `mask [N, G * k * k, sH, sW]` to `[N, C, sH, sW]`."""
        return carafe(x, mask, self.up_kernel, self.up_group, self.scale_factor)


class Correlation(Module):
    """mmcv's correlation layer, which mmflow's networks use.

    Args:
        kernel_size: The side of the window that one comparison covers.
        max_displacement: The longest shift, in steps, not pixels. There are `P = 2 * max_displacement + 1`.
        stride: The step between the pixels that are compared.
        padding: Zeros around both maps.
        dilation: The distance between the window's pixels.
        dilation_patch: The length of a step, in pixels.
    """

    def __init__(
        self,
        kernel_size: int = 1,
        max_displacement: int = 1,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        dilation_patch: int = 1,
    ) -> None:
        super().__init__()
        self.kernel_size, self.max_displacement, self.stride = kernel_size, max_displacement, stride
        self.padding, self.dilation, self.dilation_patch = padding, dilation, dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        """From `input1` and `input2`, both `[N, C, H, W]`, to sums of products, `[N, P, P, Ho, Wo]`."""
        patch_size = 2 * self.max_displacement + 1
        return spatial_correlation_sample(
            input1,
            input2,
            self.kernel_size,
            patch_size,
            self.stride,
            self.padding,
            self.dilation,
            self.dilation_patch,
        )


def roi_pool(
    input: Tensor, rois: Tensor, output_size: int | Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    """mmcv's ROI pooling. Unlike torchvision's, it does not round a box before dividing it into bins.

    Args:
        input: `[N, C, H, W]`.
        rois: `[R, 5]`, as (batch index, x1, y1, x2, y2).
        output_size: The number of bins, or a pair as (height, width).
        spatial_scale: From the boxes' units to the map's cells.

    Returns:
        The maximum of each bin, as `[R, C, height, width]`.
    """
    return ops.roi_pool(input, rois, output_size, spatial_scale, "mmcv")


class RoIPool(Module):
    """mmcv's ROI pooling as a layer. See `roi_pool`.

    Args:
        output_size: The number of bins, or a pair as (height, width).
        spatial_scale: From the boxes' units to the map's cells.
    """

    def __init__(self, output_size: int | Sequence[int], spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size = per_axis("RoIPool", "output_size", output_size, 2)
        self.spatial_scale = float(spatial_scale)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        """From `input [N, C, H, W]` and `rois [R, 5]` to `[R, C, height, width]`."""
        return roi_pool(input, rois, self.output_size, self.spatial_scale)
