"""examples/text_agents.py, run as a user runs it."""

import importlib.util
import re

import pytest
from support import ROOT

pytestmark = pytest.mark.slow

SOURCE = (ROOT / "examples" / "text_agents.py").read_text("utf-8")


@pytest.mark.skipif(importlib.util.find_spec("textarena") is None, reason="needs textarena")
def test_the_scripted_agent_wins_every_game_although_an_env_hangs(run):
    output = run(SOURCE, "--episodes", 12, "--envs", 2, "--latency", 0.01, "--timeout", 2, "--hang-every", 7).stdout
    assert re.findall(r"seed (\d+) starts again, after (\w+)", output) == [("6", "WorkerTimeout")]
    assert "The scripted agent won 12 of 12 games" in output
