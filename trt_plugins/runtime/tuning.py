"""What `load_onnx` does to a model before ONNX Runtime's CUDA provider sees it, and what it cannot."""

from collections.abc import Mapping

import onnx_ir as ir

from trt_plugins.onnx import graphs, inference, storage
from trt_plugins.onnx.builder import Builder, Value

_RANDOM = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)
_HALF_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def _has_bias(node: ir.Node) -> bool:
    return graphs.is_standard(node, "ConvTranspose") and len(graphs.inputs_of(node)) > 2


def _add_bias_afterwards(node: ir.Node, builder: Builder) -> Value | None:
    """With `fuse_conv_bias`, the provider fails on a ConvTranspose that has a bias."""
    x, weight, bias = map(builder.value, graphs.inputs_of(node))
    if weight.raw.shape is None:
        return None
    sums = builder.op("ConvTranspose", x, weight, **graphs.attributes_of(node))
    return sums + bias.apply("Reshape", [-1, *[1] * (len(weight.raw.shape) - 2)])


def _sample_in_float32(node: ir.Node, builder: Builder) -> Value:
    """The provider would move a half-precision GridSample to the CPU."""
    x, grid = map(builder.value, graphs.inputs_of(node))
    widened = (value.cast(ir.DataType.FLOAT) for value in (x, grid))
    return builder.op("GridSample", *widened, **graphs.attributes_of(node)).cast(x.type)


def avoid_provider_gaps(model: ir.Model) -> None:
    """Rewrites the two standard nodes that would cost the model a setting, in place."""
    inference.infer_types(model)
    for node in list(model.graph.all_nodes()):
        builder, result = Builder(graphs.opset(model)), None
        if _has_bias(node):
            result = _add_bias_afterwards(node, builder)
        elif (
            graphs.is_standard(node, "GridSample")
            and graphs.inputs_of(node)[0].dtype in _HALF_TYPES
        ):
            result = _sample_in_float32(node, builder)
        if result is not None:
            graphs.replace([node], builder.take_nodes(), {node.outputs[0]: result.raw})
    graphs.tidy(model)


def can_fuse_biases(model: ir.Model) -> bool:
    return not any(map(_has_bias, graphs.every_node(model)))


def has_convolutions(model: ir.Model) -> bool:
    nodes = graphs.every_node(model)
    return any(graphs.is_standard(node, "Conv", "ConvTranspose") for node in nodes)


def why_no_graphs(model: ir.Model) -> str | None:
    """What can be seen from the file. ONNX Runtime finds the rest, such as nodes on the CPU."""
    for node in graphs.every_node(model):
        may_drop = graphs.is_standard(node, "Dropout") and len(node.inputs) > 2
        if may_drop or graphs.is_standard(node, *_RANDOM):
            return f"{graphs.label(node)} would draw the same numbers on every call"
        if graphs.is_standard(node, *_SIZED_BY_DATA):
            return f"the shape that {graphs.label(node)} gives depends on the data"
    return None


def with_fixed_shapes(serialized: bytes, shapes: Mapping[str, tuple[int, ...]]) -> bytes:
    """The model for these input shapes alone, so that its arithmetic on sizes can be folded."""
    model = storage.from_bytes(serialized)
    for value in graphs.graph_inputs(model):
        value.shape = ir.Shape(shapes[graphs.name_of(value)])
    for value in (value for node in model.graph for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(graphs.sizes_of(value))
    inference.infer_types(model)
    return storage.to_bytes(model)
