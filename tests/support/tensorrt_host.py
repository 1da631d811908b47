"""Python's side of the TensorRT test host in tests/tensorrt_host."""

import ctypes
import functools
from pathlib import Path

import numpy as np

from trt_plugins import native

DATA_TYPES = {"float32": 0, "float16": 1, "int32": 3, "bfloat16": 7, "int64": 8}
FLOAT32, INT32, CHAR, INT64 = 1, 5, 6, 10
LINEAR = 0
# By rank, and by the multiple of channels: kHWC, kHWC8, kDHWC and kDHWC8.
CHANNELS_LAST_FORMATS = {(4, 1): 8, (4, 8): 2, (5, 1): 12, (5, 8): 6}
ALL_LINEAR = [native.ROW_MAJOR] * 20
FIELD_SIZES = {FLOAT32: 4, INT32: 4, CHAR: 1, INT64: 8}


class HostError(RuntimeError):
    pass


class Desc(ctypes.Structure):
    _fields_ = (
        ("rank", ctypes.c_int32),
        ("sizes", ctypes.c_int64 * 8),
        ("type", ctypes.c_int32),
        ("format", ctypes.c_int32),
        ("scale", ctypes.c_float),
    )


class Field(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


class Fields(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int32), ("fields", ctypes.POINTER(Field)))

    def read(self):
        return [
            (
                field.name.decode(),
                field.type,
                ctypes.string_at(field.data, field.length * FIELD_SIZES[field.type])
                if field.data
                else b"",
            )
            for field in self.fields[: self.count]
        ]


class Report(ctypes.Structure):
    _fields_ = (
        ("layer", ctypes.c_void_p),
        ("workspace", ctypes.c_size_t),
        *(
            (name, ctypes.c_int32)
            for name in ("outputs", "combinations", "tactics", "first_tactic", "combination_limit")
        ),
        ("output_formats", ctypes.c_int32 * 4),
        ("identity", ctypes.c_char * 256),
        ("cache_id", ctypes.c_char * 1024),
        ("metadata", ctypes.c_char * 1024),
    )


@functools.cache
def host():
    library = ctypes.CDLL(str(Path(native.library_path()).with_name("libtensorrt_test_host.so")))
    for name in (
        "creator_name",
        "creator_version",
        "build",
        "describe_outputs",
        "attach",
        "enqueue",
    ):
        getattr(library, f"host_{name}").restype = ctypes.c_char_p
    library.host_field_names.restype = ctypes.POINTER(Fields)
    return library


@functools.cache
def creators(device):
    """By name and version: the library's own for CUDA, else the same adapter on the CPU kernels."""
    get = native.library().getCreators if device == "cuda" else host().host_cpu_creators
    return list_creators(get)


def list_creators(get):
    count = ctypes.c_int32()
    get.restype = ctypes.POINTER(ctypes.c_void_p)
    first = get(ctypes.byref(count))
    return {
        (
            host().host_creator_name(creator).decode(),
            int(host().host_creator_version(creator)),
        ): creator
        for creator in map(ctypes.c_void_p, first[: count.value])
    }


def check(failure):
    if failure:
        raise HostError(failure.decode(errors="replace"))


def parser_fields(creator, attributes):
    """As the ONNX parser delivers them: advertised names only, 32-bit integers, terminated text."""
    fields = []
    for name, _, _ in host().host_field_names(creator).contents.read():
        value = attributes.get(name, ())
        if isinstance(value, str):
            fields.append((name, CHAR, value.encode() + b"\0"))
        elif np.size(value) and np.array(value).dtype.kind == "f":
            fields.append((name, FLOAT32, np.float32(value).tobytes()))
        elif np.size(value):
            fields.append((name, INT32, np.array(value, np.int32).tobytes()))
    return fields


def with_fields(fields, call):
    """Field data is temporary, so it is wiped as soon as the call returns."""
    buffers = [ctypes.create_string_buffer(data, len(data)) for _, _, data in fields]
    listed = (Field * len(fields))(
        *(
            (name.encode(), ctypes.addressof(buffer), kind, len(data) // FIELD_SIZES.get(kind, 1))
            for (name, kind, data), buffer in zip(fields, buffers, strict=True)
        )
    )
    failure = call(ctypes.byref(Fields(len(fields), listed)))
    for buffer in buffers:
        ctypes.memset(buffer, 0xFF, len(buffer))
    check(failure)


def format_of(layout, rank):
    return CHANNELS_LAST_FORMATS[rank, layout.channel_multiple] if layout.channels_last else LINEAR


def descs(types, layouts=None):
    return (Desc * len(types))(
        *(
            (len(shape), tuple(shape), DATA_TYPES[dtype], format_of(layout, len(shape)), 1.0)
            for (dtype, shape), layout in zip(types, layouts or ALL_LINEAR, strict=False)
        )
    )


class Layer:
    """A plugin after its build phase, from attributes or fields, for a range of inputs.

    `layouts` are those of the inputs, then of the outputs. The host finds the formats that the
    outputs must have. Where the inputs leave that open, it takes the one that `layouts` asks for.
    """

    def __init__(self, creator, attributes, least, most, layouts=ALL_LINEAR):
        self.layouts = layouts
        self.creator, self.report, self.state = creator, Report(), []
        if len(layouts) > len(least):
            self.report.output_formats[0] = format_of(layouts[len(least)], 4)
        store = ctypes.CFUNCTYPE(None, ctypes.POINTER(Fields))(
            lambda fields: self.state.extend(fields.contents.read())
        )
        arguments = (
            descs(least, layouts),
            descs(most, layouts),
            len(least),
            store,
            ctypes.byref(self.report),
        )
        fields = parser_fields(creator, attributes) if isinstance(attributes, dict) else attributes
        with_fields(
            fields,
            lambda fields: host().host_build(creator, fields, *arguments),
        )

    def __del__(self):
        host().host_destroy_layer(ctypes.c_void_p(self.report.layer))

    def outputs(self, inputs):
        """By the symbolic shapes that the plugin gave."""
        outputs, names = (
            (Desc * self.report.outputs)(),
            {code: name for name, code in DATA_TYPES.items()},
        )
        check(
            host().host_describe_outputs(ctypes.c_void_p(self.report.layer), descs(inputs), outputs)
        )
        return [
            native.TensorType(names[desc.type], tuple(desc.sizes[: desc.rank])) for desc in outputs
        ]


class Context:
    """A plugin made again from its serialized state alone, and attached."""

    def __init__(self, creator, state, tactic=0):
        self.handle = ctypes.c_void_p()
        with_fields(
            state,
            lambda fields: host().host_attach(creator, fields, tactic, ctypes.byref(self.handle)),
        )

    def __del__(self):
        host().host_destroy_context(self.handle)

    def enqueue(
        self, inputs, outputs, addresses, workspace=0, stream=0, announce=True, layouts=None
    ):
        buffers = (ctypes.c_void_p * len(addresses))(*addresses)
        pointers = ctypes.c_void_p(workspace), ctypes.c_void_p(stream)
        check(
            host().host_enqueue(
                self.handle,
                descs([*inputs, *outputs], layouts),
                len(inputs),
                len(outputs),
                buffers,
                *pointers,
                announce,
            )
        )
