"""Imports and runs the user's model code for `export` and `export-detector`."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from trt_plugins.errors import PluginError, first_line


def make(reference: str) -> Any:
    """What `MODULE:NAME` or `FILE.py:NAME` names, or its result if that is a class or function."""
    with _imported(reference) as found:
        return found() if inspect.isclass(found) or inspect.isfunction(found) else found


@contextlib.contextmanager
def _imported(reference: str) -> Iterator[Any]:
    """Gives what the reference names. Meanwhile its folder is searched first."""
    place, _, name = reference.rpartition(":")
    if not place:
        raise PluginError(f"cannot read {reference!r}: expected MODULE:NAME or FILE.py:NAME")
    file = Path(place) if place.endswith(".py") else None
    if file and not file.is_file():
        raise PluginError(f"cannot read {file}: no such file")
    folder = str(file.resolve().parent if file else Path.cwd())
    # A profile.py in that folder must not hide the standard module, which PyTorch imports.
    first = [sysconfig.get_path("stdlib"), folder]
    module_name = _free_name(file.resolve()) if file else place
    sys.path[:0] = first
    try:
        module = _run_file(file, module_name) if file else importlib.import_module(place)
        if not hasattr(module, name):
            raise PluginError(f"{place} has no '{name}'")
        yield getattr(module, name)
    finally:
        for entry in filter(sys.path.__contains__, first):
            sys.path.remove(entry)
        # The model may still import its neighbours when it runs.
        sys.path.append(folder)


def _free_name(file: Path) -> str:
    """A module name that hides no other. Within a package, it allows relative imports."""
    packages: list[str] = []
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        packages.insert(0, root.name)
        root = root.parent
    if packages:
        sys.path.append(str(root))
    name = ".".join([*packages, re.sub(r"\W", "_", file.stem)])
    while name in sys.modules or (not packages and _is_another_module(name, file)):
        name += "_"
    return name


def _is_another_module(name: str, file: Path) -> bool:
    found = importlib.util.find_spec(name)
    return found is not None and found.origin != str(file)


def _run_file(file: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def files_read() -> Iterator[set[str]]:
    """Collects the modules and files that the block reads, such as a checkpoint that a model loads."""
    found: set[str] = set()
    listening = True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if not listening or event != "open":
            return
        path, _, flags = arguments
        if isinstance(path, str | os.PathLike) and flags & os.O_ACCMODE == os.O_RDONLY:
            found.add(str(Path(path).absolute()))

    sys.addaudithook(note)
    try:
        yield found
    finally:
        listening = False
    sources = (
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    )
    found.update(source for source in sources if isinstance(source, str))
    # An attempt to open a file that is not there counts for nothing.
    found -= {path for path in found if not os.access(path, os.R_OK)}


@contextlib.contextmanager
def errors_in_one_line(reference: str) -> Iterator[None]:
    """Turns a failure of the user's code into a PluginError that says where it happened."""
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        # PyTorch's exporter wraps the cause in pages of advice.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        libraries = (
            *map(sysconfig.get_path, ("stdlib", "purelib")),
            str(Path(__file__).parents[1]),
            "<",
        )
        frames = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in traceback.extract_tb(cause.__traceback__)
            if not frame.filename.startswith(libraries)
        ]
        raise PluginError(
            f"{reference} failed with {type(cause).__name__}: {first_line(cause)}{''.join(frames[-1:])}"
        ) from error
