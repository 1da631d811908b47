"""What `load_onnx` does to a model's standard nodes for ONNX Runtime's CUDA provider."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trt_plugins.onnx import graphs, inference, storage
from trt_plugins.onnx.builder import Builder, Value

_SIZED_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# Where cuDNN's kernels with a fused bias lose, as measured on Hopper. A sum is one output's products.
_CHANNEL_RUN, _SHORTEST_UNALIGNED_SUM = 8, 64
_MOST_PIXELS, _SHORTEST_SUM_ON_FEW_PIXELS = 2048, 1800


def has_convolutions(model: ir.Model) -> bool:
    nodes = graphs.every_node(model)
    return any(graphs.is_standard(node, "Conv", "ConvTranspose") for node in nodes)


def why_no_graphs(model: ir.Model) -> str | None:
    """What can be seen from the file. ONNX Runtime finds the rest, such as nodes on the CPU."""
    for node in graphs.every_node(model):
        may_drop = graphs.is_standard(node, "Dropout") and len(node.inputs) > 2
        if may_drop or graphs.is_standard(node, *graphs.RANDOM):
            return f"{graphs.label(node)} would draw the same numbers on every call"
        if graphs.is_standard(node, *_SIZED_BY_DATA):
            return f"the shape that {graphs.label(node)} gives depends on the data"
    return None


def _put_in_place_of(node: ir.Node, result: Value) -> None:
    graphs.replace([node], result.graph.take_nodes(), {node.outputs[0]: result.raw})


def sample_in_float32(model: ir.Model) -> None:
    """Puts each half-precision GridSample between Casts. The provider would leave it to the CPU."""
    inference.infer_types(model)
    for node in [x for x in model.graph.all_nodes() if graphs.is_standard(x, "GridSample")]:
        builder = Builder(graphs.opset(model))
        x, grid = map(builder.value, graphs.inputs_of(node))
        if x.type in graphs.HALF_TYPES:
            widened = (value.cast(ir.DataType.FLOAT) for value in (x, grid))
            samples = builder.op("GridSample", *widened, **graphs.attributes_of(node))
            _put_in_place_of(node, samples.cast(x.type))
    graphs.tidy(model)


def _fails_with_fused_bias(node: ir.Node) -> bool:
    return graphs.is_standard(node, "ConvTranspose") and len(graphs.inputs_of(node)) > 2


def _is_slow_with_fused_bias(node: ir.Node) -> bool:
    """The fused kernels neither pad odd channel counts, nor share a long sum between blocks."""
    operands = graphs.inputs_of(node)
    if not graphs.is_standard(node, "Conv"):
        return False
    weight, output = (
        [size or 0 for size in graphs.sizes_of(x)] for x in (operands[1], node.outputs[0])
    )
    is_dense = graphs.attributes_of(node).get("group", 1) == 1
    if not is_dense or operands[1].dtype not in graphs.HALF_TYPES or len(weight) < 3:
        return False
    channels, terms = weight[1], math.prod(weight[1:])
    pixels = math.prod(output[:1] + output[2:]) if output else 0
    if channels % _CHANNEL_RUN and terms > channels and terms >= _SHORTEST_UNALIGNED_SUM:
        return True
    return 0 < pixels <= _MOST_PIXELS and terms >= _SHORTEST_SUM_ON_FEW_PIXELS


def _add_bias_afterwards(node: ir.Node, model: ir.Model) -> ir.Value:
    """Gives the result of the layer that is left without its bias."""
    builder = Builder(graphs.opset(model))
    x, weight, bias = map(builder.value, graphs.inputs_of(node))
    sums = builder.op(node.op_type, x, weight, **graphs.attributes_of(node))
    ones = [1] * (len(graphs.sizes_of(weight.raw)) - 2)
    _put_in_place_of(node, sums + bias.apply("Reshape", [-1, *ones]))
    return sums.raw


def _keep_bias_apart(value: ir.Value) -> None:
    """ONNX Runtime folds the Mul and Add that follow a Conv into it, as a frozen norm's. It leaves an
    Add whose constant comes first.
    """
    while (user := graphs.only_user(value)) and graphs.is_standard(user, "Mul", "Add"):
        first, second = user.inputs
        if user.op_type == "Add" and first is value:
            user.replace_input_with(0, second)
            user.replace_input_with(1, first)
        value = user.outputs[0]


@dataclass
class Specialised:
    """A model for one set of input shapes, and how to load it."""

    serialized: bytes
    #: Whether it runs with the provider's `fuse_conv_bias`.
    fuses_biases: bool


def specialise(serialized: bytes, shapes: Mapping[str, tuple[int, ...]]) -> Specialised:
    """Fixes the shapes, so that arithmetic on sizes folds away, and chooses the biases to fuse."""
    model = storage.from_bytes(serialized)
    for value in graphs.graph_inputs(model):
        value.shape = ir.Shape(shapes[graphs.name_of(value)])
    for value in (value for node in model.graph for value in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(graphs.sizes_of(value))
    inference.infer_types(model)
    for node in list(model.graph):
        is_unsuited = _is_slow_with_fused_bias(node) or _fails_with_fused_bias(node)
        if is_unsuited and graphs.inputs_of(node)[1].shape is not None:
            has_bias = len(graphs.inputs_of(node)) > 2
            _keep_bias_apart(_add_bias_afterwards(node, model) if has_bias else node.outputs[0])
    graphs.tidy(model)
    return Specialised(
        storage.to_bytes(model),
        fuses_biases=not any(map(_fails_with_fused_bias, graphs.every_node(model))),
    )
