"""A node of ours with its inputs and its result, and how that takes a region's place."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from trt_plugins.errors import PluginError
from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import Builder, Value
from trt_plugins.onnx.recognition import layouts, polynomials, shape_rules
from trt_plugins.onnx.recognition.layouts import Axes, Layout, Writer, size_of
from trt_plugins.onnx.recognition.norms import Norm
from trt_plugins.onnx.recognition.operators import MEASURING, maker_of, op_of
from trt_plugins.onnx.recognition.polynomials import Expr, Index, Number, Polynomial
from trt_plugins.onnx.recognition.refusals import OWN_SIZE, Keep
from trt_plugins.onnx.recognition.regions import Region
from trt_plugins.onnx.recognition.search import Search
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


def check_assumptions(plan: Plan, sizes: Sizes) -> None:
    """Raises Keep unless our node itself refuses inputs on which an assumption of the proof fails."""
    values = [port.layout.value for port in plan.inputs]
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


def write(plan: Plan, sizes: Sizes, name: str) -> tuple[list[ir.Node], ir.Value]:
    """The new nodes, in no graph yet, and the value that stands for the plan's result."""
    writer = Writer(builder := Builder(graphs.opset(sizes.model)))
    values = [port.layout.value for port in (*plan.inputs, plan.output)]
    if odd := [value for value in values if value.dtype not in _TYPES]:
        raise Keep(f"its type is {odd[0].dtype}, expected float32, float16 or bfloat16")
    *sources, result = map(builder.value, values)
    dtype = result.type if all(x.type == result.type for x in sources) else ir.DataType.FLOAT
    known = [(source, sizes.shape(source.raw)) for source in sources]
    try:
        inputs = []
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
        y = writer.arrange(y.cast(result.type), plan.output.axes, plan.output.own_axes(sizes))
    except Keep:
        discard(builder.nodes)
        raise
    return builder.take_nodes(), y.raw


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


def discard(nodes: Iterable[ir.Node]) -> None:
    """Ends the uses that nodes in no graph have of the model's values."""
    for node in nodes:
        node.resize_inputs(0)


def _needed_only_by(last: ir.Node) -> set[ir.Node]:
    dying, waiting = {last}, graphs.inputs_of(last)
    while waiting:
        node = waiting.pop().producer()
        if node is None or node in dying:
            continue
        if all(not x.is_graph_output() and set(x.consumers()) <= dying for x in node.outputs):
            dying.add(node)
            waiting += graphs.inputs_of(node)
    return dying


def rewritten_shapes(
    plan: Plan, region: Region, sizes: Sizes
) -> list[tuple[ir.Value, list[ir.Node], ir.Value]]:
    """Other nodes may read a shape inside the region, which would keep all of it running.

    Gives each such shape with nodes that read it off the plan's inputs, and their result.
    """
    result = plan.output.layout.value
    dying, waiting, found = _needed_only_by(maker_of(result)), list(region.products), []
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if op_of(node) not in MEASURING:
            users = {user for x in node.outputs if x is not result for user in x.consumers()}
            waiting += users - seen
            seen |= users
        elif node not in dying:
            found.append(node)
    written = []
    try:
        for node in found:
            writer = Writer(builder := Builder(graphs.opset(sizes.model)))
            written.append((node.outputs[0], builder.nodes, builder))
            sources = [port.layout.value for port in plan.inputs]
            writer.known = [(builder.value(value), sizes.shape(value)) for value in sources]
            if node.op_type != "Shape":
                raise shape_rules.not_understood(node)
            builder.op("Identity", [writer.size(x) for x in shape_rules.measured(sizes, node)])
    except Keep:
        discard(node for _, nodes, _ in written for node in nodes)
        raise
    return [(old, nodes, nodes[-1].outputs[0]) for old, nodes, _ in written]


def carry_out(plan: Plan, region: Region, sizes: Sizes, search: Search) -> None:
    """Replaces the region, or raises Keep and changes nothing."""
    result, last = plan.output.layout.value, maker_of(region.result)
    shapes = rewritten_shapes(plan, region, sizes)
    try:
        nodes, new = write(plan, sizes, last.name or "")
    except Keep:
        discard(node for _, written, _ in shapes for node in written)
        raise
    line = f"the products up to {graphs.label(last)} by {plan.op}, {plan.description}"
    if sizes.assumptions:
        line += ". Its inputs' sizes must match: it does not broadcast them"
    search.replace(result, nodes, new, line)
    for old, written, shape in shapes:
        search.replace(old, written, shape)
