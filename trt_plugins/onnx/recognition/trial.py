"""Runs a region and its replacement side by side, as a check on the proof that shares no code with it."""

import collections
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from trt_plugins.onnx import graphs
from trt_plugins.onnx.recognition import polynomials, running, shape_rules
from trt_plugins.onnx.recognition.layouts import size_of
from trt_plugins.onnx.recognition.operators import maker_of
from trt_plugins.onnx.recognition.plans import Plan
from trt_plugins.onnx.recognition.polynomials import Expr, Symbol
from trt_plugins.onnx.recognition.refusals import Keep
from trt_plugins.onnx.recognition.sizes import Sizes

# A region that would write more numbers than this is not run. A fixed size cannot be shrunk.
_MOST_NUMBERS = 2**25
_MOST_DOUBLINGS = 12
# As a share of the largest value. GridSample misses whole pixels by a little.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2


def _small_sizes(plan: Plan) -> Callable[[Expr], int]:
    """Gives each size a value, such that the maps are small but every shift shows."""
    values: dict[Symbol, int] = collections.defaultdict(lambda: 2)

    def evaluate(size: Expr) -> int:
        return int(polynomials.evaluate(size, values.__getitem__))

    rows, columns = plan.telling_size
    for axis, least in zip(plan.inputs[0].axes, (2, 2, rows, columns + 1), strict=True):
        for _ in range(_MOST_DOUBLINGS):
            if evaluate(size_of(axis)) < least:
                values.update({x: 2 * values[x] for x in polynomials.symbols_of(size_of(axis))})
    return evaluate


def _is_made_of(value: ir.Value, earlier: ir.Value, sizes: Sizes) -> bool:
    while (node := value.producer()) and len(data := sizes.fixed.data_inputs(node)) == 1:
        if (value := data[0]) is earlier:
            return True
    return False


def _work(
    result: ir.Value, sources: Sequence[ir.Value], sizes: Sizes, evaluate: Callable[[Expr], int]
) -> int:
    seen, waiting = set(), [result]
    while waiting:
        if (value := waiting.pop()) not in seen:
            seen.add(value)
            waiting += [] if value in sources else sizes.fixed.data_inputs(maker_of(value))
    return sum(math.prod(map(evaluate, sizes.shape(value))) for value in seen)


def compare(plan: Plan, sizes: Sizes, new_nodes: Sequence[ir.Node]) -> bool:
    """Whether the two could be compared. Raises Keep if they differ."""
    old, evaluate = plan.output.layout.value, _small_sizes(plan)
    first, second = plan.sources
    sources = [x for x, y in ((first, second), (second, first)) if not _is_made_of(x, y, sizes)]

    def measure(node: ir.Node) -> np.ndarray | None:
        if node in new_nodes:
            return None
        shape = np.array(list(map(evaluate, shape_rules.measured(sizes, node))), np.int64)
        return shape if node.op_type == "Shape" else shape.prod()

    try:
        if _work(old, sources, sizes, evaluate) > _MOST_NUMBERS:
            return False
        shapes = [list(map(evaluate, sizes.shape(value))) for value in sources]
        if min(min(shape, default=1) for shape in shapes) < 1:
            return False
        random = np.random.default_rng(0)
        feed = {
            value: random.standard_normal(shape, np.float32).astype(value.dtype.numpy())
            for value, shape in zip(sources, shapes, strict=True)
            if value.dtype
        }
        (expected,) = running.run(sizes.model, [old], feed, measure)
    except Keep:
        # It may need a size that was not tried, or a type that the CPU provider lacks.
        return False
    if not np.isfinite(expected).all() or not expected.any():
        return False
    (actual,) = running.run(sizes.model, new_nodes[-1].outputs, feed, measure)
    is_half = any(x.dtype != ir.DataType.FLOAT for x in (*sources, old))
    allowed = (_HALF_TOLERANCE if is_half else _TOLERANCE) * float(abs(expected).max())
    if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=0, atol=allowed):
        raise Keep(f"{graphs.label(maker_of(old))} differs from our node on random inputs")
    return True
