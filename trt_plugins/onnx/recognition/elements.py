"""An element of a fixed value, as a polynomial of its index and of the sizes."""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING, cast

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import indexing, movement, polynomials, shape_rules
from trt_plugins.onnx.recognition.cases import ALWAYS, Case, choice
from trt_plugins.onnx.recognition.indexing import Indices
from trt_plugins.onnx.recognition.operators import CASTS, attribute, maker_of, op_of
from trt_plugins.onnx.recognition.pieces import unstretch
from trt_plugins.onnx.recognition.polynomials import Expr, Polynomial
from trt_plugins.onnx.recognition.refusals import Keep
from trt_plugins.onnx.recognition.shape_rules import floor, not_understood
from trt_plugins.onnx.recognition.tables import Table, exact

if TYPE_CHECKING:
    from trt_plugins.onnx.recognition.sizes import Sizes

Options = list[tuple[Case, Expr]]
# A float32 holds a size in steps of this share exactly.
_FINEST_SHARE = 64


def _if_not_negative(expr: Expr, then: Expr = 1, otherwise: Expr = 0) -> Expr:
    return choice(expr * polynomials.denominator_of(expr), then, otherwise)


def _is_equal(a: Expr, b: Expr) -> Expr:
    return _if_not_negative(a - b, _if_not_negative(b - a))


_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Neg": lambda a: -a,
    "Abs": lambda a: _if_not_negative(a, a, -a),
    "Floor": floor,
    "Ceil": lambda a: -floor(-a),
    "Max": lambda *x: functools.reduce(lambda a, b: _if_not_negative(a - b, a, b), x),
    "Min": lambda *x: functools.reduce(lambda a, b: _if_not_negative(a - b, b, a), x),
    "Equal": _is_equal,
    "GreaterOrEqual": lambda a, b: _if_not_negative(a - b),
    "LessOrEqual": lambda a, b: _if_not_negative(b - a),
    "Greater": lambda a, b: _if_not_negative(b - a, 0, 1),
    "Less": lambda a, b: _if_not_negative(a - b, 0, 1),
    "Not": lambda a: 1 - a,
    "And": lambda a, b: a * b,
    "Or": lambda a, b: a + b - a * b,
    "Xor": lambda a, b: a + b - 2 * a * b,
    "Where": lambda condition, a, b: choice(condition - 1, a, b),
}
_OF_NUMBERS: dict[str, Callable[..., float]] = {
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Pow": np.power,
    "Round": np.rint,
}


