"""Rewards with an entry for each agent, player or objective."""

import functools
import json

import gymnasium as gym
import numpy as np
import pytest

from envherd import evaluate_policy


class Payout(gym.Env):
    """Pays `[seed, -1]` on each of three steps. It fails for the seed 13."""

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, declared=True):
        if declared:
            self.reward_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        self.seed, self.steps = seed, 0
        return 0, {}

    def step(self, action):
        assert self.seed != 13
        self.steps += 1
        return 0, np.array([self.seed, -np.inf if self.seed == 9 else -1]), self.steps == 3, False, {}


def summed():
    return gym.wrappers.TransformReward(Payout(), np.sum)


def evaluate(tasks, seeds, **arguments):
    def act(observations, episodes):
        return np.zeros(len(episodes), int)

    return evaluate_policy(act, tasks, seed=seeds, num_envs=1, success=None, **arguments)


def test_vector_returns_are_reported_shown_and_stored(tmp_path):
    tasks = {"vector": Payout, "number": summed}
    first = evaluate(tasks, [1, 13, 2], out=tmp_path, policy_id="a", max_restarts=1)
    np.testing.assert_equal(first.tasks["vector"].returns, [[3, -3], [np.nan, np.nan], [6, -3]])
    np.testing.assert_equal(first.tasks["number"].returns, [0, np.nan, 3])
    assert "[4.50  -3.00]" in repr(first) and "[4.50  -3.00]" in repr(first.tasks["vector"])
    assert first.as_dict()["tasks"]["vector"]["returns"] == [[3, -3], None, [6, -3]]
    lines = map(json.loads, (tmp_path / "episodes.jsonl").read_text().splitlines())
    stored = {(line["task"], line["seed"]): (line["format"], line["return"]) for line in lines}
    assert stored["vector", 2] == (2, [6, -3]) and stored["number", 2] == (1, 3)


def test_a_folder_goes_on_only_with_returns_of_its_shape(tmp_path):
    played = evaluate({"task": Payout}, [1, 9], out=tmp_path, policy_id="a")
    loaded = evaluate({"task": summed}, [1, 9], out=tmp_path, policy_id="a")
    assert loaded.as_dict() == played.as_dict()
    assert loaded.tasks["task"].returns.tolist() == [[3, -3], [27, -np.inf]]
    episodes = tmp_path / "episodes.jsonl"
    before = episodes.read_text()
    with pytest.raises(ValueError, match=r"seed 2 .* shape \(\), and an earlier one has \(2,\).* another folder"):
        evaluate({"task": summed}, [1, 9, 2], out=tmp_path, policy_id="a")
    assert episodes.read_text() == before
    for spoilt in ("[]", '[3, "x"]', "[3, [1]]", "[3, null]", '[3, {"$float": "nan"}]'):
        episodes.write_text(before.replace("[3.0, -3.0]", spoilt))
        with pytest.raises(ValueError, match=r"line 1 .* 'return'"):
            evaluate({"task": Payout}, [1, 9], out=tmp_path, policy_id="a")


def test_a_vector_needs_a_reward_space():
    with pytest.raises(ValueError, match=r"shape \(2,\), but its env has no `reward_space`"):
        evaluate(functools.partial(Payout, declared=False), [1], max_restarts=1)
