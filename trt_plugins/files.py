"""Writing files so that nothing is lost: no input is overwritten, and no file is half written."""

import contextlib
import inspect
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from trt_plugins.errors import PluginError

PathLike = str | os.PathLike[str]


def _real(path: PathLike) -> Path:
    return Path(os.path.realpath(path))


def is_same_name(first: PathLike, second: PathLike) -> bool:
    """Whether two paths are one entry of one folder, and not merely links to one file."""
    a, b = Path(first), Path(second)
    return a.name == b.name and _real(a.parent) == _real(b.parent)


def refuse_overwriting(target: PathLike, inputs: Iterable[PathLike | None]) -> None:
    """Raises a PluginError if `target` is one of `inputs`, under any name. None is skipped."""
    real, exists = _real(target), Path(target).exists()
    for given in filter(None, inputs):
        is_hard_link = exists and Path(given).exists() and Path(target).samefile(given)
        if is_hard_link or real == _real(given):
            raise PluginError(f"cannot write {target}: that would overwrite the input {given}")


def external_data_name(model: PathLike) -> str:
    """Where the large tensors of an ONNX file are written."""
    return f"{model}.data"


def refuse_overwriting_by_model(target: PathLike, inputs: Collection[PathLike | None]) -> None:
    """As `refuse_overwriting`, for an ONNX file and its external data."""
    for written in (target, external_data_name(target)):
        refuse_overwriting(written, inputs)


def source_files(definitions: Iterable[Any]) -> set[str]:
    """The files that define these classes, functions or modules. Built-in ones have none."""
    found = set()
    for definition in set(definitions):
        with contextlib.suppress(TypeError, OSError):
            found.add(inspect.getfile(definition))
    return found


@contextlib.contextmanager
def replacing(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> Iterator[Path]:
    """Gives a draft to write. If no error follows, it moves to `path`, with any file put beside it.

    A symbolic link is written through, a file keeps its mode, and a pipe or device is written to.

    Args:
        path: The target.
        inputs: Files that neither the target nor a file beside it may overwrite.
    """
    target, real, protected = Path(path), _real(path), list(inputs)
    if target.is_dir() or real.is_symlink() or not (target.exists() or real.parent.is_dir()):
        raise PluginError(f"cannot write {target}: it is a folder, or its folder does not exist")
    refuse_overwriting(target, protected)
    is_stream = target.exists() and not target.is_file()
    with _writing(target):
        scratch = tempfile.TemporaryDirectory(
            dir=None if is_stream else real.parent, prefix=".partial-"
        )
    with scratch as folder:
        draft = Path(folder, target.name)
        yield draft
        companions = [file for file in Path(folder).iterdir() if file != draft]
        with _writing(target):
            if is_stream:
                _pour(draft, companions, target)
            else:
                _move_into_place(draft, companions, target, protected)


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PluginError(f"cannot write {target}: {error.strerror}") from None


def _pour(draft: Path, companions: list[Path], stream: Path) -> None:
    if companions:
        raise PluginError(f"cannot write {stream}: a pipe or device cannot hold external data")
    with draft.open("rb") as source, stream.open("wb") as sink:
        shutil.copyfileobj(source, sink)


def _move_into_place(
    draft: Path, companions: list[Path], target: Path, protected: list[PathLike | None]
) -> None:
    real = _real(target)
    for companion in companions:
        for place in (target.with_name(companion.name), real.with_name(companion.name)):
            refuse_overwriting(place, protected)
            if _real(place) == real or (place.exists() and not place.is_file()):
                raise PluginError(f"cannot write {place}: something else has that name")
    for companion in companions:
        stored, named = _real(real.with_name(companion.name)), target.with_name(companion.name)
        # A target that links into another folder must open under both names, and ONNX follows no
        # link to external data.
        if _real(named) != stored:
            with replacing(named) as copy:
                shutil.copyfile(companion, copy)
                shutil.copymode(real if real.exists() else companion, copy)
        _move(companion, stored, modes_from=[stored, real])
    _move(draft, real, modes_from=[real])


def _move(written: Path, place: Path, modes_from: list[Path]) -> None:
    if earlier := next(filter(Path.exists, modes_from), None):
        shutil.copymode(earlier, written)
    shutil.move(written, place)
