"""examples/ppo.py, run as a user runs it."""

import pickle
import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from marks import posix_only
from support import program_text

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")

PATH = Path(__file__).parents[2] / "examples" / "ppo.py"
SOURCE = PATH.read_text(encoding="utf-8")
SMALL = ["--envs", 4, "--steps", 32, "--total_steps", 1024]
# A pendulum that, if it is told whom, sends SIGTERM during the third batch.
STOPPER = program_text(__file__, "stopper.py")


@pytest.fixture(scope="module")
def ppo():
    return SimpleNamespace(**runpy.run_path(str(PATH)))


@posix_only
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(run, script, tmp_path):
    script(STOPPER, "stopper.py")
    flags = ["stopper:Stopper-v0", *SMALL, "--lag", 1, "--out"]
    run(SOURCE, *flags, "whole", "--workers", 0)
    doomed = f"import os\nos.environ['PPO_PID'] = str(os.getpid())\n{SOURCE}"
    assert "Stopped after update" in run(doomed, *flags, "parts", "--workers", 1, code=143).stdout
    assert "from update 0" not in run(SOURCE, *flags, "parts", "--workers", 0, "--resume").stdout
    whole, parts = (pickle.loads((tmp_path / name / "checkpoint.pkl").read_bytes()) for name in ("whole", "parts"))
    assert (whole["format"], whole["updates"], len(whole["episodes"])) == (1, 8, 20)
    assert parts["episodes"] == whole["episodes"]
    for name, weights in whole["agent"].items():
        assert parts["agent"][name].numpy().tobytes() == weights.numpy().tobytes(), name
    assert sorted(path.name for path in (tmp_path / "parts").iterdir()) == ["checkpoint.pkl", "curve.png"]


def test_the_plain_loop_trains_discrete_actions(run, tmp_path):
    assert f"[{'#' * 20}]     1,024 steps" in run(SOURCE, *SMALL, "--loop", "--out", "loop").stdout
    assert (tmp_path / "loop" / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_truncation_is_worth_its_last_state_and_a_termination_nothing(ppo):
    agent = ppo.Agent(gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2))
    agent.critic, agent.returns.update = torch.nn.Identity(), lambda _: None
    batch = SimpleNamespace(
        observations=np.ones((1, 3, 1)),
        rewards=np.zeros((1, 3)),
        terminations=np.array([[True, False, False]]),
        truncations=np.array([[False, True, False]]),
        valid=np.ones((1, 3), bool),
        final_observations=np.array([[2.0], [3.0]]),
        last_observations=np.full((3, 1), 5.0),
    )
    assert ppo.advantages_and_targets(agent, batch)[1][0].tolist() == pytest.approx([0, 0.99 * 3, 0.99 * 5])


def test_a_checkpoint_is_whole_or_refused(ppo, tmp_path):
    path = tmp_path / "checkpoint.pkl"
    ppo.save(path, settings={"seed": 1})
    with pytest.raises(TypeError):
        ppo.save(path, settings=(each for each in "unpicklable"))
    assert ppo.load(path, {"seed": 1}) == {"format": 1, "settings": {"seed": 1}}
    with pytest.raises(SystemExit, match="began with seed 1, not 2"):
        ppo.load(path, {"seed": 2})
    for content, words in [(path.read_bytes()[:-5], "damaged"), (pickle.dumps({"format": 2}), "a newer ppo")]:
        path.write_bytes(content)
        with pytest.raises(SystemExit, match=words):
            ppo.load(path, {"seed": 1})
