"""A node of ours with its inputs and its result, and the nodes that are written for it."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import Builder, Value
from trt_plugins.onnx.recognition import layouts
from trt_plugins.onnx.recognition.layouts import Axes, Layout, Writer, size_of
from trt_plugins.onnx.recognition.norms import Norm
from trt_plugins.onnx.recognition.polynomials import Index, Number
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, Keep
from trt_plugins.onnx.recognition.sizes import Sizes
from trt_plugins.onnx.recognition.terms import Activation


@dataclass
class Port:
    """A tensor of the model, and the four axes that our node wants of it or has for it."""

    layout: Layout
    axes: Axes
    flipped: list[Index] = field(default_factory=list)
    #: A norm that comes first, and the digits that it runs over.
    norm: tuple[Norm, list[Index]] | None = None
    #: Axes that may be too long, each with the other input's axis whose size it is cut to.
    cropped: dict[int, int] = field(default_factory=dict)
    #: Whether it may hold one sample for the other input's whole batch.
    is_stretched: bool = False

    def own_axes(self, sizes: Sizes) -> Axes:
        axes = layouts.group(self.layout.digits, sizes.shape(self.layout.value))
        if axes is None:
            raise Keep(OWN_SIZE)
        return axes


@dataclass
class Plan:
    op: str
    attributes: dict[str, Any]
    inputs: list[Port]
    output: Port
    #: What our node's result is multiplied by, before the activation.
    factor: Number
    activation: Activation | None
    #: For the report.
    description: str
    #: A height and a width at which every shift or tap lands inside the map somewhere.
    telling_size: list[int]
    #: Whether the original could broadcast sizes that our node needs equal.
    refuses_broadcasts: bool = False

    @property
    def sources(self) -> list[ir.Value]:
        return [port.layout.value for port in self.inputs]


def write(plan: Plan, sizes: Sizes, builder: Builder, name: str) -> None:
    """Adds the nodes to the builder. The last gives what the plan's result holds."""
    writer, values = Writer(builder), [*plan.sources, plan.output.layout.value]
    if odd := [value for value in values if value.dtype not in graphs.FEATURE_TYPES]:
        raise Keep(f"its type is {odd[0].dtype}, expected float32, float16 or bfloat16")
    *sources, result = map(builder.value, values)
    dtype = result.type if all(x.type == result.type for x in sources) else ir.DataType.FLOAT
    sources = [_cropped(plan.inputs[at], sources[at], sources[1 - at]) for at in (0, 1)]
    known, inputs = [(x, sizes.shape(y)) for x, y in zip(sources, plan.sources, strict=True)], []
    for at, port in enumerate(plan.inputs):
        # Each is reshaped by its own sizes, so that our node sees it if they do not match.
        writer.known = [known[at], known[1 - at]]
        arranged = _prepare(port, sources[at], sizes, writer).cast(dtype)
        if port.is_stretched:
            writer.known.reverse()
            arranged = arranged.apply("Expand", [writer.size(size_of(port.axes[0])), 1, 1, 1])
        inputs.append(layouts.described(arranged, port.axes).raw)
    try:
        node = graphs.plugin_node(plan.op, inputs, name=name, **plan.attributes)
    except PluginError as error:
        raise Keep(f"it is past our node's limits: {error}") from None
    builder.nodes.append(node)
    y = layouts.described(Value(builder, node.outputs[0], dtype), plan.output.axes)
    writer.known = [(y, list(map(size_of, plan.output.axes))), *known]
    y = y if plan.factor == 1 else y * float(plan.factor)
    if plan.activation:
        y = y.apply(plan.activation.op, **dict(plan.activation.attributes))
        y = y if plan.activation.factor == 1 else y * float(plan.activation.factor)
    writer.arrange(y.cast(result.type), plan.output.axes, plan.output.own_axes(sizes))


def _cropped(port: Port, value: Value, other: Value) -> Value:
    if not port.cropped:
        return value
    ends = other.apply("Shape").apply("Gather", list(port.cropped.values()))
    return value.apply("Slice", [0] * len(port.cropped), ends, list(port.cropped))


def _prepare(port: Port, value: Value, sizes: Sizes, writer: Writer) -> Value:
    have = port.own_axes(sizes)
    if port.flipped and writer.builder.opset < 10:
        raise Keep("its taps are reversed, which needs opset 10")
    if port.norm:
        norm, along = port.norm
        batch, channels, *spatial = port.axes
        groups = [digit for digit in channels if digit not in along]
        apart = [batch, *([groups] if groups else []), channels[len(groups) :], *spatial]
        arranged = writer.arrange(value, have, apart).cast(norm.dtype)
        value, have = norm.write(writer.builder, arranged, len(apart) - 3), apart
    return writer.arrange(value, have, port.axes, port.flipped)
