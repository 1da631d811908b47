"""Writes standard ONNX nodes with ordinary arithmetic.

A size is a Python int where the file fixes it, and otherwise a one-element int64 tensor.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Union

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from trt_plugins.onnx import graphs

Size = Union[int, "Value"]
END = 2**62


def _binary(op_type: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.graph.op(
        op_type, *((other, self) if swapped else (self, other)), scalars=self.type
    )


class Value:
    def __init__(self, graph: "Builder", name: str, element_type: int) -> None:
        self.graph, self.name, self.type = graph, name, element_type

    __add__, __radd__ = _binary("Add"), _binary("Add", True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", True)
    # ONNX truncates integers, so // is for values that are not negative.
    __truediv__ = __floordiv__ = _binary("Div")
    __lt__, __ge__, __and__ = _binary("Less"), _binary("GreaterOrEqual"), _binary("And")
    __matmul__ = _binary("MatMul")

    @functools.cached_property
    def shape(self) -> list[Size]:
        """Only of the inputs of the node being replaced."""
        known = self.graph.facts.shapes[self.name]
        return [
            self.graph.op("Shape", self, start=at, end=at + 1) if size is None else size
            for at, size in enumerate(known)
        ]

    def apply(self, op_type: str, *others: Any, **attributes: Any) -> "Value":
        return self.graph.op(op_type, self, *others, **attributes)

    def cast(self, element_type: int) -> "Value":
        return self if element_type == self.type else self.apply("Cast", to=element_type)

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
    """Collects the nodes that replace others in one graph."""

    _RESULT_TYPES = dict.fromkeys(("Less", "GreaterOrEqual"), TensorProto.BOOL) | dict.fromkeys(
        ("Shape", "ArgMax"), TensorProto.INT64
    )

    def __init__(self, facts: graphs.Facts) -> None:
        self.facts = facts
        self.nodes: list[NodeProto] = []
        # Work that several replaced nodes of this graph have in common.
        self.shared: dict[Any, Value] = {}

    def fresh_name(self) -> str:
        names = (f"trt_plugins_{number}" for number in itertools.count(len(self.facts.producers)))
        name = next(
            name
            for name in names
            if name not in self.facts.producers and name not in self.facts.types
        )
        self.facts.producers[name] = NodeProto()
        return name

    def value(self, name: str) -> Value:
        return Value(self, name, self.facts.types.get(name, 0))

    def constant(self, data: Any, element_type: int = TensorProto.INT64) -> Value:
        array = np.asarray(data).astype(helper.tensor_dtype_to_np_dtype(element_type))
        return self.op("Constant", value=onnx.numpy_helper.from_array(array), result=element_type)

    def _operand(self, operand: Any, scalars: int) -> Value:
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
        scalars: int = 0,
        result: int = 0,
        outputs: int = 1,
        **attributes: Any,
    ) -> Any:
        scalars = scalars or next(
            (x.type for x in operands[op_type == "Where" :] if isinstance(x, Value)),
            TensorProto.INT64,
        )
        inputs = [self._operand(operand, scalars).name for operand in operands]
        names = [self.fresh_name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, names[0], **attributes))
        result = result or attributes.get("to") or self._RESULT_TYPES.get(op_type, scalars)
        values = [
            Value(self, name, TensorProto.INT64 if at else result) for at, name in enumerate(names)
        ]
        return values[0] if outputs == 1 else values

    def range(self, count: Size) -> Value:
        return (
            self.constant(range(count))
            if isinstance(count, int)
            else self.op("Range", 0, count.apply("Squeeze"), 1)
        )

    def filled(self, sizes: Sequence[Size] | Value, element_type: int) -> Value:
        """Zeros. ConstantOfShape has no bfloat16 before opset 20."""
        return self.op("Expand", self.constant(0, element_type), sizes)
