"""The commands, as a user runs them."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from support import blocks, hosts, onnx_files

from trt_plugins import native, ops
from trt_plugins.cli import main
from trt_plugins.onnx import graphs, storage
from trt_plugins.runtime import comparison, probing, runtimes, samples

CORNER = 'trt_plugins.CornerPool<mode = "top">'
BRANCH = f"b () => (float[1, 2, 3, 4] z) {{ z = {CORNER}(x) }}"


def network(x, boxes, coords, indices):
    pooled = ops.corner_pool(x, "top")
    return (
        ops.roi_pool(pooled, boxes, 2, 0.25),
        ops.corr_lookup(x, [pooled], coords, 1),
        ops.max_unpool(x, indices, 2),
    )


@pytest.fixture
def model(tmp_path):
    a, b, boxes = blocks.zoo_inputs()
    names, path = ["x", "boxes", "coords", "indices"], tmp_path / "un modèle.onnx"
    free = dict.fromkeys(names, {2: "height", 3: "width"}) | {"boxes": {0: "count"}}  # noqa: RUF024
    onnx.save(
        hosts.legacy_export(
            network, [a, boxes, b[:, :2], b.long()], input_names=names, dynamic_axes=free
        ),
        path,
    )
    return str(path)


def test_generated_inputs_are_meaningful(model):
    feed = probing.make_inputs(model, {"x": (1, 3, 20, 30)})
    boxes, coords, indices = feed["boxes"], feed["coords"], feed["indices"]
    assert boxes.shape == (16, 5) and not boxes[:, 0].any()
    assert (
        (boxes[:, 1:3] >= 0).all()
        and (boxes[:, 3:] > boxes[:, 1:3] + 3).all()
        and (boxes[:, 3:] <= [120, 80]).all()
    )
    assert 1 < np.abs(coords[0] - np.indices((20, 30))[::-1]).mean() < 3
    np.testing.assert_array_equal(
        np.stack([indices[0, 1] // 60, indices[0, 1] % 60]) // 2, np.indices((20, 30))
    )


@pytest.mark.parametrize("op", ["CorrLookup", "RoiMaxPool", "UnpoolND"])
def test_generated_inputs_follow_the_layout(op, tmp_path):
    node, feed = samples.sample(op)
    found = []
    for channels_last in (False, True):
        node.attributes.add(ir.AttrInt64("channels_last", int(channels_last)))
        node.attributes.add(ir.AttrString("plugin_version", "2"))
        types = {
            name: native.TensorType(
                x.dtype.name, (np.moveaxis(x, 1, -1) if channels_last else x).shape
            )
            for name, x in feed.items()
        }
        storage.write_model(graphs.single_node_model(node, types), tmp_path / "node.onnx")
        found.append(probing.make_inputs(tmp_path / "node.onnx")[node.inputs[1].name])
    np.testing.assert_array_equal(np.moveaxis(found[0], 1, -1), found[1])


def test_verify_passes_and_names_what_it_skipped(model, tmp_path, capsys):
    np.savez(tmp_path / "given.npz", x=np.ones((1, 3, 5, 6), np.float32))
    assert main(["verify", model, "--inputs", str(tmp_path / "given.npz")]) == 0
    printed = capsys.readouterr().out
    assert (
        "coords [1, 2, 5, 6]" in printed and "RoiMaxPool '" in printed and printed.endswith("OK\n")
    )
    assert "portable form:" in printed and "plain CPU kernel" in printed
    assert printed.count("skipped") == sum(map(bool, runtimes.survey().values()))


def test_verify_names_the_first_node_that_departs(model, monkeypatch, capsys):
    plain = comparison.plain_results

    def spoiled(node, values):
        return {name: y + (node.op_type != "CornerPool") for name, y in plain(node, values).items()}

    monkeypatch.setattr(comparison, "plain_results", spoiled)
    assert main(["verify", model]) == 1
    assert "The first node that departs is RoiMaxPool" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("bodies", "status", "verdict"),
    [
        (["y = Neg(x)"], 1, "NOT VERIFIED: nothing was compared"),
        (["y = Neg(x)"] * 2, 1, "NOT VERIFIED: nothing was compared"),
        (["y = Neg(x)", "z = Sub(x, x) y = Sub(z, x)"], 0, "OK"),
        (["y = Neg(x)", "y = Abs(x)"], 1, "FAILED"),
        (["y = Neg(x)", "y = Concat<axis = 0>(x, x)"], 1, "FAILED"),
        ([f"y = {CORNER}(x)"], 0, "OK"),
        ([f"z = {CORNER}(x) y = Slice(z, zero, zero)"], 1, "NOT VERIFIED: output 'y' is empty"),
        ([f"z = {CORNER}(x) a = Sub(z, z) y = Div(a, a)"], 1, "NOT VERIFIED: output 'y'"),
        ([f"y = If(yes) <then_branch = {BRANCH}, else_branch = {BRANCH}>"], 0, "OK"),
    ],
)
def test_verify_says_ok_only_of_a_real_comparison(
    bodies, status, verdict, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(runtimes, "survey", lambda: {runtimes.ORT_CPU: None})
    paths = [str(tmp_path / f"{bodies.index(body)}.onnx") for body in bodies]
    head = "g (float[1, 2, 3, 4] x) => (float[?, ?, ?, ?] y) <int64[1] zero = {0}, bool yes = {1}>"
    for path, body in zip(paths, bodies, strict=True):
        onnx.save(onnx_files.parse(f"{head} {{ {body} }}"), path)
    assert main(["verify", *paths]) == status
    printed = capsys.readouterr().out
    assert printed.splitlines()[-1].startswith(verdict) and ("OK" in printed) == (status == 0)


def test_convert_then_bench(model, tmp_path, capsys):
    portable = str(tmp_path / "portable.onnx")
    assert main(["convert", model, portable, "--portable"]) == 0
    assert main(["bench", model, portable, "--seconds", "0.01", "--shapes", "x:[1,3,8,8]"]) == 0
    printed = capsys.readouterr().out
    assert "Plugin nodes: none" in printed and "times the first" in printed


def test_export(tmp_path, capsys):
    (tmp_path / "mon réseau").mkdir()
    source, weights, target = (
        tmp_path / "mon réseau" / name for name in ("cli_network.py", "weights.pt", "out.onnx")
    )
    source.write_text("from support import blocks\ndef build(): return blocks.CARAFE(3)\n")
    trained = blocks.CARAFE(3)
    torch.save(trained.state_dict(), weights)
    arguments = [
        f"{source}:build",
        str(target),
        "--shapes",
        "x:2x3x6x6",
        "--dynamic",
        "x:2,3",
        "--weights",
        str(weights),
    ]
    assert main(["export", *arguments]) == 0
    assert "1 Carafe" in capsys.readouterr().out
    x = torch.randn(2, 3, 5, 9)
    torch.testing.assert_close(hosts.run_session(hosts.session(target), [x])[0], trained(x))


@pytest.mark.parametrize("command", ["convert", "build", "verify", "bench"])
@pytest.mark.parametrize("flaw", ["missing", "empty", "truncated", "text", "folder"])
def test_bad_files_are_refused_in_one_line(command, flaw, model, tmp_path, capsys):
    bad, target = tmp_path / "bad.onnx", tmp_path / "precious"
    contents = {"empty": b"", "truncated": Path(model).read_bytes()[:300], "text": b"not a model\n"}
    if flaw in contents:
        bad.write_bytes(contents[flaw])
    if flaw == "folder":
        bad.mkdir()
    target.write_text("what was there before")
    before = sorted(tmp_path.iterdir())
    assert main([command, str(bad), *[str(target)] * (command in ("convert", "build"))]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "bad.onnx" in line
    assert (sorted(tmp_path.iterdir()), target.read_text()) == (before, "what was there before")


def test_path(capsys):
    for flags in ([], ["--shim"], ["--cmake"]):
        assert main(["path", *flags]) == 0
        assert Path(capsys.readouterr().out.strip()).exists()


def test_polygraphy_runs_our_files(tmp_path):
    if not importlib.metadata.entry_points(group="polygraphy.run.plugins", name="trt-plugins"):
        pytest.skip("needs the package installed, for its entry point")
    model = str(Path(__file__).parent / "fixtures/version_1/Carafe.onnx")
    portable, results = str(tmp_path / "portable.onnx"), str(tmp_path / "results.json")
    main(["convert", model, portable, "--portable"])
    polygraphy = [Path(sys.executable).with_name("polygraphy"), "run"]
    subprocess.run([*polygraphy, portable, "--onnxrt", "--save-outputs", results], check=True)
    subprocess.run(
        [*polygraphy, model, "--trt-plugins-onnxrt", "--load-outputs", results], check=True
    )

    def script(runner):
        done = subprocess.run(
            [*polygraphy, model, runner, "--strongly-typed", "--gen", "-"],
            capture_output=True,
            text=True,
            check=True,
        )
        return [line for line in done.stdout.splitlines() if not line.startswith("#")]

    ours = script("--trt-plugins-trt")
    assert "registered = register_with_tensorrt()" in ours
    assert [line for line in ours if "register_with_tensorrt" not in line] == script("--trt")
    if not runtimes.why_missing(runtimes.ENGINE):
        subprocess.run(
            [*polygraphy, model, "--trt-plugins-trt", "--load-outputs", results], check=True
        )
