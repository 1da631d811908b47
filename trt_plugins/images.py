"""Reads photos as people have them: turned by a tag, grey, with a palette, or of 16 bits."""

import numpy as np

from trt_plugins.errors import PluginError, first_line, import_extra
from trt_plugins.files import PathLike


def read_image(path: PathLike) -> np.ndarray:
    """Upright RGB from 0 to 255. A grey image of 16 bits keeps its finer steps as fractions."""
    import_extra("PIL")
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PluginError(f"cannot read {path}: {first_line(error)}") from None
    if image.mode == "F":
        raise PluginError(f"cannot read {path}: it has floats, expected 8 or 16 bits a channel")
    if image.mode.startswith("I"):
        # Pillow's own conversion would clip these values at 255.
        grey = np.asarray(image).astype(np.float32) / 257
        return np.stack([grey] * 3, axis=-1)
    return np.asarray(image.convert("RGBA").convert("RGB"))
