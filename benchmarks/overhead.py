"""The host's time per call on small CUDA tensors, beside `torch.add`."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.workloads import Row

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


def host_time(run: Callable[[], Any], calls: int = 100) -> float:
    """In bursts too short to fill CUDA's launch queue."""
    bursts = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        bursts.append(time.perf_counter() - start)
    return 1e6 * statistics.median(bursts) / calls


def measure() -> Iterator[dict[str, Any]]:
    for row in _ROWS:
        work = row.build("float32", "cuda")
        peer = host_time(functools.partial(torch.add, work.inputs[0], work.inputs[0]))
        ours = host_time(functools.partial(work.ours, *work.inputs))
        yield {"row": row.name, "type": "float32", "us": ours, "peers": {"torch.add": peer}}
