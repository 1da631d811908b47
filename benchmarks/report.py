"""Fills the tables of README.md and docs/performance.md from results.json, and draws the chart.

In a page, `<!-- name -->` and `<!-- end -->` enclose the table of that name in TABLES.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import chart, results, rivals, workloads
from benchmarks.columns import COLUMNS, KERNEL_KINDS
from benchmarks.results import Result

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results.json"
PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
HEADLINE_ROWS = ("carafe_fpn", "corr_flownetc", "corr_pwc2", "roi_c4", "deconv_dw", "deconv_pose")
# The tables of single ops on the GPU, which the README sums up.
OP_TABLES = ("gpu", "real_shapes", "neighbours")


@dataclass
class Table:
    #: Its key in results.json.
    source: str
    columns: tuple[str, ...]
    #: The table of workloads.toml that gives each row's model and shape.
    described_in: str | None = None
    shows_row: Callable[[str], bool] = lambda name: True


_OURS, _PEER = ("Our layout", "µs"), ("Best peer", "Peer, µs", "Speed-up")
_AGAINST_FLOOR = (*_OURS, *_PEER, "Floor, µs", "× floor", "Target")
_AGAINST_CUDNN = (
    "cuDNN, bias and ReLU, µs",
    "Speed-up on that",
    "cuDNN alone, µs",
    "Speed-up on cuDNN alone",
)
_IN_SESSION = ("µs", "Peer, µs", "Speed-up")
TABLES = {
    "headline": Table("gpu", (*_OURS, *_PEER), "gpu", lambda name: name in HEADLINE_ROWS),
    "gpu": Table("gpu", _AGAINST_FLOOR, "gpu"),
    "cudnn": Table("gpu", (*_OURS, *_AGAINST_CUDNN), "gpu", lambda name: "deconv" in name),
    "real_shapes": Table(
        "real_shapes", (*_OURS, *_PEER, "Reached", "Target", "Unit"), "real_shapes"
    ),
    "neighbours": Table("neighbours", _AGAINST_FLOOR, "neighbours"),
    "sweep": Table(
        "sweep",
        ("Calls", "Plain kernel", "Losses", "Median speed-up", "Worst speed-up", "Worst call"),
    ),
    "training": Table(
        "training", (*_OURS, *_PEER, "× forward", "Target", "Peak MB", "Peer's MB"), "gpu"
    ),
    "detection": Table("detection", ("Time, µs", "Target", "Peer, µs", "Speed-up")),
    "onnxruntime": Table("onnxruntime", _IN_SESSION, "gpu"),
    "models": Table("models", (*_IN_SESSION, "Target speed-up")),
    "cpu": Table("cpu", (*_IN_SESSION, "Target speed-up"), "cpu"),
    "scaling": Table("scaling", ("× time", "× memory"), "gpu"),
    "overhead": Table("overhead", ("µs", "Peer, µs", "× `torch.add`", "Target")),
    "networks": Table("networks", ("Peer, µs", "`ort_session`", "`load_onnx`", "`accelerate`")),
    "networks_kernels": Table("networks", KERNEL_KINDS),
    "detectors": Table(
        "detectors",
        ("µs", "Dense layers, µs", "× dense layers", "Target", "Framework, µs", "Same detections"),
    ),
    "detectors_kernels": Table("detectors", KERNEL_KINDS),
}
# These are written once where both types agree.
_WORDS = ("Our layout", "Best peer", "Target", "Unit", "Target speed-up")


def _cell(column: str, of_line: list[Result]) -> str:
    texts = [COLUMNS[column](result) for result in of_line]
    return " / ".join(dict.fromkeys(texts) if column in _WORDS else texts)


def _labels(
    table: Table, name: str, rows: dict[str, workloads.Row], of_line: list[Result]
) -> list[str]:
    """The row's name with its model, and its shape."""
    if not table.described_in:
        return [name]
    row = rows[name]
    only_type = f"; {row.dtypes()[0]}" if len(of_line) == 1 else ""
    return [f"{row.model} (`{name}`)", row.describe() + only_type]


