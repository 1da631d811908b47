"""Each install route gives a working product outside the checkout, with no nvcc on the PATH."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("install")]
ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/version_1/Carafe.onnx"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command away from the checkout, with every program on the PATH but nvcc."""
    folder = tmp_path_factory.mktemp("elsewhere")
    for directory in (
        Path(entry)
        for entry in os.environ["PATH"].split(os.pathsep)
        if not entry.startswith(str(ROOT))
    ):
        for program in directory.glob("*"):
            if program.name != "nvcc" and not (folder / program.name).is_symlink():
                (folder / program.name).symlink_to(program)
    assert not shutil.which("nvcc", path=folder)
    clean = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "CUDACXX", "CUDAARCHS", "TRT_PLUGINS_CUDA")
    }

    def execute(*command, **variables):
        done = subprocess.run(
            command,
            env=clean | {"PATH": str(folder)} | variables,
            cwd=folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return execute


def environment(run, folder, *requirements, **variables):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", *requirements, **variables)
    return folder / "bin"


def assert_works(run, programs, tmp_path):
    command = programs / "trt-plugins"
    assert "torch absent" in run(command, "doctor")
    assert run(command, "path").startswith(str(programs.parent))
    assert run(command, "verify", FIXTURE).endswith("OK\n")
    assert "Plugin nodes: none" in run(
        command, "convert", FIXTURE, tmp_path / "portable.onnx", "--portable"
    )


@pytest.fixture(scope="module")
def tools(run, tmp_path_factory):
    return environment(run, tmp_path_factory.mktemp("tools"), "build", "auditwheel")


@pytest.fixture(scope="module")
def sdist(run, tools):
    run(tools / "python", "-m", "build", "--sdist", "--outdir", tools.parent, ROOT)
    return next(tools.parent.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(run, tools, sdist):
    """From the sdist, for the default architectures."""
    run(tools / "pip", "wheel", "--no-deps", "--wheel-dir", tools.parent, sdist)
    return next(tools.parent.glob("*.whl"))


def test_wheel(run, tools, wheel, tmp_path):
    assert "-py3-none-" in wheel.name and wheel.stat().st_size < 40e6
    assert {"trt_plugins/py.typed", "trt_plugins/include/trt_plugins/tensorrt.h"} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    assert 'consistent with the following platform tag: "manylinux' in " ".join(
        run(tools / "auditwheel", "show", wheel).split()
    )
    programs = environment(run, tmp_path / "venv", f"{wheel}[cpu]")
    assert_works(run, programs, tmp_path)
    assert "with CUDA" in run(programs / "trt-plugins", "doctor")


def test_oldest_onnxruntime_with_the_same_binary(run, wheel, tmp_path):
    programs = environment(run, tmp_path / "venv", wheel, "onnxruntime==1.18.0", "numpy<2")
    assert_works(run, programs, tmp_path)


@pytest.mark.parametrize("route", ["git", "sdist"])
def test_source_install(route, run, sdist, tmp_path):
    """Without CUDA, since the wheel's build has already compiled the kernels from the sdist."""
    source = f"git+file://localhost{ROOT}" if route == "git" else sdist.as_uri()
    programs = environment(
        run, tmp_path / "venv", f"trt_plugins[cpu] @ {source}", TRT_PLUGINS_CUDA="OFF"
    )
    assert_works(run, programs, tmp_path)
