"""No episode of `evaluate_policy` or an `Evaluator` depends on those before it. The oracle is a new env for each."""

import collections
import functools
import itertools
import os
import random
import sys
import threading
import types

import gymnasium as gym
import numpy as np
import pytest
from suite_envs import Walk, act

import envherd

SEEDS = [3, 1, 4, 15]


class Bonus(gym.Wrapper):
    """Has state in plain attributes, in nested objects, and in a table that another wrapper may share."""

    def __init__(self, env, visits=None):
        super().__init__(env)
        self.visits = collections.Counter() if visits is None else visits
        self.recent = {"rewards": collections.deque(maxlen=50), "sum": np.zeros(1)}
        self.noise = np.random.default_rng(7)
        self.lock = threading.Lock()

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.total = getattr(self, "total", 0) + 1
        self.visits[int(action)] += 1
        self.recent["rewards"].append(reward)
        self.recent["sum"] += reward
        bonus = self.total + self.visits[0] + len(self.recent["rewards"]) + self.recent["sum"][0]
        return observation, bonus + self.noise.random(), *rest


class Heavier(gym.Wrapper):
    """Remembers the first value that it finds, so to forget that would compound the changes."""

    first = None

    def reset(self, **kwargs):
        self.first = self.first or self.unwrapped.gravity
        self.unwrapped.gravity = 3 * self.first
        return self.env.reset(**kwargs)


class EverHeavier(gym.Wrapper):
    def reset(self, **kwargs):
        self.unwrapped.gravity *= 3
        return self.env.reset(**kwargs)


class Client:
    def __init__(self):
        self.lock = threading.Lock()
        self.sent = 0

    def send(self, reward):
        self.sent += 1
        return self.sent


def shared_table(env):
    visits = collections.Counter()
    return Bonus(Bonus(env, visits), visits)


def in_a_closure(env):
    steps = 0

    def anneal(reward):
        nonlocal steps
        steps += 1
        return steps

    return gym.wrappers.TransformReward(env, anneal)


def in_an_iterator(env):
    steps = itertools.count()
    return gym.wrappers.TransformReward(env, lambda reward: next(steps))


def beside_a_handle(env):
    client = Client()
    return gym.wrappers.TransformReward(env, lambda reward: client.send(reward))


def normalized(env):
    stacked = gym.wrappers.FrameStackObservation(gym.wrappers.NormalizeObservation(env), 2)
    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.NormalizeReward(gym.wrappers.FlattenObservation(stacked)))


# Each with whether the env must be built anew.
WRAPPINGS = {
    "normalized": (normalized, False),
    "shared table": (shared_table, False),
    "closure": (in_a_closure, False),
    "iterator": (in_an_iterator, True),
    "alters the env": (Heavier, True),
    "alters the env again": (EverHeavier, True),
    "beside a handle": (beside_a_handle, True),
}


def cart_pole(wrap, log=None):
    if log is not None:
        with open(log, "a") as file:
            file.write("built\n")
    return wrap(gym.make("CartPole-v1", max_episode_steps=60))


def lean(observation):
    return (observation[..., -2] > 0).astype(int)


def alone(make, seed):
    env = make()
    observation, _ = env.reset(seed=seed)
    total, done = 0.0, False
    while not done:
        observation, reward, *flags, _ = env.step(lean(observation))
        total, done = total + float(reward), any(flags)
    return total


def returns_of(make, workers=1):
    with envherd.Evaluator(make, lambda _: lean, workers) as evaluator:
        first, second = evaluator.evaluate([0, 0], seed=SEEDS).returns.tolist()
    assert first == second
    return first


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", WRAPPINGS)
def test_an_evaluators_episodes_are_those_of_new_envs(name, workers, tmp_path):
    wrap, is_rebuilt = WRAPPINGS[name]
    expected = [alone(functools.partial(cart_pole, wrap), seed) for seed in SEEDS]
    assert returns_of(functools.partial(cart_pole, wrap, tmp_path / "log"), workers) == expected
    assert (tmp_path / "log").read_text().count("built") == (8 if is_rebuilt else 1)


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_suites_episodes_are_those_of_new_envs(num_envs):
    tasks = {name: functools.partial(cart_pole, wrap) for name, (wrap, _) in WRAPPINGS.items()}
    report = envherd.evaluate_policy(lambda rows, _: lean(rows), tasks, seed=SEEDS, success=None, num_envs=num_envs)
    for name, make in tasks.items():
        assert report.tasks[name].returns.tolist() == [alone(make, seed) for seed in SEEDS], name


STEPS = 0


class Counted(gym.RewardWrapper):
    total = 0

    def reward(self, reward):
        global STEPS
        STEPS += 1
        Counted.total += 1
        return STEPS + Counted.total


def test_a_wrappers_globals_and_class_are_put_back():
    lengths = returns_of(functools.partial(cart_pole, gym.Wrapper), 0)
    assert returns_of(functools.partial(cart_pole, Counted)) == [length * (length + 1) for length in lengths]


def test_unseeded_generators_follow_the_episodes_seed():
    def noisy(env):
        draws = np.random.default_rng().random, np.random.RandomState().rand, random.Random().random
        space = gym.spaces.Box(0, 1, ())
        return gym.wrappers.TransformReward(env, lambda _: sum(draw() for draw in draws) + space.sample())

    make = functools.partial(cart_pole, noisy)
    assert returns_of(make) == returns_of(make, 2)


def test_a_wrapper_may_draw_from_the_envs_generator_before_it_passes_the_seed_on(tmp_path):
    class Scaled(gym.RewardWrapper):
        def reset(self, **kwargs):
            self.scale = self.np_random.random()
            return self.env.reset(**kwargs)

        def reward(self, reward):
            return self.scale

    assert len(set(returns_of(functools.partial(cart_pole, Scaled, tmp_path / "log")))) == len(SEEDS)
    assert (tmp_path / "log").read_text().count("built") == 1


