"""Writes Triton's model repository: a folder with a configuration and a Python file."""

import json
import sys
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from .batching import BatchSizes
from .model_file import TRITON_TYPES, Signature, Tensor


def served_shape(tensor: Tensor, is_batched: bool) -> list[int]:
    """The shape without the batch, with -1 for a free size. Triton needs at least one axis."""
    sizes = tensor.shape[1:] if is_batched else tensor.shape
    return [size if isinstance(size, int) and size > 0 else -1 for size in sizes] or [1]


def write(
    folder: Path,
    name: str,
    signature: Signature,
    batch: BatchSizes | None,
    delay_ms: float,
    loading: dict[str, Any],
) -> None:
    """`loading` has the arguments of `model_file.load`, which the back end calls."""

    def entry(tensor: Tensor) -> dict[str, Any]:
        dims = served_shape(tensor, batch is not None)
        return {"name": tensor.name, "data_type": TRITON_TYPES[tensor.dtype], "dims": dims}

    settings = loading | {
        "input_ranks": {tensor.name: len(tensor.shape) for tensor in signature.inputs},
        "least_rows": batch.least if batch else 1,
    }
    config = model_config_pb2.ModelConfig(
        name=name,
        backend="python",
        input=map(entry, signature.inputs),
        output=map(entry, signature.outputs),
        # This is where the requests arrive. The model chooses its own device.
        instance_group=[{"kind": "KIND_CPU", "count": 1}],
        parameters={"settings": {"string_value": json.dumps(settings)}},
    )
    if batch:
        config.max_batch_size = batch.most
        config.dynamic_batching.max_queue_delay_microseconds = round(1000 * delay_ms)
    version = folder / name / "1"
    version.mkdir(parents=True)
    (version / "model.py").write_text(
        "import sys\n"
        f"sys.path[:0] = {sys.path!a}\n"
        f"from {__package__}.backend import TritonPythonModel\n"
    )
    (folder / name / "config.pbtxt").write_bytes(text_format.MessageToBytes(config))
