"""examples/mappo.py."""

import os
import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT

torch = pytest.importorskip("torch")
pytest.importorskip("mpe2")

PATH = ROOT / "examples" / "mappo.py"


def test_a_time_limit_is_bootstrapped_from_the_final_state():
    """The critic's value is the state itself. The first step is cut, and the next row is another episode's."""
    example = SimpleNamespace(**runpy.run_path(str(PATH)))
    team = SimpleNamespace(agents=["agent_0"], places=[1], value=torch.as_tensor)
    batch = SimpleNamespace(
        observations={"state": np.array([[1.0], [2.0]])},
        last_observations={"state": np.array([4.0])},
        final_observations={"state": np.array([8.0])},
        rewards=np.array([[[0, -example.CATCH]], [[0, 0]]]),
        terminations=np.zeros((2, 1), bool),
        truncations=np.array([[True], [False]]),
    )
    _, targets = example.advantages_and_targets(team, batch)
    assert targets[:, 0] == pytest.approx([-1 + example.GAMMA * 8, example.GAMMA * 4])


@pytest.mark.soak
@pytest.mark.skipif("ENVHERD_SOAK" not in os.environ, reason="it trains for a minute")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_chasers_catch_twice_as_often_as_random_ones(run, seed):
    output = run(PATH.read_text(encoding="utf-8"), "--seed", seed, timeout=880).stdout
    print(output)
    trained, random = map(float, re.findall(r"catch the runner (\S+) times", output))
    assert trained > 2 * random
