"""Serves an ONNX file or a TensorRT engine with Triton, and batches requests where that is safe."""

import argparse
import contextlib
import importlib.util
import ipaddress
import re
import signal
import sys
import tempfile
from pathlib import Path

from trt_plugins import PluginError, library_path
from trt_plugins.errors import first_line

from . import batching, model_file, server
from .batching import BatchSizes, CannotBatch
from .model_file import Signature


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    engines = ", ".join(model_file.ENGINE_SUFFIXES)
    add("model", type=Path, help=f"an ONNX file, or an engine ({engines})")
    add("--name", default="model", help="what clients call it (default: model)")
    add(
        "--host",
        type=ipaddress.IPv4Address,
        default="127.0.0.1",
        help="the address of all three ports (default: 127.0.0.1, this machine only)",
    )
    add("--port", type=int, default=8000, help="HTTP's port; gRPC and metrics take the next two")
    add(
        "--batching",
        choices=("auto", "always", "never"),
        default="auto",
        help="auto batches if a trial shows it to be safe; always skips the trial",
    )
    add("--max-batch", type=int, default=8, help="the most rows in a free batch (default: 8)")
    add("--delay-ms", type=float, default=2, help="how long a request waits for more (default: 2)")
    add("--device", help="for an ONNX file: cpu, cuda or as in cuda:1 (default: a GPU if any)")
    add("--max-graphs", type=int, default=0, help="for an ONNX file: CUDA graphs (default: 0)")
    return parser.parse_args()


def _check(options: argparse.Namespace) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,99}", options.name, re.ASCII):
        raise PluginError(f"--name is {options.name!r}, expected letters, digits, '_', '.' or '-'")
    for flag, value, least, most in (
        ("--port", options.port, 1, 65533),
        ("--max-batch", options.max_batch, 2, 65536),
        ("--delay-ms", options.delay_ms, 0, 60000),
    ):
        if not least <= value <= most:
            raise PluginError(f"{flag} is {value}, expected {least} to {most}")
    if not importlib.util.find_spec("pytriton"):
        raise PluginError("nvidia-pytriton is not installed; docs/serving.md shows the setup")
    for path in (sys.prefix, __file__, library_path(), tempfile.gettempdir()):
        if not path.isascii():
            raise PluginError(f"Triton's Python cannot open {path}: it reads ASCII paths only")
    server.check_ports(str(options.host), options.port)


def _batch_sizes(
    model: batching.Model, signature: Signature, options: argparse.Namespace
) -> BatchSizes | None:
    """None if requests must run one at a time. Prints the decision."""
    try:
        if options.batching == "never":
            raise CannotBatch("--batching is never")
        sizes = batching.sizes_from_shapes(signature, options.max_batch)
        if options.batching == "auto" and not signature.is_detector:
            batching.check_rows_are_independent(model, signature, sizes)
    except CannotBatch as reason:
        if options.batching == "always":
            raise PluginError(f"cannot batch {options.model}: {reason}") from None
        print(f"Requests run one at a time: {reason}")
        return None
    print(f"Requests are batched, up to N = {sizes.most}")
    return sizes


def _serve(options: argparse.Namespace) -> int:
    from . import repository  # It needs nvidia-pytriton, which `_check` has found.

    signature = model_file.read_signature(options.model)
    if not signature.inputs:
        raise PluginError(f"{options.model} has no inputs")
    # Loading it here as well turns a bad file into one line, and not into Triton's log.
    with contextlib.closing(
        model_file.load(options.model, options.device, options.max_graphs)
    ) as model:
        print(f"{options.model} runs on {getattr(model, 'device', 'cuda')}")
        batch = _batch_sizes(model, signature, options)
    for kind, tensors in (("input ", signature.inputs), ("output", signature.outputs)):
        for tensor in tensors:
            sizes = ["N"] * bool(batch) + [*map(str, repository.served_shape(tensor, bool(batch)))]
            print(f"  {kind} {tensor.name}: {tensor.dtype} [{', '.join(sizes)}]", flush=True)

    host, port = str(options.host), options.port
    ready = f"Serving '{options.name}' on {host}: HTTP {port}, gRPC {port + 1}, metrics {port + 2}"
    with tempfile.TemporaryDirectory(prefix="trt-plugins-serve-") as folder:
        path = model_file.at_ascii_path(options.model.absolute(), Path(folder))
        loading = {"path": str(path), "device": options.device, "max_graphs": options.max_graphs}
        models = Path(folder, "models")
        repository.write(models, options.name, signature, batch, options.delay_ms, loading)
        return server.run(models, Path(folder, "backends"), host, port, ready)


def main() -> int:
    """Exits with 0 after SIGINT or SIGTERM, 1 if Triton fails, and 2 on bad input."""
    options = _parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _check(options)
        return _serve(options)
    except KeyboardInterrupt:
        return 0
    except (PluginError, ModuleNotFoundError, OSError) as error:
        print(f"serve.py: {first_line(error)}", file=sys.stderr)
        return 2
