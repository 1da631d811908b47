"""`load_onnx` gives what a plain session on the CPU gives, however it is called."""

import concurrent.futures
import gc
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from support import hosts, onnx_files
from support.onnx_files import random

import trt_plugins
from trt_plugins import PluginError
from trt_plugins.onnx import storage
from trt_plugins.runtime import tuning

GRAPHS, CHANNELS_LAST = "CUDA graphs", "channels-last"
WEIGHTS = {"w": random(8, 8, 3, 3) / 30, "b": random(8)}
NETWORK = """g (float[{shape}] x) => (float[?, 8, ?, ?] y, float[?, 8, ?, ?] pooled) {{
    features = Conv<pads = [1, 1, 1, 1]>(x, w, b)
    pooled = trt_plugins.CornerPool<mode = "left">(features)
    y = Conv<pads = [1, 1, 1, 1]>(pooled, w, b)
}}"""


@pytest.fixture
def load(tmp_path):
    def run(text, device, weights=WEIGHTS, opset=18, **options):
        onnx.save(onnx_files.parse(text, opset, **weights), run.path)
        return trt_plugins.load_onnx(run.path, device=device, tf32=False, **options)

    run.path = tmp_path / "model.onnx"
    return run


def network(shape="n, 8, h, w"):
    return NETWORK.format(shape=shape)


def check(outputs, path, **feed):
    arrays = [y.cpu().numpy() if torch.is_tensor(y) else y for y in outputs.values()]
    onnx_files.assert_same(arrays, onnx_files.run(path, **feed))


@pytest.mark.parametrize("shape", ["n, 8, h, w", "1, 8, 6, 7"])
def test_earlier_results_outlive_later_calls_and_the_model(shape, device, load):
    model = load(network(shape), device)
    assert (model.input_names, model.output_names) == (["x"], ["y", "pooled"])
    inputs = [random(1, 8, 6, 7) + step for step in range(6)]
    # Arrays and tensors take turns, as do keywords and a mapping.
    results = [
        model({"x": torch.tensor(x, device=device)}) if step % 2 else model(x=x)
        for step, x in enumerate(inputs)
    ]
    if device == "cuda":
        assert (model.why_not, model.captured_shapes) == ({}, [{"x": (1, 8, 6, 7)}])
        assert [torch.is_tensor(outputs["y"]) for outputs in results] == [False, True] * 3
    else:
        assert (model.device, list(model.why_not)) == ("cpu", ["GPU"])
    model.close()
    for x, outputs in zip(inputs, results, strict=True):
        check(outputs, load.path, x=x)
    with pytest.raises(PluginError, match="closed"):
        model(x=inputs[0])


@pytest.mark.parametrize("max_graphs", [0, 4])
def test_unusual_memory(max_graphs, device, load):
    model, x = load(network(), device, max_graphs=max_graphs), random(2, 8, 6, 7)
    tensor = torch.tensor(x, device=device)
    forms = [
        np.asfortranarray(x),
        x.astype(">f4"),
        x[..., ::-1].copy()[..., ::-1],
        tensor.contiguous(memory_format=torch.channels_last),
        torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(x.shape),
        tensor.clone().requires_grad_(),
        torch._neg_view(-tensor),
    ]
    for form in forms:
        check(model(x=form), load.path, x=x)


def test_empty_input(device, load):
    text = """g (float[1, 8, 6, 7] x, float[r, 5] boxes) => (float[r, 8, 2, 2] y) {
        features = Conv<pads = [1, 1, 1, 1]>(x, w, b)
        y = trt_plugins.RoiMaxPool<pooled_shape = [2, 2]>(features, boxes)
    }"""
    model, x = load(text, device), random(1, 8, 6, 7)
    for count in (0, 2, 2, 0, 0, 2):
        boxes = np.tile(np.float32([0, 1, 1, 5, 4]), (count, 1))
        for given in (boxes, torch.tensor(boxes, device=device)):
            check(model(x=x, boxes=given), load.path, x=x, boxes=boxes)


