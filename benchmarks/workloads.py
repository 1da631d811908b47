"""Turns the rows of workloads.toml into inputs, our function, its peers, and the work involved."""

import functools
import math
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional

from models import stock
from trt_plugins import compat, ops
from trt_plugins.ops._layouts import preferring, to_channels_last

Function = Callable[..., Any]
Random = Callable[..., Tensor]


@dataclass
class Workload:
    inputs: list[Tensor]
    ours: Function
    # Eager forms. The first is also the reference.
    stock: dict[str, Function]
    multiply_adds: int = 0
    # The form that torch.compile does best with, and peers from other packages.
    compilable: Function | None = None
    others: dict[str, Function] = field(default_factory=dict)
    # Bytes moved beyond one read of each input and one write of each output.
    more_bytes: int = 0
    # The positions of the inputs that are not maps, but have as many axes.
    weights: tuple[int, ...] = ()

    def in_channels_last(self) -> "Workload":
        """The same work on channels-last maps, with our outputs channels-last too."""
        inputs = [
            x if at in self.weights else to_channels_last(x) for at, x in enumerate(self.inputs)
        ]
        ours = functools.partial(preferring, torch.channels_last, self.ours)
        return replace(self, inputs=inputs, ours=ours)


def carafe(random: Random, shape: list[int], fused: bool = False, **options: Any) -> Workload:
    kernel, groups, scale = options["kernel_size"], options["group_size"], options["scale_factor"]
    logits = random(shape[0], groups * (kernel * scale) ** 2, *shape[2:])
    ours, by_windows = (
        (ops.carafe_logits, stock.carafe_logits) if fused else (ops.carafe, stock.carafe)
    )
    by_taps = functools.partial(stock.carafe_by_taps, **options)
    return Workload(
        [random(*shape), logits if fused else stock.carafe_masks(logits, kernel, scale)],
        functools.partial(ours, **options),
        {"PyTorch, windows": functools.partial(by_windows, **options)}
        | ({} if fused else {"PyTorch, taps": by_taps}),
        math.prod(shape) * (kernel * scale) ** 2,
        None if fused else by_taps,
    )


def correlation(random: Random, shape: list[int], **options: Any) -> Workload:
    def localcorr(a: Tensor, b: Tensor) -> Tensor:
        from localcorr import get_localcorr_sampler

        sampler = get_localcorr_sampler(
            patch_size=options["patch_size"][0],
            dilation_patch=options.get("dilation_patch", [1])[0],
            corr_mode="localcorr_triton",
        )
        return sampler(a, b).flatten(1, 2) / a.shape[1]

    by_view = functools.partial(stock.correlation_by_view, **options)
    return Workload(
        [random(*shape), random(*shape)],
        functools.partial(ops.correlation, **options),
        {
            "PyTorch, slices": functools.partial(stock.correlation, **options),
            "PyTorch, view": by_view,
        },
        math.prod(shape) * math.prod(options["patch_size"]),
        by_view,
        {} if "groups" in options else {"localcorr": localcorr},
    )


