"""Turns a photo into a detector's input, by the steps that its file records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trt_plugins.detection.description import TORCHVISION, Description
from trt_plugins.errors import PluginError

Size = tuple[int, int]
#: A file's height and width, each None where it is free.
Canvas = tuple[int | None, int | None]


def resized(image: np.ndarray, size: Size) -> np.ndarray:
    """Bilinear and without smoothing, as both frameworks resize. `image` is [H, W, C]."""
    for axis, new in enumerate(size):
        old = image.shape[axis]
        if new != old:
            positions = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
            before = positions.astype(int)
            shares = np.expand_dims((positions - before).astype(np.float32), (1 - axis, 2))
            after = np.minimum(before + 1, old - 1)
            image = image.take(before, axis) * (1 - shares) + image.take(after, axis) * shares
    return image


def _scaled(size: Sequence[int], scale: float) -> Size:
    return max(int(size[0] * scale + 0.5), 1), max(int(size[1] * scale + 0.5), 1)


def _rounded_up(side: int, multiple: int) -> int:
    return (side + multiple - 1) // multiple * multiple


@dataclass
class Prepared:
    #: [H, W, 3], in the order and range of the detector's input.
    image: np.ndarray
    canvas: Canvas
    #: The photo's own size, its size in `image`, and its top and left there.
    original: Size
    content: Size
    origin: Size = (0, 0)

    @property
    def size(self) -> Size:
        return self.image.shape[0], self.image.shape[1]

    def scale_that_fits(self, size: Size) -> float:
        return min((limit or np.inf) / side for limit, side in zip(self.canvas, size, strict=True))

    def resize(self, size: Size) -> None:
        """To that size, or less if the canvas is too small for it."""
        height, width = _scaled(size, min(self.scale_that_fits(size), 1))
        self.content = (
            round(self.content[0] * height / self.size[0]),
            round(self.content[1] * width / self.size[1]),
        )
        self.image = resized(self.image, (height, width))

    def padded(
        self, size: Sequence[int], colour: Sequence[float], origin: Size = (0, 0)
    ) -> np.ndarray:
        result = np.full((*size, 3), colour, np.float32)
        result[origin[0] :, origin[1] :][: self.size[0], : self.size[1]] = self.image
        return result

    def on_canvas(self, size: Sequence[int]) -> list[int]:
        """The file's sides, and these where it leaves them free."""
        return [limit or side for limit, side in zip(self.canvas, size, strict=True)]

    def inputs(self, description: Description) -> dict[str, np.ndarray]:
        """All that a detector may take, for a batch of one."""
        (top, left), (height, width) = self.origin, self.content
        image = self.padded(self.on_canvas(self.size), description.background)
        return {
            "images": image.transpose(2, 0, 1)[None],
            "sizes": np.array([self.size], np.int64),
            "scales": np.array([[width / self.original[1], height / self.original[0]]], np.float32),
            "border": np.array([[top, top + height, left, left + width]], np.float32),
        }


def _resize(photo: Prepared, step: Mapping[str, Any]) -> None:
    """With `keep_ratio`, the size limits the longer and the shorter side, whichever those are."""
    size = step["size"]
    if step["keep_ratio"]:
        size = _scaled(photo.size, min(max(size) / max(photo.size), min(size) / min(photo.size)))
    photo.resize(size)


def _pad(photo: Prepared, step: Mapping[str, Any]) -> None:
    photo.resize(photo.size)
    size = [max(photo.size)] * 2 if step["square"] else step["size"] or photo.size
    size = [
        max(_rounded_up(new, step["multiple"]), old)
        for new, old in zip(size, photo.size, strict=True)
    ]
    photo.image = photo.padded(np.minimum(size, photo.on_canvas(size)).tolist(), step["colour"])


def _centre(photo: Prepared, step: Mapping[str, Any]) -> None:
    photo.resize(photo.size)
    if "bits" in step:
        size = photo.on_canvas([(side | step["bits"]) + step["extra"] for side in photo.size])
    else:
        size = photo.on_canvas([_rounded_up(side, step["multiple"]) for side in photo.size])
    photo.origin = size[0] // 2 - photo.size[0] // 2, size[1] // 2 - photo.size[1] // 2
    photo.image = photo.padded(size, step["colour"], photo.origin)


_STEPS = {"resize": _resize, "pad": _pad, "centre": _centre}


def prepare(rgb: np.ndarray, description: Description, canvas: Canvas = (None, None)) -> Prepared:
    """`rgb` is [H, W, 3], from 0 to 255. What is too large for a fixed canvas is shrunk to fit."""
    size, is_torchvision = (rgb.shape[0], rgb.shape[1]), description.framework == TORCHVISION
    image = rgb.astype(np.float32)
    photo = Prepared(image / 255 if is_torchvision else image[..., ::-1], canvas, size, size)
    if is_torchvision and any(canvas):
        # The model would enlarge a small photo too.
        photo.resize(_scaled(size, photo.scale_that_fits(size)))
    for step in description.steps:
        if step["step"] not in _STEPS:
            name = step.get("name", step["step"])
            raise PluginError(
                f"cannot prepare a photo: the model's pipeline has the unknown step {name}"
            )
        _STEPS[step["step"]](photo, step)
    photo.resize(photo.size)
    return photo
