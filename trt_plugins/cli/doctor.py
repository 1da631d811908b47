"""List what is installed, and run every op on every runtime present."""

import argparse
import importlib.metadata
import platform
import re
from pathlib import Path

from trt_plugins import __version__, native
from trt_plugins.errors import PluginError, first_line
from trt_plugins.runtime import comparison, runtimes, samples

_PACKAGES = (
    "numpy",
    "onnx",
    "onnx-ir",
    "polygraphy",
    "torch",
    "onnxscript",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
)
# From a piece of an error message to its cause and cure. The first match wins.
CURES = {
    "InsufficientDriver|driver version is insufficient": "the driver is older than "
    "the CUDA that this library was built with. "
    "Upgrade the driver, or build with an older toolkit.",
    "NoKernelImage|UnsupportedPtx|InvalidDeviceFunction": "the library has no code for this GPU's architecture. "
    "Reinstall with CUDAARCHS=native.",
    "did not start": "onnxruntime-gpu needs the CUDA and cuDNN majors that it was built for. Install the [cuda] extra.",
    "1\\.18 or newer": "this ONNX Runtime is too old. Upgrade it.",
    "10\\.1 or newer": "this TensorRT is too old, or cannot read the library's file. Upgrade it.",
    "plugin_version": "the file or engine comes from a newer trt_plugins. Upgrade this one.",
    "(?i:plugin not found|find plugin|not a registered function)": "the runtime does not know "
    "the plugin's name. Load the library first; "
    "the name needs version 1 and the namespace trt_plugins.",
    "is missing|cannot open shared object|No such file": "a file is missing. Reinstall the package that it belongs to.",
    "MISMATCH": "the kernel gives wrong numbers on this machine. Please report this output.",
    "": "unknown; see the troubleshooting page.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    del parser


def explain(message: str) -> str:
    return next(cure for pattern, cure in CURES.items() if re.search(pattern, message))


def _fail(what: str, message: str) -> int:
    print(f"  FAILED {what}: {message}\n    Cause: {explain(message)}")
    return 1


def _list_installed() -> int:
    print(f"trt_plugins {__version__}, Python {platform.python_version()}, {platform.machine()}")
    versions = {
        name: next((found.version for found in importlib.metadata.distributions(name=name)), None)
        for name in _PACKAGES
    }
    print(
        "Packages: "
        + ", ".join(f"{name} {version or 'absent'}" for name, version in versions.items())
    )
    if versions["onnxruntime"] and versions["onnxruntime-gpu"]:
        print(
            "  onnxruntime and onnxruntime-gpu overwrite each other: uninstall both, then install one."
        )
    gpu = runtimes.find_gpu()
    if isinstance(gpu, str):
        print(f"GPU: none, {gpu}")
    else:
        print(
            f"GPU: {gpu.name}, sm_{gpu.capability[0]}{gpu.capability[1]}, "
            f"driver for CUDA {gpu.driver // 1000}.{gpu.driver % 1000 // 10}"
        )
    try:
        print(
            f"Library: {native.library_path()}, {'with' if native.has_cuda() else 'without'} CUDA"
        )
    except (PluginError, OSError) as error:
        return _fail("the library", first_line(error))
    return (
        0
        if Path(native.shim_path()).is_file()
        else _fail("the shim", f"{native.shim_path()} is missing")
    )


def _check(runtime: str, op: str, dtype: str) -> int:
    node, feed = samples.sample(op, dtype)
    try:
        found = comparison.compare_node(runtime, node, feed, comparison.plain_results(node, feed))
    except Exception as error:
        return _fail(f"{op} in {dtype}", first_line(error))
    return 0 if found.passed else _fail(f"{op} in {dtype}", str(found))


def run(parsed: argparse.Namespace) -> int:
    if _list_installed():
        return 1
    ops, survey, failures = (
        [op.name for op in native.op_table().values() if op.deployed],
        runtimes.survey(),
        0,
    )
    for runtime, missing in survey.items():
        print(f"{runtime}: skipped, {missing}" if missing else f"{runtime}:", flush=True)
        if not missing:
            failed = sum(
                _check(runtime, op, dtype) for op in ops for dtype in ("float32", "float16")
            )
            print(
                f"  {2 * len(ops) - failed} of {2 * len(ops)} checks match the plain CPU kernels "
                f"({len(ops)} ops, float32 and float16)"
            )
            failures += failed
    if all(survey.values()):
        print("No runtime is present, so nothing was run.")
        return 1
    print("FAILED" if failures else "OK")
    return int(failures > 0)
