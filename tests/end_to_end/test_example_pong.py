"""examples/pong_a2c.py, run as a user runs it."""

import os
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SOURCE = (Path(__file__).parents[2] / "examples" / "pong_a2c.py").read_text(encoding="utf-8")
SOAK = bool(os.environ.get("ENVHERD_SOAK"))


@pytest.mark.soak
@pytest.mark.timeout(1800 if SOAK else 120)
def test_a2c_trains_on_pong_from_a_script_with_no_guard(run):
    for package in ("stable_baselines3", "ale_py", "cv2"):
        pytest.importorskip(package)
    assert not re.search(r"^if __name__", SOURCE, re.MULTILINE)
    steps = 25_000 if SOAK else 80
    output = run(SOURCE, "--steps", steps, timeout=1700 if SOAK else 110).stdout
    assert output.count(f"Trained for {steps:,} steps") == 1
    assert sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) +\d+%", output)) == steps
    if SOAK:
        assert -21 <= float(re.search(r"mean score of (\S+)\.$", output)[1]) <= 21