@pytest.mark.slow
def test_each_episode_is_a_games_first_life_and_monitor_keeps_its_file(tmp_path):
    pytest.importorskip("ale_py")
    atari = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    from stable_baselines3.common.monitor import Monitor

    def make():
        game = atari.AtariWrapper(gym.make("ale_py:BreakoutNoFrameskip-v4"))
        return Monitor(game, str(tmp_path), allow_early_resets=False)

    with envherd.Evaluator(make, lambda _: lambda observation: 1, 1) as evaluator:
        result = evaluator.evaluate([0] * 3, seed=[5])
    assert [infos[0]["lives"] for infos in result.infos] == [4] * 3
    assert len((tmp_path / "monitor.csv").read_text().splitlines()) == 2 + 3


def test_a_simulator_that_cannot_be_looked_into_plays_under_a_stateful_wrapper():
    pytest.importorskip("Box2D")

    def make():
        return Bonus(gym.make("LunarLander-v3", max_episode_steps=9))

    assert returns_of(make) == [alone(make, seed) for seed in SEEDS]


def test_a_factorys_change_to_its_process_reaches_no_other_task():
    class Telling(Walk):
        def step(self, action):
            return *super().step(action)[:4], {"gravity": os.environ.get("GRAVITY")}

    def moon():
        os.environ["GRAVITY"] = "low"
        return Telling()

    report = envherd.evaluate_policy(act, {"moon": moon, "earth": Telling}, episodes=1, success=None, num_envs=1)
    assert [task.infos[0]["gravity"] for task in report.tasks.values()] == ["low", None]


class NextLevel(gym.Wrapper):
    level = 0

    def reset(self, *, seed=None, options=None):
        self.level += 1
        return self.env.reset(seed=self.level)


def test_a_wrapper_that_counts_through_levels_is_named(caplog):
    tasks = {"levels": functools.partial(cart_pole, NextLevel), "sound": functools.partial(cart_pole, Bonus)}
    envherd.evaluate_policy(lambda rows, _: lean(rows), tasks, episodes=3, success=None, num_envs=1)
    assert "all episodes of task 'levels' had the same start" in caplog.text
    assert "sound" not in caplog.text


def test_an_env_whose_reset_does_not_start_it_afresh_is_named():
    class Deaf(Walk):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=getattr(self, "seed", 0) + 1)

    with envherd.Evaluator(Deaf, lambda _: act, 1) as evaluator, pytest.warns(RuntimeWarning, match="for one seed"):
        evaluator.evaluate([0, 0])


class Timed(gym.Env):
    """Sets itself up in its first reset. Its timer runs on through resets, unless it is `tidy`."""

    observation_space = action_space = gym.spaces.Box(-9, 9, (2,))

    def __init__(self, tidy, timer):
        self.tidy, self.is_set_up, self.timer = tidy, False, timer

    def reset(self, *, seed=None, options=None):
        self.is_set_up, self.luck = True, np.random.random()
        if self.tidy:
            self.timer.ticks = 0
        return np.zeros(2), {}

    def step(self, action):
        self.timer.ticks += 1
        return np.zeros(2), self.timer.ticks + self.luck, True, False, {}


class Config:
    """Its code does not name `ticks`. Equal small numbers are one object, so `other` could pass for `ticks`."""

    def __init__(self, **values):
        self.other = 0
        for name, value in values.items():
            setattr(self, name, value)


@pytest.mark.parametrize("holder", [types.SimpleNamespace, Config])
@pytest.mark.parametrize("tidy", [False, True])
def test_an_env_is_built_anew_only_if_its_reset_leaves_a_number_behind(tidy, holder):
    builds = []

    def make():
        builds.append(None)
        return Timed(tidy, holder(ticks=0))

    with envherd.Evaluator(make, lambda _: lambda observation: observation, 0) as evaluator:
        assert len(set(evaluator.evaluate([0] * 3, seed=[5]).fitness)) == 1
    assert len(builds) == (1 if tidy else 3)


class Recurrent:
    def __init__(self, lock=None):
        self.calls, self.lock = 0, lock

    def __call__(self, observation):
        self.calls += 1
        return int(self.calls % 7 < 3)


@functools.cache
def model(name, locked):
    return Recurrent(threading.Lock() if locked else None)


def test_a_cached_model_starts_each_episode_as_it_was_loaded():
    with envherd.Evaluator(lambda: cart_pole(gym.Wrapper), lambda _: model("small", locked=False), 1) as evaluator:
        cached = [evaluator.evaluate([0, 0], seed=SEEDS).returns.tolist() for _ in range(2)]
    with envherd.Evaluator(lambda: cart_pole(gym.Wrapper), lambda _: Recurrent(), 0) as evaluator:
        assert cached == [evaluator.evaluate([0, 0], seed=SEEDS).returns.tolist()] * 2


def test_a_cached_model_that_cannot_be_put_back_is_named():
    evaluator = envherd.Evaluator(lambda: cart_pole(gym.Wrapper), lambda _: model("small", locked=True), 1)
    with evaluator, pytest.warns(RuntimeWarning, match="the cached function model"):
        evaluator.evaluate([0] * 3)


class HoldsAModule(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.state = sys.modules[__name__]

    def reward(self, reward):
        self.state.STEPS += 1
        return self.state.STEPS


def test_the_variables_of_a_module_that_a_wrapper_holds_are_put_back():
    lengths = returns_of(functools.partial(cart_pole, gym.Wrapper), 0)
    assert returns_of(functools.partial(cart_pole, HoldsAModule)) == [length * (length + 1) / 2 for length in lengths]
