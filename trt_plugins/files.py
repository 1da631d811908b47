"""Reading and writing model files, so that a failure leaves nothing half written."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trt_plugins.errors import PluginError

PathLike = str | os.PathLike[str]
_LARGEST_INLINE_MODEL = 2**31 - 2**24


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Gives a path to write to. On success it, and any file put beside it, moves into place."""
    target = Path(path)
    if not target.parent.is_dir() or target.is_dir():
        raise PluginError(f"cannot write {target}: it is a folder, or its folder does not exist")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
        draft = Path(folder, target.name)
        yield draft
        for written in sorted(Path(folder).iterdir(), key=lambda file: file == draft):
            written.replace(target.with_name(written.name))


def load_model(path: PathLike, weights: bool = True) -> onnx.ModelProto:
    """`weights` says whether external data is read too."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=weights)
    except DecodeError:
        raise PluginError(f"{path} is not an ONNX file, or is truncated") from None
    except OSError as error:
        raise PluginError(f"cannot read {path}: {error.strerror}") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise PluginError(f"cannot read the external data of {path}: {error}") from None
    if not model.graph.output or not model.opset_import:
        raise PluginError(f"{path} is not an ONNX file, or is truncated")
    return model


def has_external_data(path: PathLike) -> bool:
    return any(tensor.external_data for tensor in load_model(path, weights=False).graph.initializer)


def write_model(model: onnx.ModelProto, path: Path, external_data: bool = False) -> None:
    """Large weights go to `<name>.data` if asked, or if one file could not hold them."""
    external_data |= (
        sum(len(tensor.raw_data) for tensor in model.graph.initializer) > _LARGEST_INLINE_MODEL
    )
    if external_data:
        onnx.external_data_helper.convert_model_to_external_data(model, location=None)
        for tensor in onnx.external_data_helper._get_all_tensors(model):
            for entry in tensor.external_data:
                entry.value = f"{path.name}.data" if entry.key == "location" else entry.value
    onnx.save(model, path, format="protobuf")
