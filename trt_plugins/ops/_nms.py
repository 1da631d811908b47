from torch import Tensor

from trt_plugins.ops._arguments import as_coordinates, integer
from trt_plugins.ops._operator import Operator

_OP = "Nms"
_NMS = Operator(_OP, outputs=2)


def nms(
    boxes: Tensor,
    scores: Tensor,
    groups: Tensor | None = None,
    *,
    max_count: int,
    iou_threshold: float = 0.5,
    offset: int = 0,
    method: str = "hard",
    sigma: float = 0.5,
    min_score: float = 1e-3,
) -> tuple[Tensor, Tensor]:
    """Non-maximum suppression: of boxes that overlap, keeps the one with the best score.

    The result has a fixed size, so the call never waits for the GPU.

    Args:
        boxes: `[N, M, 4]`, as (x1, y1, x2, y2).
        scores: `[N, M]`. A box whose score is -inf or NaN takes no part.
        groups: `[N, M]` integers, such as classes. A box suppresses only those of its own group.
        max_count: K, the most boxes to keep of each image.
        iou_threshold: "hard" drops a box whose intersection over union with a kept one is above
            this. "linear" and "naive" lower its score from this on.
        offset: 1 adds 1 to each width and height.
        method: "hard", or one of mmcv's soft methods: "linear", "gaussian" or "naive".
        sigma: "gaussian" multiplies scores by `exp(-IoU² / sigma)`.
        min_score: The soft methods drop what is below it after a step.

    Returns:
        The kept scores and their indices, both `[N, K]`, best first, padded with -inf and -1.
        Neither has a gradient.
    """
    if groups is not None and not groups.is_floating_point():
        groups = groups.long()
    return _NMS(
        as_coordinates(boxes.detach()),
        as_coordinates(scores.detach()),
        groups,
        max_count=integer(_OP, "max_count", max_count),
        iou_threshold=float(iou_threshold),
        offset=integer(_OP, "offset", offset),
        method=method,
        sigma=float(sigma),
        min_score=float(min_score),
    )
