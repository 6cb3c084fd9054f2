"""When packing is advised, and what gain is named."""

import functools
import itertools
import logging
import time

import gymnasium as gym
import numpy as np
import pytest

import envherd
from envherd._runtime.backends.local.backend import LocalBackend
from envherd._vector.engine.features import advice
from envherd._vector.engine.features.advice import Loop, for_collector, for_vector_env
from envherd._vector.worker.sampling import Cost, Sample

US = 1e-6
CHEAP = Sample(Cost(10 * US), Cost(), 30 * US, True)
BUSY_LOOP = Loop(0, 300 * US, 80 * US)


def test_the_gain_is_what_the_processes_cost_besides_their_envs():
    assert for_vector_env([CHEAP] * 16, BUSY_LOOP, 2) == (2, pytest.approx(280 / 90))


def test_the_cheapest_envs_are_told_to_stay_in_the_caller():
    assert for_vector_env([CHEAP._replace(step=Cost(US))] * 16, BUSY_LOOP, 2)[0] == 0


@pytest.mark.parametrize(
    ("sample", "loop"),
    [
        (CHEAP, BUSY_LOOP._replace(outside=3000 * US)),
        (CHEAP._replace(step=Cost(10 * US, 200 * US)), BUSY_LOOP),
        (CHEAP._replace(reset=Cost(0, 0.2)), BUSY_LOOP),
        (CHEAP._replace(reset=Cost(0.2)), BUSY_LOOP),
        (Sample(Cost(0.005), Cost(), 0.00503, True), Loop(0, 0.4, 80 * US)),
    ],
    ids=["a slow policy", "waiting steps", "waiting resets", "costly resets", "costly steps on a busy machine"],
)
def test_no_gain_is_claimed_where_little_would_go_away(sample, loop):
    assert for_vector_env([sample] * 16, loop, 2)[1] < 1.1


def test_a_collectors_gain_is_that_of_larger_batches():
    def gain(cost_of_eight):
        first = CHEAP._replace(policy={1: Cost(100 * US), 8: Cost(cost_of_eight * US)})
        return for_collector([first, *[CHEAP] * 15], 2)

    assert (gain(140), gain(800)) == pytest.approx((4, 1))
    assert for_collector([CHEAP] * 16, 2) == 0


class Plain(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.act()
        return np.random.rand(2).astype(np.float32), 0.0, False, False, {}

    def act(self):
        pass


BUILT = []
CALLS = []


class Counted(Plain):
    def __init__(self):
        BUILT.append(self)


class Noting(Plain):
    def act(self):
        CALLS.append(1)


class Native(Plain):
    def act(self):
        import ctypes

        self.simulator = ctypes.c_int()


TURNS = itertools.cycle([1, 2, 3])
for _ in range(4):  # from here on, nothing in it can be seen to change
    next(TURNS)


class TakingTurns(Plain):
    def act(self):
        next(TURNS)


@functools.cache
def arena():
    return {"visits": 0}


class Visiting(Plain):
    def act(self):
        arena()["visits"] += 1


class Looking(Plain):
    def act(self):
        arena()


class Refusing(Plain):
    metadata = {"envherd_pack": False}


class Waiting(Plain):
    def act(self):
        time.sleep(0.002)


@pytest.fixture
def said(monkeypatch, caplog):
    """Any gain is worth saying, so that the machine's speed does not matter."""
    monkeypatch.setattr(LocalBackend, "cores", lambda self: 1)
    monkeypatch.setattr(advice, "_WORTH_SAYING", 0.01)
    with caplog.at_level(logging.WARNING, "envherd"):
        yield lambda: [text for text in caplog.messages if "num_workers=" in text]


def step(env_fn, **options):
    with envherd.VectorEnv([env_fn] * 2, **options) as envs:
        envs.reset()
        for _ in range(130):
            envs.step(np.zeros(2, int))


@pytest.mark.parametrize(
    ("env_fn", "count"),
    [(Plain, 1), (Counted, 0), (Noting, 0), (Native, 0), (Refusing, 0), (TakingTurns, 0), (Visiting, 0), (Looking, 1)],
)
def test_only_envs_that_were_seen_to_share_nothing_get_advice(env_fn, count, said):
    step(env_fn)
    assert len(said()) == count


def test_a_chosen_worker_count_gets_none(said):
    step(Plain, num_workers=2)
    assert said() == []


def test_waiting_is_measured(said, monkeypatch):
    seen = []
    monkeypatch.setattr(advice, "for_vector_env", lambda samples, *_: seen.extend(samples) or (1, 0))
    step(Waiting)
    assert len(seen) == 2 and all(sample.step.waiting > 0.0009 for sample in seen)


def drawing(weights):
    return lambda observations: np.random.randint(2, size=len(observations))


def counting(weights):
    return lambda observations: np.full(len(observations), CALLS.append(1) or len(CALLS) % 3 == 0, int)


def one_row_only(weights):
    return lambda observations: np.random.randint(2, size=1)


@pytest.mark.parametrize(("policy_fn", "count"), [(drawing, 1), (counting, 0), (one_row_only, 0)])
def test_a_collector_advises_and_its_batches_stay_the_same(policy_fn, count, said):
    def batches(num_workers):
        with envherd.Collector([Plain] * 2, policy_fn, steps=40, seed=0, num_workers=num_workers) as collector:
            collected = [collector.collect() for _ in range(4)]
        return [(batch.actions.tolist(), batch.observations.tolist()) for batch in collected]

    assert batches("auto") == batches(2)
    assert len(said()) == count
