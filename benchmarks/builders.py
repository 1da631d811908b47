"""For each op, from a shape and options: inputs, our function, its peers, and the work involved."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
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
Sizes = int | list[int]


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
    # cuDNN without the bias and ReLU, which stands for a runtime that fuses them.
    unbiased: Function | None = None

    def in_channels_last(self) -> "Workload":
        """The same work on channels-last maps, with our outputs channels-last too."""
        inputs = [
            x if at in self.weights else to_channels_last(x) for at, x in enumerate(self.inputs)
        ]
        ours = functools.partial(preferring, torch.channels_last, self.ours)
        return replace(self, inputs=inputs, ours=ours)


def carafe(random: Random, shape: list[int], fused: bool = False, **options: Any) -> Workload:
    kernel, scale = options["kernel_size"], options["scale_factor"]
    groups = options.get("group_size", 1)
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

    work = Workload(
        [random(*shape), random(*shape)],
        functools.partial(ops.correlation, **options),
        {"PyTorch, slices": functools.partial(stock.correlation, **options)},
        math.prod(shape) * math.prod(options["patch_size"]),
    )
    if options.keys() <= {"patch_size", "dilation_patch", "groups", "first_shift"}:
        work.compilable = functools.partial(stock.correlation_by_view, **options)
        # Unless it is compiled, this form stores every product.
        if work.multiply_adds < 1 << 29:
            work.stock["PyTorch, view"] = work.compilable
    if options.keys() <= {"patch_size", "dilation_patch"}:
        work.others["localcorr"] = localcorr
    return work


def raft(
    random: Random,
    shape: list[int],
    num_levels: int,
    radius: int,
    lookups: int,
    scattered: bool = False,
    along_x: bool = False,
    stored: bool = False,
) -> Workload:
    """The flow is smooth and a few pixels long, unless it is `scattered` over the whole map."""
    fmap1, (batch, _, height, width) = random(*shape), shape
    with fmap1.device:
        sizes = torch.tensor([width, height]).view(2, 1, 1)
        grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
        coarse = 3 * torch.randn(lookups * batch, 2, height // 16 + 2, width // 16 + 2)
    smooth = grid + functional.interpolate(coarse, (height, width), mode="bicubic")
    coords = torch.rand_like(smooth) * sizes if scattered else smooth
    coords = coords[:, :1].contiguous() if along_x else coords

    def through(block: Function) -> Function:
        return lambda a, b, *updates: list(
            map(block(a, b, num_levels=num_levels, radius=radius), updates)
        )

    def from_volumes(a: Tensor, b: Tensor, num_levels: int, radius: int) -> Function:
        volumes = ops.volume_pyramid(a, b, num_levels, along_x=along_x)
        return lambda at: ops.volume_lookup(volumes, at, (0 if along_x else radius, radius))

    on_demand = compat.raft.CorrBlock1D if along_x else compat.raft.CorrBlock

    def localcorr(*arguments: Any, **settings: int) -> Any:
        from localcorr import get_localcorr_block

        return get_localcorr_block(*arguments, corr_mode="localcorr_triton", **settings)

    return Workload(
        [fmap1, random(*shape), *map(torch.clone, coords.chunk(lookups))],
        through(from_volumes if stored else on_demand),
        {"PyTorch, all pairs": through(functools.partial(stock.AllPairs, along_x=along_x))},
        lookups * math.prod(shape) * num_levels * (2 * radius + 2) ** (1 if along_x else 2),
        others={} if along_x else {"localcorr": through(localcorr)},
    )


def _rois(x: Tensor, count: int, stride: int, percent_of_side: Sequence[int]) -> Tensor:
    image = stride * torch.tensor([x.shape[3], x.shape[2]])
    extents = torch.empty(count, 2).uniform_(*percent_of_side) / 100 * image
    corners = torch.rand(count, 2) * (image - extents)
    # Even numbers, which torchvision's half-precision boxes hold exactly.
    boxes = (torch.cat([corners, corners + extents], 1) / 2).round() * 2
    return torch.cat([torch.arange(count)[:, None] * len(x) // count, boxes], 1).to(x.device)


def roi_pool(
    random: Random,
    shape: list[int],
    boxes: int,
    bins: int,
    stride: int = 16,
    percent_of_side: Sequence[int] = (5, 50),
    **alignment: Any,
) -> Workload:
    """With `sampling_ratio` and `aligned` it is RoIAlign."""
    name = "roi_align" if alignment else "roi_pool"
    ours, theirs = getattr(ops, name), getattr(torchvision.ops, name)
    x = random(*shape)
    return Workload(
        [x, _rois(x, boxes, stride, percent_of_side)],
        lambda x, rois: ours(x, rois, bins, 1 / stride, **alignment),
        {"torchvision": lambda x, rois: theirs(x, rois.to(x.dtype), bins, 1 / stride, **alignment)},
    )


def nms(
    random: Random, shape: list[int], groups: int, max_count: int, iou_threshold: float
) -> Workload:
    """`shape` is the images and the boxes of each. The result is the indices that are kept."""

    def ours(*inputs: Tensor) -> Tensor:
        return ops.nms(*inputs, max_count=max_count, iou_threshold=iou_threshold)[1]

    def by_image(*inputs: Tensor) -> Tensor:
        kept = [
            torchvision.ops.batched_nms(boxes, scores, labels, iou_threshold)[:max_count]
            for boxes, scores, labels in zip(*inputs, strict=True)
        ]
        return torch.stack([functional.pad(x, (0, max_count - len(x)), value=-1) for x in kept])

    # Whole pixels and no equal scores, so that only one result is right.
    corners, extents = 300 * random(*shape, 2).abs(), 10 + 100 * random(*shape, 2).abs()
    boxes = torch.cat([corners, corners + extents], -1).round()
    scores = (1 + random(*shape).argsort()) / shape[1]
    labels = torch.randint(groups, shape, device=boxes.device)
    return Workload([boxes, scores, labels], ours, {"torchvision": by_image}, weights=(0,))


def deconv(
    random: Random,
    shape: list[int],
    outputs: int,
    kernel: Sizes,
    bias_and_relu: bool = True,
    **options: Any,
) -> Workload:
    """Of one to three axes. `options` are those of `torch.nn.functional.conv_transpose2d`."""
    axes, groups = len(shape) - 2, options.get("groups", 1)
    weight = random(shape[1], outputs // groups, *_per_axis(kernel, axes))
    steps = math.prod(_per_axis(options["stride"], axes))
    weight *= math.sqrt(steps * outputs / weight.numel())
    cudnn = functools.partial(getattr(functional, f"conv_transpose{axes}d"), **options)
    work = Workload(
        [random(*shape), weight],
        functools.partial(ops.conv_transpose, **options),
        {"cuDNN": cudnn},
        math.prod(shape) * weight[0].numel(),
        weights=(1,),
    )
    if not bias_and_relu:
        return work
    return replace(
        work,
        inputs=[*work.inputs, random(outputs)],
        ours=functools.partial(work.ours, activation="relu"),
        stock={"cuDNN, bias, ReLU": lambda x, weight, bias: cudnn(x, weight, bias).relu_()},
        unbiased=lambda x, weight, bias: cudnn(x, weight),
    )


def _per_axis(sizes: Sizes, axes: int) -> list[int]:
    return [sizes] * axes if isinstance(sizes, int) else sizes


def conv4d(random: Random, shape: list[int], outputs: int, kernel: Sizes) -> Workload:
    weight = random(outputs, shape[1], *_per_axis(kernel, 4))
    weight /= math.sqrt(weight[0].numel())
    return Workload(
        [random(*shape), weight, random(outputs)],
        functools.partial(ops.conv, padding="same"),
        {"cuDNN 3-D, looped": stock.conv_by_loop},
        math.prod(shape) * weight[:, 0].numel(),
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


def pool(random: Random, shape: list[int], mode: str, **options: Any) -> Workload:
    """`mode` is "max" or "avg", and `options` are PyTorch's."""
    pytorch = getattr(functional, f"{mode}_pool{len(shape) - 2}d")
    return Workload(
        [random(*shape)],
        functools.partial(getattr(ops, f"{mode}_pool"), **options),
        {"PyTorch": functools.partial(pytorch, **options)},
    )


