"""Dividing each pixel's features by their norm, which may as well come before a shift as after."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.builder import Builder, Value
from trt_plugins.onnx.recognition.operators import FixedValues, attribute, maker_of, op_of
from trt_plugins.onnx.recognition.polynomials import Polynomial
from trt_plugins.onnx.recognition.shape_rules import not_understood, reduced_axes
from trt_plugins.onnx.recognition.sizes import Sizes

_REDUCTIONS = ("ReduceL2", "ReduceL1", "ReduceSum", "ReduceMean", "ReduceSumSquare")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Max": np.maximum,
    "Sqrt": np.sqrt,
    "Abs": np.abs,
    "Reciprocal": np.reciprocal,
    "Clip": lambda x, low=None, high=None, min=None, max=None: np.clip(
        x, next((v for v in (low, min) if v is not None), -np.inf), high or max or np.inf
    ),
}
_LONGEST_CHAIN = 10
#: Stands for the previous step's result, among a step's operands.
_PREVIOUS = "previous"


def chain_of(node: ir.Node, fixed: FixedValues) -> list[ir.Node] | None:
    """The nodes from `x` to `x / norm(x)`, if the node is the last of such a chain."""
    if op_of(node) == "LpNormalization":
        return [node]
    if op_of(node) not in ("Div", "Mul") or len(fixed.data_inputs(node)) != 2:
        return None
    x, value = graphs.inputs_of(node)
    chain = [node]
    while value is not x and len(chain) < _LONGEST_CHAIN:
        if op_of(value.producer()) not in (*_REDUCTIONS, *_FUNCTIONS, "Expand"):
            return None
        chain.insert(0, maker_of(value))
        value, *others = fixed.data_inputs(chain[0])
        if any(other is not value for other in others):
            return None
    is_norm = value is x and sum(step.op_type in _REDUCTIONS for step in chain) == 1
    return chain if is_norm else None


class _Step(NamedTuple):
    op: str
    #: Numbers, None for an input that is left out, and _PREVIOUS.
    operands: tuple[Any, ...]
    attributes: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Norm:
    """Two of these are equal if they compute the same along their axes."""

    steps: tuple[_Step, ...]
    last: str
    dtype: ir.DataType
    axis: int = field(compare=False)

    def keeps_zeros(self) -> bool:
        """Whether a pixel of zeros stays so, and does not become NaN."""
        number = self.dtype.numpy().type(0)
        with np.errstate(all="ignore"):
            for op, operands, attributes in self.steps:
                if op in _FUNCTIONS:
                    given = [number if x == _PREVIOUS else x for x in operands]
                    number = self.dtype.numpy().type(_FUNCTIONS[op](*given, **dict(attributes)))
            return bool(self.steps) and (0 / number if self.last == "Div" else 0 * number) == 0

    def write(self, builder: Builder, x: Value, axis: int) -> Value:
        value = x
        for op, operands, attributes in self.steps:
            if op == "LpNormalization":
                return x.apply(op, axis=axis, **dict(attributes))
            if op not in _REDUCTIONS:
                given = [value if operand == _PREVIOUS else operand for operand in operands]
                value = builder.op(op, *given, **dict(attributes))
            elif builder.opset >= (13 if op == "ReduceSum" else 18):
                value = value.apply(op, [axis])
            else:
                value = value.apply(op, axes=[axis])
        return x.apply(self.last, value)


def read(sizes: Sizes, chain: list[ir.Node]) -> Norm:
    """Raises Keep unless the chain works on each vector along one axis, and alike on all."""
    last, source = chain[-1], graphs.inputs_of(chain[-1])[0]
    rank, dtype = len(sizes.shape(source)), source.dtype
    if dtype is None:
        raise not_understood(last)
    if last.op_type == "LpNormalization":
        step = _Step(last.op_type, (), (("p", attribute(last, "p", 2)),))
        return Norm((step,), "Div", dtype, attribute(last, "axis", -1) % rank)
    steps, axes = [], []
    for node in chain[:-1]:
        if node.op_type in _REDUCTIONS:
            axes = list(reduced_axes(sizes, node))
            if (
                len(axes) != 1
                or len(sizes.shape(node.outputs[0])) != rank
                or not attribute(node, "keepdims", 1)
            ):
                raise not_understood(node)
            steps.append(_Step(node.op_type, (), ()))
        elif node.op_type != "Expand":
            operands = [_operand(sizes, node, value) for value in node.inputs]
            while operands[-1] is None:
                operands.pop()
            if None in operands:
                raise not_understood(node)
            steps.append(
                _Step(node.op_type, tuple(operands), tuple(graphs.attributes_of(node).items()))
            )
        elif not axes:
            raise not_understood(node)
    return Norm(tuple(steps), last.op_type, dtype, axes[0])


def _operand(sizes: Sizes, node: ir.Node, value: ir.Value | None) -> Any:
    if value is None or value not in sizes.fixed:
        return value and _PREVIOUS
    number, *others = sizes.numbers(value) if set(sizes.shape(value)) <= {1} else [None]
    if number is None or others or isinstance(number, Polynomial):
        raise not_understood(node)
    return float(number)
