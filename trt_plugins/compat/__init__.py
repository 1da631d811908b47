"""Each upstream's operators under its own names, arguments and output layouts."""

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
