"""Seeded random calls of every op, each with a reference. One table serves every host and device.

A `tiny` case suits gradcheck. A `usual` one has the geometry of real networks, which the tuned
kernels take, at awkward sizes.
"""

import functools
import math
import random
from dataclasses import dataclass

import torch
import torchvision
from torch.nn import functional

from models import stock
from support import windows
from trt_plugins import ops


@dataclass
class Case:
    ours: object
    reference: object
    features: list
    # Boxes, coordinates and indices, which keep their type.
    others: tuple = ()
    exact: bool = False

    def inputs(self, dtype=torch.float32, device="cpu"):
        return [x.to(device, dtype, copy=True) for x in self.features] + [
            x.to(device, copy=True) for x in self.others
        ]


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.tiny = self.usual = False

    def size(self, most, tiny_most=4, least=1):
        return self.randint(least, max(least, tiny_most if self.tiny else most))

    def ints(self, count, least, most):
        return [self.randint(least, most) for _ in range(count)]

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def uniform_tensor(self, *shape):
        return torch.rand(shape, generator=self.generator)

    def scores(self, *shape):
        """Input for a maximum, with many ties except where it is differentiated numerically."""
        return self.normal(*shape) if self.tiny else (self.normal(*shape) * 4).round() / 4


def both(ours, reference, **options):
    return functools.partial(ours, **options), functools.partial(reference, **options)


def carafe(draw, fused=False):
    kernel = draw.choice([3, 5, 5, 7] if draw.usual else [1, 3] if draw.tiny else [1, 3, 5, 9])
    groups, scale = draw.size(3, 2), draw.choice([1, 2, 2] if draw.tiny else [1, 2, 2, 3, 4])
    batch, height, width = draw.size(2, 2), draw.size(21, 3), draw.size(45, 3)
    channels = draw.size(21, 2)
    if draw.usual and draw.random() < 0.4:
        # Whole vectors, as in a feature pyramid.
        channels, scale, width = 8 * draw.size(4, least=2), 2, (width + 1) // 2
    features = draw.normal(batch, groups * channels, height, width)
    logits = 2 * draw.normal(batch, groups * (kernel * scale) ** 2, height, width)
    pair = (ops.carafe_logits, stock.carafe_logits) if fused else (ops.carafe, stock.carafe)
    masks = logits if fused else functional.pixel_shuffle(logits, scale) / (2 * kernel)
    return Case(
        *both(*pair, kernel_size=kernel, group_size=groups, scale_factor=scale), [features, masks]
    )


