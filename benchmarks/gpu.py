"""Each GPU row in both layouts, beside its floor and its peers."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from benchmarks import rivals, timing
from benchmarks.builders import Workload
from benchmarks.results import Result
from benchmarks.workloads import Row
from trt_plugins import native

LAUNCH_US = 5
# Hopper's multiply-adds per µs.
CUDA_CORES, TENSOR_CORES = 33e6, {"float16": 390e6, "bfloat16": 390e6, "float32": 195e6}
ROW_MAJOR, CHANNELS_LAST = "row-major", "channels-last"


def reference(work: Workload) -> Any:
    """The first stock form's result, in float32."""
    inputs = [x.float() if x.is_floating_point() else x for x in work.inputs]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return next(iter(work.stock.values()))(*inputs)


def floor_time(row: Row, dtype: str, work: Workload, outputs: Any, rate: float) -> float:
    moved = sum(x.nbytes for x in work.inputs + pytree.tree_leaves(outputs)) + work.more_bytes
    unit = TENSOR_CORES[dtype] if dtype in row.tensor_cores else CUDA_CORES
    arithmetic = 0 if row.target_of == "bytes" else work.multiply_adds / unit
    return LAUNCH_US + max(moved / rate, arithmetic)


def layouts(channels_last: bool | None = None) -> list[str]:
    """Both, if `channels_last` is None."""
    if channels_last is None:
        return [ROW_MAJOR, CHANNELS_LAST]
    return [CHANNELS_LAST if channels_last else ROW_MAJOR]


def checked_run(work: Workload, layout: str, expected: Any, dtype: str) -> tuple[rivals.Run, Any]:
    """Our call in one layout, and its outputs. Raises WrongResult unless they are as expected."""
    work = work.in_channels_last() if layout == CHANNELS_LAST else work
    run = functools.partial(work.ours, *work.inputs)
    outputs = run()
    maps = [y for y in pytree.tree_leaves(outputs) if y.dim() > 2]
    if layout == CHANNELS_LAST and not all(y.movedim(1, -1).is_contiguous() for y in maps):
        raise timing.WrongResult("an output is not channels-last")
    timing.check(outputs, expected, getattr(torch, dtype))
    return run, outputs


def measure(
    rows: list[Row], peers: bool, channels_last: bool | None = None, compiled: bool = False
) -> Iterator[Result]:
    """A result per row, type and layout. `compiled` adds `torch.compile` to the peers."""
    rate = timing.copy_rate()
    for row in rows:
        for dtype in row.dtypes():
            work = row.build(dtype, "cuda")
            expected, of_peers = reference(work), {}
            if peers:
                runs = rivals.in_both_layouts(rivals.forms(work, compiled), work)
                of_peers = rivals.measure(runs, expected, dtype)
            for layout in layouts(channels_last):
                run, outputs = checked_run(work, layout, expected, dtype)
                own_target = row.channels_last_target if layout == CHANNELS_LAST else None
                yield {
                    "row": row.name,
                    "type": dtype,
                    "layout": layout,
                    "kernel": native.last_kernel(),
                    "us": timing.graph_time(run),
                    "floor_us": floor_time(row, dtype, work, outputs, rate),
                    "target": own_target or row.target.get(dtype),
                    "target_of": row.target_of,
                    "copy_tb_per_s": rate / 1e6,
                } | of_peers
        torch.cuda.empty_cache()
