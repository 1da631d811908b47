"""A detector's suppression and pooling on an 800 by 1344 image, beside torchvision."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
from torch import Tensor

from benchmarks import timing
from trt_plugins import native, ops

HEIGHT, WIDTH, STRIDES = 800, 1344, (4, 8, 16, 32)
Result = dict[str, Any]


def random_boxes(count: int) -> Tensor:
    """Of 20 to 600 pixels, with as many at each scale, and up to twice as wide as high or the reverse."""
    side, stretch = 20 * 30 ** torch.rand(count, 1), 2 ** (torch.rand(count, 1) - 0.5)
    extents = (side * torch.cat([stretch, 1 / stretch], 1)).clamp(20, 600)
    corners = torch.rand(count, 2) * (torch.tensor([WIDTH, HEIGHT]) - extents)
    return torch.cat([corners, corners + extents], 1)


def _times(ours: Callable[[], Any], peer: Callable[[], Any] | None) -> Result:
    result = {"us": timing.graph_time(ours), "kernel": native.last_kernel()}
    # torchvision waits for the GPU, so no graph can hold it.
    return result | ({"peers": {"torchvision": timing.event_time(peer, 5)}} if peer else {})


def pyramid(peers: bool, count: int, bins: int, layout: torch.memory_format) -> Result:
    maps = [torch.randn(1, 256, HEIGHT // step, WIDTH // step).cuda().half() for step in STRIDES]
    boxes = random_boxes(count).cuda()
    pooler = torchvision.ops.MultiScaleRoIAlign(["0", "1", "2", "3"], bins, 2)

    def peer(levels: list[Tensor], boxes: Tensor) -> Tensor:
        return pooler(dict(zip("0123", levels, strict=True)), [boxes], [(HEIGHT, WIDTH)])

    ours = functools.partial(
        ops.roi_pyramid,
        [x.contiguous(memory_format=layout) for x in maps],
        torch.nn.functional.pad(boxes, (1, 0)),
        bins,
        [1 / step for step in STRIDES],
        [112**2, 224**2, 448**2],
        sampling_ratio=2,
        aligned=False,
        memory_format=layout,
    )
    timing.check(ours(), peer([x.float() for x in maps], boxes), torch.float16)
    half_peer = functools.partial(peer, maps, boxes.half())
    return {"type": "float16"} | _times(ours, half_peer if peers else None)


def candidates(count: int, live: int, group_count: int, objects: int) -> tuple[Tensor, ...]:
    """Boxes, scores and groups. With `objects`, boxes crowd around so many, as trained ones do."""
    boxes = random_boxes(count)
    if objects:
        boxes = boxes[torch.randint(objects, (count,))]
        boxes += 0.05 * (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2) * torch.randn(count, 4)
    # Whole pixels, so that torchvision's shift between groups rounds nothing.
    boxes, groups = boxes.round().cuda(), (torch.arange(count) % group_count).cuda()
    ranks = torch.randperm(count).cuda()
    scores = torch.where(ranks < live, 1 - 0.95 * ranks / live, -torch.inf)
    return boxes, scores, groups


def nms(
    peers: bool,
    count: int,
    live: int,
    group_count: int,
    threshold: float,
    kept: int,
    objects: int = 0,
) -> Result:
    boxes, scores, groups = candidates(count, live, group_count, objects)

    def peer(boxes: Tensor) -> Tensor:
        (taken,) = torch.where(scores > 0)
        chosen = torchvision.ops.batched_nms(boxes[taken], scores[taken], groups[taken], threshold)
        return taken[chosen[:kept]]

    ours = functools.partial(
        ops.nms, boxes[None], scores[None], groups[None], max_count=kept, iou_threshold=threshold
    )
    indices = ours()[1]
    if not torch.equal(indices[indices >= 0], peer(boxes)):
        raise timing.WrongResult("other boxes were kept")
    return {"type": "float32"} | _times(ours, functools.partial(peer, boxes) if peers else None)


def soft_nms(
    _peers: bool, count: int, live: int, group_count: int, method: str, objects: int = 0
) -> Result:
    """Keeps 100. There is no peer on the GPU: mmcv's runs on the CPU, and torchvision has none."""
    inputs = [x[None] for x in candidates(count, live, group_count, objects)]
    suppress = functools.partial(ops.nms, max_count=100, method=method)
    if not torch.equal(suppress(*inputs)[1].cpu(), suppress(*(x.cpu() for x in inputs))[1]):
        raise timing.WrongResult("other boxes were kept than on the CPU")
    return {"type": "float32"} | _times(functools.partial(suppress, *inputs), None)


_LAST, _ROWS = torch.channels_last, torch.contiguous_format
# The function, its arguments, and the target in µs on an H100.
ROWS: dict[str, tuple[Callable[..., Result], tuple[Any, ...], float | None]] = {
    "pyramid_boxes_channels_last": (pyramid, (1000, 7, _LAST), 55),
    "pyramid_boxes": (pyramid, (1000, 7, _ROWS), 110),
    "pyramid_masks_channels_last": (pyramid, (100, 14, _LAST), 25),
    "pyramid_masks": (pyramid, (100, 14, _ROWS), 70),
    "nms_proposals": (nms, (4819, 4819, 5, 0.7, 1000), 100),
    "nms_proposals_crowded": (nms, (4819, 4819, 5, 0.7, 1000, 50), None),
    "nms_classes": (nms, (80000, 20000, 80, 0.5, 100), 100),
    "soft_nms_corners": (soft_nms, (1000, 1000, 80, "gaussian", 20), None),
    "soft_nms_classes": (soft_nms, (80000, 20000, 80, "linear"), None),
    "soft_nms_classes_crowded": (soft_nms, (80000, 2000, 4, "linear", 10), None),
}


def measure(only: list[str] | None, peers: bool) -> Iterator[Result]:
    for name, (function, arguments, target) in ROWS.items():
        if not only or any(part in name for part in only):
            torch.manual_seed(0)
            yield {"row": name, "target": target} | function(peers, *arguments)
