"""Random calls of every op, with the shapes and attributes that real models use.

Each kind is a function that draws an op of builders.py, a shape and options.
"""

import functools
import math
from collections.abc import Callable
from random import Random
from typing import Any

from benchmarks.workloads import Row

Call = tuple[str, list[int], dict[str, Any]]
IMAGES = [(224, 224), (256, 192), (375, 1242), (436, 1024), (480, 640), (512, 512), (800, 1344)]
CHANNELS_AT_STRIDE = {
    2: [16, 24, 32, 64],
    4: [32, 48, 64, 96, 128, 256],
    8: [64, 96, 128, 192, 256],
    16: [96, 128, 196, 256, 512],
    32: [128, 256, 512, 1024],
}


def feature_map(random: Random, strides: tuple[int, ...] = (4, 8, 16, 32)) -> list[int]:
    """One level of an image backbone."""
    stride, image = random.choice(strides), random.choice(IMAGES)
    batch = random.choice([1, 1, 2, 4] if stride < 16 else [1, 2, 8])
    sizes = [math.ceil(size / stride) for size in image]
    return [batch, random.choice(CHANNELS_AT_STRIDE[stride]), *sizes]


def any_map(random: Random, axes: int) -> list[int]:
    """Of sound, an image or a volume. Longer maps have fewer channels."""
    if axes == 2:
        return feature_map(random)
    sounds = [[512, 200], [512, 861], [256, 1600], [192, 6888], [64, 24000], [32, 55104]]
    volumes = [[320, 4, 4, 4], [256, 8, 8, 8], [128, 12, 24, 20], [64, 12, 24, 78], [32] + [48] * 3]
    return [random.choice([1, 1, 2]), *random.choice(sounds if axes == 1 else volumes)]


def carafe(random: Random) -> Call:
    options = {
        "kernel_size": random.choice([3, 5, 5, 7]),
        "scale_factor": random.choice([1, 2, 2, 2, 3, 4]),
        "group_size": random.choice([1, 1, 1, 4]),
    }
    return random.choice(["carafe", "carafe_logits"]), feature_map(random, (8, 16, 32)), options


def carafe_few_channels(random: Random) -> Call:
    """Upsamples a flow, a disparity or class scores to the image's size."""
    scale = random.choice([4, 8, 16])
    shape = feature_map(random, (scale,))
    shape[:2] = random.choice([1, 2]), random.choice([1, 2, 2, 3, 19])
    options = {"kernel_size": random.choice([3, 3, 5]), "scale_factor": scale}
    return random.choice(["carafe", "carafe_logits"]), shape, options


def flow_correlation(random: Random) -> Call:
    patch, step = random.choice([(3, 1), (5, 1), (7, 1), (7, 2), (9, 1), (9, 2), (13, 1), (21, 2)])
    shape = feature_map(random, (4, 8, 16, 32) if patch < 10 else (8, 16))
    shape[0] = min(shape[0], 2 if patch < 10 else 1)
    return "correlation", shape, {"patch_size": [patch] * 2, "dilation_patch": [step] * 2}


def other_correlation(random: Random) -> Call:
    """With a window, a stride, padding, groups or the absolute difference."""
    variants: list[dict[str, Any]] = [
        {"kernel_size": [3, 3], "padding": [1] * 4},
        {"kernel_size": [3, 3], "stride": [2, 2]},
        {"kernel_size": [3, 3], "dilation": [2, 2], "padding": [2] * 4},
        {"kernel_size": [5, 5], "padding": [2] * 4},
        {"stride": [2, 2], "dilation_patch": [2, 2]},
        {"padding": [-4] * 4},
        {"metric": "absolute_difference"},
        {"groups": 4},
    ]
    options = {"patch_size": [random.choice([5, 7, 9])] * 2} | random.choice(variants)
    return "correlation", feature_map(random, (4, 8, 16)), options


