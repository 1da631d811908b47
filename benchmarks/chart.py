"""Draws the main table: our two layouts and the best peer as bars, and the floor as a mark."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from benchmarks import gpu, rivals
from benchmarks.results import Result

_BAR = 0.28


def _draw_type(axes: Axes, names: list[str], of_type: list[Result]) -> None:
    for offset, layout in ((-_BAR, gpu.ROW_MAJOR), (0, gpu.CHANNELS_LAST)):
        ours = [result for result in of_type if result["layout"] == layout]
        places = [names.index(result["row"]) + offset for result in ours]
        axes.barh(places, [result["us"] for result in ours], _BAR, label=f"trt_plugins, {layout}")
    rows = {names.index(result["row"]): result for result in of_type}
    peers = {at + _BAR: rivals.best(row["peers"])[1] for at, row in rows.items() if "peers" in row}
    axes.barh(list(peers), list(peers.values()), _BAR, color="0.7", label="best peer that was run")
    floors = [result["floor_us"] for result in rows.values()]
    axes.scatter(floors, list(rows), color="black", marker="|", s=200, label="floor")
    axes.set(xscale="log", xlabel="µs", yticks=range(len(names)), yticklabels=names)


def draw(measured: list[Result], machine: str, path: Path) -> None:
    figure, both = plt.subplots(
        1, 2, figsize=(11, 8), sharey=True, sharex=True, layout="constrained"
    )
    names = list(dict.fromkeys(result["row"] for result in measured))
    for axes, dtype in zip(both, ("float16", "float32"), strict=True):
        _draw_type(axes, names, [result for result in measured if result["type"] == dtype])
        axes.set_title(f"{dtype}, {machine}")
    both[0].invert_yaxis()
    figure.legend(*both[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=90)
