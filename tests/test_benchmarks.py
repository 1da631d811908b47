"""What the benchmarks publish: their check, their bookkeeping and their tables. Nothing is timed."""

import pytest
import torch

from benchmarks import report, results, sweep, sweep_calls, timing
from benchmarks.columns import COLUMNS

RESULT = {
    "row": "deconv_pose",
    "type": "float16",
    "layout": "row-major",
    "us": 100.0,
    "floor_us": 20.0,
    "forward_us": 25.0,
    "peers": {"cuDNN alone": 80.0, "cuDNN, bias, ReLU": 150.0, "other": "missing: other"},
}


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1.0, 2.01], [1.0, 2.0]), ([1.0, torch.nan], [1.0, 2.0]), ([100000, 7], [100000, 8])],
)
def test_wrong_results_are_refused(actual, expected):
    timing.check(torch.tensor(expected), torch.tensor(expected), torch.float32)
    with pytest.raises(timing.WrongResult):
        timing.check(torch.tensor(actual), torch.tensor(expected), torch.float32)


@pytest.mark.parametrize(
    ("target_of", "target", "shown"),
    [
        ("floor", 4.8, "5.00"),
        ("bytes", 4.7, "**5.00**"),
        ("peer", 1.25, "1.25"),
        ("peer", 1, "**1.25**"),
        ("forward", 3, "**4.00**"),
        ("us", 90, "**100**"),
    ],
)
def test_a_missed_target_is_bold(target_of, target, shown):
    assert COLUMNS["Reached"](RESULT | {"target_of": target_of, "target": target}) == shown


def test_a_loss_is_bold_even_where_the_target_allows_it():
    assert COLUMNS["Speed-up"](RESULT | {"speedup_target": 0.67}) == "**0.80**"
    assert COLUMNS["Speed-up on that"](RESULT) == "1.50"


def test_peers_are_kept_only_from_the_same_card():
    stored, without_peers = {}, {key: RESULT[key] for key in ("row", "type", "layout", "us")}
    results.add(stored, "gpu", "one card", RESULT)
    assert "peers" in results.add(stored, "gpu", "one card", without_peers)
    assert "peers" not in results.add(stored, "gpu", "another card", without_peers)


def test_the_sweep_depends_only_on_its_seed():
    everything = sweep.calls(None, 3)
    assert {row.name for row in everything} == set(sweep_calls.KINDS)
    assert sweep.calls(["nms"], 3) == [row for row in everything if row.name == "nms"]
    assert sweep.calls(None, 3, seed=1) != everything


@pytest.mark.parametrize("page", report.PAGES, ids=lambda path: path.name)
def test_pages_show_the_stored_results(page):
    stored = results.load(report.RESULTS)
    assert report.filled(page.read_text(), stored) == page.read_text(), "run benchmarks.report"
