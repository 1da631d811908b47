"""Each install route gives a working product outside the checkout, with no usable nvcc on the PATH."""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest
from support.nvcc import mock_nvcc

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("install")]
ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests/fixtures/version_1/Carafe.onnx"
LEAN_RUNTIMES = sorted(ROOT.glob("build/tensorrt-lean/*/*/libnvinfer_lean.so.*"))


@pytest.fixture(scope="module")
def programs_but_nvcc(tmp_path_factory):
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
    return folder


@pytest.fixture(scope="module")
def run(programs_but_nvcc):
    """Runs a command away from the checkout, with every program on the PATH but nvcc."""
    clean = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "CUDACXX", "CUDAARCHS", "TRT_PLUGINS_CUDA")
    }

    def execute(*command, **variables):
        done = subprocess.run(
            command,
            env=clean | {"PATH": str(programs_but_nvcc)} | variables,
            cwd=programs_but_nvcc,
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


def assert_works(run, programs, tmp_path, home=None):
    command = programs / "trt-plugins"
    assert "torch absent" in run(command, "doctor")
    assert run(command, "path").startswith(str(home or programs.parent))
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


class Build(NamedTuple):
    wheel: Path
    wall_seconds: float
    cpu_seconds: float


@pytest.fixture(scope="module")
def build(run, programs_but_nvcc, tmp_path_factory):
    """The workflow's wheel, for the default architectures, on a machine whose nvcc is too old."""
    if not shutil.which("micromamba") or platform.machine() != "x86_64":
        pytest.skip("the manylinux wheel needs micromamba, on x86-64")
    folder = tmp_path_factory.mktemp("wheel")
    old = mock_nvcc(folder / "old", "11.5")
    path = os.pathsep.join(map(str, (old.parent, programs_but_nvcc)))
    before = os.times()
    run(ROOT / ".ci/wheel", folder, PATH=path, PYTHON=sys.executable)
    after = os.times()
    (wheel,) = folder.glob("*.whl")
    (ROOT / "dist").mkdir(exist_ok=True)
    shutil.copy(wheel, ROOT / "dist")
    cpu = after.children_user + after.children_system
    cpu -= before.children_user + before.children_system
    return Build(wheel, after.elapsed - before.elapsed, cpu)


@pytest.fixture(scope="module")
def run_without_compiler(run, tmp_path_factory):
    return functools.partial(run, PATH=str(tmp_path_factory.mktemp("no_programs")))


@pytest.fixture(scope="module")
def installed(run_without_compiler, build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    return environment(run_without_compiler, folder, "--only-binary=:all:", f"{build.wheel}[cpu]")


def test_wheel_is_manylinux(run, tools, build, capsys):
    wheel, size = build.wheel, build.wheel.stat().st_size
    with capsys.disabled():  # Only stderr gets through from pytest-xdist's workers.
        print(
            f"\n{wheel.name}: {size / 1e6:.1f} MB, built in {build.wall_seconds:.0f} s "
            f"with {build.cpu_seconds:.0f} s of CPU",
            file=sys.stderr,
        )
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl") and size < 40e6
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"trt_plugins/py.typed", "trt_plugins/include/trt_plugins/tensorrt.h"} <= names
    # A renamed copy of the library, grafted for the shim, would register the plugins twice.
    assert {name for name in names if ".so" in name} == {
        "trt_plugins/lib/libtrt_plugins.so",
        "trt_plugins/lib/libtrt_plugins_register.so",
    }
    verdict = " ".join(run(tools / "auditwheel", "show", wheel).split())
    oldest_glibc = re.search(r'with the following platform tag: "manylinux_2_(\d+)_', verdict)
    assert oldest_glibc and int(oldest_glibc[1]) <= 28, verdict


def test_wheel_works_without_a_compiler(run_without_compiler, installed, tmp_path):
    assert_works(run_without_compiler, installed, tmp_path)
    assert "with CUDA" in run_without_compiler(installed / "trt-plugins", "doctor")


def test_shim_of_the_wheel_finds_the_library_beside_it(run, installed):
    library = run(installed / "trt-plugins", "path").strip()
    shim = run(installed / "trt-plugins", "path", "--shim").strip()
    assert f"libtrt_plugins.so => {library} " in run("ldd", shim)
    assert re.findall(r"r(?:un)?path: \[(.*)\]", run("readelf", "-d", library, shim)) == ["$ORIGIN"]


@pytest.fixture(params=LEAN_RUNTIMES or [None], ids=lambda path: path and path.parents[1].name)
def lean(request):
    return request.param or pytest.skip("needs a lean runtime, which `make test-full` installs")


@pytest.mark.parametrize("check", ["load_library", "shim"])
def test_wheel_loads_in_tensorrt(run, installed, lean, check):
    run(
        sys.executable,
        "-m",
        "support.in_lean_runtime",
        check,
        PYTHONPATH=os.pathsep.join(map(str, (lean.parents[1], ROOT, ROOT / "tests"))),
        TRT_PLUGINS_LIBRARY=run(installed / "trt-plugins", "path").strip(),
    )


def test_cmake_package_of_the_wheel(run, installed, lean, tmp_path):
    cmake, package = shutil.which("cmake"), run(installed / "trt-plugins", "path", "--cmake")
    run(cmake, "-S", ROOT / "examples/cpp", "-B", tmp_path, f"-Dtrt_plugins_DIR={package.strip()}")
    run(cmake, "--build", tmp_path)
    assert run(tmp_path / "load_engine", LD_PRELOAD=str(lean)) == "Plugins registered.\n"


def test_oldest_onnxruntime_with_the_same_binary(run, build, tmp_path):
    programs = environment(run, tmp_path / "venv", build.wheel, "onnxruntime==1.18.0", "numpy<2")
    assert_works(run, programs, tmp_path)


def test_oldest_versions_that_the_cpu_extra_allows(run, build, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = project["dependencies"] + project["optional-dependencies"]["cpu"]
    oldest = [requirement.replace(">=", "==") for requirement in allowed]
    assert_works(run, environment(run, tmp_path / "venv", build.wheel, *oldest), tmp_path)


@pytest.mark.parametrize("route", ["git", "sdist"])
def test_source_install(route, run, sdist, tmp_path):
    """Without CUDA, since the wheel's build has already compiled the kernels from the sdist."""
    source = f"git+file://localhost{ROOT}" if route == "git" else sdist.as_uri()
    programs = environment(
        run, tmp_path / "venv", f"trt_plugins[cpu] @ {source}", TRT_PLUGINS_CUDA="OFF"
    )
    assert_works(run, programs, tmp_path)


def test_editable_install_exposes_only_the_package(run, sdist, tmp_path):
    run("tar", "-xf", sdist, "-C", tmp_path)
    checkout = tmp_path / sdist.name.removesuffix(".tar.gz")
    programs = environment(
        run, tmp_path / "venv", "--editable", f"{checkout}[cpu]", TRT_PLUGINS_CUDA="OFF"
    )
    assert_works(run, programs, tmp_path, home=checkout)

    names = ["benchmarks", "cmake", "examples", "export", "models", "tests"]
    assert all((checkout / name).is_dir() for name in names)
    find = "import importlib.util as u, sys; print([n for n in sys.argv[1:] if u.find_spec(n)])"
    assert run(programs / "python", "-c", find, *names) == "[]\n"

    # Without an __init__.py, a user's folder loses to a package anywhere on sys.path.
    (tmp_path / "project/models").mkdir(parents=True)
    (tmp_path / "project/models/mine.py").write_text("print('mine')")
    (tmp_path / "project/train.py").write_text("import models.mine, trt_plugins.added_later")
    (checkout / "trt_plugins/added_later.py").write_text("print('edited')")
    assert run(programs / "python", tmp_path / "project/train.py") == "mine\nedited\n"
