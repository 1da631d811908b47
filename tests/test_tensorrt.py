"""With NVIDIA's own libraries: the lean runtimes anywhere, and the builder where it is installed."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import graph_calls

import trt_plugins
from trt_plugins import PluginError, native
from trt_plugins.cli import main
from trt_plugins.onnx import graphs, storage
from trt_plugins.runtime import comparison, profiles, runtimes, samples
from trt_plugins.runtime.engine import Engine

ROOT = Path(__file__).parents[1]
needs_builder = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt"), reason="needs TensorRT's builder"
)


@pytest.fixture(params=[10, 11])
def lean(request):
    for library in ROOT.glob(
        f"build/tensorrt-lean/*/tensorrt_lean_libs/libnvinfer_lean.so.{request.param}"
    ):
        return library
    pytest.skip(f"needs the lean runtime {request.param}, which `make test` installs")


def run_in_lean_runtime(lean, check, given=None):
    path = os.pathsep.join(map(str, (lean.parents[1], ROOT, ROOT / "tests")))
    done = subprocess.run(
        [sys.executable, "-m", "support.in_lean_runtime", check],
        env={**os.environ, "PYTHONPATH": path},
        input=json.dumps(given),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr


@pytest.mark.parametrize("check", ["load_library", "shim", "reverse"])
def test_in_lean_runtime(lean, check):
    run_in_lean_runtime(lean, check)


def test_plugins_of_torch_tensorrts_converters(lean):
    found = [node for name in graph_calls.NAMES for node in graph_calls.our_nodes(name)]
    layers = [
        (call.op.name, call.attributes, len(call.inputs), call.output_count, "1")
        for call in map(graph_calls.call_of, found)
    ]
    layers.append(("Deconv", {"negative_slope": 0.5}, 2, 1, "2"))
    layers.append(("Carafe", {"kernel_size": 3}, 3, 1, "2"))
    run_in_lean_runtime(lean, "created_without_the_parser", layers)


def test_cpp_example_registers_through_the_cmake_package(lean, tmp_path, capsys):
    main(["path", "--cmake"])
    subprocess.run(
        [
            "cmake",
            "-S",
            ROOT / "examples/cpp",
            "-B",
            tmp_path,
            f"-Dtrt_plugins_DIR={capsys.readouterr().out.strip()}",
        ],
        check=True,
    )
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    done = subprocess.run(
        [tmp_path / "load_engine"],
        env={**os.environ, "LD_PRELOAD": str(lean)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, "Plugins registered.\n")
    if "TENSORRT_LIBRARY-NOTFOUND" in (tmp_path / "CMakeCache.txt").read_text():
        alone = subprocess.run([tmp_path / "load_engine"], capture_output=True, text=True)
        assert alone.returncode == 1 and "no TensorRT 10 or 11" in alone.stderr


def test_library_exports_only_its_entry_points_and_links_no_host():
    listed = subprocess.run(
        ["nm", "-D", "--defined-only", native.library_path()],
        capture_output=True,
        text=True,
        check=True,
    )
    names = {line.split()[-1] for line in listed.stdout.splitlines()}
    assert {name for name in names if not name.startswith("trt_plugins_")} == {
        "RegisterCustomOps",
        "getCreators",
        "setLoggerFinder",
    }
    linked = subprocess.run(
        ["ldd", native.library_path()], capture_output=True, text=True, check=True
    ).stdout
    assert not any(
        name in linked for name in ("libcud", "libnvinfer", "libonnxruntime", "libtorch")
    )


@pytest.fixture
def roi_file(tmp_path):
    node, feed = samples.sample("RoiMaxPool")
    types = {
        "x0": native.TensorType("float32", (1, 4, 12, 16)),
        "boxes1": native.TensorType("float32", (None, 5)),
    }
    storage.write_model(graphs.single_node_model(node, types), tmp_path / "roi.onnx")
    return tmp_path / "roi.onnx", node, feed


def test_shape_spellings():
    expected = {"image:0": (1, 3, 8, 8), "boxes": (4, 5)}
    for words in (
        ["'image:0':1x3x8x8,boxes:4x5"],
        ["image:0:[1,3,8,8]", "boxes:[4, 5]"],
        ["image:0:1x3x8x8", "boxes:4x5"],
    ):
        assert profiles.parse_shapes(words) == expected
    for word in ("x", "x:", "x:1x", "x:[1,-2]", ""):
        with pytest.raises(PluginError, match="cannot read the shape"):
            profiles.parse_shapes([word])
    assert profiles.combine({"x": (1,)}, {}, {"x": (8,)}) == {"x": ((1,), (8,), (8,))}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (None, "input 'boxes1' has the dynamic shape"),
        ({"rois": [(1, 5)] * 3}, "no input 'rois'; its inputs are x0, boxes1"),
        ({"boxes1": (1, 2, 3)}, "expected \\(min, opt, max\\) of rank 2"),
        ({"boxes1": [(4, 5), (2, 5), (8, 5)]}, "axis 0 of input 'boxes1'"),
        ({"boxes1": [(1, 4)] * 3}, "fixed size 5"),
    ],
)
def test_bad_ranges_are_named_before_anything_is_built(shapes, message, roi_file):
    with pytest.raises(PluginError, match=message):
        trt_plugins.build_engine(roi_file[0], roi_file[0].with_suffix(".engine"), shapes=shapes)


class Recorder:
    """In place of Polygraphy's runner. It notes what `Engine` asks of it, and computes nothing."""

    is_active = True

    def __init__(self):
        self.events = []

    def get_input_metadata(self, use_numpy_dtypes):
        return {"x": None}

    def activate(self):
        self.events.append("activate")

    def deactivate(self):
        self.events.append("deactivate")

    def infer(self, feed, copy_outputs_to_host):
        self.events.append(feed["x"])
        return {}


