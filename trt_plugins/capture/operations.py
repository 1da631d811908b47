"""The operations, by their ATen names, that a spelling of each of our ops may run.

Views are always allowed. The lists hold nothing that acts only on some values, such as a clamp,
unless the op itself does.
"""

from collections.abc import Iterable

from trt_plugins.capture.watching import READS_VALUES

_MAKING = """arange linspace empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like
    new_zeros ones ones_like new_ones full full_like new_full scalar_tensor lift_fresh_copy fill zero"""
_MOVING = """_to_copy _unsafe_view _reshape_alias unsafe_split clone copy cat stack flip repeat
    repeat_interleave constant_pad_nd im2col index index_select index_put gather pixel_shuffle
    pixel_unshuffle squeeze unsqueeze transpose"""
_ARITHMETIC = "add sub rsub neg mul div reciprocal sqrt rsqrt pow sum mean mm bmm addcmul"
# Stereo lookups assert that `unique` finds one row.
_LOOKING_UP = "avg_pool2d grid_sampler_2d cudnn_grid_sampler _unique2"
_BY_OP = {
    "Carafe": "_softmax exp upsample_nearest2d _upsample_nearest_exact2d col2im",
    "Correlation": "avg_pool2d convolution grid_sampler_2d cudnn_grid_sampler abs",
    "CorrLookup": _LOOKING_UP,
    "VolumeLookup": _LOOKING_UP,
    "CornerPool": "amax max maximum cummax",
    "PoolND": "amax max avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices",
    "UnpoolND": "max_unpool2d max_unpool3d scatter",
    "RoiMaxPool": f"amax max floor ceil round {READS_VALUES}",
    "Deconv": "convolution col2im",
    "ConvND": "convolution",
}


def expected_of(ops: Iterable[str]) -> set[str]:
    lists = [_MAKING, _MOVING, _ARITHMETIC, *(_BY_OP.get(op, "") for op in ops)]
    return {name for names in lists for name in names.split()}
