"""Envs that turn out not to pack get their workers last, so the workers are not in the order of their envs."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from support import assert_same, kill

import envherd


class Numbered(gym.Env):
    """Its observations, rewards and episode lengths show which env it is."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, number, packs, size):
        self.number = number
        self.metadata = {"envherd_pack": packs}
        self.observation_space = gym.spaces.Box(0, 1000, (size,), np.float32)

    def observe(self):
        return np.full(self.observation_space.shape, 100 * self.number + self.time, np.float32)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {"number": self.number}

    def step(self, action):
        self.time += 1
        return self.observe(), self.number + action / 2, self.time > self.number + 1, False, {"number": self.number}


def factories(packs, size=1):
    return [functools.partial(Numbered, number, flag == "y", size) for number, flag in enumerate(packs)]


def policy_fn(weights):
    return lambda seen: (seen[:, 0].astype(int) % 2, {"seen": seen[:, 0]})


def batches(env_fns, **options):
    """The second comes from another collector, by way of a state."""
    make = functools.partial(
        envherd.Collector, env_fns, policy_fn, steps=9, seed=0, infos=["number"], recover="replay", **options
    )
    with make() as collector:
        first = collector.collect()
        state = collector.state_dict()
    with make() as collector:
        assert collector.load_state_dict(state).all()
        return vars(first), vars(collector.collect())


# Large observations take another way into the batch than the other columns do.
@pytest.mark.parametrize(("packs", "size"), [("ynyy", 1), ("ynnyyn", 20_000)])
def test_a_collectors_columns_are_in_the_order_of_the_envs(packs, size):
    assert_same(batches(factories(packs, size)), batches(factories(packs, size), num_workers=0))


@pytest.mark.filterwarnings("ignore:.*restart")
def test_a_vector_env_equals_a_plain_loop_through_a_kill():
    env_fns = factories("ynnyyn")
    theirs = gym.vector.SyncVectorEnv(env_fns)
    with envherd.VectorEnv(env_fns, recover="replay", max_restarts=1) as ours:
        assert_same(ours.reset(seed=0), theirs.reset(seed=0))
        for step in range(9):
            if step == 4:
                kill(ours.stats()[-1].pid)
            actions = np.arange(step, step + 6) % 2
            assert_same(ours.step(actions)[:4], theirs.step(actions)[:4])
        assert ours.get_attr("number") == tuple(range(6))
