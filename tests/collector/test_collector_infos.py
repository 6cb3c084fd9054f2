"""Infos, vector rewards and leaves that are no arrays, beside a plain loop."""

import copy
import functools
import pickle
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support import assert_same, kill

import envherd

pytestmark = pytest.mark.by_value

KEYS = ["cost", "mask", "rare", "word", "success"]


class Talkative(gym.Env):
    """It reuses one info and one array. Its keys come always, sometimes, or only at an episode's end."""

    observation_space = spaces.Dict(place=spaces.Box(-99, 99, (2,)), goal=spaces.Text(9))
    action_space = spaces.Discrete(3)
    reward_space = spaces.Box(-99, 99, (2,), np.float64)

    def __init__(self, vectors=False):
        self.vectors = vectors
        self.info = {}
        self.mask = np.ones(3, bool)

    def _results(self, cost):
        rng = self.np_random
        self.mask[:] = np.arange(3) != rng.integers(3)
        self.info.clear()
        self.info.update(cost=cost, mask=self.mask, lock=threading.Lock())
        if rng.random() < 0.2:
            self.info.update(rare=np.float32(rng.random()), word="w" * self.left)
        return {"place": rng.random(2, np.float32), "goal": "g" * (self.left + 1)}, self.info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 7))
        return self._results(-1 if options is None else options["cost"])

    def step(self, action):
        assert self.mask[action]
        self.left -= 1
        observation, info = self._results(action + self.np_random.random())
        if not self.left:
            info["success"] = bool(action)
        reward = np.array([action, 0.1]) if self.vectors else action + 0.1
        return observation, reward, self.left == 0, False, info


def masked(_):
    def act(observations, infos):
        assert infos["_mask"].all() and observations["goal"].dtype == object
        return (infos["mask"] * np.random.random(infos["mask"].shape)).argmax(1), {"seen": infos["cost"] + 0.0}

    return act


def opened(count=4, vectors=False, **options):
    options = {"steps": 9, "groups": 2, "num_workers": 0, "infos": KEYS, "policy_infos": ["mask", "cost"], **options}
    return envherd.Collector([functools.partial(Talkative, vectors)] * count, masked, **{"seed": 0, **options})


def without_lock(info):
    return {key: copy.copy(value) for key, value in info.items() if key != "lock"}


def assert_as_a_plain_loop(batches, vectors, seed):
    steps, count = batches[0].terminations.shape
    envs = [Talkative(vectors) for _ in range(count)]
    seen = [env.reset(seed=seed + index) for index, env in enumerate(envs)]
    totals = [0.0] * count
    for batch in batches:
        ends = 0
        for at in np.ndindex(steps, count):
            env = at[1]
            observation, info = seen[env]
            assert (batch.observations["goal"][at], batch.extras["seen"][at]) == (observation["goal"], info["cost"])
            observation, reward, ended, _, info = envs[env].step(batch.actions[at])
            (assert_same if vectors else np.testing.assert_array_equal)(batch.rewards[at], reward)
            totals[env] = totals[env] + reward
            for key in KEYS:
                assert batch.infos[f"_{key}"][at] == (key in info)
                assert key not in info or np.array_equal(batch.infos[key][at], info[key])
                assert key in info or not np.any(batch.infos[key][at])
            seen[env] = observation, info
            if ended:
                assert_same(without_lock(batch.episode_infos[ends]), without_lock(info))
                assert "cannot be pickled" in batch.episode_infos[ends]["lock"]
                assert batch.final_observations["goal"][ends] == observation["goal"]
                np.testing.assert_array_equal(batch.episode_returns[ends], totals[env])
                seen[env] = envs[env].reset()
                totals[env] = 0.0
                ends += 1
        assert len(batch.episode_infos) == ends == len(batch.episode_returns)


@pytest.mark.parametrize("seed", range(10))
def test_batches_with_infos_are_what_a_plain_loop_gives(seed):
    rng = random.Random(seed)
    count = rng.randrange(1, 6)
    vectors = bool(seed % 2)
    options = {"groups": rng.randrange(1, count + 1), "steps": rng.randrange(1, 14), "seed": seed}
    options |= [{}, {"num_workers": 2, "lag": 1}, {"num_workers": 2, "policy_in": "caller"}][seed % 3]
    with opened(count, vectors, **options) as collector:
        batches = [collector.collect() for _ in range(6)]
    assert_as_a_plain_loop(batches, vectors, seed)


def whole(batch):
    return {**vars(batch), "episode_infos": batch.episode_infos}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"lag": 1}, {"policy_in": "caller"}], ids=str)
