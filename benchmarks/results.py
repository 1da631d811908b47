"""results.json, and how a result stands against its target."""

import json
from pathlib import Path
from typing import Any

import torch

from benchmarks import rivals

Result = dict[str, Any]
# Within this share of a target counts as met.
SLACK = 1.05
MICROSECONDS = " µs"
# What each kind of target is a multiple of.
_UNITS = {"floor": "× floor", "bytes": "× floor", "peer": "× peer", "forward": "× forward"}


def against_peer(result: Result) -> float:
    """Our time as a multiple of the best peer's, or 0 if no peer was timed."""
    return float(result["us"] / rivals.best(result.get("peers", {}))[1])


def achieved(result: Result) -> float | None:
    """The figure that the target bounds, or None if that needs a peer that was not run."""
    match result.get("target_of", "us"):
        case "floor" | "bytes":
            return float(result["us"] / result["floor_us"])
        case "forward":
            return float(result["us"] / result["forward_us"])
        case "peer":
            return against_peer(result) or None
    return float(result["us"])


def unit(result: Result) -> str:
    return _UNITS.get(result.get("target_of", "us"), MICROSECONDS)


def misses(result: Result) -> bool:
    figure, target = achieved(result), result.get("target")
    return figure is not None and target is not None and figure > SLACK * target


def summary(result: Result) -> str:
    """One line, for the terminal."""
    text = (
        f"{result['row']:24}{result['type']:9}{result.get('layout', ''):14}{result['us']:8.1f} us"
    )
    if "target_of" in result:
        figure = achieved(result)
        text += f", {figure:.2f}{unit(result)}" if figure else ""
        text += f", target {result['target']}{' MISSED' if misses(result) else ''}"
    if "kernel" in result:
        text += f" [{result['kernel']}]"
    if "peers" in result:
        name, us = rivals.best(result["peers"])
        text += f"; {us:.1f} {name}"
    return text


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(stored: dict[str, Any], path: Path) -> None:
    rounded = json.loads(json.dumps(stored), parse_float=lambda text: round(float(text), 3))
    path.write_text(json.dumps(rounded, indent=1) + "\n")


def add(stored: dict[str, Any], table: str, machine: str, result: Result) -> Result:
    """Merges a result into its stored entry, and gives that. Another machine starts the table anew."""
    if stored.get(table, {}).get("machine") != machine:
        stored[table] = {"machine": machine, "rows": {}}
    stored[table]["pytorch"] = torch.__version__
    key = " ".join(result[name] for name in ("row", "type", "layout") if name in result)
    entry: Result = stored[table]["rows"].setdefault(key, {})
    entry.update(result)
    return entry
