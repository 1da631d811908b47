"""Reads and writes ONNX files. Large external tensors stay on the disk until they are copied."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from trt_plugins.errors import PluginError, first_line
from trt_plugins.files import PathLike, external_data_name
from trt_plugins.onnx import graphs, validation

#: Tensors below this many bytes stay in the model, where shape inference can read them.
SMALL_TENSOR = 1024
_LARGEST_MESSAGE = 2**31 - 1
_LARGEST_INLINE_WEIGHTS = 2**31 - 2**26
_CHUNK = 2**24
_HIDDEN_TYPE = "trt_plugins.hidden_type"


def load_model(path: PathLike) -> ir.Model:
    """Reads and checks an ONNX file. Raises a PluginError that says what is wrong with it."""
    proto = _parse(path)
    validation.check_attribute_names(proto)
    try:
        validation.check_text(proto)
        validation.check_input_types(proto)
        _make_dense(proto, Path(path))
        _hide_rare_types(proto)
        for entry in proto.opset_import:
            entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
        sources = {_check_data(tensor, Path(path)) for tensor in _tensor_protos(proto)}
        with _without_warnings():
            model = ir.serde.deserialize_model(proto)
        validation.check_structure(model)
        # ONNX Runtime takes nodes in any order. This also finds a cycle.
        model.graph.sort()
    except (ValueError, TypeError, IndexError, MemoryError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise PluginError(f"cannot read {path} as ONNX: {first_line(cause)}") from None
    for external in _external_tensors(model):
        external.base_dir = Path(path).absolute().parent
    model.meta["data_files"] = sources - {None}
    return model


def data_files(model: ir.Model) -> set[Path]:
    """The files of external data that a model from `load_model` was stored with."""
    return set(model.meta.get("data_files", ()))


def write_model(
    model: ir.Model, path: Path, external_data: bool = False, keep_data_files: bool = False
) -> None:
    """Writes a model, usually to a draft from `files.replacing`.

    Args:
        model: It is not changed.
        path: The file to write.
        external_data: Whether large tensors go to `<path>.data`. They do so anyway if one file
            could not hold them.
        keep_data_files: Tensors that are external already keep pointing to their files. This is
            for a model that will replace the file that it came from.
    """
    proto, sources = _serialize(model)
    tensors = [
        tensor
        for tensor in _tensor_protos(proto)
        if not (keep_data_files and _is_external(tensor)) and tensor.data_type != TensorProto.STRING
    ]
    external_data |= sum(map(_byte_count, tensors)) > _LARGEST_INLINE_WEIGHTS
    outside = [tensor for tensor in tensors if _byte_count(tensor) >= SMALL_TENSOR]
    if external_data and outside:
        with Path(external_data_name(path)).open("wb") as file:
            for tensor in outside:
                _move_out(tensor, sources, file)
    for tensor in tensors:
        if _is_external(tensor) and not (external_data and _byte_count(tensor) >= SMALL_TENSOR):
            _move_in(tensor, sources[_place(tensor)[0]])
    path.write_bytes(proto.SerializeToString())


def _serialize(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, Path]]:
    """Also gives the file behind each location of external data."""
    sources = {str(tensor.location): Path(tensor.path) for tensor in _external_tensors(model)}
    proto = ir.serde.serialize_model(model)
    _restore_rare_types(proto)
    for tensor in _tensor_protos(proto):
        # onnx_ir writes a loaded tensor's metadata twice.
        del tensor.metadata_props[len({entry.key for entry in tensor.metadata_props}) :]
    return proto, sources


def fits_one_message(model: ir.Model) -> bool:
    """Whether `to_bytes` can hold the model."""
    numeric = (tensor for tensor in _tensors(model) if tensor.dtype != ir.DataType.STRING)
    return sum(tensor.nbytes for tensor in numeric) <= _LARGEST_INLINE_WEIGHTS


def to_bytes(model: ir.Model) -> bytes:
    """The model as one message, its external data included."""
    proto, sources = _serialize(model)
    for tensor in filter(_is_external, _tensor_protos(proto)):
        _move_in(tensor, sources[_place(tensor)[0]])
    return bytes(proto.SerializeToString())


def from_bytes(serialized: bytes) -> ir.Model:
    """Reads what `to_bytes` gave."""
    proto = onnx.load_model_from_string(serialized)
    _hide_rare_types(proto)
    return ir.serde.deserialize_model(proto)


def _parse(path: PathLike) -> onnx.ModelProto:
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > _LARGEST_MESSAGE:
                raise PluginError(f"{path} has {size} bytes, and an ONNX file holds under 2 GiB")
            proto = onnx.load_model_from_string(file.read(size or _LARGEST_MESSAGE))
    except DecodeError:
        proto = onnx.ModelProto()
    except OSError as error:
        raise PluginError(f"cannot read {path}: {error.strerror}") from None
    if not proto.graph.output or not proto.opset_import:
        raise PluginError(f"{path} is not an ONNX file, or is truncated")
    return proto


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """onnx_ir logs the flaws that we report as an error."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    ir.serde.logger.addFilter(drop)
    try:
        yield
    finally:
        ir.serde.logger.removeFilter(drop)


