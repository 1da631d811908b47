"""RAFT's and RAFT-Stereo's correlation blocks: made once per image pair, called once per update."""

import torch
from torch import Tensor

from trt_plugins import ops
from trt_plugins.ops._layouts import ROW_MAJOR, in_format


def _arranged(fmap: Tensor) -> Tensor:
    """In the layout that the lookups will read, so that none of them copies it."""
    return in_format(fmap, ROW_MAJOR, fmap)


class CorrBlock:
    """RAFT's `CorrBlock`, which gives the same results without building the volume of all pairs.

    Args:
        fmap1: `[N, C, H, W]`, the features of the first image.
        fmap2: `[N, C, H, W]`, those of the second.
        num_levels: How many levels are searched, each half the size of the one before.
        radius: Of the window, whose side is `D = 2 * radius + 1`.
    """

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = num_levels, radius
        self.fmap1, self.pyramid = _arranged(fmap1), ops.corr_pyramid(fmap2, num_levels)

    def __call__(self, coords: Tensor) -> Tensor:
        """From `coords [N, 2, H, W]`, as absolute (x, y), to `[N, num_levels * D * D, H, W]`."""
        return ops.corr_lookup(self.fmap1, self.pyramid, coords, self.radius)


class CorrBlock1D:
    """RAFT-Stereo's `CorrBlock1D`, in which each pixel searches its own row.

    Args:
        fmap1: `[N, C, H, W]`, the features of the left image.
        fmap2: `[N, C, H, W]`, those of the right image.
        num_levels: How many levels are searched, each half as wide as the one before.
        radius: Of the window, whose width is `D = 2 * radius + 1`.
    """

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = num_levels, radius
        self.fmap1, self.pyramid = (
            _arranged(fmap1),
            ops.corr_pyramid(fmap2, num_levels, along_x=True),
        )

    def __call__(self, coords: Tensor) -> Tensor:
        """From `coords [N, 1 or 2, H, W]`, of which only x is read, to `[N, num_levels * D, H, W]`."""
        return ops.corr_lookup(self.fmap1, self.pyramid, coords[:, :1], (0, self.radius))


class AlternateCorrBlock1D:
    """RAFT-Stereo's `alt` mode. Unlike `CorrBlock1D`, it searches the row that `coords` names.

    Args:
        fmap1: `[N, C, H, W]`, the features of the left image.
        fmap2: `[N, C, H, W]`, those of the right image.
        num_levels: How many levels are searched, each half as wide as the one before.
        radius: Of the window, whose width is `D = 2 * radius + 1`.
    """

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.radius, self.fmap1 = radius, _arranged(fmap1)
        self.pyramid = ops.corr_pyramid(fmap2, num_levels, along_x=True)

    def __call__(self, coords: Tensor) -> Tensor:
        """From `coords [N, 2, H, W]`, as absolute (x, y), to `[N, num_levels * D, H, W]`."""
        # One lookup would halve y too from level to level, but these levels keep their height.
        x, y = coords[:, :1], coords[:, 1:]
        windows = [
            ops.corr_lookup(self.fmap1, [level], torch.cat([x / 2**at, y], 1), (0, self.radius))
            for at, level in enumerate(self.pyramid)
        ]
        return torch.cat(windows, 1)