def test_bad_calls_name_the_cause_and_break_nothing(device, load):
    model, x = load(network(), device), random(1, 8, 6, 7)
    tensor = torch.tensor(x, device=device)
    for feed, message in [
        ({"image": x}, r"got the inputs \['image'\], expected \['x'\]"),
        ({}, r"got the inputs \[\]"),
        (x, "give the inputs by name"),
        ({"x": x.astype(float)}, "'x' is float64, expected float32"),
        ({"x": tensor.bfloat16()}, "'x' is bfloat16, expected float32"),
        ({"x": None}, "'x' is object"),
        ({"x": [[1], []]}, "'x' is neither an array nor"),
        ({"x": tensor[0]}, r"'x' has the shape \[8, 6, 7\]"),
        ({"x": x[:, :4]}, r"'x' has the shape \[1, 4, 6, 7\]"),
    ]:
        with pytest.raises(PluginError, match=message):
            model(feed)
    check(model(x=x), load.path, x=x)


def test_inputs_that_the_runtime_refuses_cost_no_later_graph(device, load):
    model = load("g (float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }", device, {})
    for _ in range(3):
        with pytest.raises(PluginError, match=r"could not run the model.*Add"):
            model(a=random(2), b=random(3))
    for _ in range(2):
        np.testing.assert_array_equal(model(a=random(3), b=random(3))["y"], 2 * random(3))
    assert len(model.captured_shapes) == (device == "cuda")


def test_bad_loads_name_the_cause(load, tmp_path):
    with pytest.raises(PluginError, match="cannot read"):
        trt_plugins.load_onnx(tmp_path / "missing.onnx")
    with pytest.raises(PluginError, match="device is 'gpu'"):
        load(network(), "gpu")
    with pytest.raises(PluginError, match="cannot run on cuda:99"):
        load(network(), "cuda:99")
    with pytest.raises(PluginError, match="max_graphs is -1"):
        load(network(), None, max_graphs=-1)
    with pytest.raises(PluginError, match="could not load"):
        load("g (float[1] x) => (float[1] y) { y = local.Unknown(x) }", None, {})


