"""The operators as PyTorch functions, for the CPU and CUDA. Each exports as one ONNX node.

`corr_pyramid` and `volume_pyramid` only prepare a lookup's input, and export as standard nodes.

Features are float32, float16 or bfloat16, or float64 on the CPU, and may have any strides. All but
`nms` and `top_scores` are differentiable. A shape, type or setting that does not fit raises a
`PluginError`, which names the op and the value, or PyTorch's own error where that does the work.

Results are row-major (NCHW), unless `memory_format` is `torch.channels_last`, or is
`torch.preserve_format` and the first map is channels-last.
"""

from trt_plugins.ops._carafe import carafe, carafe_logits
from trt_plugins.ops._convolution import conv, conv_transpose
from trt_plugins.ops._corner_pool import corner_pool
from trt_plugins.ops._corr_lookup import corr_lookup, corr_pyramid
from trt_plugins.ops._correlation import correlation
from trt_plugins.ops._nms import nms
from trt_plugins.ops._pool import avg_pool, max_pool
from trt_plugins.ops._roi_pool import roi_pool
from trt_plugins.ops._roi_pyramid import roi_align, roi_pyramid
from trt_plugins.ops._top_scores import top_scores
from trt_plugins.ops._unpool import max_unpool
from trt_plugins.ops._volume_lookup import volume_lookup, volume_pyramid

__all__ = [
    "avg_pool",
    "carafe",
    "carafe_logits",
    "conv",
    "conv_transpose",
    "corner_pool",
    "corr_lookup",
    "corr_pyramid",
    "correlation",
    "max_pool",
    "max_unpool",
    "nms",
    "roi_align",
    "roi_pool",
    "roi_pyramid",
    "top_scores",
    "volume_lookup",
    "volume_pyramid",
]
