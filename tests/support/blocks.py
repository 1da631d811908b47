"""Blocks as third-party repositories have them, under their usual names, and impostors of them."""

import torch
from torch import nn
from torch.nn import functional

from models import stock


def unfolding_carafe(permuted=False, reflecting=False):
    """The YOLO forks' first form: nearest upsampling, then a dilated unfold."""

    class CARAFE(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.scale, self.comp, self.enc = (
                2,
                nn.Conv2d(channels, 4, 1),
                nn.Conv2d(4, 100, 3, padding=1),
            )
            self.unfold = nn.Unfold(5, dilation=2)
            nn.init.normal_(self.enc.weight, std=1e-6)
            nn.init.zeros_(self.enc.bias)

        def forward(self, x):
            masks = functional.pixel_shuffle(self.enc(self.comp(x)), 2).softmax(1)
            masks = masks.unflatten(1, (5, 5)).transpose(1, 2).flatten(1, 2) if permuted else masks
            padded = functional.pad(x, [2] * 4, mode="reflect" if reflecting else "constant")
            windows = self.unfold(functional.interpolate(padded, scale_factor=2))
            return (windows.view(*x.shape[:2], *masks.shape[1:]) * masks[:, None]).sum(2)

    return CARAFE(3)


def carafe_with(on_masks=None, on_result=None, **attributes):
    """The first form again, with something more done to its masks or its result."""

    class CARAFE(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.comp, self.enc = 2, nn.Conv2d(3, 4, 1), nn.Conv2d(4, 36, 3, padding=1)
            self.unfold = nn.Unfold(3, dilation=2, padding=2)
            for name, value in attributes.items():
                setattr(self, name, value)

        def forward(self, x):
            batch, channels, height, width = x.size()
            masks = functional.pixel_shuffle(self.enc(self.comp(x)), 2).softmax(1)
            masks = on_masks(self, masks) if on_masks else masks
            windows = self.unfold(functional.interpolate(x, scale_factor=2.0))
            windows = windows.view(batch, channels, -1, 2 * height, 2 * width)
            y = torch.einsum("bkhw,bckhw->bchw", masks, windows)
            return on_result(self, x, y) if on_result else y

    return CARAFE()


class CARAFE(nn.Module):
    """Their second form."""

    def __init__(self, channels):
        super().__init__()
        self.kernel_size, self.up_factor = 3, 2
        self.down, self.encoder, self.out = (
            nn.Conv2d(channels, 2, 1),
            nn.Conv2d(2, 36, 3, padding=1),
            nn.Conv2d(channels, 5, 1),
        )

    def forward(self, x):
        return self.out(stock.carafe_logits(x, self.encoder(self.down(x)), 3))


def carafe(x, normed_mask, kernel_size, group=1, up=1):
    return stock.carafe(x, normed_mask, kernel_size, group, up)


class CARAFENaiveFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features, masks, kernel_size, group_size, scale_factor):
        return stock.carafe(features, masks, kernel_size, group_size, scale_factor)


carafe_naive = CARAFENaiveFunction.apply


def build_gwc_volume(left, right, maxdisp, num_groups):
    volume = stock.correlation(
        left, right, (1, maxdisp), dilation_patch=(1, -1), first_shift=(0, 0), groups=num_groups
    )
    return volume.unflatten(1, (num_groups, maxdisp))


def iter_spatial_correlation_sample(
    a, b, kernel_size=1, patch_size=1, stride=1, padding=0, dilation=1, dilation_patch=1, chunk=None
):
    volume = stock.correlation(
        a, b, [patch_size] * 2, dilation_patch=[dilation_patch] * 2, reduction="sum"
    )
    return volume.unflatten(1, (patch_size, patch_size))


sample_under_another_name = iter_spatial_correlation_sample


class CorrBlock:
    def __init__(self, fmap1, fmap2, num_levels=4, radius=4):
        self.volume = stock.AllPairs(fmap1, fmap2, num_levels, radius)

    def __call__(self, coords):
        return self.volume(coords)


class CorrBlock1D:
    def __init__(self, fmap1, fmap2, num_levels=4, radius=4):
        self.volume = stock.AllPairs(fmap1, fmap2, num_levels, radius, along_x=True)

    def __call__(self, coords):
        return self.volume(coords[:, :1])


class Correlation(nn.Module):
    """flownet2's, whose extension is missing."""

    def __init__(self):
        super().__init__()
        self.pad_size, self.kernel_size, self.max_displacement, self.stride1, self.stride2 = (
            2,
            1,
            2,
            1,
            2,
        )

    def forward(self, input1, input2):
        raise RuntimeError("correlation_cuda is not compiled")


class Zoo(nn.Module):
    """Reaches a block in each way that real models do."""

    def __init__(self):
        super().__init__()
        self.first, self.second = unfolding_carafe(), CARAFE(3)
        self.deconv = nn.ConvTranspose2d(3, 3, 4, 2, 1, groups=3)

    def forward(self, a, b, boxes):
        import torchvision

        lookup = CorrBlock(a, b, radius=1, num_levels=2)
        values, indices = functional.max_pool2d(a, 2, return_indices=True)
        return {
            "first": self.first(a),
            "second": self.second(a),
            "function": carafe(a, b.repeat(1, 3, 1, 1).softmax(1), 3),
            "volume": build_gwc_volume(a, b, 4, 3),
            "alias": sample_under_another_name(a, b, patch_size=3, dilation_patch=2),
            "lookups": lookup(3 + b[:, :2]) + lookup(4 + a[:, :2]),
            "stereo": CorrBlock1D(a, b, 2, 1)(3 + b[:, :2]),
            "boxes": torchvision.ops.roi_pool(a, boxes, 2, 0.5),
            "corners": a.flip(2).cummax(2)[0].flip(2) + torch.cummax(b, dim=-1).values,
            "unpooled": functional.max_unpool2d(values, indices, 2, output_size=a.shape[2:]),
            "deconv": self.deconv(a).relu(),
        }


ZOO_NODES = {
    "Carafe": 3,
    "Correlation": 2,
    "VolumeLookup": 3,
    "RoiMaxPool": 1,
    "CornerPool": 2,
    "PoolND": 1,
    "UnpoolND": 1,
    "Deconv": 1,
}
ZOO_NODES_AT_FREE_SIZES = {op.replace("Volume", "Corr"): count for op, count in ZOO_NODES.items()}


def zoo_inputs(height=8, width=10, boxes=2):
    corners = torch.rand(boxes, 2, 2).sort(1).values.flatten(1) * 16
    return (
        torch.randn(1, 3, height, width),
        torch.randn(1, 3, height, width),
        functional.pad(corners, [1, 0]),
    )