def test_they_are_the_same_in_workers_through_a_kill_and_a_resume(options):
    def begun(**more):
        collector = opened(vectors=True, recover="replay", **{**options, **more})
        collector.set_reset_options([{"cost": -env - 2.0} for env in range(4)])
        return collector

    with begun() as collector:
        expected = [whole(collector.collect()) for _ in range(4)]
    with begun(num_workers=2, max_restarts=1) as collector:
        batches = [collector.collect()]
        kill(collector.stats()[0].pid)
        batches.append(collector.collect())
        state = pickle.dumps(collector.state_dict())
    with opened(vectors=True, recover="replay", num_workers=1, **options) as collector:
        assert collector.load_state_dict(pickle.loads(state)).all()
        batches += [collector.collect(), collector.collect()]
    assert_same(list(map(whole, batches)), expected)
    assert set(expected[3]["extras"]["seen"].min(axis=0)) == {-2, -3, -4, -5}


def test_a_key_that_no_env_gives_is_named_once_every_env_has_played_an_episode():
    with opened(infos=["cots", "success"], steps=1) as collector, opened(steps=1) as plain:
        ended = np.zeros(4, bool)
        while not (ended := ended | (expected := plain.collect()).terminations[0]).all():
            collector.collect()
        with pytest.raises(ValueError, match="names 'cots', which no env"):
            collector.collect()
        batch = collector.collect()
        assert_same(batch.observations, expected.observations)
        assert not batch.infos["_cots"].any() and not collector.collect().infos["cots"].any()


def test_a_key_for_the_policy_must_come_with_the_first_reset():
    with pytest.raises(ValueError, match="policy_infos names 'success'"):
        opened(policy_infos=["success"])


class Growing(gym.Wrapper):
    time = 0

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"trail": [0.0]}

    def step(self, action):
        self.time += 1
        return *super().step(action)[:4], {"trail": [0.0] * (1 + self.time // 5)}


def test_a_value_that_changes_its_shape_is_named_and_nothing_is_lost():
    env_fns = [lambda: Growing(gym.make("Pendulum-v1"))]

    def policy_fn(_):
        return lambda seen, infos=None: np.zeros((1, 1))

    with envherd.Collector(env_fns, policy_fn, steps=3, num_workers=0, infos=["trail"]) as collector:
        assert collector.collect().infos["trail"].shape == (3, 1, 1)
        with pytest.raises(ValueError, match=r"info\['trail'\] changes its shape.*\(1,\).*\(2,\)"):
            collector.collect()
        assert [len(each) for each in collector.collect().infos["trail"][:, 0]] == [1, 2, 2]
        assert collector.collect().infos["trail"].shape == (3, 1)
    collector = envherd.Collector(env_fns, policy_fn, steps=9, num_workers=0, policy_infos=["trail"])
    with collector, pytest.raises(ValueError, match=r"env 0's info\['trail'\] is of shape \(2,\)"):
        collector.collect()


class Echo(gym.Env):
    observation_space = action_space = spaces.Text(9)

    def reset(self, *, seed=None, options=None):
        return "a", {}

    def step(self, action):
        return action, 0.0, False, False, {}


def test_actions_may_be_text():
    with envherd.Collector([Echo] * 2, lambda _: lambda seen: list(seen + "b"), steps=2, num_workers=1) as collector:
        batch = collector.collect()
    assert batch.actions.tolist() == [["ab"] * 2, ["abb"] * 2] and batch.last_observations.tolist() == ["abb"] * 2


def test_stock_minigrid():
    pytest.importorskip("minigrid")
    make = functools.partial(gym.make, "minigrid:MiniGrid-GoToDoor-5x5-v0")
    options = {"steps": 20, "seed": 0, "groups": 2}
    with envherd.Collector([make] * 2, lambda _: lambda seen: np.random.randint(7, size=1), **options) as ours:
        batch = ours.collect()
    env = make()
    observation, _ = env.reset(seed=1)
    for step in range(20):
        assert batch.observations["mission"][step, 1] == observation["mission"]
        assert (batch.observations["image"][step, 1] == observation["image"]).all()
        observation, _, terminated, truncated, _ = env.step(batch.actions[step, 1])
        observation = env.reset()[0] if terminated or truncated else observation


def test_bfloat16_outputs_become_float32():
    torch = pytest.importorskip("torch")

    def policy_fn(_):
        return lambda seen: (half := torch.full((1, 1), 0.3, dtype=torch.bfloat16), {"half": half})

    with envherd.Collector([lambda: gym.make("Pendulum-v1")], policy_fn, steps=2, num_workers=0) as collector:
        batch = collector.collect()
    assert batch.actions.dtype == batch.extras["half"].dtype == np.float32 and (batch.actions == 0.30078125).all()