def test_runner_restarts_between_arrays_and_tensors(device):
    engine = Engine(runner := Recorder())
    for x in (np.ones(2), np.ones(2), torch.ones(2, device=device), np.ones(2)):
        engine(x=x)
    restart, events = ["deactivate", "activate"], runner.events
    steps = [event if isinstance(event, str) else "run" for event in events]
    assert steps == ["run", "run", *restart, "run", *restart, "run"]


@pytest.mark.gpu
def test_runner_gets_no_null_or_unaligned_address():
    engine, whole = Engine(runner := Recorder()), torch.arange(9.0, device="cuda")
    for x in (whole, whole[1:], whole[:0]):
        engine(x=x)
    aligned, moved, empty = runner.events
    assert aligned.data_ptr() == whole.data_ptr() and not empty.is_cuda
    assert moved.data_ptr() % 256 == 0 and torch.equal(moved, whole[1:])


@needs_builder
@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("runtime", [runtimes.ENGINE, runtimes.ORT_TENSORRT])
@pytest.mark.parametrize("op", [op.name for op in native.op_table().values() if op.deployed])
def test_engine_per_op(op, runtime, dtype):
    if missing := runtimes.why_missing(runtime):
        pytest.skip(missing)
    node, feed = samples.sample(op, dtype)
    assert comparison.compare_node(runtime, node, feed, comparison.plain_results(node, feed)).passed


@needs_builder
@pytest.mark.gpu
def test_engine_with_a_changing_box_count(roi_file):
    path, node, feed = roi_file
    engine_path, cache = path.with_suffix(".engine"), path.with_suffix(".cache")
    for _ in range(2):
        trt_plugins.build_engine(
            path,
            engine_path,
            shapes={"boxes1": [(0, 5), (3, 5), (6, 5)]},
            timing_cache=cache,
            progress=True,
        )
    engine = trt_plugins.load_engine(engine_path)
    assert cache.exists()
    for count in (6, 1, 0):
        inputs = feed | {"boxes1": feed["boxes1"][:count]}
        expected = comparison.plain_results(node, inputs)["y"]
        np.testing.assert_array_equal(engine(inputs)["y"], expected)
        np.testing.assert_array_equal(
            engine(**{name: torch.tensor(x).cuda() for name, x in inputs.items()})["y"].cpu(),
            expected,
        )
    unaligned = {name: torch.tensor(x).cuda().flatten() for name, x in feed.items()}
    views = {name: x.repeat(2)[len(x) :].view(feed[name].shape) for name, x in unaligned.items()}
    np.testing.assert_array_equal(engine(views)["y"].cpu(), engine(feed)["y"])


@needs_builder
@pytest.mark.gpu
def test_embedded_library_loads_without_ours(roi_file):
    path = roi_file[0]
    assert (
        main(
            [
                "build",
                str(path),
                str(path.with_suffix(".engine")),
                "--shapes=boxes1:6x5",
                "--embed-library",
            ]
        )
        == 0
    )
    script = "import sys, polygraphy.backend.trt as trt; trt.engine_from_bytes(open(sys.argv[1], 'rb').read())"
    subprocess.run([sys.executable, "-c", script, path.with_suffix(".engine")], check=True)
    _, node, feed = roi_file
    actual = trt_plugins.load_engine(path.with_suffix(".engine"))(feed)
    np.testing.assert_array_equal(actual["y"], comparison.plain_results(node, feed)["y"])
