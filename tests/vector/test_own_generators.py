"""Each env draws from the global generators as if it had a process to itself."""

import os
import random
import sys

import gymnasium as gym
import numpy as np
import pytest

import envherd
from envherd._runtime.worker.randomness import generator_memory
from envherd._runtime.worker.randomness.generators import GeneratorState


class Wind:
    def __init__(self):
        self.draw = np.random.standard_normal

    def gust(self):
        return self.draw()


def replace_the_bit_generator():
    if hasattr(np.random, "set_bit_generator"):
        np.random.set_bit_generator(random.choice([np.random.PCG64, np.random.MT19937])(random.getrandbits(32)))
    return 0


def with_torch(draw):
    return lambda: float(draw(__import__("torch")))


ROUTES = [
    random.random,
    lambda: random.gauss(0, 1),  # keeps the second of a pair
    lambda: sum(random.choices(range(9), k=700)),  # past the end of the state
    lambda: random.seed(random.getrandbits(8)) or 0,
    lambda: eval("__import__('random').random()"),
    np.random.rand,
    np.random.normal,  # keeps the second of a pair
    lambda: np.random.permutation(700)[0],
    lambda: np.random.binomial(200, random.choice([0.3, 0.6])),
    lambda: np.random.seed(np.random.randint(99)) or 0,
    lambda: Wind().gust(),
    replace_the_bit_generator,
]
TORCH_ROUTES = [
    with_torch(lambda torch: torch.rand(())),
    with_torch(lambda torch: torch.randn((), dtype=torch.float64)),
    with_torch(lambda torch: torch.nn.Dropout()(torch.ones(50)).sum()),
]


class Drawing(gym.Env):
    """The action chooses the route. It also draws in its resets, and to end its episodes."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(len(ROUTES + TORCH_ROUTES))

    def reset(self, seed=None, options=None):
        return np.random.normal(size=1), {}

    def step(self, action):
        return np.array([self.draw(action)], float), 0.0, random.random() < 0.1, False, {}

    def draw(self, route):
        return (ROUTES + TORCH_ROUTES)[route]()


def play(seed, routes, workers, count=4):
    """A random mix of steps, calls and resets, while the caller draws too."""
    plan = np.random.default_rng(seed)
    with envherd.VectorEnv([Drawing] * count, num_workers=workers) as envs:
        random.seed(seed)
        np.random.seed(seed)
        results = [envs.reset(seed=seed)[0].tolist()]
        for kind in plan.integers(10, size=150):
            if kind == 0:
                results.append(envs.call("draw", plan.integers(routes)))
            elif kind == 1:
                mask = np.arange(count) == plan.integers(count)
                results.append(envs.reset(seed=[None, 5][plan.integers(2)], options={"reset_mask": mask})[0].tolist())
            elif kind == 2:
                envs.send(plan.integers(routes, size=2), plan.permutation(count)[:2])
                results.append(envs.recv(2)[0].tolist())
            else:
                results.append(envs.step(plan.integers(routes, size=count))[0].tolist())
            results.append((random.gauss(0, 1), np.random.normal()))
    return results


@pytest.mark.parametrize("seed", range(30 if os.environ.get("ENVHERD_SOAK") else 2))
@pytest.mark.soak
def test_results_are_equal_for_any_worker_count(seed):
    apart = play(seed, len(ROUTES), 4)
    for workers in 0, 1, 3:
        assert play(seed, len(ROUTES), workers) == apart


@pytest.mark.slow
def test_torchs_draws_too_even_if_an_env_is_the_first_to_import_it(run):
    pytest.importorskip("torch")
    run(f"""
        import sys
        sys.path[:] = {sys.path!r}
        from test_own_generators import Drawing, play

        assert "torch" not in sys.modules
        routes = Drawing.action_space.n
        packed = play(0, routes, 1, count=2)
        assert play(0, routes, 0, count=2) == packed

        import torch
        before = torch.get_rng_state()
        assert play(0, routes, 0, count=2) == packed
        assert torch.equal(torch.get_rng_state(), before)
        assert play(0, routes, 2, count=2) == packed
    """)


@pytest.mark.skipif(sys.implementation.name != "cpython", reason="raw memory")
def test_the_quick_way_is_in_use():
    """This fails when Python or NumPy changes its layout, which costs speed and nothing else."""
    assert generator_memory.views() is not None


@pytest.mark.parametrize("check", ["_python_copies_exactly", "_gaussian_offset"])
def test_the_public_getters_take_over_if_a_check_fails(monkeypatch, check):
    monkeypatch.setattr(generator_memory, check, lambda: None)
    monkeypatch.setattr(generator_memory, "checked_offset", generator_memory.checked_offset.__wrapped__)
    monkeypatch.setattr(generator_memory, "views", generator_memory.views.__wrapped__)
    assert generator_memory.views() is None
    np.random.normal()
    state = GeneratorState()
    first = [route() for route in ROUTES]
    state.load()
    assert [route() for route in ROUTES] == first
    state.load()


def test_a_script_that_imports_the_functions_by_name_draws_from_the_seeded_generators(run):
    run("""
        from random import Random, random

        import gymnasium as gym
        from numpy.random import RandomState, normal

        import envherd

        def make():
            return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: random() + normal())

        with envherd.VectorEnv([make] * 2, num_workers=1) as envs:
            envs.reset(seed=0)
            assert envs.step([0, 0])[1].tolist() == [Random(i).random() + RandomState(i).normal() for i in (0, 1)]
    """)


def test_a_function_that_is_set_later_draws_its_envs_own_numbers():
    def rewards(workers):
        env_fns = [lambda: gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 1)] * 3
        with envherd.VectorEnv(env_fns, num_workers=workers) as envs:
            envs.reset(seed=0)
            envs.set_attr("func", lambda reward: np.random.normal())
            return [envs.step([0] * 3)[1].tolist() for _ in range(3)]

    assert rewards(1) == rewards(0) == rewards(3)
