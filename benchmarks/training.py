"""Forward plus backward on the GPU: time and peak memory, beside the forward pass and the peers."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks import gpu, rivals, timing
from benchmarks.builders import Function, Workload
from benchmarks.results import Result
from benchmarks.workloads import Row
from trt_plugins.ops._layouts import ROW_MAJOR, in_format

# How many of each op's inputs get a gradient.
LEARNED_INPUTS = {"carafe": 2, "correlation": 2, "roi_pool": 1}
# The most time that both passes may take, as a multiple of the forward pass alone.
TARGET = 4


def step(function: Function, learned: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the first `learned` inputs. `tensors` are the inputs, then the result's gradient."""
    *inputs, of_result = tensors
    leaves = [x.detach().requires_grad_() for x in inputs[:learned]]
    return torch.autograd.grad(function(*leaves, *inputs[learned:]), leaves, of_result)


def with_backward(work: Workload, learned: int) -> Workload:
    def ours(*tensors: Tensor) -> list[Tensor]:
        # A gradient that comes in the other layout costs the next layer a copy, so that counts.
        return [in_format(x, ROW_MAJOR, x) for x in step(work.ours, learned, *tensors)]

    return replace(
        work,
        inputs=[*work.inputs, torch.randn_like(work.ours(*work.inputs))],
        ours=ours,
        stock={name: functools.partial(step, form, learned) for name, form in work.stock.items()},
    )


def measure(
    rows: list[Row], peers: bool, channels_last: bool | None = None, compiled: bool = False
) -> Iterator[Result]:
    """As `gpu.measure`, for the rows whose ops have backward kernels."""
    for row in (row for row in rows if row.op in LEARNED_INPUTS):
        learned = LEARNED_INPUTS[row.op]
        for dtype in row.dtypes():
            forward = row.build(dtype, "cuda")
            work = with_backward(forward, learned)
            expected, of_peers = gpu.reference(work), {}
            if peers:
                forms = rivals.forms(replace(forward, others={}), compiled)
                steps: dict[str, Function] = {
                    name: functools.partial(step, form, learned) for name, form in forms.items()
                }
                runs = rivals.in_both_layouts(steps, work)
                of_peers = rivals.measure(runs, expected, dtype)
                fastest = runs[rivals.best(of_peers["peers"])[0]]
                of_peers["peer_peak_bytes"] = timing.peak_memory(fastest)
            for layout in gpu.layouts(channels_last):
                run, _ = gpu.checked_run(work, layout, expected, dtype)
                alone = forward.in_channels_last() if layout == gpu.CHANNELS_LAST else forward
                yield {
                    "row": row.name,
                    "type": dtype,
                    "layout": layout,
                    "us": timing.graph_time(run),
                    "forward_us": timing.graph_time(functools.partial(alone.ours, *alone.inputs)),
                    "target": TARGET,
                    "target_of": "forward",
                    "peak_bytes": timing.peak_memory(run),
                } | of_peers
        torch.cuda.empty_cache()
