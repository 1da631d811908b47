"""Looks for cliffs: random realistic calls that take the plain kernel or lose to stock PyTorch.

python -m benchmarks.sweep [--only KIND...] [--count N] [--seed N] [--no-timing] [--all]
"""

import argparse
from collections.abc import Iterable, Iterator

import torch

from benchmarks import gpu, rivals, sweep_calls, timing
from benchmarks.results import Result, against_peer
from benchmarks.workloads import Row
from trt_plugins import native

CALLS_PER_KIND = 12
_REPEATS = 5


def calls(only: list[str] | None, count: int = CALLS_PER_KIND, seed: int = 0) -> list[Row]:
    """The kinds take turns, so that a run that is cut short has seen them all."""
    kinds = [kind for kind in sweep_calls.KINDS if not only or any(part in kind for part in only)]
    return [sweep_calls.draw(kind, number, seed) for number in range(count) for kind in kinds]


def try_call(row: Row, timed: bool = True) -> Iterator[Result]:
    """A result for each layout. The peers are eager, and cuDNN chooses by its default heuristics."""
    (dtype,) = row.dtypes()
    work = row.build(dtype, "cuda")
    expected, of_peers = gpu.reference(work), {}
    if timed:
        runs = rivals.in_both_layouts(work.stock, work)
        of_peers = rivals.measure(runs, expected, dtype, autotune=False, repeats=_REPEATS)
    for layout in gpu.layouts():
        result: Result = {"row": row.name, "type": dtype, "layout": layout, "call": row.describe()}
        try:
            run, outputs = gpu.checked_run(work, layout, expected, dtype)
        except timing.WrongResult as error:
            yield result | {"kernel": native.last_kernel(), "wrong": str(error)}
            continue
        result["kernel"] = native.last_kernel()
        if timed:
            result["us"] = timing.graph_time(run, _REPEATS)
            result["floor_us"] = gpu.floor_time(row, dtype, work, outputs, timing.copy_rate())
        yield result | of_peers
    torch.cuda.empty_cache()


def is_cliff(result: Result) -> bool:
    loses = "us" in result and against_peer(result) > 1
    return loses or "wrong" in result or result["kernel"] == "plain"


def describe(result: Result) -> str:
    text = "{row}: {call}; {type}, {layout} [{kernel}]".format(**result)
    if "wrong" in result:
        return f"{text} WRONG: {result['wrong']}"
    if "us" in result:
        text += f" {result['us']:.1f} us, {against_peer(result):.2f}× peer"
        text += f", {result['us'] / result['floor_us']:.1f}× floor"
    return text


def summarise(tried: Iterable[Result]) -> Iterator[Result]:
    """Each kind's worst call against its peer, with counts over all its calls in both layouts."""
    by_kind: dict[str, list[Result]] = {}
    for result in tried:
        if "wrong" in result:
            raise timing.WrongResult(describe(result))
        by_kind.setdefault(result["row"], []).append(result)
    for of_kind in by_kind.values():
        worst = dict(max(of_kind, key=against_peer))
        ratios = sorted(map(against_peer, of_kind))
        worst["call"] += f"; {worst['type']}, {worst.pop('layout')}"
        yield worst | {
            "type": "any",
            "calls": len(of_kind),
            "plain": sum(result["kernel"] == "plain" for result in of_kind),
            "losses": sum(ratio > 1 for ratio in ratios),
            "median_against_peer": ratios[len(ratios) // 2],
        }


def measure(only: list[str] | None) -> Iterator[Result]:
    return summarise(result for row in calls(only) for result in try_call(row))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep")
    parser.add_argument("--only", nargs="+", help="kinds whose names contain any of these")
    parser.add_argument("--count", type=int, default=CALLS_PER_KIND, help="calls of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-timing", action="store_true", help="only check, and name the kernel")
    parser.add_argument("--all", action="store_true", help="list every call, not only the cliffs")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the sweep needs a CUDA device")
    for row in calls(arguments.only, arguments.count, arguments.seed):
        for result in try_call(row, not arguments.no_timing):
            if arguments.all or is_cliff(result):
                print(describe(result), flush=True)


if __name__ == "__main__":
    main()
