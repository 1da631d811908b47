"""scikit-build-core, with an nvcc from PyPI where one is needed, and with tidier editable installs."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import nvcc
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

PACKAGE = Path(__file__).parents[1] / "trt_plugins"


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return [*build.get_requires_for_build_wheel(config_settings), *nvcc.requirements()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    compiles = (config_settings or {}).get("wheel.cmake") != "false"
    compiler = nvcc.requirements() if compiles else []
    return [*build.get_requires_for_build_editable(config_settings), "wheel", *compiler]


def build_editable(  # type: ignore[no-redef]
    wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None
) -> str:
    name = build.build_editable(wheel_directory, config_settings, metadata_directory)
    wheel_tool = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*wheel_tool, "unpack", Path(wheel_directory, name), "-d", folder], check=True
        )
        (contents,) = Path(folder).iterdir()
        _keep_checkout_off_sys_path(contents)
        _move_library_into_checkout(contents)
        subprocess.run([*wheel_tool, "pack", contents, "-d", wheel_directory], check=True)
    return name


def _keep_checkout_off_sys_path(contents: Path) -> None:
    """There, our `models` and `tests` would shadow the user's. The import hook alone finds the package."""
    for file in contents.glob("*.pth"):
        lines = file.read_text().splitlines(keepends=True)
        file.write_text("".join(line for line in lines if line.startswith("import ")))


def _move_library_into_checkout(contents: Path) -> None:
    """The package looks for lib/ and include/ beside its own source, where `make` also puts them."""
    for built in list(contents.glob(f"{PACKAGE.name}/*/")):
        shutil.rmtree(PACKAGE / built.name, ignore_errors=True)
        shutil.move(built, PACKAGE)
