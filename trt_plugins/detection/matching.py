"""Compares two results of a detector. Rounding reorders rows, so they are paired by label and overlap."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

Outputs = Mapping[str, np.ndarray]
_LEAST_OVERLAP = 0.9


def _overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Intersection over union of each pair. Boxes grow by a pixel, so that flat ones have an area."""

    def corners(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        one, other = rows[..., :2], rows[..., 2:]
        return np.minimum(one, other) - 1, np.maximum(one, other) + 1

    (first, last), (other_first, other_last) = corners(boxes[:, None]), corners(others[None])
    shared = (np.minimum(last, other_last) - np.maximum(first, other_first)).clip(min=0).prod(-1)
    return shared / ((last - first).prod(-1) + (other_last - other_first).prod(-1) - shared)


def pairs(actual: Outputs, expected: Outputs, image: int) -> list[tuple[int, int]]:
    """The rows of one image that hold the same detection, in `actual` and in `expected`."""
    got, wanted = (
        {
            name: result[name][image, : result["count"][image]]
            for name in ("boxes", "scores", "labels")
        }
        for result in (actual, expected)
    )
    overlaps = _overlaps(got["boxes"], wanted["boxes"])
    possible = (overlaps >= _LEAST_OVERLAP) & (got["labels"][:, None] == wanted["labels"])
    # Soft suppression keeps boxes that differ in little but their scores.
    likeness = overlaps - np.abs(got["scores"][:, None] - wanted["scores"])
    partners: dict[int, int] = {}
    best_first = np.argsort(-likeness[possible], kind="stable")
    for row, other in np.argwhere(possible)[best_first].tolist():
        if row not in partners and other not in partners.values():
            partners[row] = other
    return sorted(partners.items())


@dataclass
class Difference:
    #: How many detections the two results hold together, and how many of those have no partner.
    total: int = 0
    unpaired: int = 0
    #: By output, the largest error in a pair. For masks of booleans, it is the share of pixels.
    errors: dict[str, float] = field(default_factory=dict)


def _error(got: np.ndarray, wanted: np.ndarray) -> float:
    if wanted.dtype == bool:
        return float(np.mean(got != wanted))
    errors = np.abs(got.astype(np.float64) - wanted)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def difference(actual: Outputs, expected: Outputs) -> Difference:
    """Both results must have the same names and shapes."""
    total = int(actual["count"].sum() + expected["count"].sum())
    result = Difference(total, unpaired=total)
    for image in range(len(expected["count"])):
        for row, other in pairs(actual, expected, image):
            result.unpaired -= 2
            for name in (name for name in expected if name not in ("count", "labels")):
                error = _error(actual[name][image, row], expected[name][image, other])
                result.errors[name] = max(result.errors.get(name, 0), error)
    return result
