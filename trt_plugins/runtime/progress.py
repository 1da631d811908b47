"""A one-line progress bar for TensorRT's builder."""

import sys
from typing import Any, TextIO

_WIDTH = 30


def progress_monitor(trt: Any, stream: TextIO | None = None) -> Any:
    """Made in a function, since its base class exists only once TensorRT is imported."""
    out = stream or sys.stderr

    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            total = max(self.steps.get(phase_name, 1), step + 1)
            bar = "#" * (_WIDTH * (step + 1) // total)
            print(
                f"\r\x1b[K[{bar:{_WIDTH}}] {step + 1}/{total} {phase_name[:40]}",
                end="",
                file=out,
                flush=True,
            )
            return True

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)
            if not self.steps:
                print("\r\x1b[K", end="", file=out, flush=True)

    return Monitor()
