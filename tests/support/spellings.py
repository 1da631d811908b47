"""CARAFE and correlation as people write them in plain PyTorch, and code that only looks so.

test_recognition.py collects the functions whose names start with carafe, convex, correlation or stereo.
"""

import itertools

import numpy as np
import onnx
import torch
from torch.nn import functional

from support.onnx_files import random

AXES = {0: "n", 2: "h", 3: "w"}
#: The others take two maps of six channels.
CHANNELS_OF_B = {
    "carafe_by_einsum": 36,
    "carafe_by_matrix_product": 36,
    "carafe_in_groups": 72,
    "carafe_tap_by_tap": 9,
    "carafe_with_reversed_taps": 9,
    "convex_upsampling": 36,
}


class Pair(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


def feed(size, channels_of_b=6, dtype=np.float32):
    n, height, width = size
    both = random(n, 6 + channels_of_b, height, width, dtype=dtype)
    return {"a": both[:, :6].copy(), "b": both[:, 6:].copy()}


def stock(function, folder, example, axes=(AXES, AXES), dynamo=False, **options):
    if axes and dynamo:
        options["dynamic_shapes"] = axes
    elif axes:
        options["dynamic_axes"] = dict(zip("ab", axes, strict=True))
    path, inputs = folder / "stock.onnx", tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(
        Pair(function).eval(),
        inputs,
        path,
        input_names=["a", "b"],
        dynamo=dynamo,
        verbose=False,
        **options,
    )
    return onnx.load(path)


def windows(x, size, dilation=1):
    """`[N, C, size * size, H, W]`: each pixel's neighbours, with zeros outside the map."""
    columns = functional.unfold(x, size, dilation=dilation, padding=size // 2 * dilation)
    return columns.reshape(*x.shape[:2], size * size, *x.shape[2:])


def shifted(x, reach, step=1, **padding):
    """A copy of the map for each shift of up to `reach` pixels, row by row."""
    height, width = x.shape[2:]
    padded = functional.pad(x, [reach] * 4, **padding)
    corners = itertools.product(range(0, 2 * reach + 1, step), repeat=2)
    return [padded[:, :, top : top + height, left : left + width] for top, left in corners]


def carafe_by_einsum(x, logits):
    masks = functional.pixel_shuffle(logits, 2).softmax(1)
    larger = functional.interpolate(x, scale_factor=2.0)
    return torch.einsum("nkhw,nckhw->nchw", masks, windows(larger, 3, dilation=2))


def carafe_by_matrix_product(x, logits):
    n, channels, height, width = x.shape
    masks = functional.pixel_shuffle(logits, 2).softmax(1).unfold(2, 2, 2).unfold(3, 2, 2)
    masks = masks.reshape(n, 9, height, width, 4).permute(0, 2, 3, 1, 4)
    taps = functional.pad(x, [1] * 4).unfold(2, 3, 1).unfold(3, 3, 1)
    taps = taps.reshape(n, channels, height, width, 9).permute(0, 2, 3, 1, 4)
    mixed = (taps @ masks).reshape(n, height, width, -1).permute(0, 3, 1, 2)
    return functional.pixel_shuffle(mixed, 2)


def carafe_in_groups(x, logits):
    n, channels, height, width = x.shape
    masks = functional.pixel_shuffle(logits, 2)
    taps = functional.interpolate(windows(x, 3).flatten(1, 2), scale_factor=2.0)
    taps = taps.view(n, 2, channels // 2, 9, 2 * height, 2 * width)
    return (taps * masks.view(n, 2, 1, 9, 2 * height, 2 * width)).sum(3).flatten(1, 2)


def carafe_tap_by_tap(x, masks):
    return sum(tap * masks[:, at : at + 1] for at, tap in enumerate(shifted(x, 1)))


def convex_upsampling(flow, logits):
    n, channels, height, width = flow.shape
    masks = logits.view(n, 1, 9, 2, 2, height, width).softmax(2)
    taps = functional.unfold(2 * flow, 3, padding=1).view(n, channels, 9, 1, 1, height, width)
    cells = (masks * taps).sum(2).permute(0, 1, 4, 2, 5, 3)
    return cells.reshape(n, channels, 2 * height, 2 * width)


def correlation_by_slices(a, b):
    return torch.cat([(a * moved).mean(1, keepdim=True) for moved in shifted(b, 2, step=2)], 1)


def correlation_by_unfold(a, b):
    return (a.unsqueeze(2) * windows(b, 3)).sum(1) / a.shape[1] ** 0.5


def correlation_with_activations(a, b):
    planes = [functional.leaky_relu((moved * a).mean(1), 0.1) for moved in shifted(b, 1)]
    return torch.stack(planes, 1)


def correlation_among_others(a, b):
    planes = [(a * moved).sum(1, keepdim=True) for moved in shifted(b, 1)]
    return torch.cat([a, *planes, b], 1)


def correlation_channels_last(a, b):
    a, moved = a.permute(0, 2, 3, 1), torch.stack(shifted(b, 1), -1).permute(0, 2, 3, 1, 4)
    return (a.unsqueeze(3) @ moved).squeeze(3).unflatten(3, (3, 3)).transpose(3, 4)


def stereo_by_assignment(left, right):
    n, _, height, width = left.shape
    volume = left.new_zeros(n, 4, height, width)
    for d in range(4):
        volume[:, d, :, d:] = (left[..., d:] * right[..., : width - d]).mean(1)
    return volume


def _group_volume(left, right, prepare):
    n, _, height, width = left.shape
    volume = left.new_zeros(n, 2, 4, height, width)
    for d in range(4):
        pair = (left[..., d:], right[..., :-d]) if d else (left, right)
        a, b = (prepare(x.reshape(n, 2, x.shape[1] // 2, height, x.shape[3])) for x in pair)
        volume[:, :, d, :, d:] = (a * b).mean(2)
    return volume


def stereo_in_groups(left, right):
    return _group_volume(left, right, lambda x: x)


def stereo_normalised(left, right):
    return _group_volume(left, right, lambda x: functional.normalize(x, dim=2))


def stereo_divided_by_norms(left, right):
    return _group_volume(left, right, lambda x: x / (torch.norm(x, 2, 2, True) + 1e-5))


def stereo_by_padded_planes(left, right):
    planes = [(left[..., d:] * right[..., : -d or None]).sum(1) for d in range(4)]
    return torch.stack([functional.pad(plane, (d, 0)) for d, plane in enumerate(planes)], 1)


def stereo_by_negative_padding(left, right):
    return torch.stack([(left * functional.pad(right, (d, -d))).sum(1) for d in range(4)], 1)


def stereo_by_flipped_windows(left, right):
    moved = functional.pad(right, (3, 0)).unfold(3, 4, 1).flip(4).permute(0, 1, 4, 2, 3)
    a, b = (functional.normalize(x, dim=1) for x in (left.unsqueeze(2).expand_as(moved), moved))
    return (a * b).sum(1)


def stereo_from_all_pairs(left, right):
    scores = torch.einsum("nchx,nchz->nhxz", left, right)
    columns = torch.arange(left.shape[3])[:, None] - torch.arange(4)
    band = scores.gather(3, columns.clamp(min=0).expand(*scores.shape[:3], 4))
    return (band * (columns >= 0)).permute(0, 3, 1, 2)


def volume(a, copies, product=torch.mul, after=lambda plane: plane):
    return torch.stack([after(product(a, moved).sum(1)) for moved in copies], 1)


def correlation_of_differences(a, b):
    return volume(a, shifted(b, 1), lambda a, b: (a - b).abs())


def correlation_with_pooled_planes(a, b):
    return volume(
        a, shifted(b, 1), after=lambda plane: functional.avg_pool2d(plane[:, None], 3, 1, 1)
    )


def correlation_with_strides(a, b):
    return volume(a[..., ::2, ::2], [moved[..., ::2, ::2] for moved in shifted(b, 2, step=2)])


def correlation_by_one_hot_filters(a, b):
    filters = torch.eye(9).view(9, 1, 3, 3).repeat(6, 1, 1, 1)
    moved = functional.conv2d(b, filters, padding=1, groups=6)
    return (a.unsqueeze(2) * moved.reshape(b.shape[0], 6, 9, *b.shape[2:])).sum(1)


def correlation_with_itself(a, b):
    return volume(a, shifted(a, 1)[::-1]), b + 1


def correlation_twice(a, b):
    return torch.cat([volume(a, shifted(b, 1)), volume(a, shifted(b, 2, step=2))], 1)


def correlation_twice_in_one_list(a, b):
    return volume(a, shifted(b, 1) + shifted(b, 2, step=2))


def correlation_by_assignment(a, b):
    planes = a.new_zeros(a.shape[0], 9, *a.shape[2:])
    for at, moved in enumerate(shifted(b, 1)):
        planes[:, at] = (a * moved).sum(1)
    return planes


def stereo_by_diagonals(left, right):
    scores = left.permute(0, 2, 3, 1) @ right.permute(0, 2, 1, 3)
    return torch.stack([functional.pad(scores.diagonal(-d, 2, 3), (d, 0)) for d in range(3)], 1)


def carafe_with_reversed_taps(x, masks):
    return (windows(x, 3).flip(2) * masks.unsqueeze(1)).sum(2)


def correlation_by_grids(a, b):
    """Right only at the size that it is exported at."""
    height, width = map(int, b.shape[2:])
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    copies = []
    for down, right in itertools.product((-1, 0, 1), repeat=2):
        grid = torch.stack([(columns + right) / (width - 1), (rows + down) / (height - 1)], -1)
        grid = (2 * grid - 1).expand(b.shape[0], -1, -1, -1)
        copies.append(functional.grid_sample(b, grid, align_corners=True))
    return volume(a, copies)


def _first_columns(x, count):
    return x * (torch.arange(x.shape[-1]) < count)


def _with_a_shared_product(a, b):
    products = [a * moved for moved in shifted(b, 1)]
    return torch.stack([product.sum(1) for product in products], 1), products[4]


def _with_one_pixel_missing(a, b):
    mask = torch.ones(7, 10)
    mask[3, 5] = 0
    return volume(a, [moved * mask if at == 2 else moved for at, moved in enumerate(shifted(b, 1))])


def _with_a_shift_that_grows(a, b):
    far = b.shape[3] // 64 + 2
    return volume(a, [functional.pad(b, (d, 0))[..., : b.shape[3]] for d in (0, 1, far)])


#: Each is given two maps of six channels. It is left as it is, for the reason beside it.
LOOK_ALIKES = {
    "reflected": (lambda a, b: volume(a, shifted(b, 1, mode="reflect")), "reflects the border"),
    "repeated": (lambda a, b: volume(a, shifted(b, 1, mode="replicate")), "repeats the border"),
    "filled": (lambda a, b: volume(a, shifted(b, 1, value=-1.0)), "another number than zero"),
    "rolled": (lambda a, b: volume(a, [b.roll(d, 3) for d in range(4)]), "not zeros"),
    "uneven": (
        lambda a, b: volume(a, [functional.pad(b, (d, -d)) for d in (0, 1, 3)]),
        "not evenly spaced",
    ),
    "clamped": (
        lambda a, b: volume(a, shifted(b, 1), lambda a, b: (a * b).clamp(-100, 100)),
        "Clip",
    ),
    "biased": (
        lambda a, b: volume(a, shifted(b, 1), after=lambda plane: plane + 1e-6),
        "than zero",
    ),
    "rounded": (lambda a, b: volume(a, shifted(b, 1), lambda a, b: a * b.half().float()), "Cast"),
    "weighted": (
        lambda a, b: volume(a, [x * (1 + at / 1e6) for at, x in enumerate(shifted(b, 1))]),
        "scaled alike",
    ),
    "cut to 64 columns": (
        lambda a, b: volume(a, shifted(b, 1), after=lambda plane: plane[..., :64]),
        "size of its own",
    ),
    "masked from column 64": (
        lambda a, b: volume(a, shifted(b, 1), after=lambda plane: _first_columns(plane, 64)),
        "has zeros, at some size",
    ),
    "summed over five channels": (
        lambda a, b: volume(a, shifted(b, 1), lambda a, b: (a * b)[:, :5]),
        "do not form rows and columns",
    ),
    "squared differences": (
        lambda a, b: volume(a, shifted(b, 1), lambda a, b: (a - b) ** 2),
        "powers",
    ),
    "divided by data": (
        lambda a, b: volume(a, shifted(b, 1), after=lambda plane: plane / a[:, 0]),
        "meet Div .* before they are joined",
    ),
    "both maps shifted": (
        lambda a, b: volume(1, map(torch.mul, shifted(a, 1), shifted(b, 1)[::-1]), lambda _, x: x),
        "do not form rows and columns",
    ),
    "a pool that may overhang": (
        lambda a, b: volume(
            a, shifted(b, 1), after=lambda plane: functional.avg_pool2d(plane[:, None], 2)
        ),
        "smaller than the window",
    ),
    "a shift that grows": (_with_a_shift_that_grows, "not evenly spaced"),
    "a shared product": (_with_a_shared_product, "needed elsewhere"),
    "one pixel missing": (_with_one_pixel_missing, "size of its own|has zeros"),
    "a dilated window": (
        lambda a, b: (
            windows(a, 3, dilation=2) * torch.cat([b, b[:, :3]], 1).softmax(1)[:, None]
        ).sum(2),
        "adjacent pixels",
    ),
}