def read(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> Options:
    """The element in each case. Raises Keep if it is not known exactly."""
    if any(isinstance(at, Polynomial) for at in index):
        return _read(sizes, value, index, case)
    options = sizes.remember((value, index), lambda: _read(sizes, value, index, ALWAYS))
    return [(case, options[0][1])] if len(options) == 1 else _read(sizes, value, index, case)


def is_all_zero(sizes: "Sizes", value: ir.Value) -> bool:
    index = tuple(map(polynomials.index, sizes.shape(value)))
    try:
        return all(element == 0 for _, element in read(sizes, value, index, ALWAYS))
    except (indexing.SplitIndex, indexing.AssumeEqual):
        return False


def _read(sizes: "Sizes", value: ir.Value, index: Indices, case: Case) -> Options:
    if (
        tensor := sizes.remember(("tensor", value), lambda: graphs.constant_tensor(value))
    ) is not None:
        if not any(isinstance(at, Polynomial) for at in index):
            is_inside = all(map(ALWAYS.is_within, index, sizes.shape(value)))
            return (
                [(case, exact(tensor.numpy()[cast(tuple[int, ...], index)]))] if is_inside else []
            )
        return sizes.remember(("table", value), lambda: Table(tensor.numpy())).read(index, case)
    node = maker_of(value)
    operands = graphs.inputs_of(node)
    match op_of(node):
        case "Shape":
            shape = shape_rules.measured(sizes, node)
            places = indexing.all_values(index[0], case)
            return [(inner, shape[int(at)]) for inner, at in places if 0 <= at < len(shape)]
        case "Size":
            return [(case, indexing.count(sizes.shape(operands[0])))]
        case "ReduceProd" if indexing.count(sizes.shape(value)) == 1:
            return [(case, indexing.count(sizes.numbers(operands[0])))]
        case "ConstantOfShape":
            fill = attribute(node, "value")
            return [(case, 0 if fill is None else exact(fill.numpy().flat[0]))]
        case "Range":
            start, _, step = (sizes.numbers(operand)[0] for operand in operands)
            return [(case, _stored(start + index[0] * step, node))]
        case op if op in (*_FUNCTIONS, *_OF_NUMBERS, *CASTS, "Div", "Mod", "Clip"):
            return _elementwise(sizes, node, index, case)
    if not movement.moves(node):
        raise not_understood(node)
    return [
        option
        for piece in movement.step(sizes, value, index, case)
        for option in (
            [(piece.case, 0)]
            if piece.value is None
            else read(sizes, piece.value, piece.index, piece.case)
        )
    ]


def _elementwise(sizes: "Sizes", node: ir.Node, index: Indices, case: Case) -> Options:
    operands = graphs.inputs_of(node)[: 1 if node.op_type in CASTS else None]
    found: list[tuple[Case, tuple[Expr, ...]]] = [(case, ())]
    for operand in operands:
        found = [
            (inner, (*given, element))
            for outer, given in found
            for piece in unstretch(sizes, node, operand, index, outer)
            for inner, element in read(sizes, operand, piece.index, piece.case)
        ]
    return [
        (inner, _stored(result, node))
        for outer, given in found
        for inner, result in _apply(node, given, outer)
    ]


def _apply(node: ir.Node, given: tuple[Expr, ...], case: Case) -> Options:
    op, dtype = node.op_type, node.outputs[0].dtype
    if dtype is None:
        raise not_understood(node)
    if op in _FUNCTIONS:
        return [(case, _FUNCTIONS[op](*given))]
    if op in CASTS:
        (x,) = given
        if dtype == ir.DataType.BOOL:
            return [(case, 1 - _is_equal(x, 0))]
        return [(case, _if_not_negative(x, floor(x), -floor(-x)) if dtype.is_integer() else x)]
    if op == "Clip" and not node.attributes:
        x, *limits = given
        for limit, name in zip(node.inputs[1:], ("Max", "Min"), strict=False):
            x = x if limit is None else _FUNCTIONS[name](x, limits.pop(0))
        return [(case, x)]
    if op in ("Div", "Mod") and dtype.is_integer():
        return _divide_integers(node, given[0], given[1], case)
    if op == "Div" and not isinstance(given[1], Polynomial) and given[1]:
        return [(case, given[0] * (Fraction(1) / given[1]))]
    if op == "Div" and (ratio := polynomials.exact_ratio(*given)) is not None:
        return [(case, ratio)]
    numbers = [float(x) for x in given if not isinstance(x, Polynomial)]
    if op in _OF_NUMBERS and len(numbers) == len(given):
        with np.errstate(all="ignore"):
            return [(case, exact(_OF_NUMBERS[op](*numbers)))]
    raise not_understood(node)


def _divide_integers(node: ir.Node, a: Expr, b: Expr, case: Case) -> Options:
    """Div and `fmod` round towards zero, and Mod rounds down."""
    if not case.proves(b - 1):
        raise not_understood(node)
    if indexing.variables_of(a) and case.proves(a):
        parts = indexing.divide(a, b, case)
        return [(inner, whole if node.op_type == "Div" else rest) for inner, whole, rest in parts]
    whole = polynomials.quotient(a, b)
    if node.op_type == "Div" or attribute(node, "fmod"):
        whole = choice(a, whole, -polynomials.quotient(-a, b))
    return [(case, whole if node.op_type == "Div" else a - whole * b)]


def _stored(expr: Expr, node: ir.Node) -> Expr:
    """As the node's output holds it. Raises Keep where that may round or overflow."""
    dtype = node.outputs[0].dtype
    if dtype is None:
        raise not_understood(node)
    if not isinstance(expr, Polynomial):
        if dtype.is_floating_point():
            with np.errstate(over="ignore"):
                return exact(np.array(float(expr)).astype(dtype.numpy())[()])
        if dtype == ir.DataType.BOOL or (expr.denominator == 1 and dtype.min <= expr <= dtype.max):
            return int(expr)
    elif dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL):
        return expr
    elif dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        if _FINEST_SHARE % polynomials.denominator_of(expr) == 0:
            return expr
    elif all(flag in (0, 1) for _, (flag,) in ALWAYS.resolve(expr)):
        return expr
    raise Keep(f"{graphs.label(node)} may round a size or an index")
