"""Stand-ins for compiled packages that no longer build, so that models which import them load."""

import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from trt_plugins import ops
from trt_plugins.compat import _mmcv_detection, spatial_correlation_sampler
from trt_plugins.errors import PluginError


def _carafe_forward(features: Tensor, masks: Tensor, *buffers: Tensor, **settings: Any) -> None:
    buffers[-1].copy_(ops.carafe(features, masks, **settings))


def _correlation_forward(input1: Tensor, input2: Tensor, output: Tensor, **given: int) -> None:
    names = ("k", "patch", "d", "pad", "dilation", "dilation_patch")
    pairs = [(given[f"{name}H"], given[f"{name}W"]) for name in names]
    output.copy_(spatial_correlation_sampler.spatial_correlation_sample(input1, input2, *pairs))


def _roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    output.copy_(ops.roi_pool(input, rois, (pooled_height, pooled_width), spatial_scale, "mmcv"))


def _unavailable(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise PluginError(
            f"{name} needs a compiled package that is not installed, and trt_plugins' stand-in does not have it. "
            "If it belongs to one of our ops, run the model through trt_plugins.accelerate or trt_plugins.export."
        )

    return refuse


class _StandIn(types.ModuleType):
    """Answers every name, since importers check for functions that a model may never call."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _unavailable(f"{self.__name__}.{name}")


_CONTENTS: dict[str, dict[str, Any]] = {
    "mmcv._ext": {
        "carafe_forward": _carafe_forward,
        "carafe_naive_forward": _carafe_forward,
        "correlation_forward": _correlation_forward,
        "deform_conv_forward": _mmcv_detection.deform_conv_forward,
        "modulated_deform_conv_forward": _mmcv_detection.modulated_deform_conv_forward,
        "nms": _mmcv_detection.nms,
        "softnms": _mmcv_detection.softnms,
        "roi_align_forward": _mmcv_detection.roi_align_forward,
        "roi_align_backward": _mmcv_detection.roi_align_backward,
        "roi_pool_forward": _roi_pool_forward,
    },
    "spatial_correlation_sampler": {
        "spatial_correlation_sample": spatial_correlation_sampler.spatial_correlation_sample,
        "SpatialCorrelationSampler": spatial_correlation_sampler.SpatialCorrelationSampler,
    },
    # flownet2's extension resizes its output, which cannot be exported. Its module is replaced instead.
    "correlation_cuda": {},
}


def _is_missing(name: str) -> bool:
    if name in sys.modules:
        return False
    package, _, _ = name.rpartition(".")
    if not package:
        return importlib.util.find_spec(name) is None
    # Looks inside the package without importing it, since the import is what needs the stand-in.
    parent = importlib.util.find_spec(package)
    return parent is not None and not importlib.machinery.PathFinder.find_spec(
        name, parent.submodule_search_locations
    )


def install() -> list[str]:
    """Stands in for the missing ones of mmcv's extension, spatial_correlation_sampler and
    flownet2's correlation_cuda. Call it before importing the model. Returns the names it added.
    """
    missing = [name for name in _CONTENTS if _is_missing(name)]
    for name in missing:
        module = sys.modules[name] = _StandIn(
            name, "A stand-in made by trt_plugins.compat.install()."
        )
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        vars(module).update(_CONTENTS[name])
    return missing
