"""scikit-build-core, which also fetches nvcc from PyPI on a machine that has none."""

import os
import shutil
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

NVCC = "cuda-toolkit[nvcc,cudart,cccl]==13.0.3"


def _compiler() -> list[str]:
    found = os.environ.get("CUDACXX") or shutil.which("nvcc")
    return [] if found or os.environ.get("TRT_PLUGINS_CUDA") == "OFF" else [NVCC]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _compiler()
