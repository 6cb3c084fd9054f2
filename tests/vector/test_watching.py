"""State that packed envs share is named when it changes."""

import functools
import io
import itertools
import random
import warnings

import gymnasium as gym
import numpy as np
import pytest

import envherd

TABLE = {"levels": [1, 2], "missing": float("nan")}
GRID = np.zeros((3, 3))
GENERATOR = np.random.default_rng(0)
IDS = itertools.count()
HANDED_IN = []
TURNS = itertools.cycle([1, 2, 3])
TICKETS = (number for number in itertools.count())
TAPE = io.BytesIO(bytes(100))
best = 0


def beat_the_record():
    global best
    best += 1


def add_a_level(env):
    TABLE["levels"].append(3)


def fill_the_grid(env):
    GRID.fill(1)


def draw(env):
    GENERATOR.random()


def take_an_id(env):
    next(IDS)


def remember(seen=[]):  # noqa: B006
    seen.append(1)


def tally():
    tally.calls += 1


tally.calls = 0


@functools.cache
def arena(size=0):
    return {"visits": 0}


@functools.lru_cache(maxsize=4)
def lobby(size=0):
    return {"visits": 0}


def visit_the_arena(env):
    arena()["visits"] += 1


def visit_the_lobby(env):
    lobby()["visits"] += 1


def fill_the_caches(env):
    arena(id(env))
    lobby(id(env))


def take_a_turn(env):
    next(TURNS)


def take_a_ticket(env):
    next(TICKETS)


def read_the_tape(env):
    TAPE.read(1)


class World(gym.Env):
    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.Discrete(2)
    built = 0

    def __init__(self, deed=None, held=None):
        self.deed = deed
        self.held = held
        self.time = 0
        self.own = []
        self.action_space.seed(random.getrandbits(8))

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.time += 1
        self.own.append(TABLE["levels"][0] + GRID[0, 0] + random.random() + np.random.rand())
        if self.time == 20 and self.deed:
            self.deed(self)
        return 0, 0.0, False, False, {}


def counted():
    World.built += 1
    return World()


def said(env_fn, workers):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with envherd.VectorEnv([env_fn] * 4, num_workers=workers) as envs:
            envs.reset(seed=0)
            for _ in range(70):
                envs.step(np.zeros(4, int))
    return [str(each.message) for each in caught if "envherd" in str(each.message)]


@pytest.mark.parametrize(
    ("env_fn", "name"),
    [
        (counted, "World.built"),
        (lambda: World(lambda env: beat_the_record()), "test_watching.best"),
        (lambda: World(add_a_level), "test_watching.TABLE"),
        (lambda: World(fill_the_grid), "test_watching.GRID"),
        (lambda: World(draw), "test_watching.GENERATOR"),
        (lambda: World(take_an_id), "test_watching.IDS"),
        (lambda: World(lambda env: remember()), "a default of remember"),
        (lambda: World(lambda env: setattr(type(env), "fresh", 1)), "World.fresh"),
        (lambda: World(lambda env: env.action_space.sample()), "World.action_space"),
        (lambda: World(lambda env: setattr(gym.Env, "fresh", 1)), "Env.fresh"),
        (lambda: World(take_a_turn), "test_watching.TURNS"),
        (lambda: World(take_a_ticket), "test_watching.TICKETS"),
        (lambda: World(read_the_tape), "test_watching.TAPE"),
        (lambda: World(lambda env: tally()), "test_watching.tally"),
        (lambda: (arena(), World(visit_the_arena))[1], "a result of arena"),
        (lambda: (lobby(), World(visit_the_lobby))[1], "a result of lobby"),
    ],
)
def test_a_change_is_named_once(env_fn, name):
    (text,) = said(env_fn, 2)
    assert f"{name} has changed" in text


def test_a_cache_that_only_grows_has_not_changed():
    assert said(lambda: World(fill_the_caches), 2) == []


class CachingMethods(World):
    """As PettingZoo's guide has an env keep its spaces."""

    @functools.cache  # noqa: B019
    def table(self, time):
        return {"visits": 0}

    @functools.lru_cache(4)  # noqa: B019
    def recent_table(self, time):
        return {"visits": 0}

    def __init__(self, deed=None):
        super().__init__(deed)
        self.table(-1)

    def step(self, action):
        self.table(self.time), self.recent_table(self.time)
        return super().step(action)


def test_nor_has_that_of_a_method_unless_a_result_is_changed():
    assert said(CachingMethods, 2) == []
    (text,) = said(lambda: CachingMethods(lambda env: env.table(0).update(visits=1)), 2)
    assert "a result of CachingMethods.table has changed" in text


def handing_in():
    return World(lambda env: env.held.append(1), HANDED_IN)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_object_that_the_factory_hands_in_is_watched(workers):
    (text,) = said(handing_in, workers)
    assert "HANDED_IN" in text


@pytest.mark.parametrize(("env_fn", "workers"), [(World, 0), (World, 2), (counted, 4), (handing_in, 4)])
def test_nothing_is_said_if_nothing_changes_or_nothing_is_shared(env_fn, workers):
    assert said(env_fn, workers) == []
