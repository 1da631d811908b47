"""The blocks that research code copies from repository to repository, and our equivalents."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trt_plugins import ops
from trt_plugins.compat import flownet2, gwcnet, mmcv, raft, spatial_correlation_sampler


@dataclass(frozen=True)
class Rule:
    """Recognises a function or a class by its name, wherever it lives. Append yours to `RULES`.

    `replacement` gets the original's arguments in order, defaults filled in, and a method's `self`
    first. A block whose arguments it cannot take, or that lacks one of `attributes`, is left alone.
    """

    name: str
    replacement: Callable[..., Any]
    #: The method to replace, or None if `name` is a function.
    method: str | None = "forward"
    attributes: tuple[str, ...] = ()
    #: For a block that is given its inputs in two steps: the method of the first. `replacement` then
    #: takes that method's arguments, and returns the function that stands in for `method`.
    setup: str | None = None
    #: Positions of arguments, not counting `self`, that hold boxes or coordinates.
    coordinates: tuple[int, ...] = ()
    #: Operations, by their ATen names, that the original may run beyond those usual for the op.
    operations: tuple[str, ...] = ()


#: Blocks from these modules are who they say they are, so only their numbers are compared.
KNOWN_PACKAGES = ("mmcv.ops.", "spatial_correlation_sampler.", "torchvision.models.")


def _sampler(self: Any, a: Tensor, b: Tensor) -> Tensor:
    settings = (
        getattr(self, name, 1)
        for name in ("kernel_size", "patch_size", "stride", "padding", "dilation", "dilation_patch")
    )
    return spatial_correlation_sampler.spatial_correlation_sample(a, b, *settings)


def _sample(
    a: Tensor,
    b: Tensor,
    kernel: Any,
    patch: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    step: Any,
    *_: Any,
) -> Tensor:
    """Pure-PyTorch copies add arguments, such as a chunk size, that do not change the result."""
    return spatial_correlation_sampler.spatial_correlation_sample(
        a, b, kernel, patch, stride, padding, dilation, step
    )


def _carafe_by_unfold(self: Any, x: Tensor) -> Tensor:
    kernel = self.unfold.kernel_size
    return ops.carafe_logits(
        x, self.enc(self.comp(x)), kernel if isinstance(kernel, int) else kernel[0], 1, self.scale
    )


def _carafe_by_matmul(self: Any, x: Tensor) -> Tensor:
    return self.out(
        ops.carafe_logits(x, self.encoder(self.down(x)), self.kernel_size, 1, self.up_factor)
    )


def _mmcv_carafe(self: Any, features: Tensor, masks: Tensor) -> Tensor:
    return ops.carafe(features, masks, self.kernel_size, self.group_size, self.scale_factor)


def _mmcv_carafe_pack(self: Any, x: Tensor) -> Tensor:
    logits = self.content_encoder(self.channel_compressor(x))
    return ops.carafe_logits(x, logits, self.up_kernel, self.up_group, self.scale_factor)


def _raft(self: Any, fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int) -> raft.CorrBlock:
    return raft.CorrBlock(fmap1, fmap2, num_levels, radius)


def _raft_stereo(
    self: Any, fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int
) -> raft.CorrBlock1D:
    return raft.CorrBlock1D(fmap1, fmap2, num_levels, radius)


def _torchvision_raft(self: Any, fmap1: Tensor, fmap2: Tensor) -> raft.CorrBlock:
    return raft.CorrBlock(fmap1, fmap2, self.num_levels, self.radius)


_MMCV_CARAFE = ("kernel_size", "group_size", "scale_factor")
_SAMPLER = ("patch_size", "stride", "padding", "dilation_patch")

RULES: list[Rule] = [
    Rule("carafe", ops.carafe, None),
    Rule("carafe_naive", ops.carafe, None),
    Rule("CARAFE", _mmcv_carafe, attributes=_MMCV_CARAFE),
    Rule("CARAFENaive", _mmcv_carafe, attributes=_MMCV_CARAFE),
    Rule(
        "CARAFEPack",
        _mmcv_carafe_pack,
        attributes=(
            "channel_compressor",
            "content_encoder",
            "up_kernel",
            "up_group",
            "scale_factor",
        ),
    ),
    Rule("CARAFE", _carafe_by_unfold, attributes=("comp", "enc", "unfold", "scale")),
    Rule(
        "CARAFE",
        _carafe_by_matmul,
        attributes=("down", "encoder", "out", "kernel_size", "up_factor"),
    ),
    Rule(
        "Correlation",
        mmcv.Correlation.forward,
        attributes=(
            "kernel_size",
            "max_displacement",
            "stride",
            "padding",
            "dilation",
            "dilation_patch",
        ),
    ),
    Rule(
        "Correlation",
        flownet2.Correlation.forward,
        attributes=("pad_size", "kernel_size", "max_displacement", "stride1", "stride2"),
    ),
    Rule("SpatialCorrelationSampler", _sampler, attributes=_SAMPLER),
    Rule("IterSpatialCorrelationSampler", _sampler, attributes=_SAMPLER),
    Rule("spatial_correlation_sample", _sample, None),
    Rule("iter_spatial_correlation_sample", _sample, None),
    Rule("build_gwc_volume", gwcnet.build_gwc_volume, None),
    Rule("CorrBlock", _raft, "__call__", setup="__init__", coordinates=(0,)),
    Rule("CorrBlock1D", _raft_stereo, "__call__", setup="__init__", coordinates=(0,)),
    Rule(
        "CorrBlock",
        _torchvision_raft,
        "index_pyramid",
        ("num_levels", "radius"),
        "build_pyramid",
        (0,),
    ),
    Rule(
        "RoIPool",
        mmcv.RoIPool.forward,
        attributes=("output_size", "spatial_scale"),
        coordinates=(1,),
    ),
    Rule("RoIPoolFunction", mmcv.roi_pool, None, coordinates=(1,)),
    Rule("CornerPool", lambda self, x: ops.corner_pool(x, self.mode), attributes=("mode",)),
]
