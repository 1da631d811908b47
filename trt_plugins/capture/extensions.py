"""Blocks whose compiled extension, or whose GPU, is missing."""

import contextlib
import dis
import re
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from trt_plugins.compat._stand_ins import stand_in_for
from trt_plugins.errors import first_line

_MISSING_EXTENSION_OR_DEVICE = re.compile(
    r"not compiled|compiled package|legacy autograd function|must be a cuda tensor|no cuda gpus"
    r"|nvidia driver|implementation for device|not implemented (on|for) (the )?cpu|only.*(cuda|gpu)"
    r"|name '\w*(cuda|cupy|_ext|corr_sampler)\w*' is not defined",
    re.IGNORECASE,
)
_lending = threading.RLock()


def _asserts_gpu(error: AssertionError) -> bool:
    """Whether the line that raised it reads `is_cuda`."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    return any(
        step.argval == "is_cuda" and step.positions and step.positions.lineno == line
        for step in dis.get_instructions(frame.f_code)
    )


def cannot_run_here(error: Exception) -> bool:
    """Whether a compiled extension or a device is missing. Any other error is the model's own."""
    if isinstance(error, NotImplementedError):
        return not str(error) or bool(re.search("cpu|gpu|cuda|cupy", str(error), re.IGNORECASE))
    if isinstance(error, AssertionError) and _asserts_gpu(error):
        return True
    return isinstance(error, ImportError) or bool(_MISSING_EXTENSION_OR_DEVICE.search(str(error)))


def what_is_missing(error: Exception) -> str:
    """In words, for an error that `cannot_run_here`."""
    return first_line(error) if str(error) else "it needs a GPU or a compiled extension"


@contextlib.contextmanager
def lent(name: str | None, variables: dict[str, Any]) -> Iterator[bool]:
    """Gives a module our stand-in meanwhile, if its import of the extension failed. Says if it did.

    The Python around the extension, which is where copies differ, can then be tried.
    """
    if name is None:
        yield False
        return
    with _lending:
        if variables.get(name) is not None:
            yield False
            return
        was_none = name in variables
        variables[name] = stand_in_for(name)
        try:
            yield True
        finally:
            if was_none:
                variables[name] = None
            else:
                del variables[name]
