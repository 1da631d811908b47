"""In ONNX Runtime: our nodes against the standard-ONNX form of the same op or network."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

import trt_plugins
from benchmarks import timing
from benchmarks.builders import Function
from benchmarks.workloads import Row
from models import networks
from trt_plugins.onnx import graphs, storage
from trt_plugins.runtime import runtimes

PEER = "standard ONNX"
MODELS = {
    "pwcnet": (networks.PWCNet, [(1, 3, 448, 1024)] * 2),
    "fpn_carafe": (networks.CarafeFPN, [(1, 3, 800, 1344)]),
}


class Holder(nn.Module):
    """Keeps a layer's weights in the file, where a runtime may pack them once."""

    def __init__(self, function: Function, weights: list[Tensor]) -> None:
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs, *self.weights)


def write_fastest_standard_form(ours: Path, standard: Path) -> None:
    """The portable form, but with MaxRoiPool. That form avoids it only for TensorRT's sake."""
    model = storage.load_model(ours)
    for node in (node for node in model.graph if node.op_type == "RoiMaxPool"):
        if graphs.plugin_attributes(node)["convention"] == "torchvision":
            node.domain, node.op_type = "", "MaxRoiPool"
            for name in node.attributes.keys() - {"pooled_shape", "spatial_scale"}:
                del node.attributes[name]
    storage.write_model(model, standard)
    trt_plugins.convert(standard, standard, portable=True)


def compare(
    model: nn.Module, inputs: list[Tensor], runtime: str, threads: int = 0, **options: Any
) -> dict[str, Any]:
    names, times, results = [f"x{at}" for at in range(len(inputs))], [], []
    with tempfile.TemporaryDirectory() as folder:
        ours, standard = Path(folder, "ours.onnx"), Path(folder, "standard.onnx")
        trt_plugins.export(model, tuple(inputs), ours, input_names=names, check=False, **options)
        write_fastest_standard_form(ours, standard)
        for path in (ours, standard):
            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = threads
            loaded = runtimes.load(
                runtime,
                path,
                {name: x.numpy() for name, x in zip(names, inputs, strict=True)},
                options=settings,
            )
            results.append([torch.from_numpy(y).float() for y in loaded.run().values()])
            times.append(1000 * loaded.milliseconds(0.2 if threads == 0 else 1))
            del loaded
    timing.check(results[0], results[1], options.get("dtype", inputs[0].dtype))
    return {"us": times[0], "peers": {PEER: times[1]}}


def compare_row(row: Row, dtype: str, runtime: str, threads: int = 0) -> dict[str, Any]:
    work = row.build(dtype, "cpu")
    fed = 1 if row.op in ("deconv", "conv4d") else len(work.inputs)
    return compare(
        Holder(work.ours, work.inputs[fed:]), work.inputs[:fed], runtime, threads, dynamo=False
    )


def measure_cpu(rows: list[Row]) -> Iterator[dict[str, Any]]:
    for row in rows:
        for threads in (1, 2):
            times = compare_row(row, "float32", runtimes.ORT_CPU, threads)
            yield {
                "row": row.name,
                "type": f"{threads} thread{'s' * (threads > 1)}",
                "speedup_target": row.target["float32"],
                **times,
            }


def measure_gpu(rows: list[Row]) -> Iterator[dict[str, Any]]:
    """Whole runs of a session on bound tensors. ROI pooling has no standard form on CUDA."""
    for row in (row for row in rows if row.op in ("carafe", "correlation", "deconv")):
        for dtype in row.dtypes():
            yield {"row": row.name, "type": dtype, **compare_row(row, dtype, runtimes.ORT_CUDA)}


def measure_models(only: list[str] | None) -> Iterator[dict[str, Any]]:
    for name, (build, shapes) in MODELS.items():
        for dtype in ("float16", "float32") if not only or name in only else ():
            torch.manual_seed(0)
            times = compare(
                build(),
                [torch.rand(shape) for shape in shapes],
                runtimes.ORT_CUDA,
                dtype=getattr(torch, dtype),
            )
            yield {"row": name, "type": dtype, "speedup_target": 2, **times}
