"""Runs several requests as one batch, and finds out whether a model allows that.

A row is one entry along the first axis: one image, say. A batch is the requests' rows, joined.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trt_plugins import PluginError
from trt_plugins.errors import first_line
from trt_plugins.runtime import comparison

from .model_file import Signature, Tensor

Arrays = dict[str, np.ndarray]
Model = Callable[[Arrays], Arrays]

# For the trial's free axes. The second is for networks that need a larger image.
_TRIAL_SIZES = (64, 256)
# Another batch size may select other kernels, and the layers inside may be float16.
_TRIAL_TOLERANCE = comparison.TOLERANCES["float16"].file


class CannotBatch(PluginError):
    """The message is the reason."""


@dataclass(frozen=True)
class BatchSizes:
    #: A batch of fewer rows is filled up with copies of its last row.
    least: int
    most: int


def run_together(model: Model, requests: Sequence[Arrays], least_rows: int) -> list[Arrays]:
    """Calls the model once, and gives each request its own rows of the outputs."""
    ends = np.cumsum([len(next(iter(request.values()))) for request in requests])
    filling = max(least_rows - ends[-1], 0)
    batch = {}
    for name, last in requests[-1].items():
        parts = [request[name] for request in requests]
        batch[name] = np.concatenate([*parts, last[-1:].repeat(filling, 0)])
    outputs, rows = model(batch), ends[-1] + filling
    for name, y in outputs.items():
        if y.shape[:1] != (rows,):
            raise CannotBatch(f"output '{name}' has the shape {list(y.shape)} in a batch of {rows}")
    return [
        {name: y[start:end] for name, y in outputs.items()}
        for start, end in zip([0, *ends[:-1]], ends, strict=True)
    ]


def sizes_from_shapes(signature: Signature, max_batch: int) -> BatchSizes:
    """Raises CannotBatch unless every first axis can be the batch.

    The names of free axes are ignored: exporters give one batch a name for each input.
    """
    for tensor in [*signature.inputs, *signature.outputs]:
        if not tensor.shape:
            raise CannotBatch(f"'{tensor.name}' is a scalar")
    first = signature.inputs[0]
    batch = first.shape[0]
    for tensor in signature.inputs:
        if tensor.names_images:
            raise CannotBatch(f"the boxes in '{tensor.name}' name their images by number")
        if tensor.shape[0] != batch:
            raise CannotBatch(f"'{first.name}' and '{tensor.name}' have different first axes")
    for tensor in signature.outputs:
        if isinstance(tensor.shape[0], int) and tensor.shape[0] != batch:
            raise CannotBatch(f"the first axis of output '{tensor.name}' is not the batch")
    if isinstance(batch, int):
        if batch < 2:
            raise CannotBatch(f"the batch is fixed at {batch}")
        return BatchSizes(batch, batch)
    # A request that the model takes whole must not be too large for the server.
    most = max(max_batch, batch.least)
    return BatchSizes(batch.least, min(most, batch.most or most))


def check_rows_are_independent(model: Model, signature: Signature, sizes: BatchSizes) -> None:
    """Raises CannotBatch unless random requests get the same answers together as alone.

    Shapes cannot show this. A box may name its image by number, and a mean may span the batch.
    """
    requests, alone = _trial_requests(model, signature, sizes)
    try:
        together = run_together(model, requests, sizes.least)
    except PluginError as error:
        raise CannotBatch(f"a trial batch failed: {first_line(error)}") from None
    for actual, expected in zip(together, alone, strict=True):
        for name, y in expected.items():
            if not comparison.difference(name, actual[name], y, _TRIAL_TOLERANCE).passed:
                raise CannotBatch(f"in a trial, output '{name}' depended on the rest of the batch")
    # Equal answers would also agree if they were mixed up. Labels and counts are often equal.
    floats = [name for name, y in alone[0].items() if y.dtype.kind == "f"]
    for name in floats or alone[0]:
        if all(np.array_equal(one[name], alone[0][name], equal_nan=True) for one in alone):
            raise CannotBatch(f"a trial showed nothing: '{name}' was the same for every request")


def _trial_requests(
    model: Model, signature: Signature, sizes: BatchSizes
) -> tuple[list[Arrays], list[Arrays]]:
    """Requests of one row, and the answer that each gets alone."""
    rng = np.random.default_rng(0)
    # Noise of one strength has the same mean in every row, which would hide a mean over the batch.
    strengths = (1.0, 0.1, 0.5)[: sizes.most]
    for free_size in _TRIAL_SIZES:
        requests = [
            {x.name: _random_row(x, free_size, strength, rng) for x in signature.inputs}
            for strength in strengths
        ]
        try:
            return requests, [run_together(model, [one], sizes.least)[0] for one in requests]
        except CannotBatch:
            raise
        except PluginError as error:
            reason = first_line(error)
    raise CannotBatch(f"a trial on random inputs failed: {reason}")


def _random_row(
    tensor: Tensor, free_size: int, strength: float, rng: np.random.Generator
) -> np.ndarray:
    sizes = [
        size if isinstance(size, int) else size.usual or free_size for size in tensor.shape[1:]
    ]
    noise = rng.random((1, *sizes))
    if tensor.dtype == "uint8":
        return (255 * strength * noise).astype(tensor.dtype)
    if not tensor.dtype.startswith("float"):
        # As indices, 0 and 1 are the likeliest to be valid.
        return (noise > strength).astype(tensor.dtype)
    if sizes[-1:] in ([4], [5]):
        # These may be boxes, which hold nothing unless their corners are in order.
        noise.sort()
    return (strength * noise).astype(tensor.dtype)
