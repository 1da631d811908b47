"""The parts of the guides that need third-party packages."""

import shlex
import subprocess

import pytest
import torch
from support import docs
from test_triton import python, serving  # noqa: F401

pytestmark = pytest.mark.full


@pytest.mark.filterwarnings("error:.*(departs|not fully checked)")
def test_yolo(monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "0")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    docs.run((docs.ROOT / "docs/yolo.md").read_text(), tmp_path)


@pytest.mark.xdist_group("triton")
def test_walkthrough_ends_in_a_served_file(serving, python, tmp_path):  # noqa: F811
    page = (docs.ROOT / "docs/walkthrough.md").read_text()
    model = docs.run(page, tmp_path)["model"]
    *_, command, greeting, client, answer = (block.code for block in docs.blocks_of(page))
    interpreter, script, file = shlex.split(command)
    assert (docs.ROOT / interpreter, script) == (python, "examples/serve.py")

    with serving(tmp_path / file, "--device", "cpu") as server:
        for at in range(3):
            greeting = greeting.replace(str(8000 + at), str(server.port + at))
        assert server.printed == greeting
        client = client.replace(":8000", f":{server.port}")
        printed = subprocess.check_output([python, "-c", client], text=True)
    docs.assert_same_output(printed, answer)
    expected = model(torch.ones(1, 3, 64, 64))[0, :, 0, 0].tolist()
    assert list(map(float, printed.split()[-5:])) == pytest.approx(expected, abs=1e-3)
