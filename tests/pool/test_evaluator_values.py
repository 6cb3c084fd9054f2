"""envherd.Evaluator: vector rewards, other libraries' arrays, and seeds that an env refuses."""

import functools
import importlib.util

import gymnasium as gym
import numpy as np
import pytest
from support import assert_same, report

import envherd

pytestmark = pytest.mark.by_value


class Listed(gym.Env):
    """Gives these rewards, and then ends. It takes only seeds of 31 bits."""

    observation_space = action_space = gym.spaces.Discrete(2)
    reward_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, *rewards):
        self.rewards = rewards

    def reset(self, *, seed=None, options=None):
        if seed >= 2**31 or seed == 13:
            raise OverflowError("bad seed")
        self.left = list(self.rewards)
        return 0, {}

    def step(self, action):
        return 0, self.left.pop(0), not self.left, False, {}


def constant(action):
    return lambda observation: action


def play(env, action, seed):
    env.reset(seed=int(seed))
    total = 0.0
    while True:
        _, reward, terminated, truncated, _ = env.step(action)
        total = total + np.asarray(reward, np.float64)
        if terminated or truncated:
            return total


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_vector_returns_equal_a_plain_loops(num_workers):
    mo_gym = pytest.importorskip("mo_gymnasium")
    make = functools.partial(mo_gym.make, "deep-sea-treasure-v0")
    with envherd.Evaluator(make, constant, num_workers) as evaluator:
        result = evaluator.evaluate([0, 1, 3], episodes=4)
    expected = np.array([[play(make(), action, seed) for seed in result.seeds[0]] for action in (0, 1, 3)])
    assert expected.shape == (3, 4, 2) and result.lengths.shape == (3, 4)
    assert_same(result.returns, expected)
    assert_same(result.fitness, expected.mean(axis=1))


def test_a_wrapper_that_makes_rewards_numbers_gives_numbers():
    env_fn = lambda: gym.wrappers.TransformReward(Listed([1, 2], [3, 4]), sum)  # noqa: E731
    with envherd.Evaluator(env_fn, constant, 0) as evaluator:
        assert evaluator.evaluate([0]).fitness.tolist() == [10]


@pytest.mark.parametrize(
    ("rewards", "words"),
    [
        (([1, 2], [1, 2, 3]), r"shape \(3,\).*reward_space, \(2,\)"),
        (([1, 2], 3), r"shape \(\).*reward_space"),
        (([1, 2], [0, np.nan], [1, 2]), "candidate 0 is NaN: step 2"),
    ],
)
def test_a_reward_that_does_not_fit_is_named(rewards, words):
    with envherd.Evaluator(lambda: Listed(*rewards), constant, 0) as evaluator, pytest.raises(ValueError, match=words):
        evaluator.evaluate([0])


def test_a_refused_seed_gets_advice_only_if_it_is_large():
    with envherd.Evaluator(lambda: Listed(1), constant, 1) as evaluator:
        for seed, advised in ((2**31, True), (13, False)):
            with pytest.raises(OverflowError) as caught:
                evaluator.evaluate([0], seed=[seed])
            assert ("List only seeds up to 2147483647" in report(caught.value)) == advised
        assert evaluator.evaluate([0], episodes=50, seed=2**60).fitness.tolist() == [1]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "FrozenLake-v1"])
def test_torchs_arrays_give_numpys_results(env_id):
    torch = pytest.importorskip("torch")
    with envherd.Evaluator(env_id, constant, 0) as evaluator:
        expected = evaluator.evaluate([0, 1], seed=[3, 4])
        for seed in (torch.tensor([3, 4]), list(torch.tensor([3, 4]))):
            assert evaluator.evaluate(torch.tensor([0, 1]), seed=seed).lengths.tolist() == expected.lengths.tolist()
        assert evaluator.evaluate([0], seed=torch.tensor(5)).seeds == evaluator.evaluate([0], seed=5).seeds


def test_an_env_that_gives_tensors_gets_them():
    torch = pytest.importorskip("torch")

    class InTorch(Listed):
        def reset(self, *, seed=None, options=None):
            return torch.zeros(()), {}

        def step(self, action):
            return action, torch.stack([action, action.neg()]), True, False, {}

    with envherd.Evaluator(InTorch, constant, 0) as evaluator:
        assert evaluator.evaluate(torch.tensor([1])).fitness.tolist() == [[1, -1]]


@pytest.mark.slow
def test_jaxs_arrays_give_numpys_results(run_file):
    if importlib.util.find_spec("jax") is None:
        pytest.skip("needs JAX")
    run_file("evaluate_with_jax.py")