def stereo_correlation(random: Random) -> Call:
    shape = feature_map(random, (4, 8))
    shape[0] = min(shape[0], 2)
    shape[1], groups = random.choice([(32, 1), (48, 1), (128, 1), (64, 16), (96, 8), (320, 40)])
    options: dict[str, Any] = {"patch_size": [1, random.choice([12, 24, 40, 41, 48, 64])]}
    return (
        "correlation",
        shape,
        options | {"dilation_patch": [1, -1], "first_shift": [0, 0], "groups": groups},
    )


def lookup(random: Random, stored: bool) -> Call:
    shape = feature_map(random, (8,))
    shape[:2] = random.choice([1, 1, 2]), random.choice([96, 128, 256])
    options = {"num_levels": random.choice([1, 2, 4, 4]), "radius": random.choice([3, 4, 4])}
    options |= {"lookups": 12, "along_x": random.choice([False, True]), "stored": stored}
    return "raft", shape, options


def _deconv(shape: list[int], outputs: int, groups: int, window: tuple[int, int]) -> Call:
    """The padding is what makes the result `stride` times as large."""
    kernel, stride = window
    options = {
        "outputs": outputs,
        "kernel": kernel,
        "stride": stride,
        "padding": (kernel - stride + 1) // 2,
        "output_padding": (kernel - stride) % 2,
        "groups": groups,
        "bias_and_relu": False,
    }
    return "deconv", shape, options


# Kernels and strides, by the number of axes.
_WINDOWS = {
    1: [(4, 2), (7, 3), (8, 4), (10, 5), (12, 2), (16, 8)],
    2: [(2, 2), (2, 2), (3, 1), (3, 2), (3, 2), (4, 2), (4, 2), (4, 4), (5, 2), (8, 4)],
    3: [(2, 2), (3, 2), (4, 2)],
}


def dense_deconv(random: Random, axes: int) -> Call:
    shape = any_map(random, axes)
    outputs = shape[1] // random.choice([1, 2, 2])
    return _deconv(shape, outputs, 1, random.choice(_WINDOWS[axes]))


def grouped_deconv(random: Random) -> Call:
    shape = feature_map(random)
    shape[1] = random.choice([64, 128, 256])
    groups, outputs = random.choice([2, 4, 8, 32]), shape[1] // random.choice([1, 2])
    return _deconv(shape, outputs, groups, random.choice([(2, 2), (3, 2), (4, 2)]))


def depthwise_deconv(random: Random, axes: int) -> Call:
    shape, window = any_map(random, axes), random.choice(_WINDOWS[axes])
    if axes == 2 and random.random() < 0.3:
        # Bilinear upsampling of class scores.
        stride = random.choice([8, 16, 32])
        shape, window = feature_map(random, (stride,)), (2 * stride, stride)
        shape[:2] = 1, random.choice([19, 21, 64])
    return _deconv(shape, shape[1], shape[1], window)


def few_output_deconv(random: Random) -> Call:
    """A network's last layer: an image, a flow, class scores or sound."""
    axes = random.choice([1, 2, 2, 2, 3])
    shape, window = any_map(random, axes), random.choice(_WINDOWS[axes])
    if random.random() < 0.25:
        # A flow or class scores in, as well as out.
        shape[1] = random.choice([2, 21])
        return _deconv(shape, shape[1], 1, window)
    return _deconv(shape, random.choice([1, 2, 3, 4]), 1, window)


