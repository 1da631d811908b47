"""Forward plus backward on the GPU: time and peak memory, beside the stock forms."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks import gpu, timing
from benchmarks.workloads import Function, Row

OPS = ("carafe", "correlation", "roi_pool")


def step(
    function: Function, inputs: list[Tensor], wanted: int, cotangent: Tensor
) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs[:wanted]]
    return torch.autograd.grad(function(*leaves, *inputs[wanted:]), leaves, cotangent)


def measure(rows: list[Row], peers: bool) -> Iterator[dict[str, Any]]:
    for row in (row for row in rows if row.op in OPS):
        for dtype in row.dtypes():
            work, wanted = row.build(dtype, "cuda"), 1 if row.op == "roi_pool" else 2
            cotangent = torch.randn_like(work.ours(*work.inputs))
            exact = [x.float() for x in work.inputs]
            expected = step(next(iter(work.stock.values())), exact, wanted, cotangent.float())
            run = functools.partial(step, work.ours, work.inputs, wanted, cotangent)
            timing.check(run(), expected, getattr(torch, dtype))
            result: dict[str, Any] = {
                "row": row.name,
                "type": dtype,
                "us": timing.graph_time(run),
                "peak_bytes": timing.peak_memory(run),
            }
            if peers:
                result["peers"], result["peer_peak_bytes"] = {}, {}
                for name, peer in (work.stock | gpu.compiled(work)).items():
                    run = functools.partial(step, peer, work.inputs, wanted, cotangent)
                    result["peers"][name], result["peer_peak_bytes"][name] = (
                        timing.graph_time(run),
                        timing.peak_memory(run),
                    )
            yield result
            torch.cuda.empty_cache()
