"""A node of ours with its inputs and its result, and the nodes that are written for it."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import Builder, Value
from trt_plugins.onnx.recognition import layouts, polynomials
from trt_plugins.onnx.recognition.layouts import Axes, Layout, Writer, size_of
from trt_plugins.onnx.recognition.norms import Norm
from trt_plugins.onnx.recognition.polynomials import Expr, Index, Number, Polynomial
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, Keep
from trt_plugins.onnx.recognition.sizes import Sizes
from trt_plugins.onnx.recognition.terms import Activation

_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_INDEPENDENT = "the file does not say that '{}' and '{}' have matching {}: give those axes one name"


@dataclass
class Port:
    """A tensor of the model, and the four axes that our node wants of it or has for it."""

    layout: Layout
    axes: Axes
    flipped: list[Index] = field(default_factory=list)
    #: A norm that comes first, and the digits that it runs over.
    norm: tuple[Norm, list[Index]] | None = None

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

    @property
    def sources(self) -> list[ir.Value]:
        return [port.layout.value for port in self.inputs]


def check_assumptions(plan: Plan, sizes: Sizes) -> None:
    """Raises Keep unless our node itself refuses inputs on which an assumption of the proof fails."""
    values = plan.sources
    # Axes whose only dynamic digit is the same one. Our node compares their sizes.
    twins = []
    for first, digits in enumerate(plan.inputs[0].own_axes(sizes)):
        for second, others in enumerate(plan.inputs[1].own_axes(sizes)):
            free = [
                [x for x in axis if isinstance(x.size, Polynomial)] for axis in (digits, others)
            ]
            if len(free[0]) == 1 and free[0] == free[1]:
                rest = [size_of([x for x in axis if x not in free[0]]) for axis in (digits, others)]
                twins.append((first, second, rest, free[0][0] in plan.inputs[0].axes[0]))
    for before, difference in sizes.assumptions:
        shapes = [before.shape(value) for value in values]
        compared = [
            is_batch
            for first, second, rest, is_batch in twins
            if _proportional(shapes[0][first] * rest[1] - shapes[1][second] * rest[0], difference)
        ]
        symbols = [frozenset().union(*map(polynomials.symbols_of, shape)) for shape in shapes]
        names = [value.name for value in values]
        if not compared:
            raise Keep(
                OWN_SIZE if symbols[0] == symbols[1] else _INDEPENDENT.format(*names, "sizes")
            )
        # One sample may be meant to meet each of a batch, which our node does not do.
        if any(compared) and all(x.is_input for x in polynomials.symbols_of(difference)):
            raise Keep(_INDEPENDENT.format(*names, "batches"))


def _proportional(a: Expr, b: Expr) -> bool:
    ratios = polynomials.exact_ratio(a, b), polynomials.exact_ratio(b, a)
    return a != 0 and any(isinstance(ratio, int) for ratio in ratios)


def write(plan: Plan, sizes: Sizes, builder: Builder, name: str) -> None:
    """Adds the nodes to the builder. The last gives what the plan's result holds."""
    writer, values = Writer(builder), [*plan.sources, plan.output.layout.value]
    if odd := [value for value in values if value.dtype not in _TYPES]:
        raise Keep(f"its type is {odd[0].dtype}, expected float32, float16 or bfloat16")
    *sources, result = map(builder.value, values)
    dtype = result.type if all(x.type == result.type for x in sources) else ir.DataType.FLOAT
    known, inputs = [(source, sizes.shape(source.raw)) for source in sources], []
    for at, port in enumerate(plan.inputs):
        # Each is reshaped by its own sizes, so that our node sees it if they do not match.
        writer.known = [known[at], known[1 - at]]
        arranged = _prepare(port, sources[at], sizes, writer)
        inputs.append(layouts.described(arranged.cast(dtype), port.axes).raw)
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
