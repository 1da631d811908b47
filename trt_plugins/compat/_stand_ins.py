"""Stand-ins for compiled packages that no longer build, so that models which import them load."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from trt_plugins import ops
from trt_plugins.compat import (
    _extensions,
    _mmcv_detection,
    cupy_correlation,
    spatial_correlation_sampler,
)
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


def _memoize(**_: Any) -> Callable[[Any], Any]:
    """The ports call this as they load. By then they hold our `cupy`, and no one else must find it."""
    if isinstance(sys.modules.get("cupy"), _StandIn):
        del sys.modules["cupy"]
    return lambda function: function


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
# Repositories build these in a folder of their own, which may join `sys.path` at any time. So they
# are supplied only once an import has failed to find them.
_LAST_RESORTS: dict[str, dict[str, Any]] = {
    **{
        f"{mode}_pool": _extensions.corner_pool(mode) for mode in ("top", "bottom", "left", "right")
    },
    "corr_sampler": _extensions.CORR_SAMPLER,
    "cupy": {
        "memoize": _memoize,
        "util": types.SimpleNamespace(memoize=_memoize),
        # einops and SciPy ask whether their arguments are of this type once CuPy is imported.
        "ndarray": type("ndarray", (), {}),
    },
}
# ptlflow and others take a slower path without this one, and `install` must not change their path.
_NEVER_INSTALLED = {"alt_cuda_corr": _extensions.ALT_CUDA_CORR}


def stand_in_for(name: str) -> types.ModuleType:
    """A new module that stands in for the compiled one of that name."""
    module = _StandIn(name, "A stand-in made by trt_plugins.compat.install().")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update((_CONTENTS | _LAST_RESORTS | _NEVER_INSTALLED)[name])
    return module


def _importer_has_correlation_kernel() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return cupy_correlation.KERNEL in frame.f_code.co_names


class _LastResort(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        # Other code tries to import CuPy to learn whether it is there.
        if name not in _LAST_RESORTS or (name == "cupy" and not _importer_has_correlation_kernel()):
            return None
        return importlib.machinery.ModuleSpec(name, self)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return stand_in_for(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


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
    """Stands in for compiled packages that are missing. Call it before importing the model.

    mmcv's extension, spatial_correlation_sampler and flownet2's correlation_cuda are added at once.
    CornerNet's pools, RAFT-Stereo's corr_sampler, and CuPy for the correlation of PWC-Net and
    LiteFlowNet are supplied when an import of them would fail.

    Returns:
        The names that it added at once.
    """
    missing = [name for name in _CONTENTS if _is_missing(name)]
    sys.modules.update({name: stand_in_for(name) for name in missing})
    if not any(isinstance(finder, _LastResort) for finder in sys.meta_path):
        sys.meta_path.append(_LastResort())
    return missing
