"""Draws detections on their photo."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np

from trt_plugins.detection.photos import Detection

# Steps of this share of a turn keep the hues of any number of labels apart.
_GOLDEN_SECTION = 0.618
_MASK_OPACITY = 0.45


def _colour(label: int) -> tuple[int, ...]:
    return tuple(
        int(255 * part) for part in colorsys.hsv_to_rgb(label * _GOLDEN_SECTION % 1, 0.7, 1)
    )


def drawn(rgb: np.ndarray, detections: Sequence[Detection]) -> Any:
    """A Pillow image, with the best detection on top."""
    from PIL import Image, ImageDraw, ImageFont

    pixels = rgb.astype(np.float32)
    for found in reversed(detections):
        if found.mask is not None:
            part, covered = pixels[found.mask.region()], found.mask.pixels
            part[covered] += _MASK_OPACITY * (np.array(_colour(found.label)) - part[covered])
    picture = Image.fromarray(pixels.round().astype(np.uint8))
    pen, line = ImageDraw.Draw(picture), max(max(picture.size) // 400, 1)
    font = ImageFont.load_default(8 + 4 * line)
    for found in reversed(detections):
        colour, corners = _colour(found.label), np.sort(found.box.reshape(2, 2), 0)
        pen.rectangle(corners.ravel().tolist(), outline=colour, width=line)
        # torchvision's scores are logits, so a point below 0 is unlikely to be seen.
        for x, y, score in [] if found.keypoints is None else found.keypoints.tolist():
            if score > 0:
                pen.ellipse([x - 2 * line, y - 2 * line, x + 2 * line, y + 2 * line], fill=colour)
        text, place = f"{found.name} {found.score:.2f}", tuple(corners[0].tolist())
        pen.rectangle(pen.textbbox(place, text, font), fill=colour)
        pen.text(place, text, "black", font)
    return picture
