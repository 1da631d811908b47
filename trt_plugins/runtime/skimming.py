"""Reads a serialised model's nodes and steps over its weights, which protobuf's parser cannot do."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trt_plugins.files import PathLike

Bytes = bytes | mmap.mmap
# Protobuf's wire types.
_INTEGER, _LENGTH_PREFIXED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}


def nodes_only(source: PathLike | bytes) -> onnx.ModelProto:
    """A model with the nodes and functions of `source`, or an empty one if that is not ONNX."""
    try:
        if isinstance(source, bytes):
            return _skim(source)
        with (
            Path(source).open("rb") as file,
            mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
        ):
            return _skim(data)
    except (DecodeError, IndexError, KeyError, OSError, ValueError):
        return onnx.ModelProto()


def _skim(data: Bytes) -> onnx.ModelProto:
    model = onnx.ModelProto()
    for number, start, end in _messages(data, 0, len(data)):
        if number == onnx.ModelProto.FUNCTIONS_FIELD_NUMBER:
            model.functions.add().ParseFromString(data[start:end])
        elif number == onnx.ModelProto.GRAPH_FIELD_NUMBER:
            for inner, first, last in _messages(data, start, end):
                if inner == onnx.GraphProto.NODE_FIELD_NUMBER:
                    model.graph.node.add().ParseFromString(data[first:last])
    return model


def _messages(data: Bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each field that is a message or text."""
    while at < end:
        key, at = _integer(data, at)
        number, wire_type = divmod(key, 8)
        if wire_type == _INTEGER:
            _, at = _integer(data, at)
        elif wire_type == _LENGTH_PREFIXED:
            length, at = _integer(data, at)
            yield number, at, at + length
            at += length
        else:
            at += _FIXED_WIDTHS[wire_type]


def _integer(data: Bytes, start: int) -> tuple[int, int]:
    """Seven bits a byte, lowest first. Gives the value and where it ends."""
    value = 0
    for count in range(10):
        value |= (data[start + count] & 0x7F) << 7 * count
        if data[start + count] < 0x80:
            return value, start + count + 1
    raise ValueError("an integer of over 64 bits")
