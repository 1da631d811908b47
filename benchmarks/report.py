"""Draws docs/performance.png and fills the tables of docs/performance.md from results.json."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
# Within this share of a target counts as met.
SLACK = 1.05
Result = dict[str, Any]


def best_peer(result: Result) -> tuple[str, float]:
    return min(
        ((name, us) for name, us in result["peers"].items() if not isinstance(us, str)),
        key=lambda peer: peer[1],
    )


def time(us: float) -> str:
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"


def multiple(result: Result) -> str:
    ratio, target = result["us"] / result["floor_us"], result["target"]
    return (
        "" if target is None else f"{ratio:.2f}" if ratio <= SLACK * target else f"**{ratio:.2f}**"
    )


def speedup(result: Result) -> str:
    ratio = best_peer(result)[1] / result["us"]
    return (
        f"{ratio:.1f}"
        if SLACK * ratio >= result.get("speedup_target", SLACK)
        else f"**{ratio:.2f}**"
    )


def against_peer(key: str, target: str) -> Callable[[Result], str]:
    """A column of times, each with its multiple of the peer's, and the target for that."""

    def cell(result: Result) -> str:
        if "peers" not in result:
            return f"{time(result[key]) if key in result else '-'} ({result[target]:g})"
        ratio = result[key] / best_peer(result)[1]
        shown = f"{ratio:.2f}" if ratio <= SLACK * result[target] else f"**{ratio:.2f}**"
        return f"{time(result[key])}: {shown}× ({result[target]:g})"

    return cell


def kernels_of(kind: str) -> Callable[[Result], str]:
    return lambda result: f"{result['kernels'][kind]:.0f}"


KINDS = ("Ours", "Convolutions", "Elementwise", "Layout", "Other")
COLUMNS: dict[str, Callable[[Result], str]] = {
    "µs": lambda result: time(result["us"]),
    "Floor": lambda result: time(result["floor_us"]),
    "× floor": multiple,
    "Target": lambda result: f"{result['target']:g}" if result["target"] else "",
    "Best peer": lambda result: f"{time(best_peer(result)[1])} {best_peer(result)[0]}",
    "Peer, µs": lambda result: time(best_peer(result)[1]) if "peers" in result else "-",
    "Speed-up": speedup,
    "Target speed-up": lambda result: f"{result['speedup_target']:.2g}",
    "× peer": lambda result: f"{result['us'] / best_peer(result)[1]:.1f}",
    "`ort_session`": lambda result: time(result["session_us"]),
    "`load_onnx`": against_peer("us", "target"),
    "`accelerate`": against_peer("accelerate_us", "accelerate_target"),
    **{kind: kernels_of(kind) for kind in KINDS},
    "× time": lambda result: f"{result['time_ratio']:.1f}",
    "× memory": lambda result: f"{result['memory_ratio']:.1f}",
    "Peak MB": lambda result: f"{result['peak_bytes'] / 1e6:.0f}",
    "Peer's MB": lambda result: f"{result['peer_peak_bytes'][best_peer(result)[0]] / 1e6:.0f}",
}
TABLES = {
    "gpu": ("µs", "Floor", "× floor", "Target", "Best peer", "Speed-up"),
    "neighbours": ("µs", "× floor", "Target"),
    "channels_last": ("µs", "Floor", "× floor", "Target"),
    "channels_last_neighbours": ("µs", "× floor", "Target"),
    "training": ("µs", "Best peer", "Speed-up", "Peak MB", "Peer's MB"),
    "onnxruntime": ("µs", "Peer, µs", "Speed-up"),
    "models": ("µs", "Peer, µs", "Speed-up", "Target speed-up"),
    "networks": ("Peer, µs", "`ort_session`", "`load_onnx`", "`accelerate`"),
    "networks_kernels": KINDS,
    "cpu": ("µs", "Peer, µs", "Speed-up", "Target speed-up"),
    "detection": ("µs", "Target", "Peer, µs", "Speed-up"),
    "scaling": ("× time", "× memory"),
    "overhead": ("µs", "Peer, µs", "× peer"),
}


def table(name: str, stored: dict[str, Any]) -> str:
    """One line per row, with its types side by side."""
    by_row: dict[str, list[Result]] = {}
    for result in stored["rows"].values():
        by_row.setdefault(result["row"], []).append(result)
    lines = [["Workload", *TABLES[name]], ["---"] * (1 + len(TABLES[name]))]
    for row, results in by_row.items():
        lines.append(
            [
                row,
                *(
                    " / ".join(filter(None, map(COLUMNS[column], results)))
                    for column in TABLES[name]
                ),
            ]
        )
    return f"{stored['machine']}, PyTorch {stored['pytorch']}.\n\n" + "".join(
        f"| {' | '.join(line)} |\n" for line in lines
    )


def chart(stored: dict[str, Any], path: Path) -> None:
    figure, axes = plt.subplots(
        1, 2, figsize=(11, 6), sharey=True, sharex=True, layout="constrained"
    )
    names = list(dict.fromkeys(result["row"] for result in stored["rows"].values()))
    for axis, dtype in zip(axes, ("float16", "float32"), strict=True):
        results = [result for result in stored["rows"].values() if result["type"] == dtype]
        places = [names.index(result["row"]) for result in results]
        axis.barh(
            [at - 0.2 for at in places],
            [result["us"] for result in results],
            0.4,
            label="trt_plugins",
        )
        axis.barh(
            [at + 0.2 for at in places],
            [best_peer(result)[1] for result in results],
            0.4,
            color="0.7",
            label="best peer",
        )
        axis.scatter(
            [result["floor_us"] for result in results],
            places,
            color="black",
            marker="|",
            s=150,
            label="floor",
        )
        axis.set(
            xscale="log",
            xlabel="µs",
            title=f"{dtype}, {stored['machine']}",
            yticks=range(len(names)),
            yticklabels=names,
        )
    axes[0].invert_yaxis()
    axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    results, page = (
        json.loads(Path(__file__).with_name("results.json").read_text()),
        DOCS / "performance.md",
    )
    results["networks_kernels"] = results["networks"]
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(
        marked.sub(
            lambda found: found[1] + table(found[2], results[found[2]]) + found[3], page.read_text()
        )
    )
    chart(results["gpu"], DOCS / "performance.png")


if __name__ == "__main__":
    main()
