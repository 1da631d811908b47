"""The extras resolve to versions that work together. Only the packages' metadata is downloaded."""

import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

pytestmark = pytest.mark.full
PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


@pytest.fixture(params=["lowest-direct", "highest"])
def resolve(request):
    """Gives each package's version for some extras, beside the pins that a user adds."""

    def versions(*extras, pins=()):
        done = subprocess.run(
            [
                *[sys.executable, "-m", "uv", "pip", "compile", PYPROJECT, "-"],
                *[f"--extra={extra}" for extra in extras],
                f"--resolution={request.param}",
                f"--python={sys.executable}",
                "--python-platform=x86_64-manylinux_2_28",
                *["--no-build", "--no-header", "--no-annotate"],
            ],
            input="\n".join(pins),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        lines = (line.split("==") for line in done.stdout.splitlines())
        return {name: Version(version) for name, version in lines}

    return versions


def cuda_majors(versions):
    """CUDA 12's and 13's cuDNN install the same files, so an environment can hold only one."""
    runtimes = {
        version.major
        for name, version in versions.items()
        if name.startswith("nvidia-cuda-runtime")
    }
    return runtimes | {int(name[-2:]) for name in versions if name.startswith("nvidia-cudnn-cu")}


@pytest.mark.parametrize("pins", [[], ["torch==2.11.0"]], ids=["any_torch", "oldest_torch"])
def test_pytorch_and_onnxruntime_share_cuda_13(resolve, pins):
    assert cuda_majors(resolve("export", "cuda", "photos", pins=pins)) == {13}


def test_cuda12_extra_brings_only_cuda_12(resolve):
    assert cuda_majors(resolve("cuda12", "photos")) == {12}


@pytest.mark.parametrize("pins", [[], ["numpy>=2"]], ids=["any_numpy", "numpy_2"])
def test_onnxruntime_gets_a_numpy_that_it_imports_with(resolve, pins):
    versions = resolve("export", "cpu", "photos", pins=pins)
    assert versions["onnxruntime"] >= Version("1.19") or versions["numpy"].major == 1
