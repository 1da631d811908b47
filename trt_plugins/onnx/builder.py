"""Writes standard ONNX nodes with ordinary arithmetic.

A size is a Python int where the file fixes it, and otherwise a one-element int64 tensor.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Union

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from trt_plugins.onnx import graphs

Size = Union[int, "Value"]
END = 2**62
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# ONNX Runtime's CUDA provider cannot capture a longer Concat in a CUDA graph.
_MOST_CONCATENATED = 32


def _binary(op_type: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.graph.op(
        op_type, *((other, self) if swapped else (self, other)), scalars=self.type
    )


class Value:
    """An `onnx_ir` value, `raw`, whose operators and methods add nodes to a Builder."""

    def __init__(self, graph: "Builder", raw: ir.Value, element_type: DataType) -> None:
        self.graph, self.raw, self.type = graph, raw, element_type

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    # ONNX truncates integers, so // is for values that are not negative.
    __truediv__ = __floordiv__ = _binary("Div")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__ = _binary("And")
    __matmul__ = _binary("MatMul")

    @functools.cached_property
    def shape(self) -> list[Size]:
        """Only of values that were in the model already, with a known rank."""
        known = graphs.sizes_of(self.raw)
        return [
            self.graph.op("Shape", self, start=at, end=at + 1) if size is None else size
            for at, size in enumerate(known)
        ]

    def apply(self, op_type: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(op_type, self, *others, **attributes)

    def cast(self, element_type: DataType) -> "Value":
        return self if element_type == self.type else self.apply("Cast", to=element_type)

    def leaky_relu(self, slope: float) -> "Value":
        return self if slope == 1 else self.apply("LeakyRelu", alpha=slope)

    def reshape(self, *sizes: Size) -> "Value":
        return self.apply("Reshape", sizes, allowzero=1)

    def permute(self, *axes: int) -> "Value":
        return self.apply("Transpose", perm=axes)

    def slice(
        self,
        axes: Sequence[int],
        starts: Sequence[Size],
        ends: Sequence[Size],
        steps: Sequence[int] | None = None,
    ) -> "Value":
        return self.apply("Slice", starts, ends, axes, steps or [1] * len(axes))

    def pad(self, begins: Sequence[Size], ends: Sequence[Size]) -> "Value":
        """With zeros, on the axes after the first two. A negative amount crops."""
        amounts, axes = [*begins, *ends], range(2, 2 + len(begins))
        grown = [larger(amount, 0) for amount in amounts]
        result = (
            self
            if all(amount == 0 for amount in grown)
            else self.apply("Pad", [0, 0, *grown[: len(begins)], 0, 0, *grown[len(begins) :]])
        )
        if all(isinstance(amount, int) and amount >= 0 for amount in amounts):
            return result
        # A slice's end of 0 would mean nothing rather than everything.
        stops = [smaller(end, 0) + END * smaller(larger(end + 1, 0), 1) for end in ends]
        return result.slice(list(axes), [larger(0 - begin, 0) for begin in begins], stops)


def _extreme(op_type: str, fold: Callable[[int, int], int], a: Size, b: Size) -> Size:
    if isinstance(a, Value):
        return a.apply(op_type, b)
    return b.apply(op_type, a) if isinstance(b, Value) else fold(a, b)


larger, smaller = functools.partial(_extreme, "Max", max), functools.partial(_extreme, "Min", min)


def product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


class Builder:
    """Collects new nodes, which `graphs.replace` then puts into a graph."""

    _RESULT_TYPES = dict.fromkeys(_COMPARISONS, DataType.BOOL) | dict.fromkeys(
        ("Shape", "ArgMax"), DataType.INT64
    )

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        # Work that several replaced nodes of one graph have in common.
        self.shared: dict[Any, Value] = {}

    def take_nodes(self) -> list[ir.Node]:
        """The nodes made since the last call."""
        nodes, self.nodes = self.nodes, []
        return nodes

    def value(self, raw: ir.Value) -> Value:
        return Value(self, raw, raw.dtype or DataType.UNDEFINED)

    def constant(self, data: Any, element_type: DataType = DataType.INT64) -> Value:
        array = np.asarray(data).astype(element_type.numpy())
        return self.op("Constant", value=ir.tensor(array, element_type), result=element_type)

    def _operand(self, operand: Any, scalars: DataType) -> Value:
        """A number takes the type `scalars`. A sequence is a list of sizes."""
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, Sequence):
            return self.constant(operand, scalars)
        if any(isinstance(size, Value) for size in operand):
            return self.op(
                "Concat", *(size if isinstance(size, Value) else [size] for size in operand), axis=0
            )
        return self.constant(list(operand))

    def op(
        self,
        op_type: str,
        *operands: Any,
        scalars: DataType | None = None,
        result: DataType | None = None,
        outputs: int = 1,
        **attributes: Any,
    ) -> Any:
        """Adds a standard node, and gives its Value, or a list of them if it has several.

        Args:
            op_type: The operator.
            operands: Values, numbers, or lists of sizes.
            scalars: The type for operands that are numbers. By default, that of the first Value.
            result: The type of the first output, where the operands do not show it.
            outputs: How many outputs the node has. Those after the first count as int64.
            attributes: The node's attributes.
        """
        scalars = scalars or next(
            (x.type for x in operands[op_type == "Where" :] if isinstance(x, Value)),
            DataType.INT64,
        )
        inputs = [self._operand(operand, scalars).raw for operand in operands]
        node = ir.node(op_type, inputs, attributes, num_outputs=outputs)
        self.nodes.append(node)
        result = result or attributes.get("to") or self._RESULT_TYPES.get(op_type, scalars)
        values = [
            Value(self, raw, DataType.INT64 if at else result)
            for at, raw in enumerate(node.outputs)
        ]
        return values[0] if outputs == 1 else values

    def concatenated(self, parts: Sequence[Value], axis: int) -> Value:
        if len(parts) > _MOST_CONCATENATED:
            starts = range(0, len(parts), _MOST_CONCATENATED)
            runs = [parts[start : start + _MOST_CONCATENATED] for start in starts]
            return self.concatenated([self.concatenated(run, axis) for run in runs], axis)
        return self.op("Concat", *parts, axis=axis)

    def range(self, count: Size) -> Value:
        return (
            self.constant(range(count))
            if isinstance(count, int)
            else self.op("Range", 0, count.apply("Squeeze"), 1)
        )

    def filled(self, sizes: Sequence[Size] | Value, element_type: DataType) -> Value:
        """Zeros. ConstantOfShape has no bfloat16 before opset 20."""
        return self.op("Expand", self.constant(0, element_type), sizes)

    def argument(self, element_type: DataType, rank: int) -> Value:
        """An input of the subgraph that this Builder's nodes will form."""
        raw = ir.Value(type=ir.TensorType(element_type), shape=ir.Shape([None] * rank))
        return Value(self, raw, element_type)

    def subgraph(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> ir.Graph:
        """This Builder's nodes as a Loop's body. They may use any value of the enclosing graph."""
        for value in outputs:
            value.raw.dtype = value.type
        return ir.Graph(
            [value.raw for value in inputs],
            [value.raw for value in outputs],
            nodes=self.take_nodes(),
            name="body",
        )
