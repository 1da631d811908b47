"""The layout's rules."""

import ast
import re
import subprocess
import sys
from pathlib import Path

from trt_plugins import native

ROOT = Path(__file__).parents[1]
ANYONE_MAY_USE = {"native", "errors", "files", "deconv_policy", "lookup_policy"}
# The runtime reads files through these parts of onnx/, which are below `convert` and `export`.
MAY_USE = {
    "ops": set(),
    "nn": {"ops"},
    "compat": {"ops", "nn"},
    "capture": {"compat", "ops"},
    "onnx": set(),
    "detection": {"checkpoints", "compat", "ops", "onnx.graphs"},
    "onnx/export.py": {"detection", "exporting", "ops"},
    "exporting": {"capture", "detection", "ops", "onnx", "runtime"},
    "runtime": {
        "onnx.builder",
        "onnx.graphs",
        "onnx.inference",
        "onnx.layout",
        "onnx.report",
        "onnx.rewrites",
        "onnx.storage",
        "onnx.validation",
    },
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_python_layers():
    for path in (ROOT / "trt_plugins").rglob("*.py"):
        relative = path.relative_to(ROOT / "trt_plugins")
        layer = relative.parts[0].removesuffix(".py")
        if layer in ("cli", "__init__", "__main__"):
            continue
        allowed = ANYONE_MAY_USE | {layer} | MAY_USE.get(str(relative), MAY_USE.get(layer, set()))
        for name in (
            name.removeprefix("trt_plugins.")
            for name in imported(path)
            if name.startswith("trt_plugins.")
        ):
            assert any(f"{name}.".startswith(f"{other}.") for other in allowed), (
                f"{relative} imports {name}"
            )


def test_native_layers():
    for path in (
        path
        for path in (ROOT / "plugins").rglob("*")
        if path.suffix in (".h", ".cpp", ".cu", ".cuh")
    ):
        parts, text = path.relative_to(ROOT / "plugins").parts, path.read_text()
        allowed = (
            "core/",
            "trt_plugins/",
            "/".join(parts[:2]) + "/",
            *["ops/common/"] * (parts[0] == "ops"),
            *["ops/convolution/"] * (parts[1] in ("conv", "deconv")),
        )
        assert all(name.startswith(allowed) for name in re.findall(r'#include "(.*)"', text)), path
        assert parts[0] not in ("hosts", "core") or not any(
            op in text for op in native.op_table()
        ), f"{path} names an op"


def test_deploying_needs_no_pytorch():
    script = """
import sys, trt_plugins
assert not {"torch", "onnxruntime", "tensorrt"} & set(sys.modules)
import trt_plugins.cli
trt_plugins.convert, trt_plugins.ort_session, trt_plugins.build_engine, trt_plugins.load_engine
trt_plugins.load_onnx
assert "torch" not in sys.modules
sys.modules["torch"] = None
trt_plugins.export
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stderr.endswith(
        "torch is not installed; it comes with trt_plugins' [export] extra\n"
    )