def correlation(draw):
    groups = draw.size(2, 2)
    options = {"groups": groups, "reduction": draw.choice(["mean", "sum"])}
    if draw.usual:
        stride, step = draw.choice([1, 1, 1, 2]), draw.choice([1, 1, 2, -1])
        patch = [draw.choice([1, 3, 4, 9]), draw.choice([3, 7, 9, 12, 21, 27])]
        options |= {
            "stride": [stride] * 2,
            "dilation_patch": [stride * draw.choice([1, 2, 3]), stride * step],
        }
        options["first_shift"] = draw.choice([None, [0, 0], [-stride, 6 * stride]])
        shape = (
            draw.size(2),
            groups * draw.size(45),
            draw.size(14),
            draw.choice([draw.size(80), 4 * draw.size(20)]),
        )
        if draw.random() < 0.25:
            # A group-wise stereo volume.
            options |= {
                "dilation_patch": [stride, -stride],
                "first_shift": [0, stride * draw.randint(0, 2)],
            }
            patch[0], shape = 1, (shape[0], groups * draw.size(8), *shape[2:])
            if draw.random() < 0.5:
                # GwcNet's.
                patch[1], shape = 8 * draw.size(3), (shape[0], groups * 8, *shape[2:])
        elif draw.random() < 0.25:
            # A window, as the sampler's and mmcv's layers may have.
            size = draw.choice([1, 3, 3, 5])
            options |= {"kernel_size": [size] * 2, "padding": [max(size // 2, 1)] * 4}
            shape = (*shape[:2], shape[2] + 2, shape[3] + 2)
    else:
        patch, shape = (
            draw.ints(2, 1, 3),
            (draw.size(2, 1), groups * draw.size(10, 2), *draw.ints(2, 5, 5 if draw.tiny else 12)),
        )
        options |= {name: draw.ints(2, 1, 2) for name in ("kernel_size", "stride", "dilation")}
        options |= {
            "padding": draw.ints(4, -1, 2),
            "dilation_patch": [draw.choice([-2, -1, 1, 2, 3]) for _ in "yx"],
        }
        options |= {
            "first_shift": draw.choice([None, draw.ints(2, -3, 2)]),
            "metric": draw.choice(["product", "absolute_difference"]),
        }
    return Case(
        *both(ops.correlation, stock.correlation, patch_size=patch, **options),
        [draw.normal(*shape), draw.normal(*shape)],
    )


def corr_lookup(draw):
    levels, radius, along_x = (
        draw.size(5 if draw.usual else 3, 2),
        draw.size(4, 1, 0),
        draw.random() < 0.3,
    )
    least = 2 ** (levels - 1)
    batch, channels, height, width = (
        draw.size(2, 1),
        draw.size(35, 2),
        draw.size(18, 3, least),
        draw.size(37, 3, least),
    )
    grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    coords = (grid + draw.choice([0.3, 2, 12]) * draw.normal(batch, 2, height, width)).float()[
        :, : 1 if along_x else 2
    ]

    def ours(fmap1, fmap2, coords, **options):
        pyramid = ops.corr_pyramid(fmap2, levels, along_x=along_x, **options)
        return ops.corr_lookup(
            fmap1, pyramid, coords, (0 if along_x else radius, radius), **options
        )

    def reference(fmap1, fmap2, coords):
        return stock.AllPairs(fmap1, fmap2, levels, radius, along_x)(coords)

    return Case(
        ours, reference, [draw.normal(batch, channels, height, width) for _ in "ab"], (coords,)
    )


def volume_lookup(draw):
    along_x, channels = draw.random() < 0.4, draw.choice([1, 1, draw.size(11, 2)])
    radius = 0 if along_x else draw.size(5, 1, 0), draw.size(4 if draw.usual else 9, 1, 0)
    batch, height, width = draw.size(3, 1), draw.size(7, 2), draw.size(11, 2)
    rows, columns = 1 if along_x else draw.size(15, 3), draw.size(21, 4)
    shapes = [
        (channels, max(rows >> at, 1), max(columns >> at, 1)) for at in range(draw.size(4, 2))
    ]
    # The axis that a stereo volume, or one of a single channel, does without.
    spare = (4,) if along_x else (3,) * (channels == 1 and draw.random() < 0.8)
    spread = torch.tensor([columns, rows]).view(2, 1, 1)
    coords = (1.6 * draw.uniform_tensor(batch, 2, height, width) - 0.3) * spread

    def ours(*inputs, **options):
        return ops.volume_lookup(inputs[:-1], inputs[-1], radius, **options)

    def reference(*inputs):
        *levels, coords = inputs
        planes = []
        for at, (level, shape) in enumerate(zip(levels, shapes, strict=True)):
            centres = coords.to(level.dtype) / 2**at
            x, y = centres[:, 0], torch.zeros_like(centres[:, 0]) if along_x else centres[:, 1]
            by_column, by_row = _tents(x, radius[1], shape[2]), _tents(y, radius[0], shape[1])
            cells = level.reshape(batch, height, width, *shape)
            planes.append(torch.einsum("nhwcyx,nhwix,nhwjy->ncijhw", cells, by_column, by_row))
        return torch.cat(planes, 1).flatten(1, 3)

    levels = [draw.normal(batch, height, width, *shape).squeeze(spare) for shape in shapes]
    return Case(ours, reference, levels, (coords[:, : 1 if along_x else 2],))


def _tents(centres, radius, size):
    """The weight of each of `size` cells, in a linear sample at each offset from each centre."""
    places = centres[..., None] + torch.arange(-radius, radius + 1).to(centres)
    return (1 - (places[..., None] - torch.arange(size).to(centres)).abs()).clamp(min=0)


def _convolution_operands(draw, sizes, kernel, groups, channels, transposed):
    inner, outer = channels if transposed else channels[::-1]
    weight = draw.normal(groups * inner, outer, *kernel) / math.sqrt(
        channels[0] * math.prod(kernel)
    )
    bias = [draw.normal(groups * channels[1])] * (draw.random() < 0.6)
    return [3 * draw.normal(draw.size(3, 2), groups * channels[0], *sizes), weight, *bias]


def conv_transpose(draw):
    axes, groups = draw.choice([2, 2, 2, 1, 3]), draw.size(3, 2)
    kernel, stride, dilation = (
        draw.ints(axes, 1, 2 if draw.tiny else 5),
        draw.ints(axes, 1, 3),
        draw.ints(axes, 1, 2),
    )
    padding = [draw.randint(0, (size - 1) // 2) for size in kernel]
    channels, sizes = (draw.size(7, 2), draw.size(7, 2)), [draw.size(9, 3) for _ in range(axes)]
    output_padding = None
    if draw.usual:
        square = draw.choice(
            [(4, 2, 1), (4, 2, 0), (3, 2, 1), (2, 2, 0), (8, 4, 2), (9, 3, 3), (3, 1, 1)][
                : 7 if axes < 3 else 4
            ]
        )
        if draw.random() < 0.8:
            kernel, stride, padding, dilation = ([value] * axes for value in (*square, 1))
        channels = draw.choice([(1, 1), (draw.size(40), draw.size(20))])
        sizes = [
            draw.size([900, 45, 11][axes - 1], least=[300, 17, 7][axes - 1]) for _ in range(axes)
        ]
        if draw.random() < (0.7 if channels == (1, 1) else 0.4):
            sizes[-1] = sizes[-1] // 4 * 4
            output_padding = [
                (size - step) % 2 * (step > 1) for size, step in zip(kernel, stride, strict=True)
            ]
        layer = draw.random()
        if layer < 0.15:
            # A U-Net's.
            kernel = stride = [*draw.ints(axes - 1, 1, 3), 2]
            padding, dilation, output_padding = [0] * axes, [1] * axes, [0] * axes
            sizes[-1], channels = sizes[-1] // 4 * 4, (draw.size(70), 2 * draw.size(20, least=4))
        elif layer < 0.3:
            # A network's last.
            groups, channels = 1, (draw.choice([draw.size(70), 8 * draw.size(9)]), draw.size(3))
        elif layer < 0.7 and axes == 1:
            # An inverse STFT.
            stride, dilation, sizes = [draw.randint(33, 140)], [1], [draw.size(20, least=4)]
            kernel, padding = [draw.choice([4 * stride[0], 150])], [draw.randint(0, 100)]
            channels = draw.choice([(1, 1), (draw.size(150), draw.size(2))])
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options["output_padding"] = output_padding or [draw.randrange(step) for step in stride]
    activation = draw.choice([None, "relu", "relu6"])

    def reference(*operands):
        return windows.activate(
            getattr(functional, f"conv_transpose{axes}d")(*operands, **options), activation
        )

    operands = _convolution_operands(draw, sizes, kernel, groups, channels, True)
    return Case(
        functools.partial(ops.conv_transpose, activation=activation, **options), reference, operands
    )


def _window(draw, axes):
    """Sizes, a kernel and the options of a window that fits."""
    most = 2 if draw.tiny or axes > 4 else 3 if axes > 2 else 4
    kernel, dilation = draw.ints(axes, 1, most), [draw.choice([1, 1, 2]) for _ in range(axes)]
    centered = [draw.random() < 0.3 for _ in range(axes)]
    padding = [
        0 if centered[at % axes] else draw.randint(0, kernel[at % axes] // 2)
        for at in range(2 * axes)
    ]
    spare = 1 if axes > 4 else draw.size([40, 14, 5, 3][axes - 1], 1)
    sizes = [
        step * (size - 1) + 1 + draw.randint(0, spare)
        for size, step in zip(kernel, dilation, strict=True)
    ]
    return (
        sizes,
        kernel,
        {
            "stride": draw.ints(axes, 1, 3),
            "padding": padding,
            "dilation": dilation,
            "centered": centered,
        },
    )


def conv(draw):
    axes, groups = (
        draw.choice([1, 2, 3, 4, 4, 5, 6][: 5 if draw.tiny or draw.usual else 7]),
        draw.size(2, 2),
    )
    sizes, kernel, options = _window(draw, axes)
    channels = draw.size(5, 2), draw.size(5, 2)
    if draw.usual:
        sizes = [
            draw.size([900, 40, 13, 8][axes - 1], least=[500, 30, 11, 7][axes - 1])
            for _ in range(axes)
        ]
        channels = draw.choice([1, 3, 16, 21]), draw.choice([1, 16, 37])
        options["stride"] = [draw.choice([1, 1, 1, 2]) for _ in range(axes)]
    options |= {"groups": groups, "activation": draw.choice([None, "relu", "relu6"])}
    return Case(
        *both(ops.conv, windows.conv, **options),
        _convolution_operands(draw, sizes, kernel, groups, channels, False),
    )


def roi_pool(draw):
    sizes = draw.size(23), draw.size(31)
    if draw.usual and draw.random() < 0.2:
        # Up to several times what a GPU's shared memory holds.
        sizes = draw.choice([(draw.size(300, least=60), 130), (draw.size(25, least=9), 1500)])
    x = draw.scores(draw.size(3, 2), draw.size(19, 2), *sizes)
    convention, scale = (
        draw.choice(["torchvision", "torchvision", "mmcv", "cntk_relative"]),
        draw.choice([1, 0.25, 1 / 3]),
    )
    count = draw.size(200 if draw.usual and convention == "torchvision" else 9, 3)
    corners = draw.uniform_tensor(count, 4) * 1.3 - 0.15
    if convention != "cntk_relative":
        ordered = torch.cat([corners.view(-1, 2, 2).amin(1), corners.view(-1, 2, 2).amax(1)], 1)
        corners = torch.where(draw.uniform_tensor(count, 1) < 0.9, ordered, corners)
        corners = (2 * corners * torch.tensor([x.shape[3], x.shape[2]] * 2) / scale).round() / 2
    boxes = torch.cat([(draw.uniform_tensor(count, 1) * len(x)).floor(), corners], 1)
    options = {"output_size": (draw.size(7, 2), draw.size(7, 2)), "spatial_scale": scale}
    ours, reference = both(ops.roi_pool, stock.roi_pool, convention=convention, **options)

    def by_torchvision(x, boxes):
        return torchvision.ops.roi_pool(x.float(), boxes, **options).to(x.dtype)

    return Case(
        ours,
        by_torchvision if convention == "torchvision" and not draw.tiny else reference,
        [x],
        (boxes,),
        exact=True,
    )


def roi_pyramid(draw):
    count, batch, channels = draw.size(4, 2), draw.size(3, 2), draw.size(19, 2)
    if draw.usual:
        channels = draw.choice([channels, 8 * draw.size(10)])
    height, width = draw.size(23), draw.size(31)
    maps = [
        draw.scores(batch, channels, math.ceil(height / 2**at), math.ceil(width / 2**at))
        for at in range(count)
    ]
    scales = [0.25 / 2**at for at in range(count)]
    thresholds = [height * width / 4 * 3**at for at in range(count - 1)]
    box_count, size = draw.size(40 if draw.usual else 9, 3), (draw.size(9, 2), draw.size(9, 2))
    corners = draw.uniform_tensor(box_count, 2, 2) * 1.4 - 0.2
    corners = corners * torch.tensor([4 * width, 4 * height])
    images = (draw.uniform_tensor(box_count, 1) * batch).floor()
    boxes = torch.cat([images, corners.amin(1), corners.amax(1)], 1)
    align = {"sampling_ratio": draw.choice([0, 0, 2, 2, 3]), "aligned": draw.random() < 0.5}
    convention = draw.choice([None] * 6 + ["torchvision", "mmcv"])
    options = {"mode": "max", "convention": convention} if convention else align

    def ours(*inputs, **more):
        return ops.roi_pyramid(inputs[:-1], inputs[-1], size, scales, thresholds, **options, **more)

    def reference(*inputs):
        *maps, boxes = inputs
        areas = torchvision.ops.box_area(boxes[:, 1:]).view(-1, 1, 1, 1)
        result = 0
        for x, scale, least in zip(maps, scales, [0, *thresholds], strict=True):
            if convention:
                pooled = stock.roi_pool(x, boxes, size, scale, convention)
            else:
                pooled = torchvision.ops.roi_align(x, boxes.to(x.dtype), size, scale, **align)
            result = torch.where(areas >= least, pooled, result)
        return result

    return Case(ours, reference, maps, (boxes,), exact=bool(convention))


def corner_pool(draw):
    sizes = [draw.choice([draw.size(20), 8 * draw.size(20, 1), draw.size(300)]) for _ in "yx"]
    x = draw.scores(draw.size(2, 1), draw.size(5, 2), *sizes)
    mode = draw.choice(["top", "bottom", "left", "right"])
    # A slope makes the maximum change all along the scan, not only at its start.
    slope = torch.arange(sizes[0])[:, None] if mode in ("top", "bottom") else torch.arange(sizes[1])
    x = x + slope / 8 * (-1 if mode in ("top", "left") else 1)
    return Case(*both(ops.corner_pool, stock.corner_pool, mode=mode), [x], exact=True)


def _pool(draw, function, **options):
    sizes, kernel, window = _window(draw, draw.randint(1, 4 if draw.tiny else 6))
    window["ceil_mode"], window["keep_outside_window"] = (
        draw.random() < 0.5,
        draw.random() < 0.3 and not draw.tiny,
    )
    if draw.usual and len(kernel) == 2:
        # A large window.
        kernel = draw.ints(2, 6, 9)
        sizes = [
            step * size + draw.randint(0, 30)
            for size, step in zip(kernel, window["dilation"], strict=True)
        ]
    elif draw.usual:
        sizes, kernel = [draw.size(23, least=2), draw.size(45, least=2)], [2, 2]
        window |= {
            "stride": kernel,
            "padding": [0] * 4,
            "dilation": [1, 1],
            "centered": [False] * 2,
            "ceil_mode": False,
        }
    x = draw.scores(draw.size(2, 1), draw.size(5, 2), *sizes)
    return Case(
        *both(function, windows.pool, kernel_size=kernel, **window, **options),
        [x],
        exact=function is ops.max_pool,
    )


def max_pool(draw):
    return _pool(
        draw,
        ops.max_pool,
        return_indices=draw.random() < 0.6,
        index_scope=draw.choice(["plane", "tensor"]),
    )


def avg_pool(draw):
    return _pool(
        draw,
        ops.avg_pool,
        count_include_pad=draw.random() < 0.5,
        divisor_override=draw.choice([None, None, 5]),
    )


def max_unpool(draw):
    axes = 2 if draw.usual else draw.randint(1, 3 if draw.tiny else 6)
    kernel = [2, 2] if draw.usual else draw.ints(axes, 1, 3 if axes < 4 else 2)
    stride = kernel if draw.usual or draw.tiny else draw.ints(axes, 1, 2)
    sizes = [size + draw.size([30, 21, 4, 2, 1, 1][axes - 1], 2) for size in kernel]
    scope = draw.choice(["plane", "tensor"])
    window = {"kernel_size": kernel, "stride": stride, "padding": [0] * 2 * axes}
    x, indices = windows.pool(
        draw.normal(draw.size(2, 1), draw.size(5, 2), *sizes),
        dilation=[1] * axes,
        centered=[False] * axes,
        ceil_mode=False,
        keep_outside_window=False,
        return_indices=True,
        index_scope=scope,
        **window,
    )
    x = draw.normal(*x.shape)
    if not draw.tiny and draw.random() < 0.5:
        strays = ((draw.uniform_tensor(*x.shape) * 1.4 - 0.2) * indices.max()).long()
        indices = torch.where(
            draw.uniform_tensor(*x.shape) < draw.choice([0.005, 0.5]), strays, indices
        )
    ours = functools.partial(ops.max_unpool, output_size=sizes, index_scope=scope, **window)
    return Case(
        ours,
        functools.partial(windows.unpool, sizes=sizes, index_scope=scope),
        [x],
        (indices,),
        exact=True,
    )


TABLE = {
    "carafe": carafe,
    "carafe_logits": functools.partial(carafe, fused=True),
    "correlation": correlation,
    "corr_lookup": corr_lookup,
    "volume_lookup": volume_lookup,
    "conv_transpose": conv_transpose,
    "conv": conv,
    "roi_pool": roi_pool,
    "roi_pyramid": roi_pyramid,
    "corner_pool": corner_pool,
    "max_pool": max_pool,
    "avg_pool": avg_pool,
    "max_unpool": max_unpool,
}


def make(name, seed, *, tiny=False, usual=None):
    """Odd seeds give usual cases, unless told otherwise."""
    draw = Draw(seed)
    draw.tiny, draw.usual = tiny, not tiny and (seed % 2 == 1 if usual is None else usual)
    return TABLE[name](draw)
