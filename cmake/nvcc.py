"""What to install so that nvcc.cmake finds a compiler. As a script, it prints that for the Makefile."""

import json
import os
import re
import subprocess
from pathlib import Path

NVCC = json.loads(Path(__file__).with_name("nvcc.json").read_text())


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _path_has_usable_nvcc() -> bool:
    try:
        banner = subprocess.run(["nvcc", "--version"], capture_output=True, text=True).stdout
    except OSError:
        return False
    release = re.search(r"release (\d+\.\d+)", banner)
    return release is not None and _numbers(release[1]) >= _numbers(NVCC["oldest"])


def requirements() -> list[str]:
    """PyPI's nvcc, unless the build needs none or has one. nvcc.cmake judges the one in CUDACXX."""
    if os.environ.get("TRT_PLUGINS_CUDA") == "OFF" or os.environ.get("CUDACXX"):
        return []
    return [] if _path_has_usable_nvcc() else [NVCC["from_pypi"]]


if __name__ == "__main__":
    print(*requirements())