def unpool(random: Random, shape: list[int], index_scope: str = "plane", **window: Any) -> Workload:
    """`shape` is the result's. Indices in the whole tensor, as ONNX has them, are a scatter to PyTorch."""
    x, axes = random(*shape), len(shape) - 2
    values, indices = getattr(functional, f"max_pool{axes}d")(x, return_indices=True, **window)
    pytorch = functools.partial(
        getattr(functional, f"max_unpool{axes}d"), output_size=shape, **window
    )

    def scatter(values: Tensor, indices: Tensor) -> Tensor:
        return values.new_zeros(shape).put_(indices, values)

    if index_scope == "tensor":
        planes = torch.arange(shape[0] * shape[1], device=x.device).view(*shape[:2], *[1] * axes)
        indices += planes * math.prod(shape[2:])
    # Only its sizes are read. It is in both layouts at once, and so is never copied.
    like = x.new_empty(1, 1, *shape[2:])
    return Workload(
        [values, indices],
        functools.partial(ops.max_unpool, like=like, index_scope=index_scope, **window),
        {"PyTorch": scatter if index_scope == "tensor" else pytorch},
    )


def pool_unpool(
    random: Random, shape: list[int], kernel: int = 2, stride: int = 2, padding: int = 0
) -> Workload:
    window: dict[str, Any] = {"kernel_size": kernel, "stride": stride, "padding": padding}

    def ours(x: Tensor) -> Tensor:
        values, indices = ops.max_pool(x, return_indices=True, **window)
        return ops.max_unpool(values, indices, like=x, **window)

    def pytorch(x: Tensor) -> Tensor:
        values, indices = functional.max_pool2d(x, return_indices=True, **window)
        return functional.max_unpool2d(values, indices, output_size=x.shape, **window)

    x = random(*shape)
    between = 2 * functional.max_pool2d(x, **window).numel() * (x.element_size() + 8)
    return Workload([x], ours, {"PyTorch": pytorch}, compilable=pytorch, more_bytes=between)


BUILDERS: dict[str, Callable[..., Workload]] = {
    "carafe": carafe,
    "carafe_logits": functools.partial(carafe, fused=True),
    "conv4d": conv4d,
    "corner_pool": corner_pool,
    "correlation": correlation,
    "deconv": deconv,
    "nms": nms,
    "pool": pool,
    "pool_unpool": pool_unpool,
    "raft": raft,
    "roi_pool": roi_pool,
    "unpool": unpool,
}
