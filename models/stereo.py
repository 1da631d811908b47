"""A stereo matcher that needs no training, and gives four of the ops real work."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trt_plugins import ops

PATCH, MASK_KERNEL, BOX_BINS = 5, 5, 2


class StereoNet(nn.Module):
    """Takes two images in [0, 1], whose sides are multiples of 4, and boxes `[R, 5]` on the left one.

    Gives the disparity of each pixel, and of the nearest thing in each box.
    """

    taps: Tensor
    mask_taps: Tensor
    bilinear: Tensor

    def __init__(self, disparities: int = 64, sharpness: float = 100.0) -> None:
        super().__init__()
        self.disparities, self.sharpness = disparities, sharpness
        self.register_buffer("taps", torch.eye(PATCH**2).view(-1, 1, PATCH, PATCH) - 1 / PATCH**2)
        self.register_buffer(
            "mask_taps",
            torch.eye(MASK_KERNEL**2).view(-1, 1, MASK_KERNEL, MASK_KERNEL).repeat(3, 1, 1, 1),
        )
        ramp = torch.tensor([0.25, 0.75, 0.75, 0.25])
        self.register_buffer("bilinear", torch.outer(ramp, ramp).repeat(disparities, 1, 1, 1))

    def patches(self, image: Tensor) -> Tensor:
        """Each pixel's neighbourhood, with zero mean and unit length."""
        grey = functional.pad(image.mean(1, keepdim=True), [PATCH // 2] * 4, mode="replicate")
        centred = functional.conv2d(grey, self.taps)
        return centred * torch.rsqrt(centred.square().sum(1, keepdim=True) + 1e-5)

    def colour_logits(self, image: Tensor) -> Tensor:
        """How much each pixel looks like each half-resolution pixel around it."""
        coarse = functional.conv2d(
            functional.avg_pool2d(image, 2), self.mask_taps, padding=MASK_KERNEL // 2, groups=3
        )
        fine = functional.pixel_unshuffle(image, 2).unflatten(1, (3, 1, 4))
        distance = (coarse.unflatten(1, (3, MASK_KERNEL**2, 1)) - fine).square().sum(1)
        return -self.sharpness * distance.flatten(1, 2)

    def forward(self, left: Tensor, right: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        volume = ops.correlation(
            self.patches(left),
            self.patches(right),
            (1, self.disparities),
            dilation_patch=(1, -1),
            first_shift=0,
            reduction="sum",
        )
        half = functional.avg_pool2d(volume, 2)
        quarter = ops.conv_transpose(
            functional.avg_pool2d(half, 2), self.bilinear, None, 2, 1, groups=self.disparities
        )
        scores = ops.carafe_logits(half + quarter, self.colour_logits(left), MASK_KERNEL)
        disparity = scores.argmax(1, keepdim=True).float()
        # The averaging keeps a few mismatched pixels from counting as the nearest thing.
        nearest = ops.roi_pool(functional.avg_pool2d(disparity, 16), boxes, BOX_BINS, 1 / 16)
        return disparity, nearest.flatten(1).amax(1)
