"""Model files, checkpoints and images, as people really have them."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.onnx_files import run
from torch import nn

from examples import demo
from export import recipe, segnet
from trt_plugins import PluginError
from trt_plugins.checkpoints import load_weights
from trt_plugins.cli import main

SOURCE = "import torch\ndef make(): return torch.nn.Conv2d(1, 1, 1)\n"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def export(file, target="out.onnx", *more):
    return main(["export", f"{file}:make", target, "--shapes", "x:1x1x2x2", *more])


def network():
    """It has a child that is really named `module`."""
    return nn.ModuleDict({"module": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: prefixed("module.", state),
        lambda state: prefixed("_orig_mod.module.", state),
        lambda state: {"state_dict": prefixed("model.", state), "epoch": 3},
        lambda state: {"ema": network().state_dict(), "model": state},
        lambda state: {"model": None, "ema": {"module": state}, "step": torch.tensor(4)},
        lambda state: {"ema": prefixed("module.", state) | {"n_averaged": torch.tensor(2)}},
        lambda state: {"critic": nn.Linear(1, 1).state_dict(), "generator": state},
        lambda state: {"model_state_dict": state, "args": argparse.Namespace(out=Path("a"))},
        lambda state: {"net": state, "best": np.float64(0.5), "losses": np.ones(2, np.float32)},
    ],
)
def test_checkpoints_load_as_people_save_them(wrap):
    trained, fresh = network(), network()
    torch.save(wrap(trained.state_dict()), "weights.pt")
    load_weights(fresh, "weights.pt")
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (b"", "is damaged"),
        (b"text\n", "is damaged"),
        (b"PK\x03\x04 cut short", "is damaged"),
        ([1, 2], "holds no state dict"),
        ({"weight": torch.ones(1, 1, 1, 1)}, "Missing key"),
        (nn.Conv2d(2, 1, 1).state_dict(), "size mismatch"),
        (nn.Conv2d(1, 1, 1), "could run code"),
    ],
)
def test_bad_checkpoints_get_one_line(saved, cause, capsys):
    Path("net.py").write_text(SOURCE)
    if isinstance(saved, bytes):
        Path("weights.pt").write_bytes(saved)
    else:
        torch.save(saved, "weights.pt")
    assert export("net.py", "out.onnx", "--weights", "weights.pt") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "weights.pt" in line and cause in line


@pytest.mark.parametrize(
    ("name", "statement"),
    [
        ("net v1.2.py", "from my_layers import Double"),
        ("profile.py", "from my_layers import Double"),
        ("torch.py", "from my_layers import Double"),
        ("net.py", "from .my_layers import Double"),
    ],
)
def test_model_file_of_any_name_imports_its_neighbours(name, statement):
    (folder := Path("my_project")).mkdir()
    (folder / "__init__.py").touch()
    if "from ." not in statement:
        (folder / "__init__.py").unlink()
    (folder / "my_layers.py").write_text(
        "import torch\nclass Double(torch.nn.Module):\n    def forward(self, x): return 2 * x\n"
    )
    (folder / name).write_text(f"import cProfile\n{statement}\nmake = Double\n")
    assert export(folder / name) == 0
    assert run("out.onnx", x=np.ones((1, 1, 2, 2), np.float32))[0].sum() == 8


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def make(:", "SyntaxError"),
        ("\n1 / 0", "net.py, line 2"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def make(width): pass", "missing 1 required"),
        ("make = 3", "expected a model"),
        ("import torch\ndef make(): return torch.nn.Conv2d(5, 1, 1)", "5 channels"),
    ],
)
def test_errors_in_the_model_file_get_one_line(source, cause, capsys):
    Path("net.py").write_text(source)
    assert export("net.py") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not Path("out.onnx").exists()


@pytest.mark.parametrize("target", ["net.py", "my_base.py", "given.pt", "link", "built_in.pt"])
def test_export_spares_its_inputs(target, capsys):
    Path("my_base.py").write_text(SOURCE)
    Path("net.py").write_text("from my_base import *\ntorch.load('built_in.pt')\n")
    for name in ("given.pt", "built_in.pt"):
        torch.save(nn.Conv2d(1, 1, 1).state_dict(), name)
    Path("link").hardlink_to("given.pt")
    before = Path(target).read_bytes()
    assert export("net.py", target, "--weights", "given.pt") == 2
    assert "would overwrite" in capsys.readouterr().err and Path(target).read_bytes() == before


def test_recipe_spares_its_checkpoint(monkeypatch, capsys):
    Path("weights.pt").write_text("precious")
    monkeypatch.setattr(sys, "argv", ["segnet", "weights.pt", "--checkpoint", "./weights.pt"])
    with pytest.raises(SystemExit, match="2"):
        recipe.main(segnet.build)
    assert "would overwrite" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("form", ["L", "LA", "P", "RGBA", "16 bits", "big-endian", "rotated"])
def test_demo_reads_images(form):
    grey = np.arange(240, dtype=np.uint8).reshape(12, 20)
    if form == "rotated":
        exif = Image.Exif()
        exif[0x0112] = 6
        Image.fromarray(np.rot90(grey)).save("image", "PNG", exif=exif)
    elif form == "16 bits":
        Image.fromarray(grey.astype(np.uint16) * 257).save("image", "PNG")
    elif form == "big-endian":
        Image.fromarray((grey.astype(np.uint16) * 257).astype(">u2")).save("image", "TIFF")
    else:
        Image.fromarray(grey).convert(form).save("image", "PNG")
    np.testing.assert_array_equal(demo.read_image(Path("image")), np.dstack([grey] * 3))
    Path("image").write_bytes(Path("image").read_bytes()[:45])
    with pytest.raises(PluginError, match="cannot read image"):
        demo.read_image(Path("image"))


def test_demo_spares_its_images(monkeypatch, capsys):
    Image.new("RGB", (16, 16)).save("stereo.png")
    monkeypatch.setattr(sys, "argv", ["demo", "stereo.png", "stereo.png", "--output", "."])
    assert demo.main() == 2
    assert "would overwrite" in capsys.readouterr().err
