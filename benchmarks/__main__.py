"""python -m benchmarks TABLE... [--only NAME...] [--no-peers] [--json FILE]"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import detection, gpu, overhead, scaling, training, workloads

# The tables that repeat the rows of another, from channels-last input to channels-last output.
CHANNELS_LAST = {"channels_last": "gpu", "channels_last_neighbours": "neighbours"}
TABLES = (
    "gpu",
    "neighbours",
    *CHANNELS_LAST,
    "training",
    "scaling",
    "overhead",
    "detection",
    "onnxruntime",
    "models",
    "networks",
    "cpu",
)


def results(table: str, only: list[str] | None, peers: bool) -> Iterator[dict[str, Any]]:
    if table in ("gpu", "neighbours"):
        return gpu.measure(workloads.rows(table, only), peers and table == "gpu")
    if table in CHANNELS_LAST:
        return gpu.measure(workloads.rows(CHANNELS_LAST[table], only), False, channels_last=True)
    if table == "training":
        return training.measure(workloads.rows("gpu", only), peers)
    if table == "scaling":
        return scaling.measure(workloads.rows("gpu", only))
    if table == "detection":
        return detection.measure(only, peers)
    if table == "overhead":
        return overhead.measure()
    from benchmarks import networks, sessions

    if table == "networks":
        return networks.measure(only, peers)
    if table == "models":
        return sessions.measure_models(only)
    return (
        sessions.measure_cpu(workloads.rows("cpu", only))
        if table == "cpu"
        else sessions.measure_gpu(workloads.rows("gpu", only))
    )


def summary(result: dict[str, Any]) -> str:
    text = f"{result['row']:24}{result['type']:10}{result['us']:9.1f} us"
    if "floor_us" in result:
        text += f" {result['us'] / result['floor_us']:5.2f}x floor, target {result['target']} [{result['kernel']}]"
    peers = result.get("peers", {}).items()
    return text + "".join(
        f"; {name} {peer if isinstance(peer, str) else round(peer, 1)}" for name, peer in peers
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--only", nargs="+", help="rows whose names contain any of these")
    parser.add_argument(
        "--no-peers", action="store_true", help="time only ours; keep the peers' stored times"
    )
    parser.add_argument("--json", type=Path, help="file to update with the results")
    arguments = parser.parse_args()
    if set(arguments.tables) != {"cpu"} and not torch.cuda.is_available():
        parser.error("every table but `cpu` needs a CUDA device")

    stored = (
        json.loads(arguments.json.read_text()) if arguments.json and arguments.json.exists() else {}
    )
    for table in arguments.tables:
        machine = (
            torch.cpu.get_capabilities()["cpu_name"]
            if table == "cpu"
            else torch.cuda.get_device_name()
        )
        if stored.get(table, {}).get("machine") != machine:
            stored[table] = {"machine": machine, "rows": {}}
        stored[table]["pytorch"] = torch.__version__
        for result in results(table, arguments.only, not arguments.no_peers):
            entry = stored[table]["rows"].setdefault(f"{result['row']} {result['type']}", {})
            entry.update(
                json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 3))
            )
            print(summary(entry), flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(stored, indent=1) + "\n")


if __name__ == "__main__":
    main()
