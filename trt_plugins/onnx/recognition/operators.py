"""What kind of work each standard operator does. Any other operator ends a region."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx import graphs

#: They keep each element once.
REARRANGING = (*graphs.RESHAPING, "Transpose", "DepthToSpace", "SpaceToDepth")
CASTS = ("Cast", "CastLike")
MEASURING = ("Shape", "Size")
REDUCTIONS = (
    *("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare"),
    *("ReduceMax", "ReduceMin", "ReduceProd", "ReduceLogSum", "ReduceLogSumExp"),
)
#: Activations that leave zero as it is, and those that do not.
ZERO_KEEPING = ("Relu", "LeakyRelu", "Tanh", "Gelu", "Elu", "Selu", "HardSwish", "Mish", "Softsign")
ACTIVATIONS = (*ZERO_KEEPING, "Sigmoid", "Softplus", "Exp")
# A convolution with more weights than this is a layer, and its weights are not read.
_MOST_PATTERN_WEIGHTS = 2**20


def op_of(node: ir.Node | None) -> str:
    """The name of a standard operator, or else ""."""
    return node.op_type if node is not None and node.domain == "" else ""


def maker_of(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def optional_input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


class FixedValues:
    """Tells data from fixed values: constants, and all that comes of them and of shapes."""

    def __init__(self, model: ir.Model) -> None:
        self._fixed: set[ir.Value] = set()
        for graph in model.graphs():
            self._fixed.update(x for x in graph.initializers.values() if not x.is_graph_input())
        for node in model.graph.all_nodes():
            self.add(node)

    def add(self, node: ir.Node) -> None:
        op = op_of(node)
        if op in ("", "Dropout", *graphs.CONTROL_FLOW, *graphs.RANDOM):
            return
        read = node.inputs[:1] if op == "CastLike" else node.inputs
        if op in MEASURING or all(value is None or value in self._fixed for value in read):
            self._fixed.update(node.outputs)

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._fixed

    def data_inputs(self, node: ir.Node) -> list[ir.Value]:
        read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        return [value for value in read if value is not None and value not in self._fixed]


def diagonal_offset(value: ir.Value) -> int | None:
    """Of a matrix that has ones on one diagonal, and zeros elsewhere."""
    if op_of(value.producer()) == "EyeLike":
        return attribute(maker_of(value), "k", 0)
    tensor = graphs.constant_tensor(value)
    if tensor is None or len(tensor.shape) != 2 or not (matrix := tensor.numpy()).any():
        return None
    row, column = np.argwhere(matrix)[0].tolist()
    is_diagonal = np.array_equal(matrix, np.eye(len(matrix), len(matrix[0]), column - row))
    return column - row if is_diagonal else None


def pattern_weights(node: ir.Node) -> np.ndarray | None:
    """The weights of a Conv without bias, if all that are not zero are equal."""
    if op_of(node) != "Conv" or optional_input(node, 2) is not None:
        return None
    tensor = graphs.constant_tensor(node.inputs[1])
    if tensor is None or not 0 < tensor.size <= _MOST_PATTERN_WEIGHTS:
        return None
    weights = tensor.numpy()
    for part in weights[0], weights:
        used = part[part != 0]
        if not used.size or (used != used[0]).any():
            return None
    return weights


def copies_by_convolution(node: ir.Node) -> bool:
    """Whether each filter of a Conv is a single 1."""
    weights = pattern_weights(node)
    if weights is None:
        return False
    filters = weights.reshape(len(weights), -1)
    return bool(weights.max() == 1 and (np.count_nonzero(filters, axis=1) == 1).all())


def sums_by_convolution(node: ir.Node) -> bool:
    weights = pattern_weights(node)
    return weights is not None and bool(weights.all())