def raft(
    random: Random, shape: list[int], num_levels: int, radius: int, lookups: int, flow: int
) -> Workload:
    """A `flow` of 0 stands for coordinates drawn at random over the whole map."""
    fmap1, (batch, _, height, width) = random(*shape), shape
    sizes = torch.tensor([width, height]).view(2, 1, 1)
    grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    coarse = flow * torch.randn(lookups * batch, 2, height // 16 + 2, width // 16 + 2)
    smooth = grid + functional.interpolate(coarse, (height, width), mode="bicubic")
    coords = (smooth if flow else torch.rand_like(smooth) * sizes).to(fmap1.device).chunk(lookups)

    def through(block: Function) -> Function:
        return lambda a, b, *updates: list(
            map(block(a, b, num_levels=num_levels, radius=radius), updates)
        )

    def localcorr(*arguments: Any, **settings: int) -> Any:
        from localcorr import get_localcorr_block

        return get_localcorr_block(*arguments, corr_mode="localcorr_triton", **settings)

    return Workload(
        [fmap1, random(*shape), *coords],
        through(compat.raft.CorrBlock),
        {"PyTorch, all pairs": through(stock.AllPairs)},
        lookups * math.prod(shape) * num_levels * (2 * radius + 2) ** 2,
        others={"localcorr": through(localcorr)},
    )


def roi_pool(random: Random, shape: list[int], boxes: int, bins: int) -> Workload:
    x, image = random(*shape), 16 * torch.tensor([shape[3], shape[2]])
    extents = (0.05 + 0.45 * torch.rand(boxes, 2)) * image
    corners = torch.rand(boxes, 2) * (image - extents)
    # Even numbers, which torchvision's half-precision boxes hold exactly.
    rois = (torch.cat([corners, corners + extents], 1) / 2).round() * 2
    rois = torch.cat([torch.arange(boxes)[:, None] * shape[0] // boxes, rois], 1)
    return Workload(
        [x, rois.to(x.device)],
        lambda x, rois: ops.roi_pool(x, rois, bins, 1 / 16),
        {
            "torchvision": lambda x, rois: torchvision.ops.roi_pool(
                x, rois.to(x.dtype), bins, 1 / 16
            )
        },
    )


def deconv(
    random: Random,
    shape: list[int],
    outputs: int,
    kernel: int,
    stride: int,
    padding: int,
    groups: int,
) -> Workload:
    weight = (
        random(shape[1], outputs // groups, kernel, kernel)
        * stride
        / kernel
        / math.sqrt(shape[1] // groups)
    )
    options = {"stride": stride, "padding": padding, "groups": groups}

    def cudnn(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.conv_transpose2d(x, weight, bias, **options).relu_()

    inputs = [random(*shape), weight, random(outputs)]
    reordered = [tensor.contiguous(memory_format=torch.channels_last) for tensor in inputs[:2]]
    return Workload(
        inputs,
        lambda x, weight, bias: ops.conv_transpose(
            x, weight, bias, stride, padding, 0, groups, 1, "relu"
        ),
        # Channels-last pays for no conversion, as in a network that is channels-last throughout.
        {
            "cuDNN": cudnn,
            "cuDNN channels-last": lambda x, weight, bias: cudnn(reordered[0], reordered[1], bias),
        },
        math.prod(shape) * weight[0].numel(),
        weights=(1,),
    )


def conv4d(random: Random, shape: list[int], outputs: int, kernel: int) -> Workload:
    weight = random(outputs, shape[1], *[kernel] * 4) / math.sqrt(shape[1] * kernel**4)
    return Workload(
        [random(*shape), weight, random(outputs)],
        functools.partial(ops.conv, padding="same"),
        {"cuDNN 3-D, looped": stock.conv_by_loop},
        math.prod(shape) * outputs * kernel**4,
        weights=(1,),
    )


def corner_pool(random: Random, shape: list[int], mode: str) -> Workload:
    by_cummax = functools.partial(stock.corner_pool, mode=mode)
    return Workload(
        [random(*shape)],
        functools.partial(ops.corner_pool, mode=mode),
        {"PyTorch": by_cummax},
        compilable=by_cummax,
    )


def pool_unpool(random: Random, shape: list[int]) -> Workload:
    def ours(x: Tensor) -> Tensor:
        values, indices = ops.max_pool(x, 2, return_indices=True)
        return ops.max_unpool(values, indices, 2, like=x)

    def pytorch(x: Tensor) -> Tensor:
        values, indices = functional.max_pool2d(x, 2, return_indices=True)
        return functional.max_unpool2d(values, indices, [2, 2], output_size=x.shape)

    x = random(*shape)
    between = 2 * (x.numel() // 4) * (x.element_size() + 8)
    return Workload([x], ours, {"PyTorch": pytorch}, compilable=pytorch, more_bytes=between)


_BUILDERS: dict[str, Callable[..., Workload]] = {
    "carafe": carafe,
    "carafe_logits": functools.partial(carafe, fused=True),
    "conv4d": conv4d,
    "corner_pool": corner_pool,
    "correlation": correlation,
    "deconv": deconv,
    "pool_unpool": pool_unpool,
    "raft": raft,
    "roi_pool": roi_pool,
}


@dataclass
class Row:
    name: str
    op: str
    shape: list[int]
    options: dict[str, Any] = field(default_factory=dict)
    target: dict[str, float] = field(default_factory=dict)
    tensor_cores: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)

    def dtypes(self) -> list[str]:
        return self.types or list(self.target) or ["float16", "float32"]

    def build(self, dtype: str, device: str) -> Workload:
        torch.manual_seed(0)
        random = lambda *shape: torch.randn(shape, device=device).to(getattr(torch, dtype))  # noqa: E731
        return _BUILDERS[self.op](random, self.shape, **self.options)


def rows(table: str, only: list[str] | None = None) -> list[Row]:
    """The rows of one table whose names contain any of `only`."""
    tables = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
    result = []
    for name, keys in tables[table].items():
        if like := tables["gpu"].get(keys.pop("like", None)):
            doubled = {
                dtype: 2 * like["target"][dtype.removeprefix("b")]
                for dtype in keys.get("types", like["target"])
            }
            keys = (
                like
                | {"target": doubled}
                | keys
                | {"options": like.get("options", {}) | keys.get("options", {})}
            )
        if not only or any(part in name for part in only):
            result.append(Row(name, **keys))
    return result
