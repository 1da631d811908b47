"""Runs a detector's file on photos, without PyTorch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trt_plugins.detection import pasting, preparing
from trt_plugins.detection.description import TORCHVISION, Description
from trt_plugins.errors import PluginError
from trt_plugins.files import PathLike
from trt_plugins.onnx import graphs

Arrays = Mapping[str, np.ndarray]


@dataclass
class Mask:
    """Booleans for the part of a photo that starts at `top` and `left`. The rest is not covered."""

    top: int
    left: int
    pixels: np.ndarray

    def region(self) -> tuple[slice, slice]:
        height, width = self.pixels.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def whole(self, size: preparing.Size) -> np.ndarray:
        covered = np.zeros(size, bool)
        covered[self.region()] = self.pixels
        return covered

    def run_lengths(self, size: preparing.Size) -> dict[str, list[int]]:
        """COCO's uncompressed form: down each column in turn, starting with a run of zeros."""
        whole = self.whole(size)
        changes = np.flatnonzero(np.diff(whole.ravel("F"), prepend=False))
        return {"size": list(size), "counts": np.diff([0, *changes, whole.size]).tolist()}


@dataclass
class Detection:
    """In the pixels of the upright photo."""

    label: int
    name: str
    score: float
    box: np.ndarray
    mask: Mask | None = None
    #: [P, 3]: x, y and score.
    keypoints: np.ndarray | None = None

    def as_json(self, size: preparing.Size) -> dict[str, Any]:
        entry = {
            "label": self.label,
            "name": self.name,
            "score": round(self.score, 5),
            "box": self.box.astype(float).round(2).tolist(),
        }
        if self.keypoints is not None:
            entry["keypoints"] = self.keypoints.astype(float).round(2).tolist()
        if self.mask is not None:
            entry["mask"] = self.mask.run_lengths(size)
        return entry


class PhotoDetector:
    """Holds what an ONNX file records of its detector."""

    def __init__(self, model: ir.Model, path: PathLike) -> None:
        self.description = Description.from_metadata(model.metadata_props, path)
        self._inputs = {graphs.name_of(value): value for value in graphs.graph_inputs(model)}
        inputs, outputs = set(self._inputs), set(map(graphs.name_of, model.graph.outputs))
        if not (
            {"images"} <= inputs <= {"images", "sizes", "scales", "border"}
            and {"count", "boxes", "scores", "labels"} <= outputs
        ):
            raise PluginError(
                f"{path} takes {sorted(inputs)} and gives {sorted(outputs)}: export it from one tensor of "
                "images, and leave the names as they are"
            )
        batch, _, height, width = graphs.sizes_of(self._inputs["images"])
        self._batch, self._canvas = batch or 1, (height, width)

    def detect(
        self, run: Callable[[Arrays], Arrays], rgb: np.ndarray, least_score: float
    ) -> list[Detection]:
        """Best first. `run` takes and gives arrays by name: it is the file, or its engine."""
        photo = preparing.prepare(rgb, self.description, self._canvas)
        given = photo.inputs(self.description)
        feed = {
            name: given[name].repeat(self._batch, 0).astype(value.dtype.numpy())  # type: ignore[union-attr]
            for name, value in self._inputs.items()
        }
        outputs = {name: y[0] for name, y in run(feed).items()}

        def on_photo(points: np.ndarray) -> np.ndarray:
            """Undoes what the file was not told of."""
            if "scales" not in feed:
                points = points / given["scales"][0]
            if "border" not in feed:
                points = points - np.array(photo.origin[::-1], np.float32) / given["scales"][0]
            return points

        found, names = [], self.description.class_names
        for row in np.flatnonzero(outputs["scores"][: outputs["count"]] >= least_score):
            label = int(outputs["labels"][row])
            corners = on_photo(outputs["boxes"][row].reshape(2, 2))
            name = names[label] if label < len(names) else str(label)
            box = corners.clip(0, photo.original[::-1]).ravel()
            found.append(detection := Detection(label, name, float(outputs["scores"][row]), box))
            if "masks" in outputs:
                detection.mask = self._mask(outputs["masks"][row], corners, photo)
            if "keypoints" in outputs:
                points = on_photo(outputs["keypoints"][row, :, :2])
                detection.keypoints = np.column_stack([points, outputs["keypoint_scores"][row]])
        return found

    def _mask(self, mask: np.ndarray, corners: np.ndarray, photo: preparing.Prepared) -> Mask:
        description = self.description
        if description.pasted_masks:
            content = mask[: photo.content[0], : photo.content[1], None].astype(np.float32)
            threshold = description.mask_threshold if description.framework == TORCHVISION else 0.5
            return Mask(0, 0, preparing.resized(content, photo.original)[..., 0] >= threshold)
        # A mask may reach one of its cells, and a pixel or two, past its box.
        margin = np.abs(corners[1] - corners[0]) / min(mask.shape) + 3
        reach = (corners + np.array([-margin, margin])).clip(0, photo.original[::-1])
        (left, top), (right, bottom) = reach.astype(int).tolist()
        rows = np.arange(top, bottom, dtype=np.float32)
        columns = np.arange(left, right, dtype=np.float32)
        pixels = pasting.pasted(np, description.framework, mask, corners.ravel(), rows, columns)
        return Mask(top, left, pixels >= description.mask_threshold)
