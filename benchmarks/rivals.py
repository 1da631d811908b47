"""Times the peers. Each runs in both layouts, and pays for no conversion between them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import timing
from benchmarks.builders import Function, Workload
from trt_plugins.ops._layouts import to_channels_last

Run = Callable[[], Any]
CHANNELS_LAST = ", channels-last"
COMPILED, UNBIASED = "torch.compile", "cuDNN alone"
# A graph saves only the host's time, so it cannot help a slow form that is this many times behind.
_SLOW_US, _HOPELESS = 2000, 20


def forms(work: Workload, compiled: bool) -> dict[str, Function]:
    """The peers by name, with the likely winners first."""
    result = {}
    if compiled and work.compilable:
        # Each shape, type and layout of one formula is another compilation.
        torch._dynamo.config.recompile_limit = 256
        result[COMPILED] = torch.compile(work.compilable, dynamic=False, fullgraph=True)
    if work.unbiased:
        result[UNBIASED] = work.unbiased
    return result | work.stock | work.others


def in_both_layouts(functions: dict[str, Function], work: Workload) -> dict[str, Run]:
    layouts = {"": work.inputs, CHANNELS_LAST: [to_channels_last(x) for x in work.inputs]}
    return {
        name + suffix: functools.partial(function, *arranged)
        for name, function in functions.items()
        for suffix, arranged in layouts.items()
    }


def _waits_for_gpu(run: Run) -> bool:
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _time(run: Run, best: float, repeats: int) -> float | str:
    if (once := timing.event_time(run, 1)) > max(_SLOW_US, _HOPELESS * best):
        return f"far behind: one run took {once:.0f} us"
    # No graph can hold a peer that waits.
    return timing.event_time(run, 3) if _waits_for_gpu(run) else timing.graph_time(run, repeats)


def measure(
    runs: dict[str, Run], expected: Any, dtype: str, autotune: bool = True, repeats: int = 15
) -> dict[str, Any]:
    """Gives "peers", with each one's µs or why it has none, and the errors of "inexact_peers"."""
    times: dict[str, float | str] = {}
    inexact = {}
    with torch.backends.cudnn.flags(enabled=True, benchmark=autotune, allow_tf32=True):
        for name, run in runs.items():
            try:
                outputs = run()
                if not name.startswith(UNBIASED):
                    timing.check(outputs, expected, getattr(torch, dtype))
            except ModuleNotFoundError as error:
                times[name] = f"missing: {error.name}"
                continue
            except RuntimeError as error:
                times[name] = f"failed: {str(error).splitlines()[0]}"
                continue
            except timing.WrongResult as error:
                inexact[name] = str(error)
            # cuDNN with its bias is published even where it is far behind.
            rivals = {other: us for other, us in times.items() if not other.startswith(UNBIASED)}
            times[name] = _time(run, best(rivals)[1], repeats)
    return {"peers": times, "inexact_peers": inexact}


def best(times: dict[str, float | str]) -> tuple[str, float]:
    """The fastest peer's name and µs."""
    timed = [(name, us) for name, us in times.items() if not isinstance(us, str)]
    return min(timed, key=lambda peer: peer[1], default=("none", math.inf))
