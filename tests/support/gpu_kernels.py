"""What the tests of tuned CUDA kernels share."""

import math
import os
from dataclasses import dataclass

import pytest
import torch

from support import nodes


def skip_before_ampere():
    """Also where the library is told to pretend that it has an older GPU's shared memory."""
    if torch.cuda.get_device_capability() < (8, 0) or "TRT_PLUGINS_MAX_SHARED_BYTES" in os.environ:
        pytest.skip("needs Ampere, and its shared memory")


def random(dtype, *shape):
    return torch.randn(shape, device="cuda").to(dtype)


@dataclass
class Layer:
    """A convolution or deconvolution with a bias and an activation, alike on each spatial axis."""

    op: str
    shape: tuple
    outputs: int
    kernel: int
    stride: int = 1
    pad: int = 0
    group: int = 1
    dilation: int = 1

    def call(self, dtype):
        rank, inputs, outputs = len(self.shape) - 2, self.shape[1], self.outputs
        first, second = (inputs, outputs) if self.op == "Deconv" else (outputs, inputs)
        weight = torch.randn(first, second // self.group, *[self.kernel] * rank, device="cuda")
        operands = [
            torch.randn(self.shape, device="cuda"),
            weight / math.sqrt(inputs // self.group),
            torch.randn(outputs, device="cuda"),
        ]
        attributes = {
            "strides": (self.stride,) * rank,
            "pads": (self.pad,) * 2 * rank,
            "dilations": (self.dilation,) * rank,
            "group": self.group,
            "negative_slope": 0.25,
            "allow_tf32": 1,
        }
        return nodes.NodeCall(self.op, attributes, [x.to(dtype) for x in operands])
