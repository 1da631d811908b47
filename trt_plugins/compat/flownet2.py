"""The `correlation_package` of flownet2-pytorch, which computes what Paddle's correlation does."""

from torch import Tensor, nn

from trt_plugins.compat import paddle


class Correlation(nn.Module):
    """flownet2-pytorch's correlation layer. Its defaults are upstream's, so give `kernel_size`.

    Args:
        pad_size: Zeros around both maps.
        kernel_size: The side of the window that one comparison covers, an odd number.
        max_displacement: The longest shift, in pixels.
        stride1: The step between the pixels that are compared.
        stride2: The distance between shifts, of which there are `P = 2 * (max_displacement // stride2) + 1`.
        corr_multiply: Ignored, as upstream.
    """

    def __init__(
        self,
        pad_size: int = 0,
        kernel_size: int = 0,
        max_displacement: int = 0,
        stride1: int = 1,
        stride2: int = 2,
        corr_multiply: int = 1,
    ) -> None:
        super().__init__()
        self.pad_size, self.kernel_size, self.max_displacement = (
            pad_size,
            kernel_size,
            max_displacement,
        )
        self.stride1, self.stride2, self.corr_multiply = stride1, stride2, corr_multiply

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        """From `input1` and `input2`, both `[N, C, H, W]`, to means of products, `[N, P * P, Ho, Wo]`."""
        return paddle.correlation(
            input1,
            input2,
            self.pad_size,
            self.kernel_size,
            self.max_displacement,
            self.stride1,
            self.stride2,
        )
