"""A model of MMDetection, from its canvas to its detections."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trt_plugins.detection import known, pasting
from trt_plugins.detection.base import Detector
from trt_plugins.detection.description import MMDETECTION
from trt_plugins.detection.mmdetection import dense, heat_maps, pipeline, two_stage
from trt_plugins.detection.mmdetection.settings import Geometry, require
from trt_plugins.errors import PluginError


def _decoder_for(model: Any) -> Any:
    """A module that takes the features and a Geometry, and gives Candidates."""
    if known.inherits(model, "mmdet", "TwoStageDetector"):
        require(model, "TwoStageDetector", "predict")
        return two_stage.TwoStage(model)
    require(model, "SingleStageDetector", "predict")
    if known.inherits(model.bbox_head, "mmdet", "CornerHead"):
        return heat_maps.Corners(model.bbox_head)
    if known.inherits(model.bbox_head, "mmdet", "CenterNetHead"):
        return heat_maps.Centres(model.bbox_head)
    return dense.Dense(model.bbox_head)


def _check_inputs(images: Tensor, **tables: Tensor | None) -> None:
    if not isinstance(images, Tensor) or images.dim() != 4:
        raise PluginError("images must be one tensor [N, 3, H, W], in BGR from 0 to 255")
    for name, table in tables.items():
        expected = (images.shape[0], 4 if name == "border" else 2)
        if table is not None and (not isinstance(table, Tensor) or table.shape != expected):
            raise PluginError(f"{name} must be a tensor of shape {list(expected)}")


class MMDetection(Detector):
    model: Any

    def __init__(self, model: Any, paste_masks: bool) -> None:
        decoder, preprocessor = _decoder_for(model), model.data_preprocessor
        if type(preprocessor).__name__ != "BaseDataPreprocessor":
            require(preprocessor, "DetDataPreprocessor", "forward")
        description = pipeline.describe(model)
        description.pasted_masks = paste_masks
        has_masks = isinstance(decoder, two_stage.TwoStage) and model.with_mask
        if has_masks:
            description.mask_threshold = model.roi_head.test_cfg.mask_thr_binary
        if has_masks and description.mask_threshold < 0:
            raise known.refusal(model.roi_head, "its mask_thr_binary is negative")
        super().__init__(model, ["masks"] * has_masks, description)
        self.decoder = decoder.to(next(model.parameters()).device)

    def forward(
        self,
        images: Tensor,
        sizes: Tensor | None = None,
        scales: Tensor | None = None,
        border: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Detects in resized images, and gives boxes in the pixels of the originals.

        Args:
            images: [N, 3, H, W], in BGR from 0 to 255. A smaller image lies at the top left.
            sizes: [N, 2], each image's height and width on that canvas. By default, all of it.
            scales: [N, 2], by how much each was resized in x and y. By default, 1.
            border: [N, 4], the top, bottom, left and right of an image that was centred on the
                canvas. Only corner and centre models read it.

        Returns:
            `count [N]`, `boxes [N, K, 4]`, `scores [N, K]`, `labels [N, K]` and any others of
            `output_names`, by name. The first `count` rows are detections, best first.
        """
        _check_inputs(images, sizes=sizes, scales=scales, border=border)
        with self.predicting():
            canvas = self._canvas(images, sizes)
            geometry = Geometry.of(images, canvas, sizes, scales, border)
            features = self.model.extract_feat(canvas)
            found = self.decoder(self.model, features, geometry)
            if "masks" not in self.output_names:
                return found.outputs()
            masks = self.decoder.masks(self.model, features, found)
            if self.description.pasted_masks:
                masks = self._pasted(masks, found.boxes, images, geometry)
            return found._replace(boxes=geometry.unscaled(found.boxes)).outputs(masks=masks)

    def _canvas(self, images: Tensor, sizes: Tensor | None) -> Tensor:
        """As the model's data preprocessor: it normalises first, and pads afterwards."""
        preprocessor, x = self.model.data_preprocessor, images.float()
        if getattr(preprocessor, "_channel_conversion", False):
            x = torch.cat(x.split(1, 1)[::-1], 1)
        if getattr(preprocessor, "_enable_normalize", False):
            x = (x - preprocessor.mean) / preprocessor.std
        fill, (height, width) = float(getattr(preprocessor, "pad_value", 0)), x.shape[2:]
        if sizes is not None:
            rows = torch.arange(height, device=x.device) < sizes[:, :1]
            columns = torch.arange(width, device=x.device) < sizes[:, 1:]
            x = torch.where(rows[:, None, :, None] & columns[:, None, None], x, fill)
        multiple = getattr(preprocessor, "pad_size_divisor", 1)
        right, below = (
            (side + multiple - 1) // multiple * multiple - side for side in (width, height)
        )
        x = functional.pad(x, (0, right, 0, below), value=fill)
        return x.to(next(self.model.parameters()).dtype)

    def _pasted(self, masks: Tensor, boxes: Tensor, images: Tensor, geometry: Geometry) -> Tensor:
        """In the pixels of the canvas, since the size of an original is data."""
        rows, columns = (
            torch.arange(side, device=masks.device).float() for side in images.shape[2:]
        )
        masks = pasting.pasted(torch, MMDETECTION, masks, boxes, rows, columns)
        limits = geometry.limits[..., None, None]
        inside = (columns < limits[:, :, 0]) & (rows[:, None] < limits[:, :, 1])
        return (masks >= self.description.mask_threshold) & inside
