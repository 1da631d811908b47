"""A sample of the survey of ptlflow's models: one for each way in which an op is found."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from export import ptlflow_survey

pytestmark = pytest.mark.full
LOOKUPS = ("CorrLookup", "VolumeLookup")
# name: (lookups, other nodes)
SAMPLE = {
    "raft": (2, {"Carafe": 1}),
    "sea_raft_s": (2, {"Carafe": 1}),
    "neuflow": (0, {"Correlation": 1, "Carafe": 1}),
    "flow1d": (4, {"Carafe": 1}),
}


def test_sample(tmp_path):
    # In a process of its own, since ptlflow takes another path once our stand-ins are installed.
    done = subprocess.run(
        [sys.executable, "-m", "export.ptlflow_survey", tmp_path, *SAMPLE],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"{len(SAMPLE)} get our nodes" in done.stdout
    for name, (lookups, others) in SAMPLE.items():
        ours = ptlflow_survey.outcome_of(name, tmp_path).attempts[0]
        assert sum(ours.nodes.pop(op, 0) for op in LOOKUPS) == lookups, name
        assert ours.nodes == others, name
        assert len(ours.errors) == 2 and max(ours.errors) < 1e-4, name