def _compiled_row_major_only(result: Result) -> bool:
    peers = result.get("peers", {})
    return rivals.COMPILED in peers and rivals.COMPILED + rivals.CHANNELS_LAST not in peers


def _caption(stored: dict[str, Any], shown: list[Result], names_peers: bool) -> str:
    caption = f"{stored['machine']}, PyTorch {stored['pytorch']}."
    peers = {
        name.partition(",")[0].removesuffix(" alone").replace("PyTorch", "eager PyTorch")
        for result in shown
        for name, us in result.get("peers", {}).items()
        if not isinstance(us, str)
    }
    if names_peers and peers:
        caption += f" Peers that were timed: {', '.join(sorted(peers, key=str.lower))}."
    half_compiled = dict.fromkeys(
        f"`{result['row']}`" for result in shown if _compiled_row_major_only(result)
    )
    if names_peers and half_compiled:
        caption += (
            f" For {', '.join(half_compiled)}, `torch.compile` was timed only row-major,"
            " and may be several times faster channels-last."
        )
    return caption


def markdown(table: Table, stored: dict[str, Any]) -> str:
    """A line per row and layout, with the types side by side."""
    shown = [result for result in stored["rows"].values() if table.shows_row(result["row"])]
    grouped: dict[tuple[str, str | None], list[Result]] = {}
    for result in shown:
        grouped.setdefault((result["row"], result.get("layout")), []).append(result)
    rows = (
        {row.name: row for row in workloads.rows(table.described_in)} if table.described_in else {}
    )
    heading = ["Model", "Input and attributes"] if table.described_in else ["Workload"]
    lines = [[*heading, *table.columns], ["---"] * (len(heading) + len(table.columns))]
    previous = None
    for (name, _), of_line in grouped.items():
        labels = [""] * len(heading) if name == previous else _labels(table, name, rows, of_line)
        lines.append(labels + [_cell(column, of_line) for column in table.columns])
        previous = name
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{_caption(stored, shown, 'Best peer' in table.columns)}\n\n{body}"


def standing(stored: dict[str, Any]) -> str:
    """Counts the losses and misses of single ops, and gives the worst loss."""
    measured = [
        result for name in OP_TABLES for result in stored.get(name, {}).get("rows", {}).values()
    ]
    compared = [result for result in measured if "peers" in result]
    losses = [result for result in compared if results.against_peer(result) > 1]
    text = (
        "Over all single ops' rows, types and layouts, we miss our own target in "
        f"{sum(map(results.misses, measured))} of {len(measured)} cases, "
        f"and lose to a peer in {len(losses)} of the {len(compared)} that have one."
    )
    if losses:
        worst = max(losses, key=results.against_peer)
        text += (
            f" The worst is `{worst['row']}` ({worst['type']}, {worst['layout']}), "
            f"which takes {results.against_peer(worst):.1f} times its peer's time."
        )
    if kinds := list(stored.get("sweep", {}).get("rows", {}).values()):
        losing, calls = (sum(kind[key] for kind in kinds) for key in ("losses", "calls"))
        text += (
            f" Of {calls} calls with random realistic shapes we lose in {losing}, "
            f"and take at most {max(map(results.against_peer, kinds)):.1f} times the peer's time."
        )
    return text + "\n"


def filled(page: str, stored: dict[str, Any]) -> str:
    def content(name: str) -> str:
        if name == "standing":
            return standing(stored)
        source = TABLES[name].source
        return markdown(TABLES[name], stored[source]) if source in stored else "Not measured yet.\n"

    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda found: found[1] + content(found[2]) + found[3], page)


def main() -> None:
    stored = results.load(RESULTS)
    for page in PAGES:
        page.write_text(filled(page.read_text(), stored))
    main_table = stored["gpu"]
    chart.draw(
        list(main_table["rows"].values()), main_table["machine"], ROOT / "docs/performance.png"
    )


if __name__ == "__main__":
    main()
