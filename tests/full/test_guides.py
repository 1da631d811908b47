"""The parts of the guides that need third-party packages."""

import pytest
from support import docs

pytestmark = pytest.mark.full


@pytest.mark.filterwarnings("error:.*(departs|not fully checked)")
def test_yolo(monkeypatch, tmp_path):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "0")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    docs.run((docs.ROOT / "docs/yolo.md").read_text(), tmp_path)
