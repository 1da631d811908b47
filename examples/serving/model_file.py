"""What an ONNX file or an engine takes and gives, and how to run it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

import trt_plugins
from trt_plugins import PluginError
from trt_plugins.detection.description import METADATA_KEY
from trt_plugins.errors import import_extra
from trt_plugins.onnx import graphs, inference, storage
from trt_plugins.runtime.engine import Engine, register_plugins
from trt_plugins.runtime.inputs import special_use
from trt_plugins.runtime.onnx_model import OnnxModel

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
#: By NumPy's name, the types that Triton's Python back end can pass as arrays of numbers.
TRITON_TYPES = {
    "bool": "TYPE_BOOL",
    **{f"float{bits}": f"TYPE_FP{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"TYPE_INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"TYPE_UINT{bits}" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class FreeSize:
    """An axis whose size the caller chooses. Only an engine knows its range."""

    least: int = 1
    usual: int | None = None
    most: int | None = None


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int | FreeSize, ...]
    #: Whether it holds boxes whose first field is the number of an image in the batch.
    names_images: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in TRITON_TYPES:
            raise PluginError(
                f"'{self.name}' is {self.dtype}, expected one of {', '.join(TRITON_TYPES)}"
            )


@dataclass(frozen=True)
class Signature:
    inputs: list[Tensor]
    outputs: list[Tensor]
    #: Whether `trt_plugins.detector` made it. Such a file treats each image on its own.
    is_detector: bool = False


def read_signature(path: Path) -> Signature:
    return _of_engine(path) if path.suffix in ENGINE_SUFFIXES else _of_onnx_file(path)


def load(path: Path, device: str | None, max_graphs: int) -> Engine | OnnxModel:
    if path.suffix not in ENGINE_SUFFIXES:
        return trt_plugins.load_onnx(path, device=device, max_graphs=max_graphs)
    if device or max_graphs:
        raise PluginError(
            "--device and --max-graphs are for ONNX files. "
            "Choose an engine's GPU with CUDA_VISIBLE_DEVICES"
        )
    return trt_plugins.load_engine(path)


def at_ascii_path(path: Path, folder: Path) -> Path:
    """The file, or a copy in `folder`. The Python that Triton embeds can open only ASCII paths."""
    if str(path).isascii():
        return path
    if path.suffix in ENGINE_SUFFIXES:
        return Path(shutil.copy(path, folder / "model.engine"))
    # This takes along any weights that are in files of their own.
    storage.write_model(storage.load_model(path), folder / "model.onnx")
    return folder / "model.onnx"


def _of_onnx_file(path: Path) -> Signature:
    model = storage.load_model(path)
    if any(value.shape is None for value in model.graph.outputs):
        inference.infer_types(model)
    return Signature(
        [_onnx_tensor(value) for value in graphs.graph_inputs(model)],
        [_onnx_tensor(value) for value in model.graph.outputs],
        is_detector=METADATA_KEY in model.metadata_props,
    )


def _onnx_tensor(value: ir.Value) -> Tensor:
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        raise PluginError(f"'{value.name}' is not a tensor of a known rank, which Triton needs")
    shape = tuple(FreeSize() if size is None else size for size in graphs.sizes_of(value))
    names_images = shape[-1:] == (5,) and special_use(value) is not None
    return Tensor(graphs.name_of(value), value.type.dtype.numpy().name, shape, names_images)


def _of_engine(path: Path) -> Signature:
    trt = import_extra("tensorrt")
    register_plugins(trt)
    runtime = trt.Runtime(trt.Logger(trt.Logger.WARNING))
    runtime.engine_host_code_allowed = True
    if (engine := runtime.deserialize_cuda_engine(path.read_bytes())) is None:
        raise PluginError(f"TensorRT {trt.__version__} could not load {path}")
    signature = Signature([], [])
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        shape = [FreeSize() if size < 0 else size for size in engine.get_tensor_shape(name)]
        if is_input and FreeSize() in shape:
            # The first profile is the one that `load_engine` runs.
            ranges = zip(*engine.get_tensor_profile_shape(name, 0), strict=True)
            shape = [
                most if least == most else FreeSize(least, usual, most)
                for least, usual, most in ranges
            ]
        engine_type = engine.get_tensor_dtype(name)
        try:
            dtype = np.dtype(trt.nptype(engine_type)).name
        except TypeError:  # NumPy has no such type.
            dtype = engine_type.name
        (signature.inputs if is_input else signature.outputs).append(
            Tensor(name, dtype, tuple(shape))
        )
    return signature
