"""Our declarations against the SDKs' headers.

TENSORRT_INCLUDE_DIRS and ONNXRUNTIME_INCLUDE_DIRS name them, each as a list like PATH.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]
HEADERS = {"tensorrt": "NvInferRuntime.h", "onnxruntime": "onnxruntime_c_api.h"}
SDKS = [
    pytest.param(
        host,
        folder,
        marks=pytest.mark.skipif(not folder, reason=f"needs {host.upper()}_INCLUDE_DIRS"),
    )
    for host in HEADERS
    for folder in os.environ.get(f"{host.upper()}_INCLUDE_DIRS", "").split(os.pathsep)
]


def compile_with(folder, source, *flags):
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    includes = [
        "-isystem",
        folder,
        "-isystem",
        cuda,
        "-I",
        ROOT / "plugins",
        "-I",
        ROOT / "plugins/include",
    ]
    subprocess.run(
        ["c++", "-std=c++20", "-fsyntax-only", "-w", *includes, *flags, source], check=True
    )


def assertions(declarations):
    """One for every enumerator and every data member that we declare."""
    text = re.sub(r"//.*", "", declarations)
    for name, body in re.findall(r"enum (?:class )?(\w+) : \w+ \{(.*?)\}", text, re.DOTALL):
        for entry in re.findall(r"(\w+)(?: = \d+)?\s*(?:,|$)", body.strip()):
            yield f"int(ours::NS {name}::{entry}) == int(::NS {name}::{entry})"
    for name, body in re.findall(
        r"^(?:struct|class) (\w+) \{(.*?)^\};", text, re.DOTALL | re.MULTILINE
    ):
        if "virtual" in body:
            continue
        members = re.findall(r"\(\*(\w+)\)", body) or re.findall(r"(\w+)(?:\[\d+\])?\s*[,;]", body)
        yield from (
            f"offsetof(ours::NS {name}, {member}) == offsetof(::NS {name}, {member})"
            for member in members
        )
        if name != "OrtApi":
            yield f"sizeof(ours::NS {name}) == sizeof(::NS {name})"


@pytest.mark.parametrize(("host", "folder"), SDKS)
def test_enumerators_and_offsets(host, folder, tmp_path):
    declarations = ROOT / "plugins/hosts" / host / "declarations.h"
    checks = list(assertions(declarations.read_text()))
    assert len(checks) > 40
    lines = [
        f"#include <{HEADERS[host]}>",
        "#include <cstddef>",
        "#include <cstdint>",
        f"#define NS {'nvinfer1::' * (host == 'tensorrt')}",
    ]
    lines += [
        "namespace ours {",
        f'#include "{declarations}"',
        "}",
        *(f"static_assert({check});" for check in checks),
    ]
    (tmp_path / "check.cpp").write_text("\n".join(lines))
    compile_with(folder, tmp_path / "check.cpp")


@pytest.mark.parametrize(("host", "folder"), SDKS)
def test_adapter_compiles_to_the_same_virtual_tables(host, folder, tmp_path):
    def tables(source, sdk):
        dump = tmp_path / "classes.txt"
        compile_with(
            folder, source, f"-DTRT_PLUGINS_{host.upper()}_SDK={sdk}", f"-fdump-lang-class={dump}"
        )
        found = re.findall(
            r"^Vtable for (?:trt_plugins|test_host)::.*?\n\n",
            dump.read_text(),
            re.DOTALL | re.MULTILINE,
        )
        return sorted(found)

    sources = [
        *(ROOT / "plugins/hosts" / host).glob("*.cpp"),
        *[ROOT / "tests/tensorrt_host/host.cpp"] * (host == "tensorrt"),
    ]
    for source in sources:
        assert tables(source, 1) == tables(source, 0), source
    if host == "tensorrt":
        compile_with(folder, ROOT / "examples/cpp/load_engine.cpp", "-DWITH_TENSORRT")
