"""The CuPy correlation of the PyTorch ports of PWC-Net, LiteFlowNet and UnFlow.

All three call it `FunctionCorrelation`, and write its window into the kernel's source.
"""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trt_plugins import ops

#: The variable that holds the source of the forward kernel.
KERNEL = "kernel_Correlation_updateOutput"


def pwcnet(one: Tensor, two: Tensor) -> Tensor:
    """PWC-Net's `FunctionCorrelation`, which searches 4 pixels each way.

    Args:
        one: `[N, C, H, W]`.
        two: `[N, C, H, W]`, the map that is shifted.

    Returns:
        Means over the channels at 9 x 9 shifts, as `[N, 81, H, W]`.
    """
    return ops.correlation(one, two, 9)


def unflow(one: Tensor, two: Tensor) -> Tensor:
    """UnFlow's `FunctionCorrelation`, which searches 20 pixels each way.

    Args:
        one: `[N, C, H, W]`.
        two: `[N, C, H, W]`, the map that is shifted.

    Returns:
        Means over the channels at 21 x 21 shifts that are two pixels apart, as `[N, 441, H, W]`.
    """
    return ops.correlation(one, two, 21, dilation_patch=2)


def liteflownet(one: Tensor, two: Tensor, stride: int) -> Tensor:
    """LiteFlowNet's `FunctionCorrelation`, which searches 3 strides each way.

    Args:
        one: `[N, C, H, W]`.
        two: `[N, C, H, W]`, the map that is shifted.
        stride: The step between the pixels that are compared, and between shifts too.

    Returns:
        Means over the channels at 7 x 7 shifts, as `[N, 49, ceil(H / stride), ceil(W / stride)]`.
    """
    return ops.correlation(one, two, 7, stride=stride, dilation_patch=stride)


def has_kernel(variables: Mapping[str, Any], patch: int, step: int | str) -> bool:
    """Tells the ports apart, by the source of their CUDA kernel.

    Args:
        variables: The global variables of the port's module.
        patch: The number of shifts along each axis.
        step: The distance between shifts, as the source spells it.

    Returns:
        Whether the module's kernel averages products over those shifts.
    """
    source = re.sub(r"//.*|[\s()]", "", str(variables.get(KERNEL)))
    scaled = "" if step == 1 else f"*{step}"
    statements = (
        f"s2o=top_channel%{patch}-{patch // 2}{scaled};",
        f"s2p=top_channel/{patch}-{patch // 2}{scaled};",
        "x2=x1+s2o;",
        "y2=y1+s2p;",
        "+=patch_data[idxPatchData]*rbot1[idx2];",
        "=total_sum/floatsumelems;",
    )
    return all(statement in source for statement in statements)
