"""Nothing is lost: inputs stay, targets stay what they are, and damaged files get one line."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.onnx_files import assert_same, parse, random, run

import trt_plugins
from trt_plugins import PluginError
from trt_plugins.cli import main
from trt_plugins.onnx import storage
from trt_plugins.runtime import engine, probing

X = random(1, 64, 3, 3)


def network():
    """It has large tensors as an initializer, in a subgraph, and in a function's Constant."""
    model = parse(
        """g (float[1, 64, H, W] x) => (float[?, ?, ?, ?] y) <bool flag = {1}> {
            a = ConvTranspose<group = 64, strides = [2, 2]>(x, w)
            b = If(flag) <then_branch = t () => (float[?, ?, ?, ?] p) {
                              p = ConvTranspose<group = 64, strides = [2, 2]>(a, v) },
                          else_branch = e () => (float[?, ?, ?, ?] q) { q = Neg(a) }>
            y = local.Mix(b)
        }
        <domain: "local", opset_import: ["": 18]> Mix (a) => (b) { u = Constant() b = Conv(a, u) }""",
        w=random(64, 1, 2, 2),
    )
    branch = model.graph.node[1].attribute[0].g
    branch.initializer.append(numpy_helper.from_array(random(64, 1, 3, 3), "v"))
    constant = helper.make_attribute("value", numpy_helper.from_array(random(8, 64, 1, 1)))
    model.functions[0].node[0].attribute.append(constant)
    return model


def save(name, data=None):
    options = {"location": data, "size_threshold": 64, "convert_attribute": True}
    onnx.save(network(), name, save_as_external_data=bool(data), **options)
    return name


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def expected():
    return run(network().SerializeToString(), x=X)


@pytest.mark.parametrize("portable", [False, True])
def test_external_data_is_copied_from_wherever_it_is_used(expected, portable):
    Path("out").mkdir()
    trt_plugins.convert(save("a.onnx", "weights"), "out/b.onnx", portable=portable)
    Path("weights").unlink()
    assert Path("out/b.onnx").stat().st_size < 1024
    assert_same(run("out/b.onnx", x=X), expected)


def test_weights_that_one_file_cannot_hold_move_out(expected, monkeypatch):
    monkeypatch.setattr(storage, "_LARGEST_INLINE_WEIGHTS", 5000)
    trt_plugins.convert(save("a.onnx"), "b.onnx")
    assert Path("b.onnx").stat().st_size < 2048 < Path("b.onnx.data").stat().st_size
    assert_same(run("b.onnx", x=X), expected)


