from torch import Tensor

from trt_plugins.ops._arguments import as_coordinates, integer
from trt_plugins.ops._operator import Operator

_OP = "TopScores"
_TOP_SCORES = Operator(_OP, outputs=2)


def top_scores(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The highest scores of each row, as `torch.topk` gives them, but quick on a few long rows.

    A detector uses it to choose its best anchors.

    Args:
        scores: `[N, M]`. NaN ranks above every number, and of equal scores the first ranks higher.
        count: K, at most M.

    Returns:
        The scores, in float32, and their indices: both `[N, K]`, best first, with no gradient.
    """
    return _TOP_SCORES(as_coordinates(scores.detach()), count=integer(_OP, "count", count))
