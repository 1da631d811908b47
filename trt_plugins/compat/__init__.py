"""Other libraries' operators on our kernels, under their own names, arguments and output shapes.

Import one of these modules in place of the library, or call `install` to leave a model's imports as
they are.
"""

from trt_plugins.compat import (
    caffe,
    cntk,
    cupy_correlation,
    flownet2,
    gwcnet,
    mmcv,
    paddle,
    raft,
    spatial_correlation_sampler,
)
from trt_plugins.compat._stand_ins import install

__all__ = [
    "caffe",
    "cntk",
    "cupy_correlation",
    "flownet2",
    "gwcnet",
    "install",
    "mmcv",
    "paddle",
    "raft",
    "spatial_correlation_sampler",
]
