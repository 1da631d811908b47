"""The argument convention that FlowNet's Caffe layer and its descendants share."""

from trt_plugins.errors import PluginError


def radius(kernel_size: int, max_displacement: int, stride2: int) -> int:
    """The number of shifts on each side of zero."""
    if kernel_size % 2 == 0:
        raise PluginError(f"Correlation: kernel_size is {kernel_size}, expected an odd number")
    if stride2 < 1 or max_displacement < 0:
        raise PluginError(
            f"Correlation: stride2 is {stride2} and max_displacement is {max_displacement}, expected at least 1 and 0"
        )
    return max_displacement // stride2
