"""Each GPU row at ten times its work: a larger batch, and separately a taller map."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import timing
from benchmarks.workloads import Row

FACTOR = 10


def cost(row: Row, axis: int | None = None) -> tuple[float, int]:
    shape = [size * FACTOR if at == axis else size for at, size in enumerate(row.shape)]
    options = row.options
    if row.op == "roi_pool" and axis == 0:
        options = options | {"boxes": FACTOR * options["boxes"]}
    work = dataclasses.replace(row, shape=shape, options=options).build(row.dtypes()[0], "cuda")
    run = functools.partial(work.ours, *work.inputs)
    measured = timing.graph_time(run), timing.peak_memory(run)
    torch.cuda.empty_cache()
    return measured


def measure(rows: list[Row]) -> Iterator[dict[str, Any]]:
    for row in rows:
        usual = cost(row)
        for axis, name in ((0, "batch"), (2, "height")):
            us, peak = cost(row, axis)
            yield {
                "row": row.name,
                "type": name,
                "us": us,
                "time_ratio": us / usual[0],
                "memory_ratio": peak / usual[1],
            }
