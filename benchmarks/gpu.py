"""Each GPU row beside its floor and its peers."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from benchmarks import timing
from benchmarks.workloads import Function, Row, Workload
from trt_plugins import native

LAUNCH_US = 5
# Hopper's multiply-adds per µs.
CUDA_CORES, TENSOR_CORES = 33e6, {"float16": 390e6, "bfloat16": 390e6, "float32": 195e6}


def reference(work: Workload) -> Any:
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return next(iter(work.stock.values()))(*(x.float() for x in work.inputs))


def floor_time(row: Row, dtype: str, work: Workload, outputs: Any, rate: float) -> float:
    moved = sum(x.nbytes for x in work.inputs + pytree.tree_leaves(outputs)) + work.more_bytes
    unit = TENSOR_CORES[dtype] if dtype in row.tensor_cores else CUDA_CORES
    return LAUNCH_US + max(moved / rate, work.multiply_adds / unit)


def compiled(work: Workload) -> dict[str, Function]:
    torch.compiler.reset()
    return (
        {"torch.compile": torch.compile(work.compilable, dynamic=False)} if work.compilable else {}
    )


def time_peer(
    name: str, function: Function, inputs: list[Tensor], expected: Any
) -> tuple[str, float | str]:
    """Its label, and its time or why it has none."""
    run = functools.partial(function, *inputs)
    try:
        timing.check(run(), expected, inputs[0].dtype)
    except ModuleNotFoundError as error:
        return name, f"missing: {error.name}"
    except RuntimeError as error:
        return name, f"failed: {str(error).splitlines()[0]}"
    except timing.WrongResult as error:
        name = f"{name} ({error})"
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
        clock = timing.graph_time
    except RuntimeError:
        # It waits for the GPU, so no graph can hold it.
        clock = functools.partial(timing.event_time, repeats=5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return name, clock(run)


def measure(rows: list[Row], peers: bool, channels_last: bool = False) -> Iterator[dict[str, Any]]:
    rate = timing.copy_rate()
    for row in rows:
        for dtype in row.dtypes():
            work = row.build(dtype, "cuda")
            expected = reference(work)
            work = work.in_channels_last() if channels_last else work
            run = functools.partial(work.ours, *work.inputs)
            outputs = run()
            if channels_last and not all(
                y.movedim(1, -1).is_contiguous() for y in pytree.tree_leaves(outputs)
            ):
                raise timing.WrongResult("an output is not channels-last")
            timing.check(outputs, expected, getattr(torch, dtype))
            result = {
                "row": row.name,
                "type": dtype,
                "kernel": native.last_kernel(),
                "us": timing.graph_time(run),
                "floor_us": floor_time(row, dtype, work, outputs, rate),
                "target": row.target.get(dtype),
                "copy_tb_per_s": rate / 1e6,
            }
            if peers:
                with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
                    functions = work.stock | compiled(work) | work.others
                    result["peers"] = dict(
                        time_peer(*peer, work.inputs, expected) for peer in functions.items()
                    )
            yield result
            torch.cuda.empty_cache()
