"""References for sliding windows at any rank, built on an explicit table of what each window reads."""

import itertools
import math

import torch


def axis_geometry(
    size, kernel, stride, dilation, begin, end, centered, ceil_mode=False, keep_outside=False
):
    """The number of windows and the leading pad."""
    span = dilation * (kernel - 1) + 1
    if centered:
        count = -(-size // stride)
        return count, (span - 1) // 2 - (size - 1 - (count - 1) * stride) // 2
    count = (math.ceil if ceil_mode else math.floor)((size + begin + end - span) / stride) + 1
    return count - (ceil_mode and not keep_outside and (count - 1) * stride >= size + begin), begin


def table(sizes, counts, kernel, strides, dilations, pads):
    """For each window and tap: its position per axis, its flat position, and whether it is inside."""
    windows = torch.tensor(list(itertools.product(*map(range, counts))))
    taps = torch.tensor(list(itertools.product(*map(range, kernel))))
    positions = (
        windows[:, None] * torch.tensor(strides)
        - torch.tensor(pads)
        + taps * torch.tensor(dilations)
    )
    inside = ((positions >= 0) & (positions < torch.tensor(sizes))).all(-1)
    steps = torch.tensor([math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))])
    return positions, (positions * steps).sum(-1) * inside, inside


def slide(x, kernel, strides, dilations, padding, centered, **rounding):
    axes = len(kernel)
    per_axis = zip(
        x.shape[2:],
        kernel,
        strides,
        dilations,
        padding[:axes],
        padding[axes:],
        centered,
        strict=True,
    )
    counts, pads = zip(*(axis_geometry(*axis, **rounding) for axis in per_axis), strict=True)
    return counts, *table(x.shape[2:], counts, kernel, strides, dilations, pads)


def activate(y, activation):
    return (
        y
        if activation is None
        else y.relu()
        if activation == "relu"
        else torch.nn.functional.relu6(y)
    )


def conv(x, weight, bias=None, *, stride, padding, dilation, groups, activation, centered):
    counts, _, flat, inside = slide(x, weight.shape[2:], stride, dilation, padding, centered)
    cells = (x.flatten(2)[:, :, flat] * inside).unflatten(1, (groups, -1))
    y = torch.einsum(
        "ngiwt,goit->ngow", cells, weight.flatten(2).unflatten(0, (groups, -1))
    ).flatten(1, 2)
    return activate(y if bias is None else y + bias[:, None], activation).unflatten(2, counts)


def pool(
    x,
    *,
    kernel_size,
    stride,
    padding,
    dilation,
    centered,
    ceil_mode,
    keep_outside_window,
    **options,
):
    rounding = {"ceil_mode": ceil_mode, "keep_outside": keep_outside_window}
    counts, positions, flat, inside = slide(
        x, kernel_size, stride, dilation, padding, centered, **rounding
    )
    cells = x.flatten(2)[:, :, flat]
    if "count_include_pad" in options:
        ends = torch.tensor(x.shape[2:]) + torch.tensor(padding[len(counts) :])
        padded = ((positions < ends) | torch.tensor(centered)).all(-1)
        counted = (padded if options["count_include_pad"] else inside).sum(-1).clamp(min=1)
        return ((cells * inside).sum(-1) / (options["divisor_override"] or counted)).unflatten(
            2, counts
        )
    values, taps = cells.masked_fill(~inside, -math.inf).max(-1)
    if not options["return_indices"]:
        return values.unflatten(2, counts)
    indices = flat[torch.arange(len(flat)), taps]
    if options["index_scope"] == "tensor":
        indices = indices + torch.arange(math.prod(x.shape[:2])).view(*x.shape[:2], 1) * math.prod(
            x.shape[2:]
        )
    return values.unflatten(2, counts), indices.masked_fill(~inside.any(-1), -1).unflatten(
        2, counts
    )


def unpool(x, indices, sizes, index_scope):
    regions = 1 if index_scope == "tensor" else math.prod(x.shape[:2])
    targets = math.prod(x.shape[:2]) * math.prod(sizes) // regions
    owners = [
        [x[0, 0].numel() * math.prod(x.shape[:2]) // regions] * targets for _ in range(regions)
    ]
    for region, row in enumerate(indices.reshape(regions, -1).tolist()):
        for source, target in enumerate(row):
            if 0 <= target < targets:
                owners[region][target] = source
    values = torch.nn.functional.pad(x.reshape(regions, -1), (0, 1))
    return values.gather(1, torch.tensor(owners)).view(*x.shape[:2], *sizes)