def test_threads(device, load):
    models = [load(network(), device) for _ in range(2)]

    def work(number):
        x = random(1, 8, 6, 7 + number % 2) + number
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream):
            given = torch.tensor(x, device=device) if number % 3 else x
            results = [models[number // 4](x=given) for _ in range(20)]
            return x, [{name: torch.as_tensor(y).cpu() for name, y in r.items()} for r in results]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        finished = list(pool.map(work, range(8)))
    for x, results in finished:
        expected = onnx_files.run(load.path, x=x)
        for outputs in results:
            onnx_files.assert_same([y.numpy() for y in outputs.values()], expected)
    assert [len(model.captured_shapes) for model in models] == [2 * (device == "cuda")] * 2


def test_external_data_sequences_and_text(device, tmp_path):
    text = """g (float[1, 8, 6, 7] x, string[1] note) => (seq(float[?, ?, ?, ?]) ys, string[1] same) {
        y = Conv(x, w, b)
        ys = SequenceConstruct(y, x)
        same = Identity(note)
    }"""
    path, x, note = tmp_path / "model.onnx", random(1, 8, 6, 7), np.array(["café"], object)
    onnx.save(onnx_files.parse(text, **WEIGHTS), path, save_as_external_data=True)
    outputs = trt_plugins.load_onnx(path, device=device, tf32=False)(x=x, note=note)
    onnx_files.assert_same(outputs["ys"], onnx_files.run(path, x=x, note=note)[0])
    assert outputs["same"].tolist() == ["café"]


def test_without_pytorch(device, load):
    load(network("1, 8, 6, 7"), "cpu")
    script = f"""
import sys
sys.modules["torch"] = None
import numpy, trt_plugins
model = trt_plugins.load_onnx(sys.argv[1], device="{device}", tf32=False)
numpy.save(sys.argv[2], model(x=numpy.ones((1, 8, 6, 7), "float32"))["y"])
"""
    saved = load.path.with_name("y.npy")
    subprocess.run([sys.executable, "-c", script, load.path, saved], check=True)
    expected = onnx_files.run(load.path, x=np.ones((1, 8, 6, 7), np.float32))
    onnx_files.assert_same([np.load(saved)], expected[:1])


# What follows a convolution of `x`, and what the model must then run without.
_WIDE = ", ".join(["c"] * 40)
_BRANCHES = "then_branch = a () => (float[] p) { p = Neg(c) }, else_branch = e () => (float[] q) { q = Abs(c) }"
SURROUNDINGS = {
    "control flow": (
        f"m = ReduceMean<keepdims = 0>(x)\n up = Greater(m, zero)\n y = If<{_BRANCHES}>(up)",
        {GRAPHS},
    ),
    "node on the CPU": ("y = Hardmax(c)", {GRAPHS}),
    "sized by data": (
        "r = Greater(x, zero)\n at = NonZero(r)\n y = Cast<to = 1>(at)",
        {GRAPHS},
    ),
    "size as an input": ("y = Reshape(c, sizes)", {GRAPHS}),
    "wide Concat": (f"y = Concat<axis = 1>({_WIDE})", {GRAPHS}),
    "float16 GridSample": (
        """whole = Floor(x)\n h = Cast<to = 10>(whole)
        at = Constant<value = float[1, 1, 1, 2] {0.5, -0.25}>()\n grid = Cast<to = 10>(at)
        s = GridSample(h, grid)\n f = Cast<to = 1>(s)\n y = Add(c, f)""",
        set(),
    ),
    "constant output": ("y = Identity(b)", {GRAPHS}),
    "input as output": ("y = Identity(x)", set()),
    "uneven padding": ("y = Conv<pads = [0, 2, 1, 0], strides = [2, 1]>(c, w, b)", set()),
    "computed weight": ("k = Mul(w, w)\n m = ReduceMax(x)\n v = Mul(k, m)\n y = Conv(c, v)", set()),
    "grouped ConvTranspose": ("y = ConvTranspose<group = 2, strides = [2, 2]>(c, w)", set()),
    "ConvTranspose with a bias": ("y = ConvTranspose<strides = [2, 2]>(c, w, b)", set()),
    "Resize": (
        'by = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>()\n y = Resize<mode = "linear">(c, , by)',
        set(),
    ),
    "pools": (
        "p = MaxPool<kernel_shape = [2, 2]>(c)\n y = AveragePool<kernel_shape = [3, 2], pads = [1, 0, 0, 1]>(p)",
        set(),
    ),
    "indices": ("p, i = MaxPool<kernel_shape = [2, 2]>(c)\n y = Cast<to = 1>(i)", set()),
    "one axis": (
        """a = Constant<value_ints = [0, 0, -1]>()\n f = Reshape(c, a)\n k = Reshape(w, a)
        g = Conv(f, k, b)\n y = ConvTranspose<strides = [2]>(g, k, b)""",
        set(),
    ),
    "three axes": (
        """a = Constant<value_ints = [2]>()\n f = Unsqueeze(c, a)\n k = Unsqueeze(w, a)
        g = Conv(f, k, b)\n y = ConvTranspose(g, k, b)""",
        set(),
    ),
}


def surrounded(name):
    return f"""g (float[1, 8, 6, 7] x, int64[2] sizes) => (float[] y) <float zero = {{0}}> {{
        c = Conv<pads = [1, 1, 1, 1]>(x, w, b)\n {SURROUNDINGS[name][0]}
    }}"""


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_any_model_gives_the_right_numbers_and_says_what_it_lacks(name, device, load):
    model, lacking = load(surrounded(name), device), SURROUNDINGS[name][1]
    for step, rows in enumerate([8, 6, 7, 8]):
        feed = {"x": (random(1, 8, 6, 7) + 1) * (-1) ** step, "sizes": np.array([rows, -1])}
        given = {key: torch.tensor(x, device=device) if step % 2 else x for key, x in feed.items()}
        check(model(given), load.path, **feed)
    assert set(model.why_not) == (lacking if device == "cuda" else {"GPU"}), model.why_not


def test_random_numbers_are_drawn_again(device, load):
    model = load("g (float[64] x) => (float[64] y) { y = RandomNormalLike(x) }", device, {})
    assert len({model(x=random(64))["y"].tobytes() for _ in range(4)}) == 4


@pytest.mark.gpu
def test_sizes_of_a_dynamic_model_are_folded_for_its_graph(load):
    text = """g (float[n, 8, h, w] x) => (float[] y) {
        c = Conv(x, w, b)
        pooled = trt_plugins.CornerPool<mode = "top">(c)
        last = Shape<start = 3>(pooled)
        width = Cast<to = 1>(last)
        y = Div(pooled, width)
    }"""
    model = load(text, "cuda")
    for step, width in enumerate((7, 7, 9, 9, 7, 9)):
        x = random(1, 8, 6, width) + step
        check(model(x=x), load.path, x=x)
    assert len(model.captured_shapes) == 2, model.why_not


@pytest.mark.gpu
def test_bfloat16(load):
    text = "g (bfloat16[1, 8, 6, 7] x) => (bfloat16[1, 8, 4, 5] y) { y = Conv(x, w) }"
    weight = WEIGHTS["w"].astype(ir.DataType.BFLOAT16.numpy())
    model, x = load(text, "cuda", {"w": weight}, opset=22), torch.randn(1, 8, 6, 7).bfloat16()
    expected = torch.conv2d(x.float(), torch.tensor(weight.astype(np.float32)))
    for y in (model(x=x.cuda())["y"].float().cpu(), model(x=x)["y"].astype(np.float32)):
        torch.testing.assert_close(torch.as_tensor(y), expected, atol=2e-2, rtol=1e-2)
    assert list(model.why_not) == [CHANNELS_LAST]


@pytest.mark.gpu
@pytest.mark.parametrize("max_graphs", [0, 4])
def test_calls_are_ordered_with_the_callers_streams(max_graphs, load):
    model, x = load(network("1, 8, 6, 7"), "cuda", max_graphs=max_graphs), random(1, 8, 6, 7)
    source, results = torch.tensor(x).cuda(), []
    model(x=source)
    torch.cuda.synchronize()
    for step, stream in enumerate([torch.cuda.Stream(), torch.cuda.default_stream()] * 2):
        with torch.cuda.stream(stream):
            given = torch.zeros_like(source)
            # The input is ready late, and spoilt right after the call.
            torch.cuda._sleep(50_000_000)
            given.copy_(source + step)
            results.append({name: y.clone() for name, y in model(x=given).items()})
            given.fill_(torch.nan)
    torch.cuda.synchronize()
    for step, outputs in enumerate(results):
        check(outputs, load.path, x=x + step)


@pytest.mark.gpu
def test_shapes_that_take_turns_do_not_evict_each_other(load):
    model = load(network(), "cuda", max_graphs=2)
    for width in [7, 8, 9] * 15:
        outputs = model(x=random(1, 8, 6, width))
    check(outputs, load.path, x=random(1, 8, 6, 9))
    assert [shapes["x"][3] for shapes in model.captured_shapes] == [7, 8]


@pytest.mark.gpu
@pytest.mark.serial
def test_evicting_and_closing_free_the_memory(load):
    def used():
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return total - free

    x = torch.randn(1, 8, 1024, 1024, device="cuda")
    # The first model leaves CUDA's libraries loaded for good, so the second is the one measured.
    for _ in range(2):
        at_start, model, after_each = used(), load(network(), "cuda", max_graphs=1), []
        for height in range(1024, 1018, -1):
            for _ in range(33):
                model(x=x[:, :, :height])
            assert model.captured_shapes == [{"x": (1, 8, height, 1024)}]
            after_each.append(used())
        model.close()
    # A graph's buffers alone are three times the input.
    assert after_each[-1] - after_each[1] < 3 * x.nbytes
    assert used() - at_start < 3 * x.nbytes


@pytest.mark.parametrize("name", ["float16 GridSample", "ConvTranspose with a bias", "one axis"])
def test_what_is_rewritten_for_the_gpu_gives_the_same_on_the_cpu(name, tmp_path):
    onnx.save(onnx_files.parse(surrounded(name), **WEIGHTS), path := tmp_path / "model.onnx")
    model, feed = storage.load_model(path), {"x": random(1, 8, 6, 7), "sizes": np.array([8, -1])}
    count = len(model.graph)
    tuning.sample_in_float32(model)
    special = tuning.specialise(storage.to_bytes(model), {k: x.shape for k, x in feed.items()})
    fixed = special.serialized
    assert len(storage.from_bytes(fixed).graph) > count and special.fuses_biases
    onnx_files.assert_same(onnx_files.run(fixed, **feed), onnx_files.run(path, **feed))


def test_half_precision_stem_gets_its_bias_afterwards(device, load):
    text = "g (float16[1, 3, 9, 9] x) => (float16[1, 8, 3, 3] y) { y = Conv(x, w, b) }"
    weights = {"w": random(8, 3, 7, 7, dtype=np.float16) / 30, "b": random(8, dtype=np.float16)}
    model, x = load(text, device, weights), random(1, 3, 9, 9, dtype=np.float16)
    check(model(x=x), load.path, x=x)
    special = tuning.specialise(load.path.read_bytes(), {"x": x.shape})
    assert storage.from_bytes(special.serialized).graph[-1].op_type == "Add"
    onnx_files.assert_same(onnx_files.run(special.serialized, x=x), onnx_files.run(load.path, x=x))


@pytest.mark.parametrize(("inputs", "keeps_its_add"), [(3, True), (8, False)])
def test_frozen_norm_is_folded_unless_its_bias_would_be_slow(inputs, keeps_its_add, tmp_path):
    text = f"""g (float16[1, {inputs}, 9, 9] x) => (float16[1, 8, 3, 3] y) {{
        sums = Conv(x, w)  scaled = Mul(sums, gain)  shifted = Add(scaled, shift)  y = Relu(shifted)
    }}"""
    shapes = {"w": (8, inputs, 7, 7), "gain": (1, 8, 1, 1), "shift": (1, 8, 1, 1)}
    weights = {name: random(*shape, dtype=np.float16) for name, shape in shapes.items()}
    model = onnx_files.parse(text, **weights).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    special = tuning.specialise(model, {"x": (1, inputs, 9, 9)}).serialized
    onnxruntime.InferenceSession(special, options, providers=["CPUExecutionProvider"])
    left = {node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node}
    assert "Mul" not in left and ("Add" in left) == keeps_its_add


@pytest.mark.gpu
def test_portable_correlation_gets_a_cuda_graph(tmp_path):
    def correlate(a, b):
        return trt_plugins.ops.correlation(a, b, 9)

    (a, b), path = torch.randn(2, 1, 4, 12, 13), tmp_path / "model.onnx"
    trt_plugins.export(
        hosts.Function(correlate), (a, b), path, portable=True, input_names=["a", "b"], dynamo=False
    )
    model = trt_plugins.load_onnx(path, device="cuda")
    (actual,) = model(a=a.numpy(), b=b.numpy()).values()
    assert model.captured_shapes, model.why_not
    np.testing.assert_allclose(actual, correlate(a, b), atol=1e-5)
