"""Loads a PyTorch checkpoint as training scripts save it, without running any code in it."""

import argparse
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trt_plugins.errors import PluginError, first_line
from trt_plugins.files import PathLike

# Where several entries fit the model equally well, the first of these is taken.
_USUAL_ENTRIES = ("state_dict", "model", "model_state_dict", "model_state", "net", "params")
# What DataParallel, DistributedDataParallel and torch.compile put into the names.
_WRAPPERS = ("module", "_orig_mod")
_DEEPEST_NESTING = 3


def load_weights(model: torch.nn.Module, path: PathLike) -> str:
    """Loads every parameter and buffer of `model`, or raises a PluginError.

    Args:
        model: The module to fill.
        path: A state dict, or a dict that holds one. Its names may carry the `module.` or
            `_orig_mod.` of a wrapper, or one other prefix, as Lightning's `model.`.

    Returns:
        The entry that held the weights, as "ema.state_dict", or "" for a plain state dict.
    """
    wanted = set(model.state_dict())
    choices = [
        (entry, renamed)
        for entry, state in state_dicts(read(path))
        for renamed in _renamings(state, wanted)
    ]
    if not choices:
        raise PluginError(f"cannot load {path}: it holds no state dict")
    entry, state = min(choices, key=lambda choice: len(wanted ^ choice[1].keys()))
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise PluginError(f"cannot load {path}: {' '.join(str(error).split())[:300]}") from None
    return entry


class _Skipped:
    """Takes the place of a training log, and of the lookups of methods that MMEngine saves in one."""

    def __init__(self, *_: Any) -> None:
        pass


def read(path: PathLike) -> Any:
    """All that a checkpoint holds. Raises a PluginError if reading it could run code."""
    # Beside the weights, people save their command line and scores from NumPy.
    harmless: list[Any] = [argparse.Namespace, pathlib.PosixPath, np.ndarray, np.dtype]
    harmless += [type(np.dtype(code)) for code in "?bBhilefd"]
    for rebuild in (np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]):
        name = getattr(rebuild, "__name__", "")
        harmless += [(rebuild, f"numpy.{core}.multiarray.{name}") for core in ("core", "_core")]
    skipped = ("mmengine.logging.history_buffer.HistoryBuffer", "builtins.getattr")
    harmless += [(_Skipped, name) for name in skipped]
    try:
        with torch.serialization.safe_globals(harmless):
            return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise PluginError(f"cannot load {path}: {error.strerror or first_line(error)}") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise PluginError(
                f"cannot load {path}: it holds a {found[1]}, and reading that could run code. Save a state dict instead"
            ) from None
        raise PluginError(f"cannot load {path}: it is not a checkpoint, or is damaged") from None


def state_dicts(saved: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Every dict in the checkpoint that has named tensors, the likeliest first."""
    if not isinstance(saved, Mapping) or len(place) > _DEEPEST_NESTING:
        return
    if any(map(torch.is_tensor, saved.values())) and all(isinstance(key, str) for key in saved):
        yield ".".join(place), saved
    for key in dict.fromkeys([*_USUAL_ENTRIES, *saved]):
        yield from state_dicts(saved.get(key), (*place, str(key)))


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _renamings(state: Mapping[str, Any], wanted: set[str]) -> Iterator[Mapping[str, Any]]:
    """The state dict as it is, without the wrappers' prefixes, and without a prefix of its own."""
    yield state
    own_names = {_unwrapped(name): name for name in wanted}
    # PyTorch's AveragedModel counts its updates beside the weights.
    bare = {_unwrapped(name): value for name, value in state.items() if name != "n_averaged"}
    if len(bare) < len(state.keys() - {"n_averaged"}):
        return
    yield {own_names.get(name, name): value for name, value in bare.items()}
    if len({name.partition(".")[0] for name in bare}) == 1:
        inner = {name.partition(".")[2]: value for name, value in bare.items()}
        yield {own_names.get(name, name): value for name, value in inner.items()}
