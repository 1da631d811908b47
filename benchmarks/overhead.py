"""The host's time per call on small CUDA tensors, beside `torch.add`."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.workloads import Row

# As a multiple of `torch.add`'s time.
TARGET = 3
_ROWS = [
    Row("carafe", "carafe", [1, 8, 8, 8], {"kernel_size": 5, "group_size": 1, "scale_factor": 2}),
    Row("correlation", "correlation", [1, 8, 8, 8], {"patch_size": (9, 9)}),
    Row("roi_pool", "roi_pool", [1, 8, 8, 8], {"boxes": 4, "bins": 7}),
    Row(
        "deconv",
        "deconv",
        [1, 16, 32, 32],
        {"outputs": 16, "kernel": 4, "stride": 2, "padding": 1, "groups": 1},
    ),
    Row("corner_pool", "corner_pool", [1, 8, 8, 8], {"mode": "top"}),
]


def burst_time(run: Callable[[], Any], calls: int = 100) -> float:
    """Per call, in a burst too short to fill CUDA's launch queue."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return 1e6 * (time.perf_counter() - start) / calls


def measure() -> Iterator[dict[str, Any]]:
    for row in _ROWS:
        work = row.build("float32", "cuda")
        add = functools.partial(torch.add, work.inputs[0], work.inputs[0])
        call = functools.partial(work.ours, *work.inputs)
        # In turns, so that both meet the same state of the machine.
        bursts = [(burst_time(add), burst_time(call)) for _ in range(51)]
        peer, ours = map(statistics.median, zip(*bursts, strict=True))
        yield {
            "row": row.name,
            "type": "float32",
            "us": ours,
            "peers": {"torch.add": peer},
            "target": TARGET,
            "target_of": "peer",
        }