def test_model_of_over_two_gibibytes_is_not_read_into_memory():
    size = 3 * 2**30
    with Path("weights").open("wb") as file:
        file.truncate(size)
    model = parse(
        """g (float[1, 1, 2, 2] x, int64 at) => (float[?, ?, ?, ?] y) {
            one = Gather(large, at)
            sum = Add(x, one)
            y = mmcv.MMCVCornerPool<mode = 0>(sum)
        }""",
        opset=13,
    )
    large = model.graph.initializer.add(
        name="large", data_type=1, dims=[size // 4], data_location=1
    )
    large.external_data.add(key="location", value="weights")
    onnx.save(model, "a.onnx")
    assert len(trt_plugins.convert("a.onnx", "a.onnx", portable=True).replaced) == 2
    (y,) = run("a.onnx", x=np.float32([[[[1, 5], [3, 2]]]]), at=np.array(size // 4 - 1))
    assert y.tolist() == [[[[3, 5], [3, 2]]]]


def test_converting_in_place_spares_data_that_a_copy_shares(expected):
    Path("copy.onnx").write_bytes(Path(save("a.onnx", "a.onnx.data")).read_bytes())
    before = Path("a.onnx.data").read_bytes()
    assert trt_plugins.convert("a.onnx", Path.cwd() / "a.onnx").plugin_nodes == {"Deconv": 2}
    assert Path("a.onnx.data").read_bytes() == before
    assert_same(run("a.onnx", x=X) + run("copy.onnx", x=X), expected * 2)


@pytest.mark.parametrize(
    "command",
    [
        "convert a.onnx b.onnx",
        "convert a.onnx b.onnx.data",
        "convert a.onnx soft",
        "convert soft a.onnx",
        "convert a.onnx hard",
        "build a.onnx a.onnx",
        "build a.onnx soft",
        "build a.onnx b.onnx.data",
        "build a.onnx engine --timing-cache hard",
        "build a.onnx engine --timing-cache ./engine",
    ],
)
def test_inputs_are_not_overwritten(command, capsys):
    save("a.onnx", "b.onnx.data")
    Path("soft").symlink_to("a.onnx")
    Path("hard").hardlink_to("a.onnx")
    before, shapes = contents(), ["--shapes", "x:1x64x3x3"] * command.startswith("build")
    assert main(command.split() + shapes) == 2
    assert "would overwrite the input" in capsys.readouterr().err
    assert contents() == before and Path("soft").is_symlink()


def test_target_keeps_its_link_and_mode(expected):
    Path("store").mkdir()
    real = Path(save("store/b.onnx"))
    real.chmod(0o600)
    Path("b.onnx").symlink_to(real)
    trt_plugins.convert(save("a.onnx", "weights"), "b.onnx")
    assert Path("b.onnx").is_symlink() and b"Deconv" in real.read_bytes()
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("store").iterdir()} == {0o600}
    assert_same(run("b.onnx", x=X) + run(real, x=X), expected * 2)


def test_pipe_is_written_to(expected):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        trt_plugins.convert(save("a.onnx"), "pipe")
        assert_same(run(reader.read(), x=X), expected)
        with pytest.raises(PluginError, match="cannot hold external data"):
            trt_plugins.convert(save("b.onnx", "weights"), "pipe")
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("command", ["convert a.onnx b.onnx", "verify a.onnx", "bench a.onnx"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("offset", "99999"),
        ("offset", "-8"),
        ("offset", "x"),
        ("length", "4"),
        ("location", "absent"),
        ("location", ""),
        ("location", "../weights"),
    ],
)
def test_bad_external_data_gets_one_line(command, key, value, capfd, monkeypatch):
    Path("inner").mkdir()
    save("a.onnx", "weights")
    monkeypatch.chdir("inner")
    model = onnx.load(save("a.onnx", "inner weights"), load_external_data=False)
    entries = model.graph.initializer[-1].external_data
    next(entry for entry in entries if entry.key == key).value = value
    Path("a.onnx").write_bytes(model.SerializeToString())
    before = contents()
    assert main(command.split()) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "a.onnx" in line and contents() == before


@pytest.mark.parametrize(
    "command", ["convert a.onnx b.onnx", "convert a.onnx b.onnx --portable", "verify a.onnx"]
)
def test_garbled_files_never_give_a_traceback(command, request, capfd):
    whole = parse(
        """g (float[1, 2, 4, W] x) => (float[?, ?, ?, ?] y) <float low = {0}, bool flag = {1}> {
            a, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
            b = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(a, i)
            c = ConvTranspose<group = 2, strides = [2, 2]>(b, w)
            high = Constant<value = float {6}>()
            d = Clip(c, low, high)
            y = If(flag) <then_branch = t () => (float[?, ?, ?, ?] p) { p = local.F(d) },
                          else_branch = e () => (float[?, ?, ?, ?] q) { q = Softmax(d) }>
        }
        <domain: "local", opset_import: ["trt_plugins": 1]>
        F (a) => (b) { b = trt_plugins.CornerPool<mode = "top">(a) }""",
        opset=12,
        w=random(2, 1, 2, 2),
    ).SerializeToString()
    rng, refused = np.random.default_rng(0), 0
    for _ in range(request.config.getoption("--fuzz")):
        garbled, at = bytearray(whole), rng.integers(len(whole))
        garbled[at] ^= 1 << rng.integers(8)
        Path("a.onnx").write_bytes(garbled)
        status = main(command.split())
        assert len(capfd.readouterr().err.splitlines()) == (status == 2), at
        refused += status == 2
    assert refused


def test_big_endian_inputs_are_read_rightly():
    np.savez("inputs.npz", x=X.astype(">f4"))
    read = probing.make_inputs(save("a.onnx"), given="inputs.npz")["x"]
    assert read.tobytes() == X.tobytes()


def test_engine_hands_its_runner_native_bytes():
    class Echo:
        is_active = False

        def get_input_metadata(self, **_):
            return ["x"]

        def infer(self, feed, **_):
            return feed

    assert engine.Engine(Echo())(x=X.astype(">f4"))["x"].tobytes() == X.tobytes()


@pytest.mark.parametrize("command", ["verify", "bench"])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--shapes x:1x64x9999999x9999999", "do not fit"),
        ("--shapes x:1x64x1x" + "9" * 30, "a size above"),
        ("--shapes x:1x3x4x4", "expected [1,64,H,W]"),
        ("--inputs cut.npz", "cannot read cut.npz"),
        ("--inputs garbled.npz", "cannot read garbled.npz"),
        ("--inputs double.npz", "is float64, expected float32"),
    ],
)
def test_bad_inputs_get_one_line(command, options, cause, capfd):
    np.savez_compressed("double.npz", x=X.astype(float))
    whole = Path("double.npz").read_bytes()
    Path("cut.npz").write_bytes(whole[:-50])
    Path("garbled.npz").write_bytes(whole[:60] + b"\xff" * 40 + whole[100:])
    assert main([command, save("a.onnx"), *options.split()]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
