"""Follows docs/adding-an-op.md in a copy of the repository, with a library for the CPU."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import tutorial

pytestmark = pytest.mark.full
NEEDED = ("benchmarks", "docs", "examples", "export", "models", "plugins", "tests", "trt_plugins")


def test_the_new_op_builds_and_passes_the_suite(tmp_path):
    built = shutil.ignore_patterns("__pycache__", "lib")
    for folder in NEEDED:
        shutil.copytree(tutorial.ROOT / folder, tmp_path / folder, ignore=built)
    for name in ("CMakeLists.txt", "README.md", "pyproject.toml"):
        shutil.copy(tutorial.ROOT / name, tmp_path)
    for path, text in tutorial.files().items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)

    # An editable install's import hook would find the original package before the copy.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in type(f).__module__]\n"
    )

    library = tmp_path / "build/libtrt_plugins.so"
    variables = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": str(tmp_path),
        "TRT_PLUGINS_LIBRARY": str(library),
    }

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
        return done.stdout

    # Without optimisation, which would take most of the time.
    settings = "-DCMAKE_BUILD_TYPE=None", "-DTRT_PLUGINS_CUDA=OFF", "-DTRT_PLUGINS_TEST_HOST=ON"
    run("cmake", "-B", "build", "-G", "Ninja", *settings)
    run("cmake", "--build", "build", "-j", str(len(os.sched_getaffinity(0))))

    selection = re.search(r'pytest -k "(.*)"', tutorial.PAGE)[1]
    log = run(sys.executable, "-m", "pytest", "-rp", "-k", selection)
    passed = set(re.findall(r"^PASSED tests/test_(\w+)\.py", log, re.MULTILINE))
    assert passed >= {"bad_input", "convert", "gradients", "references", "tensorrt_host"}
    run(sys.executable, "try_it.py")
