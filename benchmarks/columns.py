"""What each column of the published tables shows of a result. Misses and losses are bold."""

import math
from collections.abc import Callable

from benchmarks import results, rivals
from benchmarks.results import SLACK, Result

Column = Callable[[Result], str]
NOT_RUN = "-"


def time(us: float) -> str:
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"


def _ratio(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio >= 2 else f"{ratio:.2f}"


def bold_if(condition: bool, text: str) -> str:
    return f"**{text}**" if condition else text


def _time_of(key: str) -> Column:
    return lambda result: time(result[key]) if key in result else NOT_RUN


def _megabytes_of(key: str) -> Column:
    return lambda result: f"{result[key] / 1e6:.0f}" if key in result else NOT_RUN


def _count_of(key: str) -> Column:
    return lambda result: bold_if(result[key] > 0, str(result[key]))


def _of_best_peer(show: Callable[[Result, str, float], str], prefix: str = "") -> Column:
    """A column about the fastest of the peers whose names start with `prefix`."""

    def cell(result: Result) -> str:
        times = result.get("peers", {})
        name, us = rivals.best({name: us for name, us in times.items() if name.startswith(prefix)})
        return show(result, name, us) if name in times else NOT_RUN

    return cell


def _peer_time(result: Result, name: str, us: float) -> str:
    return time(us) + ("†" if name in result.get("inexact_peers", {}) else "")


def _speedup(result: Result, name: str, us: float) -> str:
    ratio = us / result["us"]
    short = ratio < 1 or SLACK * ratio < result.get("speedup_target", 0)
    return bold_if(short, _ratio(ratio))


def _achieved(result: Result) -> str:
    if (figure := results.achieved(result)) is None:
        return NOT_RUN
    in_time = results.unit(result) == results.MICROSECONDS
    return bold_if(results.misses(result), time(figure) if in_time else f"{figure:.2f}")


def _multiple_of_peer(key: str, target: str) -> Column:
    """A column of times, each with its multiple of the peer's, and the target for that."""

    def cell(result: Result) -> str:
        if "peers" not in result:
            return f"{_time_of(key)(result)} ({result[target]:g})"
        ratio = result[key] / rivals.best(result["peers"])[1]
        shown = bold_if(ratio > min(SLACK * result[target], 1), f"{ratio:.2f}")
        return f"{time(result[key])}: {shown}× ({result[target]:g})"

    return cell


def _kernels_of(kind: str) -> Column:
    return lambda result: f"{result['kernels'][kind]:.0f}"


def _peak_memory(result: Result) -> str:
    is_more = result["peak_bytes"] > result.get("peer_peak_bytes", math.inf)
    return bold_if(is_more, _megabytes_of("peak_bytes")(result))


def _median_speedup(result: Result) -> str:
    ratio = 1 / result["median_against_peer"]
    return bold_if(ratio < 1, _ratio(ratio))


KERNEL_KINDS = ("Ours", "Convolutions", "Elementwise", "Layout", "Other")
COLUMNS: dict[str, Column] = {
    "Our layout": lambda result: result["layout"],
    "µs": _time_of("us"),
    "Best peer": _of_best_peer(lambda result, name, us: name.removesuffix(rivals.CHANNELS_LAST)),
    "Peer, µs": _of_best_peer(_peer_time),
    "Speed-up": _of_best_peer(_speedup),
    "Floor, µs": _time_of("floor_us"),
    "Reached": _achieved,
    "Time, µs": _achieved,
    "× floor": _achieved,
    "× forward": _achieved,
    "Target": lambda result: f"{result['target']:g}" if result["target"] else NOT_RUN,
    "Unit": lambda result: results.unit(result).strip(),
    "Target speed-up": lambda result: f"{result['speedup_target']:.2g}",
    # Deconvolution
    "cuDNN, bias and ReLU, µs": _of_best_peer(_peer_time, "cuDNN, bias"),
    "Speed-up on that": _of_best_peer(_speedup, "cuDNN, bias"),
    "cuDNN alone, µs": _of_best_peer(_peer_time, rivals.UNBIASED),
    "Speed-up on cuDNN alone": _of_best_peer(_speedup, rivals.UNBIASED),
    # Training
    "Peak MB": _peak_memory,
    "Peer's MB": _megabytes_of("peer_peak_bytes"),
    # The sweep
    "Calls": lambda result: str(result["calls"]),
    "Plain kernel": _count_of("plain"),
    "Losses": _count_of("losses"),
    "Median speed-up": _median_speedup,
    "Worst speed-up": _of_best_peer(_speedup),
    "Worst call": lambda result: result["call"],
    # Scaling and overhead
    "× time": lambda result: f"{result['time_ratio']:.1f}",
    "× memory": lambda result: f"{result['memory_ratio']:.1f}",
    "× `torch.add`": _achieved,
    # Whole networks
    "`ort_session`": _time_of("session_us"),
    "`load_onnx`": _multiple_of_peer("us", "target"),
    "`accelerate`": _multiple_of_peer("accelerate_us", "accelerate_target"),
    "Dense layers, µs": _of_best_peer(_peer_time),
    "× dense layers": _achieved,
    "Framework, µs": _time_of("framework_us"),
    "Same detections": lambda result: (
        f"{result['same_detections']} ({result['framework_same_detections']})"
    ),
    **{kind: _kernels_of(kind) for kind in KERNEL_KINDS},
}
