"""Clocks, and the check that comes before each of them."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

FLUSH_BYTES = 256 << 20
# The relative error, in norm, that a result may have. Float32 convolutions may use TF32.
_ALLOWED = {torch.float32: 1e-3, torch.float16: 4e-3, torch.bfloat16: 2e-2}


class WrongResult(Exception):
    pass


def check(actual: Any, expected: Any, dtype: torch.dtype) -> None:
    for got, wanted in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if not wanted.is_floating_point():
            if not torch.equal(got, wanted):
                raise WrongResult("other indices")
            continue
        error = float((got.float() - wanted).norm() / wanted.norm())
        if not error <= _ALLOWED[dtype]:
            raise WrongResult(f"relative error {error:.2g}")


@functools.cache
def _flush_buffer() -> Tensor:
    return torch.zeros(FLUSH_BYTES // 4, device="cuda")


def flush_cache() -> None:
    """Reads rather than writes, so that the next kernel does not pay for evicting dirty lines."""
    _flush_buffer().sum()


def event_time(run: Callable[[], Any], repeats: int = 25) -> float:
    """The median in µs, with the L2 cache flushed before each run."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(repeats)]
    # The host gets ahead while the GPU idles, so that no launch is late.
    torch.cuda._sleep(200_000 * repeats)
    for start, end in events:
        flush_cache()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in events)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def graph_time(run: Callable[[], Any], repeats: int = 25) -> float:
    """`event_time` of a CUDA graph's replays, fewer of them if it is slow."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run()
        stream.synchronize()
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
    first = event_time(graph.replay, 1)
    return event_time(graph.replay, repeats if first < 2000 else 3 if first < 20_000 else 1)


@functools.cache
def copy_rate() -> float:
    """Bytes read and written per µs."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / event_time(lambda: target.copy_(source), 9)


def wall_time(run: Callable[[], Any], seconds: float = 1.0) -> float:
    """The median in µs of as many runs as fit, and at least five."""
    run()
    times: list[float] = []
    while len(times) < 5 or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def peak_memory(run: Callable[[], Any]) -> int:
    """Bytes on the GPU beyond what was allocated before."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before
