"""What MMDetection's heads share: the images' geometry, box coders and the settings of NMS."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trt_plugins.detection import candidates, known
from trt_plugins.detection.candidates import Candidates

# The default of DeltaXYWHBBoxCoder.decode, which no head changes.
_LARGEST_LOG_SCALE = abs(math.log(16 / 1000))
# These run as they are, when they are not asked to clip.
_PLAIN_CODERS = ("DistancePointBBoxCoder", "TBLRBBoxCoder")
_NMS_DEFAULTS: dict[str, dict[str, Any]] = {
    "nms": {"iou_threshold": 0.5, "offset": 0},
    "soft_nms": {
        "iou_threshold": 0.3,
        "offset": 0,
        "method": "linear",
        "sigma": 0.5,
        "min_score": 1e-3,
    },
}
_OTHER_NMS_KEYS = ("type", "class_agnostic", "split_thr", "score_threshold", "max_num")


def require(part: Any, name: str, *methods: str) -> None:
    known.require(part, "mmdet", name, methods)


def _pair(x: Any, y: Any, like: Tensor) -> Tensor:
    """[1, 1, 4], of two sizes that may be free."""
    return candidates.constant([x, y, x, y], like)[None, None]


class Geometry(NamedTuple):
    """Each tensor is [N, 1, 4] or [1, 1, 4], with x, y, x, y as a box has them."""

    canvas: Tensor
    limits: Tensor
    scales: Tensor | None
    origins: Tensor | None

    @classmethod
    def of(
        cls,
        images: Tensor,
        canvas: Tensor,
        sizes: Tensor | None,
        scales: Tensor | None,
        border: Tensor | None,
    ) -> "Geometry":
        def columns(table: Tensor, x: int, y: int) -> Tensor:
            return torch.stack([table[:, x], table[:, y]] * 2, -1)[:, None].float()

        return cls(
            _pair(canvas.shape[3], canvas.shape[2], canvas),
            _pair(images.shape[3], images.shape[2], canvas)
            if sizes is None
            else columns(sizes, 1, 0),
            None if scales is None else columns(scales, 0, 1),
            None if border is None else columns(border, 2, 0),
        )

    def from_cells(self, boxes: Tensor, layer: Tensor) -> Tensor:
        """From the cells of a map to the pixels of an image that was centred on the canvas."""
        boxes = boxes * (self.canvas / _pair(layer.shape[3], layer.shape[2], layer))
        return boxes if self.origins is None else boxes - self.origins

    def unscaled(self, boxes: Tensor) -> Tensor:
        return boxes if self.scales is None else boxes / self.scales


def check_coder(coder: Any) -> None:
    name = next((name for name in _PLAIN_CODERS if known.inherits(coder, "mmdet", name)), None)
    require(coder, name or "DeltaXYWHBBoxCoder", "decode")
    if name and coder.use_box_type:
        raise known.refusal(coder, "it has use_box_type")


def decoded(coder: Any, priors: Tensor, deltas: Tensor, geometry: Geometry) -> Tensor:
    """Boxes [N, M, 4], clipped if the coder does so."""
    if known.inherits(coder, "mmdet", "DeltaXYWHBBoxCoder"):
        # Its own code copies the means from the host on every call.
        if set(coder.stds) != {1}:
            deltas = deltas * candidates.constant(coder.stds, deltas)
        if set(coder.means) != {0}:
            deltas = deltas + candidates.constant(coder.means, deltas)
        shifts, log_scales = deltas.split(2, -1)
        least = None if coder.add_ctr_clamp else -_LARGEST_LOG_SCALE
        most_shift = coder.ctr_clamp if coder.add_ctr_clamp else None
        boxes = candidates.moved(
            priors, shifts, log_scales.clamp(least, _LARGEST_LOG_SCALE), most_shift
        )
    else:
        boxes = coder.decode(priors.flatten(0, 1), deltas.flatten(0, 1)).view_as(deltas)
    return candidates.clipped(boxes, geometry.limits) if coder.clip_border else boxes


def _nms_of(head: Any) -> Any:
    # CornerHead still reads the older name.
    return head.test_cfg.get("nms") or head.test_cfg.get("nms_cfg")


def check_nms(head: Any) -> None:
    if not head.test_cfg or not _nms_of(head) or head.test_cfg.get("max_per_img", 0) < 1:
        raise known.refusal(head, "its test_cfg needs nms, and a max_per_img of at least 1")
    kind = _nms_of(head).get("type", "nms")
    if kind not in _NMS_DEFAULTS:
        raise known.refusal(head, f"its NMS is {kind}, expected nms or soft_nms")
    if unknown := sorted(set(_nms_of(head)) - {*_NMS_DEFAULTS[kind], *_OTHER_NMS_KEYS}):
        raise known.refusal(head, f"its NMS has the settings {unknown}")


def suppressed(head: Any, found: Candidates) -> Candidates:
    """As mmcv's `batched_nms` with the head's `test_cfg`, and then its limit."""
    given, count = _nms_of(head), head.test_cfg["max_per_img"]
    if given.get("max_num", -1) > 0:
        count = min(count, given["max_num"])
    if given.get("score_threshold", 0) > 0:
        found = found.where(found.scores > given["score_threshold"])
    defaults = _NMS_DEFAULTS[given.get("type", "nms")]
    settings = {name: given.get(name, default) for name, default in defaults.items()}
    return found.suppressed(count, given.get("class_agnostic", False), **settings)
