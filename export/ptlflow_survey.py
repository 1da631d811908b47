"""Exports every model that ptlflow ships, and prints a table of what came of each.

PYTHONPATH=build/third-party python -m export.ptlflow_survey build/survey

A model whose result is in the folder is not run again, so a survey can be stopped and resumed.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import resource
import sys
from pathlib import Path

from export import ptlflow_table, ptlflow_trial


def _run_child(name: str, folder: Path, exporters: list[str], seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    with (folder / f"{name}.log").open("w") as log:
        for stream in sys.stdout, sys.stderr:
            os.dup2(log.fileno(), stream.fileno())
    for outcome in ptlflow_trial.run(name, folder, exporters):
        (folder / f"{name}.partial").write_text(json.dumps(dataclasses.asdict(outcome), indent=1))


def survey(name: str, folder: Path, exporters: list[str], seconds: int) -> None:
    """In a process of its own, since a model may take hours, crash or change global settings."""
    child = multiprocessing.get_context("fork").Process(
        target=_run_child, args=(name, folder, exporters, seconds)
    )
    child.start()
    child.join()
    (folder / f"{name}.partial").rename(folder / f"{name}.json")


def outcome_of(name: str, folder: Path) -> ptlflow_trial.Outcome:
    stored = json.loads((folder / f"{name}.json").read_text())
    attempts = [ptlflow_trial.Attempt(**attempt) for attempt in stored.pop("attempts")]
    return ptlflow_trial.Outcome(**stored, attempts=attempts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for each model's result, log and files")
    parser.add_argument("names", nargs="*", help="the models; all of them by default")
    parser.add_argument("--seconds", type=int, default=600, help="of CPU time, for one model")
    parser.add_argument("--exporter", choices=ptlflow_trial.EXPORTERS, help="try only this one")
    given = parser.parse_args()

    # Imported once, here, for all the children.
    import onnxruntime  # noqa: F401
    import onnxscript  # noqa: F401
    import ptlflow

    import trt_plugins.onnx.export  # noqa: F401

    given.folder.mkdir(parents=True, exist_ok=True)
    exporters = [given.exporter] if given.exporter else list(ptlflow_trial.EXPORTERS)
    names = given.names or ptlflow.get_model_names()
    if unknown := set(names) - set(ptlflow.get_model_names()):
        parser.error(f"ptlflow has no model named {', '.join(sorted(unknown))}")
    for name in names:
        if not (given.folder / f"{name}.json").exists():
            print(name, file=sys.stderr, flush=True)
            survey(name, given.folder, exporters, given.seconds)
    print(ptlflow_table.table({name: outcome_of(name, given.folder) for name in names}))


if __name__ == "__main__":
    main()
