"""The `spatial_correlation_sampler` package. An even patch follows its CPU rule."""

from collections.abc import Sequence

from torch import Tensor, nn

from trt_plugins import ops
from trt_plugins.ops._arguments import per_axis

Pair = int | Sequence[int]


def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: Pair = 1,
    patch_size: Pair = 1,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    dilation_patch: Pair = 1,
) -> Tensor:
    """Compares each pixel of one map with the nearby pixels of another.

    Each setting is one integer, or a pair as (y, x).

    Args:
        input1: `[N, C, H, W]`.
        input2: `[N, C, H, W]`, the map that is shifted.
        kernel_size: The window that one comparison covers.
        patch_size: Ph and Pw, the number of shifts along each axis.
        stride: The step between the pixels of `input1` that are compared.
        padding: Zeros around both maps.
        dilation: The distance between the window's pixels.
        dilation_patch: The distance between shifts.

    Returns:
        Sums of products, as `[N, Ph, Pw, Ho, Wo]`.
    """
    flat = ops.correlation(
        input1,
        input2,
        patch_size,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        dilation_patch=dilation_patch,
        reduction="sum",
    )
    rows, columns = per_axis("Correlation", "patch_size", patch_size, 2)
    return flat.view(flat.shape[0], rows, columns, flat.shape[2], flat.shape[3])


class SpatialCorrelationSampler(nn.Module):
    """`spatial_correlation_sample` as a layer. Each setting is one integer, or a pair as (y, x).

    Args:
        kernel_size: The window that one comparison covers.
        patch_size: Ph and Pw, the number of shifts along each axis.
        stride: The step between the pixels that are compared.
        padding: Zeros around both maps.
        dilation: The distance between the window's pixels.
        dilation_patch: The distance between shifts.
    """

    def __init__(
        self,
        kernel_size: Pair = 1,
        patch_size: Pair = 1,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        dilation_patch: Pair = 1,
    ) -> None:
        super().__init__()
        self.kernel_size, self.patch_size, self.stride = kernel_size, patch_size, stride
        self.padding, self.dilation, self.dilation_patch = padding, dilation, dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        """From `input1` and `input2`, both `[N, C, H, W]`, to sums of products, `[N, Ph, Pw, Ho, Wo]`."""
        return spatial_correlation_sample(
            input1,
            input2,
            self.kernel_size,
            self.patch_size,
            self.stride,
            self.padding,
            self.dilation,
            self.dilation_patch,
        )
