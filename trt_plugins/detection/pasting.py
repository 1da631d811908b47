"""Pastes each box's small mask into its image, as two matrix products.

The functions take PyTorch's tensors or NumPy's arrays, and `xp` is that module. Masks are
[..., h, w], boxes [..., 4], and `rows` and `columns` are the coordinates of the pixels to fill.
"""

from typing import Any

from trt_plugins.detection.description import MMDETECTION, TORCHVISION


def _weights(xp: Any, positions: Any, inside: Any, cells: int) -> Any:
    """Linear interpolation at `positions`, with zeros beyond the cells: [..., pixels, cells]."""
    device = {} if xp.__name__ == "numpy" else {"device": positions.device}
    centres = xp.arange(cells, dtype=positions.dtype, **device)
    positions = xp.where(inside, positions, -1.0)
    return (1 - abs(positions[..., None] - centres)).clip(min=0)


def _as_torchvision(xp: Any, start: Any, end: Any, pixels: Any, cells: int) -> Any:
    """It frames the mask with one cell of zeros, and stretches that over whole pixels."""
    centre, half = (end + start) * 0.5, (end - start) * 0.5 * ((cells + 2) / cells)
    first, last = xp.trunc(centre - half), xp.trunc(centre + half)
    step = (cells + 2) / (last - first + 1).clip(min=1)
    positions = (pixels - first + 0.5) * step - 1.5
    return _weights(xp, positions, (pixels >= first) & (pixels <= last), cells)


def _as_mmdetection(xp: Any, start: Any, end: Any, pixels: Any, cells: int) -> Any:
    """It samples at the pixels' centres. A box without width shows the middle of its mask."""
    is_flat = end == start
    shares = xp.where(is_flat, 0.5, (pixels + 0.5 - start) / xp.where(is_flat, 1.0, end - start))
    inside = (pixels >= xp.floor(start) - 1) & (pixels < xp.ceil(end) + 1)
    return _weights(xp, shares * cells - 0.5, inside, cells)


_RULES = {TORCHVISION: _as_torchvision, MMDETECTION: _as_mmdetection}


def pasted(xp: Any, framework: str, masks: Any, boxes: Any, rows: Any, columns: Any) -> Any:
    """Probabilities [..., rows, columns], as that framework computes them."""
    rule = _RULES[framework]
    down = rule(xp, boxes[..., 1:2], boxes[..., 3:4], rows, masks.shape[-2])
    across = rule(xp, boxes[..., 0:1], boxes[..., 2:3], columns, masks.shape[-1])
    return down @ masks @ across.swapaxes(-1, -2)
