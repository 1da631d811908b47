"""Which nvcc a build takes. CMake chooses it, and the build backend must have fetched it by then."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.nvcc import mock_nvcc

SCRIPTS = Path(__file__).parents[1] / "cmake"
CMAKE = shutil.which("cmake")
PROJECT = """
cmake_minimum_required(VERSION 3.26)
project(choice NONE)
include(${scripts}/nvcc.cmake)
file(WRITE ${PROJECT_SOURCE_DIR}/chosen "${CMAKE_CUDA_COMPILER}")
"""


class Machine:
    """Has nothing on its PATH or in its Python until a test puts it there."""

    def __init__(self, folder):
        self.folder = folder
        self.bin, self.pypi_bin = folder / "my bin", folder / "site/nvidia/cu13/bin"
        self.variables = {"PATH": str(self.bin), "PYTHONPATH": str(folder / "site")}
        (folder / "CMakeLists.txt").write_text(PROJECT)
        # The tests' own Python may hold an nvcc, so its packages are left out.
        self.python = folder / "python"
        self.python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
        self.python.chmod(0o755)

    def _run(self, *command):
        return subprocess.run(command, env=self.variables, capture_output=True, text=True)

    def fetches(self):
        done = self._run(self.python, SCRIPTS / "nvcc.py")
        assert done.returncode == 0, done.stderr
        return done.stdout.startswith("cuda-toolkit[nvcc")

    def configure(self, *options):
        """Gives the compiler that was set, or None after an error, and the messages."""
        done = self._run(
            CMAKE,
            f"-S{self.folder}",
            f"-B{self.folder / 'build'}",
            f"-Dscripts={SCRIPTS}",
            f"-DPython_EXECUTABLE={self.python}",
            f"-DCMAKE_MAKE_PROGRAM={shutil.which('make')}",
            *options,
        )
        chosen = None if done.returncode else (self.folder / "chosen").read_text()
        return chosen, " ".join(done.stderr.split())


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize("release", ["12.6", "12.10", "13.0"])
def test_recent_nvcc_on_the_path_is_taken(machine, release):
    own = mock_nvcc(machine.bin, release)
    mock_nvcc(machine.pypi_bin, "13.0")
    machine.variables["CUDACXX"] = ""
    assert not machine.fetches()
    assert machine.configure()[0] == str(own)


@pytest.mark.parametrize(
    ("release", "warning"),
    [
        ("9.2", "Passing over nvcc 9.2, since trt_plugins needs 12.6"),
        ("12.5", "Passing over nvcc 12.5, since trt_plugins needs 12.6"),
        ("unknown", "Passing over an nvcc that reports no version"),
    ],
)
def test_old_nvcc_on_the_path_is_passed_over(machine, release, warning):
    mock_nvcc(machine.bin, release)
    assert machine.fetches()
    chosen, messages = machine.configure()
    assert chosen is None and warning in messages and "No nvcc was found" in messages

    fetched = mock_nvcc(machine.pypi_bin, "13.0")
    chosen, messages = machine.configure()
    assert chosen == str(fetched) and warning in messages


def test_machine_without_nvcc_fetches_one_unless_cuda_is_off(machine):
    assert machine.fetches()
    fetched = mock_nvcc(machine.pypi_bin, "13.0")
    assert machine.configure()[0] == str(fetched)
    machine.variables["TRT_PLUGINS_CUDA"] = "OFF"
    assert not machine.fetches()


@pytest.mark.parametrize("spelling", ["{}", "{} -allow-unsupported-compiler", "nvcc"])
def test_old_nvcc_in_cudacxx_is_an_error(machine, spelling):
    machine.variables["PATH"] = str(machine.folder / "old")
    machine.variables["CUDACXX"] = spelling.format(mock_nvcc(machine.folder / "old", "11.8"))
    mock_nvcc(machine.pypi_bin, "13.0")
    assert not machine.fetches()
    chosen, messages = machine.configure()
    assert chosen is None and "CUDACXX names nvcc 11.8, but trt_plugins needs 12.6" in messages


def test_old_nvcc_in_cmake_variable_is_an_error(machine):
    chosen, messages = machine.configure(f"-DCMAKE_CUDA_COMPILER={mock_nvcc(machine.bin, '11.8')}")
    assert chosen is None and "CMAKE_CUDA_COMPILER names nvcc 11.8" in messages


def test_recent_nvcc_in_cudacxx_is_left_to_cmake(machine):
    mock_nvcc(machine.bin, "13.0")
    machine.variables["CUDACXX"] = str(mock_nvcc(machine.folder / "named", "12.6"))
    assert not machine.fetches()
    assert machine.configure()[0] == ""
