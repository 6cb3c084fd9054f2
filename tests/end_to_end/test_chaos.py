import json
import os
import subprocess
import sys

import pytest
import support
from marks import posix_only

pytestmark = pytest.mark.slow

SOAK = "ENVHERD_SOAK" in os.environ


@posix_only
@pytest.mark.soak
@pytest.mark.timeout(2400 if SOAK else 240)
def test_random_faults_cause_no_hang_no_leak_and_no_wrong_transition():
    faults, seed = 1000 if SOAK else 42, os.environ.get("ENVHERD_SEED", "0")
    program = os.path.join(os.path.dirname(support.__file__), "chaos.py")
    done = subprocess.run([sys.executable, program, seed, str(faults)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    counts = json.loads(done.stdout)
    assert counts["restarted envs"] > faults / 2
    assert counts["transitions"] > faults * 10


@posix_only
@pytest.mark.soak
@pytest.mark.timeout(36_000 if SOAK else 240)
def test_faults_in_every_front_end_and_in_replays_cause_no_hang_no_leak_and_no_wrong_result():
    """ENVHERD_FAULTS is the number for each of the eight front ends."""
    pytest.importorskip("stable_baselines3")
    pytest.importorskip("pettingzoo")
    faults = int(os.environ.get("ENVHERD_FAULTS", 300 if SOAK else 15))
    program = os.path.join(os.path.dirname(support.__file__), "chaos_front_ends.py")
    done = subprocess.run([sys.executable, program, str(faults)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    summary = json.loads(done.stdout)
    assert len(summary) == 8
    assert all(counts["results"] > counts["faults"] >= faults for counts in summary.values())
    assert not SOAK or summary["collector"]["faults during a replay"]
    assert summary["first_ready"]["steps equal to a serial run"]