def inverse_stft(random: Random) -> Call:
    kernel, frames = random.choice([16, 512, 1024, 4096]), random.choice([128, 431, 1000])
    return _deconv([1, kernel + 2, frames], 1, 1, (kernel, kernel // 4))


def conv4d(random: Random) -> Call:
    inputs, outputs = random.choice([(1, 10), (1, 16), (10, 10), (16, 16), (16, 1), (32, 64)])
    sizes = [random.choice([8, 13, 16, 20]), random.choice([13, 16, 25])] * 2
    options = {"outputs": outputs, "kernel": random.choice([3, 3, 5])}
    return "conv4d", [1, inputs, *sizes], options


def roi_pool(random: Random, averages: bool) -> Call:
    stride = random.choice([4, 8, 16, 32])
    shape = feature_map(random, (stride,))
    shape[:2] = random.choice([1, 2]), random.choice([64, 256, 256, 490 if stride > 8 else 96])
    options = {
        "boxes": random.choice([16, 100, 300, 1000]),
        "bins": random.choice([3, 6, 7, 7, 14]),
        "stride": stride,
        "percent_of_side": random.choice([[2, 10], [5, 50]]),
    }
    if averages:
        options |= {"sampling_ratio": random.choice([0, 2]), "aligned": random.random() < 0.5}
    return "roi_pool", shape, options


def nms(random: Random) -> Call:
    options = {
        "groups": random.choice([1, 5, 80]),
        "max_count": random.choice([100, 300, 1000, 2000]),
        "iou_threshold": random.choice([0.45, 0.7]),
    }
    return "nms", [random.choice([1, 1, 4]), random.choice([300, 1000, 4819, 8400, 25200])], options


def corner_pool(random: Random) -> Call:
    mode = random.choice(["top", "bottom", "left", "right"])
    return "corner_pool", feature_map(random), {"mode": mode}


def _pooling_window(random: Random) -> tuple[list[int], dict[str, Any]]:
    axes = random.choice([1, 2, 2, 2, 3])
    windows = [(2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 1), (3, 3, 0), (4, 4, 0)]
    kernel, stride, padding = random.choice(windows + [(5, 1, 2), (13, 1, 6)] * (axes == 2))
    shape = feature_map(random, (2, 4, 8, 16)) if axes == 2 else any_map(random, axes)
    return shape, {"kernel_size": kernel, "stride": stride, "padding": padding}


def pool(random: Random, mode: str) -> Call:
    shape, options = _pooling_window(random)
    options |= {"mode": mode, "ceil_mode": random.random() < 0.2}
    if mode == "max":
        options["return_indices"] = random.random() < 0.7
    return "pool", shape, options


def unpool(random: Random) -> Call:
    shape, options = _pooling_window(random)
    return "unpool", shape, options | {"index_scope": random.choice(["plane", "plane", "tensor"])}


KINDS: dict[str, Callable[[Random], Call]] = {
    "carafe": carafe,
    "carafe_few_channels": carafe_few_channels,
    "correlation_flow": flow_correlation,
    "correlation_stereo": stereo_correlation,
    "correlation_other": other_correlation,
    "lookup_on_demand": functools.partial(lookup, stored=False),
    "lookup_stored": functools.partial(lookup, stored=True),
    **{f"deconv_dense_{axes}d": functools.partial(dense_deconv, axes=axes) for axes in _WINDOWS},
    **{
        f"deconv_depthwise_{axes}d": functools.partial(depthwise_deconv, axes=axes)
        for axes in _WINDOWS
    },
    "deconv_grouped": grouped_deconv,
    "deconv_few_outputs": few_output_deconv,
    "deconv_inverse_stft": inverse_stft,
    "conv4d": conv4d,
    "roi_pool": functools.partial(roi_pool, averages=False),
    "roi_align": functools.partial(roi_pool, averages=True),
    "nms": nms,
    "corner_pool": corner_pool,
    "max_pool": functools.partial(pool, mode="max"),
    "avg_pool": functools.partial(pool, mode="avg"),
    "unpool": unpool,
}
# torchvision has no bfloat16 kernels, and boxes to suppress are always float32.
_TYPES = {"nms": ["float32"], "roi_pool": ["float16", "float32"]}
_USUAL_TYPES = ["float16"] * 3 + ["float32"] * 2 + ["bfloat16"]


def draw(kind: str, number: int, seed: int = 0) -> Row:
    """The same arguments always give the same call, whatever else is drawn."""
    random = Random(f"{seed} {kind} {number}")
    op, shape, options = KINDS[kind](random)
    types = [random.choice(_TYPES.get(op, _USUAL_TYPES))]
    tensor_cores = types if op in ("deconv", "conv4d") else ["float16", "bfloat16"]
    return Row(kind, op, shape, options, tensor_cores=tensor_cores, types=types)
