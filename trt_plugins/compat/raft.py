"""RAFT's and RAFT-Stereo's correlation blocks: made once per image pair, called once per update."""

import torch
from torch import Tensor

from trt_plugins import ops
from trt_plugins.ops._layouts import ROW_MAJOR, in_format


def _arranged(fmap: Tensor) -> Tensor:
    """In the layout that the lookups will read, so that none of them copies it."""
    return in_format(fmap, ROW_MAJOR, fmap)


class CorrBlock:
    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = num_levels, radius
        self.fmap1, self.pyramid = _arranged(fmap1), ops.corr_pyramid(fmap2, num_levels)

    def __call__(self, coords: Tensor) -> Tensor:
        return ops.corr_lookup(self.fmap1, self.pyramid, coords, self.radius)


class CorrBlock1D:
    """Searches and pools along x only, and reads only the first channel of `coords`."""

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = num_levels, radius
        self.fmap1, self.pyramid = (
            _arranged(fmap1),
            ops.corr_pyramid(fmap2, num_levels, along_x=True),
        )

    def __call__(self, coords: Tensor) -> Tensor:
        return ops.corr_lookup(self.fmap1, self.pyramid, coords[:, :1], (0, self.radius))


class AlternateCorrBlock1D:
    """RAFT-Stereo's `alt` mode. Unlike `CorrBlock1D`, it searches the row that `coords` names."""

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.radius, self.fmap1 = radius, _arranged(fmap1)
        self.pyramid = ops.corr_pyramid(fmap2, num_levels, along_x=True)

    def __call__(self, coords: Tensor) -> Tensor:
        # One lookup would halve y too from level to level, but these levels keep their height.
        x, y = coords[:, :1], coords[:, 1:]
        windows = [
            ops.corr_lookup(self.fmap1, [level], torch.cat([x / 2**at, y], 1), (0, self.radius))
            for at, level in enumerate(self.pyramid)
        ]
        return torch.cat(windows, 1)
