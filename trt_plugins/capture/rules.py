"""The blocks that research code copies from repository to repository, and our equivalents."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_plugins import ops
from trt_plugins.compat import (
    cupy_correlation,
    flownet2,
    gwcnet,
    mmcv,
    raft,
    spatial_correlation_sampler,
)


@dataclass(frozen=True)
class Rule:
    """Tells `export` and `accelerate` to replace a function or a class, which it knows by name.

    Append yours to `RULES`. The block may live in any module. It is replaced only if it gives the same
    results as the replacement on random inputs. One whose arguments the replacement cannot take is left
    alone.

    Args:
        name: Of the function or the class.
        replacement: Computes the same with our ops. It gets the original's arguments in order, with
            defaults filled in, and a method's `self` first.
        method: The method to replace, or None if `name` is a function.
        attributes: Those that an instance must have, or it is left alone.
        setup: For a block that is given its inputs in two steps, the method of the first. `replacement`
            then takes that method's arguments, and returns the function that stands in for `method`.
        coordinates: Positions of arguments, not counting `self`, that hold boxes or coordinates.
        operations: Those, by their ATen names, that the original may run beyond what is usual for the op.
        extension: The compiled module that the block calls. If that is missing, trials lend it our
            stand-in.
        evidence: For a block whose name and arguments do not say what it computes. It gets the global
            variables of the block's module, and says whether they show that it is this one.
    """

    name: str
    replacement: Callable[..., Any]
    method: str | None = "forward"
    attributes: tuple[str, ...] = ()
    setup: str | None = None
    coordinates: tuple[int, ...] = ()
    operations: tuple[str, ...] = ()
    extension: str | None = None
    evidence: Callable[[Mapping[str, Any]], bool] | None = None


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


def _sample_around(
    a: Tensor, b: Tensor, flow: Any, coords: Any, kernel: Any, patch: Any, *_: Any
) -> Tensor:
    """ptlflow's stand-in for RAFT's extension. Gives sums, as `[N, rows, columns, H, W]`.

    Trials keep a call whose other arguments change the result.
    """
    if coords is None:
        x, y = (torch.arange(a.shape[axis], device=a.device) for axis in (3, 2))
        coords = torch.stack([flow[:, 0] + x, flow[:, 1] + y[:, None]], 1)
    rows, columns = (patch, patch) if isinstance(patch, int) else patch
    sums = ops.corr_lookup(a, [b], coords, (rows // 2, columns // 2)) * a.shape[1] ** 0.5
    return sums.view(a.shape[0], columns, rows, *a.shape[2:]).transpose(1, 2).contiguous()


def _irr_cost_volume(a: Tensor, b: Tensor, settings: dict[str, Any]) -> Tensor:
    return ops.correlation(a, b, 2 * settings["max_disp"] + 1)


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


def _raft_stereo_alternate(
    self: Any, fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int
) -> raft.AlternateCorrBlock1D:
    return raft.AlternateCorrBlock1D(fmap1, fmap2, num_levels, radius)


def _torchvision_raft(self: Any, fmap1: Tensor, fmap2: Tensor) -> raft.CorrBlock:
    return raft.CorrBlock(fmap1, fmap2, self.num_levels, self.radius)


def _cupy_rules(
    function: Callable[..., Tensor],
    method: Callable[..., Tensor],
    evidence: Callable[[Mapping[str, Any]], bool],
) -> list[Rule]:
    return [
        Rule("FunctionCorrelation", function, None, evidence=evidence),
        Rule("ModuleCorrelation", method, evidence=evidence),
    ]


def _is_liteflownet(variables: Mapping[str, Any]) -> bool:
    """No other port takes a stride, so this one needs only that its kernel does not say otherwise."""
    return cupy_correlation.KERNEL not in variables or cupy_correlation.has_kernel(
        variables, 7, "{{intStride}}"
    )


def _corner_pool_rule(mode: str) -> Rule:
    return Rule(f"{mode.title()}Pool", lambda self, x: ops.corner_pool(x, mode))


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
    *_cupy_rules(
        cupy_correlation.pwcnet,
        lambda self, one, two: cupy_correlation.pwcnet(one, two),
        lambda variables: cupy_correlation.has_kernel(variables, 9, 1),
    ),
    *_cupy_rules(
        cupy_correlation.unflow,
        lambda self, one, two: cupy_correlation.unflow(one, two),
        lambda variables: cupy_correlation.has_kernel(variables, 21, 2),
    ),
    *_cupy_rules(
        cupy_correlation.liteflownet,
        lambda self, one, two, stride: cupy_correlation.liteflownet(one, two, stride),
        _is_liteflownet,
    ),
    Rule("compute_cost_volume", _irr_cost_volume, None),
    Rule("build_gwc_volume", gwcnet.build_gwc_volume, None),
    Rule("CorrBlock", _raft, "__call__", setup="__init__", coordinates=(0,)),
    Rule("CorrBlock1D", _raft_stereo, "__call__", setup="__init__", coordinates=(0,)),
    Rule(
        "AlternateCorrBlock",
        _raft,
        "__call__",
        setup="__init__",
        coordinates=(0,),
        extension="alt_cuda_corr",
    ),
    Rule(
        "CorrBlockFast1D",
        _raft_stereo,
        "__call__",
        setup="__init__",
        coordinates=(0,),
        extension="corr_sampler",
    ),
    Rule(
        "PytorchAlternateCorrBlock1D",
        _raft_stereo_alternate,
        "__call__",
        setup="__init__",
        coordinates=(0,),
    ),
    Rule("iter_translated_spatial_correlation_sample", _sample_around, None, coordinates=(2, 3)),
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
    *map(_corner_pool_rule, ("top", "bottom", "left", "right")),
]
