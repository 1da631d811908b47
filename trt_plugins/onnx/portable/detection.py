"""Non-maximum suppression, and the best scores."""

import math

from onnx_ir import DataType

from trt_plugins.onnx.builder import Builder, Value
from trt_plugins.onnx.portable.roi import REAL

_GONE = -math.inf


def _suppressed(scores: Value, iou: Value, method: str, threshold: float, sigma: float) -> Value:
    g = scores.graph
    if method == "hard":
        return g.op("Where", iou > threshold, _GONE, scores)
    if method == "gaussian":
        return scores * (iou * iou / -sigma).apply("Exp")
    return g.op("Where", iou < threshold, scores, scores * (1 - iou if method == "linear" else 0))


def nms(
    g: Builder,
    boxes: Value,
    scores: Value,
    groups: Value | None = None,
    *,
    max_count: int,
    iou_threshold: float,
    offset: int,
    method: str,
    sigma: float,
    min_score: float,
) -> list[Value]:
    """A Loop with a step for each kept box.

    ONNX's NonMaxSuppression has no soft methods and leaves ties open, and the size of its result
    depends on the data.
    """
    # One more candidate, which takes no part, gives ArgMax something to look at in an empty image.
    live = g.op("Where", scores > _GONE, scores, _GONE).apply("Pad", [0, 0, 0, 1], _GONE)
    corners = boxes.apply("Pad", [0, 0, 0, 0, 1, 0])
    x1, y1, x2, y2 = (corners.apply("Gather", g.constant(at), axis=2) for at in range(4))
    areas = (x2 - x1 + offset) * (y2 - y1 + offset)
    positions = g.range(scores.shape[1] + 1)
    groups = groups and groups.apply("Pad", [0, 0, 0, 1])

    body = Builder(g.opset)
    step, going = body.argument(DataType.INT64, 0), body.argument(DataType.BOOL, 0)
    before = body.argument(REAL, 2)
    winner = before.apply("ArgMax", axis=1)

    def of_winner(values: Value) -> Value:
        return body.op("GatherElements", values, winner, axis=1)

    def shared_side(low: Value, high: Value) -> Value:
        side = of_winner(high).apply("Min", high) - of_winner(low).apply("Max", low) + offset
        return side.apply("Max", 0)

    shared = shared_side(x1, x2) * shared_side(y1, y2)
    iou = shared / (of_winner(areas) + areas - shared)
    iou = body.op("Where", iou > 0, iou, 0)
    after = _suppressed(before, iou, method, iou_threshold, sigma)
    if groups:
        after = body.op("Where", of_winner(groups).apply("Equal", groups), after, before)
    if method != "hard":
        after = body.op("Where", after >= min_score, after, _GONE)
    after = body.op("Where", winner.apply("Equal", positions), _GONE, after)
    best = of_winner(before)
    index = body.op("Where", best > _GONE, winner, -1)
    graph = body.subgraph([step, going, before], [going.apply("Identity"), after, best, index])

    steps, always = g.constant(max_count), g.constant(True, DataType.BOOL)
    _, *by_step = g.op("Loop", steps, always, live, body=graph, outputs=3)
    by_step[0].type = REAL
    return [values.apply("Squeeze", [2]).permute(1, 0) for values in by_step]


def top_scores(g: Builder, scores: Value, *, count: int) -> list[Value]:
    return list(g.op("TopK", scores, g.constant([count]), outputs=2))
