"""Runs the code on a page of the manual, and compares what it prints with what the page shows.

| Fence | Treatment |
| --- | --- |
| `python` | Run. A page's blocks share their names |
| `text`, directly after `python` | What that block must print |
| `console` | Each `$ command` is run by the shell, and must print the lines below it |
| `py`, `sh` | Not run: they need TensorRT, a download, or files that the reader brings |
"""

import contextlib
import io
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import trt_plugins

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)

# Times, why a runtime is missing, and the rounding errors that `verify` itself judges.
_DEPENDS_ON_THE_MACHINE = re.compile(
    r"[\d.]+(?= ms| times the first)|(?<=: skipped, ).*|(?<=: error )\S+(?= on values)"
)
_NUMBER = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?(?:e[-+]\d+)?)")
# A figure below this is a rounding error, whose digits differ between processors.
_ROUNDING = 5e-5


@dataclass
class Block:
    language: str
    code: str
    #: The page's text between the block before and this one.
    lead: str


def blocks_of(text):
    pieces = FENCE.split(text)
    return [Block(pieces[at], pieces[at + 1], pieces[at - 1]) for at in range(1, len(pieces), 3)]


def _is_same_number(printed, shown, margin):
    if printed.isdigit() and shown.isdigit():
        return printed == shown
    if float(shown) < _ROUNDING:
        return float(printed) < _ROUNDING
    return abs(float(printed) - float(shown)) <= max(0.01 * float(shown), margin)


def is_same_output(printed, shown, margin=0):
    """Words and integers must be equal, and other figures within 1%, or within `margin`."""
    got, wanted = (
        _NUMBER.split(" ".join(_DEPENDS_ON_THE_MACHINE.sub("", text).split()))
        for text in (printed, shown)
    )
    return got[::2] == wanted[::2] and all(
        _is_same_number(*pair, margin) for pair in zip(got[1::2], wanted[1::2], strict=True)
    )


def assert_same_output(printed, shown, margin=0):
    assert is_same_output(printed, shown, margin), f"Printed:\n{printed}\nThe page has:\n{shown}"


def commands_of(block):
    """Each command of a `console` block, with the output below it."""
    pieces = re.split(r"^\$ ((?:.*\\\n)*.*)\n", block.code, flags=re.MULTILINE)
    assert not pieces[0], f"a console block starts with a command, not with {pieces[0]!r}"
    return zip(pieces[1::2], pieces[2::2], strict=True)


def _run_command(command):
    # The pages show a machine without a GPU.
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def _run_python(code, names):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    return printed.getvalue()


def _run_block(block, following, names, margin):
    if block.language == "python":
        printed = _run_python(block.code, names)
        if following and following.language == "text" and not following.lead.strip():
            assert_same_output(printed, following.code, margin)
    elif block.language == "console":
        for command, shown in commands_of(block):
            assert_same_output(_run_command(command), shown, margin)


def run(text, folder, margin=0):
    """Runs a page's blocks in order, in `folder`. Gives the names that its Python code defined."""
    blocks, names = blocks_of(text), {"__name__": "example"}
    rules = list(trt_plugins.capture.RULES)
    try:
        with contextlib.chdir(folder):
            for block, following in zip(blocks, [*blocks[1:], None], strict=False):
                _run_block(block, following, names, margin)
    finally:
        trt_plugins.capture.RULES[:] = rules
    return names
