"""The geometry of a sliding window, on sizes that may be dynamic."""

from dataclasses import dataclass
from typing import Any

from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import Size, larger, smaller


@dataclass
class Axis:
    size: Size
    kernel: int
    stride: int
    dilation: int
    count: Size
    begin: Size
    #: Where the padding stops, counted from the input's start; None if every window fits.
    limit: Size | None

    @property
    def end(self) -> Size:
        """The trailing padding that the last window needs. It may be negative."""
        return (
            (self.count - 1) * self.stride
            + (self.kernel - 1) * self.dilation
            + 1
            - self.size
            - self.begin
        )


def axes_of(sizes: list[Size], kernel: list[int], given: dict[str, Any]) -> list[Axis]:
    rank, axes = len(sizes), []
    pads = given["pads"] or [0] * 2 * rank
    for at, size in enumerate(sizes):
        stride = (given["strides"] or [1] * rank)[at]
        dilation = (given["dilations"] or [1] * rank)[at]
        span = (kernel[at] - 1) * dilation + 1
        centered = bool(given["centered"] and given["centered"][at])
        limit: Size | None = None
        if centered or graphs.is_same_padded(given):
            count = (size + (stride - 1)) // stride
            spare = size - 1 - (count - 1) * stride
            lower = int(given["auto_pad"] == "SAME_LOWER")
            begin = (
                (span - 1) // 2 - spare // 2
                if centered
                else (larger(span - 1 - spare, 0) + lower) // 2
            )
        else:
            begin = pads[at]
            limit = size + max(pads[rank + at], 0)
            ceil_mode = given.get("ceil_mode", 0)
            count = (
                size + (pads[at] + pads[rank + at] - span + ceil_mode * (stride - 1))
            ) // stride + 1
            if ceil_mode and not given["keep_outside_window"]:
                count = larger(smaller(count, (size + (pads[at] - 1)) // stride + 1), count - 1)
        axes.append(Axis(size, kernel[at], stride, dilation, count, begin, limit))
    return axes
