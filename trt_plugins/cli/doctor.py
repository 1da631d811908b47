"""List what is installed, and run every kernel, and every op on every runtime present."""

import argparse
import importlib.metadata
import os
import platform
import re
from pathlib import Path

from trt_plugins import __version__, native
from trt_plugins.errors import PluginError, first_line
from trt_plugins.runtime import comparison, kernel_checks, runtimes, samples

# What was run, and what went wrong, if anything.
Outcome = tuple[str, str | None]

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
# The environment variables that change which code runs.
_SETTINGS = re.compile(
    r"TRT_PLUGINS_|CUDA_VISIBLE_DEVICES$|CUDA_FORCE_PTX_JIT$|NVIDIA_TF32_OVERRIDE$"
)
_MOST_FAILURES_SHOWN = 10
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
    print(f"trt_plugins {__version__}, Python {platform.python_version()}, {platform.platform()}")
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
    settings = [f"{name}={os.environ[name]}" for name in os.environ if _SETTINGS.match(name)]
    print(f"Settings: {', '.join(sorted(settings)) or 'none'}")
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


def _summarise(outcomes: list[Outcome]) -> int:
    """Prints the first failures and the count of all, and gives that count."""
    failed = [(what, problem) for what, problem in outcomes if problem is not None]
    for what, problem in failed[:_MOST_FAILURES_SHOWN]:
        _fail(what, problem)
    if len(failed) > _MOST_FAILURES_SHOWN:
        print(f"  ... and {len(failed) - _MOST_FAILURES_SHOWN} more")
    print(f"  {len(outcomes) - len(failed)} of {len(outcomes)} checks match the plain CPU kernels")
    return len(failed)


def _check_kernels(on_gpu: bool) -> int:
    title = "CUDA kernels" if on_gpu else "CPU kernels"
    if on_gpu and (missing := runtimes.why_no_gpu()):
        print(f"{title}: skipped, {missing}")
        return 0
    print(f"{title}:", flush=True)
    try:
        checks = list(kernel_checks.run_checks(on_gpu))
    except PluginError as error:
        return _fail("to start", first_line(error))
    failed = _summarise([(str(check), check.problem) for check in checks])
    tuned = kernel_checks.tuned_kernels(on_gpu)
    reached = {(check.op, check.kernel) for check in checks}
    unused = [" ".join(kernel) for kernel in tuned if kernel not in reached]
    print(
        f"  They ran {len(tuned) - len(unused)} of {len(tuned)} tuned kernels, "
        f"in {', '.join(dict.fromkeys(check.dtype for check in checks))}; "
        + ", ".join(dict.fromkeys(check.layout for check in checks))
    )
    if unused:
        print(f"  Not run, as they take no sample on this machine: {', '.join(unused)}")
    return failed


def _check_node(runtime: str, op: str, dtype: str, channels_last: bool) -> Outcome:
    node, feed = samples.sample(op, dtype)
    what = f"{op} in {dtype}, {'channels-last' if channels_last else 'row-major'}"
    try:
        expected = comparison.plain_results(node, feed)
        found = comparison.compare_node(runtime, node, feed, expected, channels_last)
    except Exception as error:
        return what, first_line(error)
    return what, None if found.passed else str(found)


def _check_runtime(runtime: str) -> int:
    print(f"{runtime}:", flush=True)
    ops = [op for op in native.op_table().values() if op.deployed]
    outcomes = [
        _check_node(runtime, op.name, dtype, channels_last)
        for op in ops
        for dtype in kernel_checks.feature_types(op)
        for channels_last in ((False, True) if kernel_checks.has_maps(op) else (False,))
    ]
    failed = _summarise(outcomes)
    print(
        f"  They ran {len(ops)} ops, in {', '.join(kernel_checks.TYPES)}; row-major, channels-last"
    )
    return failed


def run(parsed: argparse.Namespace) -> int:
    if _list_installed():
        return 1
    survey, failures = runtimes.survey(), _check_kernels(on_gpu=False)
    failures += _check_kernels(on_gpu=True)
    for runtime, missing in survey.items():
        if missing:
            print(f"{runtime}: skipped, {missing}")
        else:
            failures += _check_runtime(runtime)
    if failures:
        print("FAILED. To report this, paste everything above.")
    elif all(survey.values()):
        print("No runtime is present, so no file can be run.")
    else:
        print("OK")
        return 0
    return 1
