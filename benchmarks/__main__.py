"""python -m benchmarks TABLE... [--only NAME...] [--no-peers] [--json FILE]"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import detection, gpu, overhead, results, scaling, sweep, training, workloads

TABLES = (
    "gpu",
    "real_shapes",
    "neighbours",
    "training",
    "sweep",
    "scaling",
    "overhead",
    "detection",
    "onnxruntime",
    "models",
    "networks",
    "detectors",
    "cpu",
)


def measure(table: str, only: list[str] | None, peers: bool) -> Iterator[dict[str, Any]]:
    if table in ("gpu", "real_shapes", "neighbours"):
        return gpu.measure(workloads.rows(table, only), peers, compiled=table == "gpu")
    if table == "training":
        return training.measure(workloads.rows("gpu", only), peers, compiled=True)
    if table == "sweep":
        return sweep.measure(only)
    if table == "scaling":
        return scaling.measure(workloads.rows("gpu", only))
    if table == "detection":
        return detection.measure(only, peers)
    if table == "overhead":
        return overhead.measure()
    from benchmarks import detectors, networks, sessions

    if table == "detectors":
        return detectors.measure(only)
    if table == "networks":
        return networks.measure(only, peers)
    if table == "models":
        return sessions.measure_models(only)
    return (
        sessions.measure_cpu(workloads.rows("cpu", only))
        if table == "cpu"
        else sessions.measure_gpu(workloads.rows("gpu", only))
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

    stored = results.load(arguments.json) if arguments.json else {}
    for table in arguments.tables:
        machine = (
            torch.cpu.get_capabilities()["cpu_name"]
            if table == "cpu"
            else torch.cuda.get_device_name()
        )
        for result in measure(table, arguments.only, not arguments.no_peers):
            print(results.summary(results.add(stored, table, machine, result)), flush=True)
            if arguments.json:
                results.save(stored, arguments.json)


if __name__ == "__main__":
    main()
