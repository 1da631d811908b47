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
    """Its forward pass is fused. The two separate steps are kept for code that calls them."""

    def kernel_normalizer(self, mask: Tensor) -> Tensor:
        shuffled = functional.pixel_shuffle(mask, self.scale_factor)
        return shuffled.unflatten(1, (-1, self.up_kernel**2)).softmax(2).flatten(1, 2)

    def feature_reassemble(self, x: Tensor, mask: Tensor) -> Tensor:
        return carafe(x, mask, self.up_kernel, self.up_group, self.scale_factor)


class Correlation(Module):
    """Gives sums, as `[N, P, P, Ho, Wo]`. `max_displacement` counts steps, not pixels."""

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
    return ops.roi_pool(input, rois, output_size, spatial_scale, "mmcv")


class RoIPool(Module):
    def __init__(self, output_size: int | Sequence[int], spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size = per_axis("RoIPool", "output_size", output_size, 2)
        self.spatial_scale = float(spatial_scale)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)
