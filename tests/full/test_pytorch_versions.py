"""Export, capture and the PyTorch ops, on the oldest and the newest PyTorch that we allow."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ALLOWED = PROJECT["optional-dependencies"]["export"]
SUITES = [
    "accelerate",
    "capture",
    "compiled_blocks",
    "export*",
    "gradients",
    "half_precision",
    "lookalikes",
    "memory_format",
    "misses",
    "pytorch",
]


@pytest.mark.parametrize("end", ["oldest", "newest"])
def test_suites_pass(end):
    (allowed,) = (name for name in ALLOWED if name.startswith("torch>="))
    version = allowed.replace(">=", "==") + ".*" if end == "oldest" else allowed
    # Kept between runs, since each holds several gigabytes.
    folder, uv = ROOT / "build" / f"torch-{end}", [sys.executable, "-m", "uv", "--quiet"]
    python = folder / "bin/python"
    subprocess.run(
        [*uv, "venv", "--allow-existing", "--python", sys.executable, folder], check=True
    )
    tools = ["matplotlib", "onnxruntime", "onnxslim", "pytest", "scikit-image", "torchvision"]
    packages = [version, *ALLOWED, *PROJECT["dependencies"], *tools]
    subprocess.run([*uv, "pip", "install", "--upgrade", "--python", python, *packages], check=True)

    tests = [path for suite in SUITES for path in ROOT.glob(f"tests/test_{suite}.py")]
    # The project is not installed there, and some tests start a Python of their own.
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [python, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-m", "not gpu", *tests],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:]
