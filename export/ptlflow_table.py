"""The survey's results as Markdown: a count, a row per model, and the notes that the rows cite."""

import re
from collections.abc import Iterator, Mapping

from export.ptlflow_trial import CLOSE, Attempt, Outcome

#: By reading their code. Their transposed convolutions are dense, which `deconv="auto"` leaves alone.
WITHOUT_OUR_OPS = ("dicl", "flownets", "flownetsd")
_VCN = "Its `corrf` is a correlation with one group per channel. Nothing is summed, so it is not recognised."
# What the reports cannot know.
_REMARKS = {
    "dip": "The model starts from random numbers that it seeds itself. A file draws others.",
    "vcn": _VCN,
    "vcn_small": _VCN,
    "waft_dinov3_a2": "It needs a checkout of DINOv3.",
}
_LONGEST_REASON = 150


def _short(reason: str) -> str:
    """Without the names of nodes and files, so that one note serves many models."""
    if reason.startswith("Failed to export a node"):
        return "an operator needs a constant where the model computes a size"
    reason = re.sub(r" '(/|node_)[^']*'|^ERROR: |^\[Errno \d+\] ", "", reason)
    reason = re.split(r"\. |! |, scope: | : \[", reason)[0].rstrip(".: ")
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:_LONGEST_REASON]}…"


def _ours(outcome: Outcome) -> Attempt | None:
    """The attempt that wrote our file."""
    return next((a for a in outcome.attempts if not (a.is_stock or a.failure)), None)


def _stock(outcome: Outcome, exporter: str) -> Attempt | None:
    return next((a for a in outcome.attempts if a.is_stock and a.exporter == exporter), None)


def _error(error: float | str) -> str:
    if isinstance(error, str):
        return "fails"
    return f"{error:.0e}".replace("e-0", "e-") if error < CLOSE else f"{error:.2g}"


def _error_cell(ours: Attempt, stock: Attempt | None, at: int) -> str:
    if at >= len(ours.errors):
        return "fixed size"
    error = ours.errors[at]
    if isinstance(error, float) and error < CLOSE:
        return _error(error)
    stocks = _error(stock.errors[at]) if stock and stock.errors else "not measured"
    return f"**{_error(error)}** (stock: {stocks})"


def _notes(name: str, outcome: Outcome) -> Iterator[str]:
    if outcome.failure:
        yield f"The model itself does not run: {_short(outcome.failure)}."
    for attempt in outcome.attempts:
        if attempt.failure and not attempt.is_stock:
            stock = _stock(outcome, attempt.exporter)
            who = "ours and the stock exporter" if stock and stock.failure else "ours"
            yield f"With {attempt.exporter}, {who} failed: {_short(attempt.failure)}."
        for line in attempt.kept:
            block, _, reason = line.partition(": ")
            if block.startswith("ptlflow."):
                yield f"Kept `{block.rpartition('.')[2]}`: {_short(reason)}."
            elif not block.startswith("ConvTranspose"):
                yield f"Kept a region of the graph: {_short(reason)}."
    if name in WITHOUT_OUR_OPS:
        yield "It uses none of our ops."
    if name in _REMARKS:
        yield _REMARKS[name]


def _cells(outcome: Outcome) -> list[str]:
    ours = _ours(outcome)
    if ours is None:
        return ["no", "", "", ""]
    nodes = ", ".join(f"{count} {op}" for op, count in sorted(ours.nodes.items())) or "none"
    stock = _stock(outcome, ours.exporter)
    return [ours.exporter, nodes, _error_cell(ours, stock, 0), _error_cell(ours, stock, 1)]


def _counts(outcomes: Mapping[str, Outcome]) -> str:
    running = [name for name, outcome in outcomes.items() if not outcome.failure]
    files = {name: ours for name in running if (ours := _ours(outcomes[name]))}
    users = [name for name in running if name not in WITHOUT_OUR_OPS]
    served = [name for name in users if name in files and files[name].nodes]
    return (
        f"Of {len(outcomes)} models, {len(running)} run and {len(files)} are exported. "
        f"Of the {len(users)} that run and use one of our ops, {len(served)} get our nodes."
    )


def table(outcomes: Mapping[str, Outcome]) -> str:
    numbers: dict[str, int] = {}
    lines = [
        _counts(outcomes),
        "",
        "| Model | Exported | Our nodes | Error | At a second size | Notes |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, outcome in outcomes.items():
        cited = {numbers.setdefault(note, len(numbers) + 1) for note in _notes(name, outcome)}
        cells = [f"`{name}`", *_cells(outcome), ", ".join(map(str, sorted(cited)))]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", *(f"{number}. {note}" for note, number in numbers.items())])