def _attribute_protos(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    for body in [model.graph.node, *(function.node for function in model.functions)]:
        for node in validation.nested_nodes(body):
            yield from node.attribute
    for function in model.functions:
        yield from function.attribute_proto


def _graph_protos(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    yield model.graph
    for attribute in _attribute_protos(model):
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def _tensor_protos(model: onnx.ModelProto) -> Iterator[TensorProto]:
    for graph in _graph_protos(model):
        yield from graph.initializer
    for attribute in _attribute_protos(model):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    return [tensor for tensor in _tensors(model) if isinstance(tensor, ir.ExternalTensor)]


def _tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    attributes = [item for node in graphs.every_node(model) for item in node.attributes.values()]
    attributes += [item for entry in model.functions.values() for item in entry.attributes.values()]
    bodies = graphs.every_graph(model)
    held = [value.const_value for graph in bodies for value in graph.initializers.values()]
    for attribute in attributes:
        if attribute.type == ir.AttributeType.TENSORS:
            held += attribute.value or []
        elif attribute.type == ir.AttributeType.TENSOR:
            held.append(attribute.value)
    return [tensor for tensor in held if tensor is not None]


def _make_dense(model: onnx.ModelProto, path: Path) -> None:
    """onnx_ir has no sparse tensors. ONNX Runtime too makes them dense as it loads a file."""

    def dense(sparse: onnx.SparseTensorProto) -> TensorProto:
        values, indices = (
            numpy_helper.to_array(part, str(path.parent))
            for part in (sparse.values, sparse.indices)
        )
        array = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:
            array.flat[indices] = values
        else:
            array[tuple(indices.T)] = values
        return numpy_helper.from_array(array, sparse.values.name)

    for graph in _graph_protos(model):
        graph.initializer.extend(map(dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in _attribute_protos(model):
        if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
            attribute.CopyFrom(onnx.helper.make_attribute("value", dense(attribute.sparse_tensor)))


def _value_protos(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    for graph in _graph_protos(model):
        yield from (*graph.input, *graph.output, *graph.value_info)
    for function in model.functions:
        yield from function.value_info


def _hide_rare_types(model: onnx.ModelProto) -> None:
    """onnx_ir has no type for the maps that a classifier may give, so they travel as a note."""
    for info in _value_protos(model):
        inner = info.type
        while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, kind).elem_type
        if kind in ("map_type", "opaque_type"):
            info.metadata_props.add(key=_HIDDEN_TYPE, value=info.type.SerializeToString().hex())
            info.ClearField("type")


def _restore_rare_types(model: onnx.ModelProto) -> None:
    for info in _value_protos(model):
        for note in [note for note in info.metadata_props if note.key == _HIDDEN_TYPE]:
            info.type.ParseFromString(bytes.fromhex(note.value))
            info.metadata_props.remove(note)


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def _byte_count(tensor: TensorProto) -> int:
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def _place(tensor: TensorProto) -> tuple[str, int]:
    """An external tensor's file name and offset."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries.get("location", ""), int(entries.get("offset", 0))


def _check_data(tensor: TensorProto, path: Path) -> Path | None:
    """Checks that the data fits the shape, and reads a small external tensor. Gives its file."""
    if not tensor.data_type or tensor.data_type not in TensorProto.DataType.values():
        raise ValueError(f"the tensor '{tensor.name}' has the unknown type {tensor.data_type}")
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"the tensor '{tensor.name}' has the shape {list(tensor.dims)}")
    if not _is_external(tensor):
        if not tensor.HasField("raw_data"):
            numpy_helper.to_array(tensor)
        elif len(tensor.raw_data) != _byte_count(tensor):
            raise ValueError(f"the data of the tensor '{tensor.name}' does not fit its shape")
        return None
    (location, offset), needed = _place(tensor), _byte_count(tensor)
    file, what = path.parent / location, f"the external data of '{tensor.name}'"
    # A download cache links both the model and its data into one other folder.
    folders = os.path.realpath(path.parent), Path(os.path.realpath(path)).parent
    inside = any(Path(os.path.realpath(file)).is_relative_to(folder) for folder in folders)
    if Path(location).is_absolute() or not inside:
        raise ValueError(f"{what} is at {location}, outside the model's folder")
    if not file.is_file() or not os.access(file, os.R_OK):
        raise ValueError(f"{what} should be in {file}, which is missing or unreadable")
    stated = [int(entry.value) for entry in tensor.external_data if entry.key == "length"]
    if any(length not in (0, needed) for length in stated):
        raise ValueError(f"{what} has the length {stated[0]}, but its shape needs {needed} bytes")
    if offset < 0 or offset + needed > file.stat().st_size:
        raise ValueError(
            f"{what} needs {needed} bytes at offset {offset}, but {file} has {file.stat().st_size}"
        )
    if needed < SMALL_TENSOR:
        _move_in(tensor, file)
    return file


def _chunks(tensor: TensorProto, source: Path) -> Iterator[bytes]:
    size = _byte_count(tensor)
    with source.open("rb") as file:
        file.seek(_place(tensor)[1])
        for start in range(0, size, _CHUNK):
            yield file.read(min(_CHUNK, size - start))


def _move_in(tensor: TensorProto, source: Path) -> None:
    tensor.raw_data = b"".join(_chunks(tensor, source))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _move_out(tensor: TensorProto, sources: dict[str, Path], file: BinaryIO) -> None:
    # ONNX Runtime maps the file into memory, so each tensor starts where any type may.
    offset = file.seek(-file.tell() % 64, os.SEEK_CUR)
    if _is_external(tensor):
        file.writelines(_chunks(tensor, sources[_place(tensor)[0]]))
    else:
        file.write(ir.serde.TensorProtoTensor(tensor).tobytes())
    numbers = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")
    for field in (*numbers, "raw_data", "external_data"):
        tensor.ClearField(field)
    tensor.data_location = TensorProto.EXTERNAL
    entries = {"location": Path(file.name).name, "offset": offset, "length": file.tell() - offset}
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
