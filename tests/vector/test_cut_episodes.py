"""An episode that a restart cuts is reported as its wrapper had counted it, whatever lies outside that wrapper."""

import gymnasium as gym
import numpy as np
import pytest
from envs import Scripted
from gymnasium.wrappers import MaxAndSkipObservation, RecordEpisodeStatistics, TransformReward
from support import kill

import envherd

pytestmark = pytest.mark.by_value


class Repeating(gym.Wrapper):
    """Repeats each action once more than the last, and pays in a coin of its own."""

    def reset(self, **arguments):
        self.repeats = 0
        return self.env.reset(**arguments)

    def step(self, action):
        self.repeats += 1
        for _ in range(self.repeats):
            observation, _, *rest = self.env.step(action)
        return observation, -7.0, *rest


class Rebuilding(gym.Wrapper):
    def reset(self, **arguments):
        self.env = RecordEpisodeStatistics(Scripted())
        return self.env.reset(**arguments)


def monitor(env):
    return pytest.importorskip("stable_baselines3.common.monitor").Monitor(env)


# Each, with the frames that three of its steps take.
OUTSIDE = [
    (gym.Wrapper, 3),
    (lambda env: MaxAndSkipObservation(env, 4), 12),
    (Repeating, 6),
    (lambda env: TransformReward(env, lambda reward: 5 * reward), 3),
    (Rebuilding, 3),
]
FRAMES = [frames for _, frames in OUTSIDE]


def factories(counting):
    return [lambda outside=outside: outside(counting(Scripted())) for outside, _ in OUTSIDE]


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("counting", [RecordEpisodeStatistics, monitor])
def test_in_a_vector_env(counting, shared_memory):
    counting = type(counting(Scripted()))
    with envherd.VectorEnv(factories(counting), num_workers=2, max_restarts=1, shared_memory=shared_memory) as envs:
        for steps in (2, 3):
            envs.reset()
            for _ in range(steps):
                envs.step(np.zeros(5, int))
        for row in envs.stats():
            kill(row.pid)
        statistics = envs.step(np.zeros(5, int))[4]["episode"]
    assert statistics["l"].tolist() == statistics["r"].tolist() == FRAMES


@pytest.mark.parametrize("policy_in", ["workers", "caller"])
def test_in_a_collector(policy_in):
    def policy_fn(_):
        return lambda observations: np.zeros(len(observations), int)

    options = {"steps": 3, "num_workers": 1, "max_restarts": 1, "policy_in": policy_in}
    with envherd.Collector(factories(RecordEpisodeStatistics), policy_fn, **options) as collector:
        collector.collect()
        kill(collector.stats()[0].pid)
        assert [info["episode"]["l"] for info in collector.collect().episode_infos] == FRAMES


def test_a_vector_return_under_a_wrapper_that_makes_numbers_of_the_rewards():
    mo = pytest.importorskip("mo_gymnasium")

    def make():
        counted = mo.wrappers.MORecordEpisodeStatistics(mo.make("deep-sea-treasure-v0"))
        return mo.wrappers.LinearReward(counted, np.ones(2))

    with envherd.VectorEnv([make], max_restarts=1) as envs:
        envs.reset()
        envs.step([3])
        envs.step([3])
        kill(envs.stats()[0].pid)
        assert envs.step([3])[4]["episode"]["r"].tolist() == [[0, -2]]


def test_an_episode_that_had_ended_is_not_reported_again():
    make = lambda: RecordEpisodeStatistics(Scripted(length=1))  # noqa: E731
    with envherd.VectorEnv([make], max_restarts=1, autoreset_mode="Disabled") as envs:
        envs.reset()
        assert "episode" in envs.step([0])[4]
        kill(envs.stats()[0].pid)
        assert "episode" not in envs.step([0])[4]
