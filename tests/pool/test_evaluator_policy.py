"""envherd.Evaluator: each episode has `policy_fn` as the program had it when it called `evaluate`."""

import multiprocessing
import pickle
import sys
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest

import envherd

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a snapshot")
MEAN = np.zeros(1)
MODEL = None


class Config:
    scale = 0


class Echo(gym.Env):
    """The return is the one action."""

    observation_space = action_space = gym.spaces.Box(-np.inf, np.inf, ())

    def reset(self, *, seed=None, options=None):
        return np.zeros(()), {}

    def step(self, action):
        return np.zeros(()), float(action), True, False, {}


def fitness(evaluator):
    (only,) = set(evaluator.evaluate([0] * 4).fitness)
    return only


@pytest.mark.parametrize("size", [1, 300_000], ids=["small", "in shared memory"])
def test_a_closure_is_taken_anew_and_what_the_policy_changes_is_undone(size):
    statistics = {"mean": np.zeros(size), "count": 0}

    def policy_fn(_):
        statistics["count"] += 1
        statistics["mean"] += 10
        return lambda observation: float(statistics["mean"][-1] + statistics["count"])

    with envherd.Evaluator(Echo, policy_fn, 1, max_restarts=1) as evaluator:
        for value in (1, 2, 2, 1):
            statistics["mean"][-1] = value
            assert fitness(evaluator) == value + 11
        psutil.Process(evaluator.stats()[0].pid).kill()
        assert fitness(evaluator) == 12


@linux
def test_workers_go_on_sharing_a_large_array():
    table = np.ones(100 << 20, np.uint8)

    def policy_fn(_):
        memory = psutil.Process().memory_info()
        return lambda observation: float(table[0]) * (memory.rss - memory.shared)

    with envherd.Evaluator(Echo, policy_fn, 1) as evaluator:
        large = evaluator.evaluate([0]).fitness[0]
    table = np.ones(1, np.uint8)
    with envherd.Evaluator(Echo, policy_fn, 1) as evaluator:
        assert large < evaluator.evaluate([0]).fitness[0] + (50 << 20)


def test_without_workers_the_programs_own_objects_are_left_and_a_change_is_named(caplog):
    seen = []
    with envherd.Evaluator(Echo, lambda _: lambda observation: float(len(seen)), 0) as evaluator:
        for count in (1, 2):
            seen.append(None)
            assert fitness(evaluator) == count
    assert not caplog.text
    with envherd.Evaluator(Echo, lambda _: lambda observation: seen.append(None) or 0.0, 0) as evaluator:
        fitness(evaluator)
    assert len(seen) == 6
    assert caplog.text.count("pass num_workers=1") == 1


def load_model():
    global MODEL
    MODEL = 100


def from_a_module(_):
    return lambda observation: float(MEAN[0] + Config.scale + MODEL)


def test_a_modules_variables_are_taken_anew_and_the_initializers_stay():
    with envherd.Evaluator(Echo, from_a_module, 1, initializer=load_model) as evaluator:
        for value in (1, 2, 0):
            MEAN[0], Config.scale = value, 10 * value
            assert fitness(evaluator) == 100 + 11 * value


@pytest.mark.slow
def test_a_captured_network_starts_each_episode_as_it_was_sent():
    torch = pytest.importorskip("torch")
    network = torch.nn.Linear(1, 1)

    def policy_fn(_):
        torch.nn.utils.vector_to_parameters(torch.ones(1) + network.bias.data, [network.bias])
        return lambda observation: network.bias.item()

    with envherd.Evaluator(Echo, policy_fn, 1) as evaluator:
        for value in (1, 2):
            network.bias.data.fill_(value)
            assert fitness(evaluator) == value + 1


@linux
def test_beside_an_inherited_object_the_rest_is_taken_anew():
    held = {"calls": multiprocessing.Value("i"), "lock": threading.Lock(), "mean": 0.0}

    def policy_fn(_):
        held["calls"].value += 1
        return lambda observation: held["mean"]

    with envherd.Evaluator(Echo, policy_fn, 1) as evaluator:
        for held["mean"] in (1.0, 2.0):
            assert fitness(evaluator) == held["mean"]
        assert held["calls"].value == 8
        held["lock"] = threading.Lock()
        with pytest.raises(pickle.UnpicklingError, match="make a new Evaluator"):
            fitness(evaluator)


def test_a_new_pipe_reaches_the_workers_and_a_new_lock_is_refused():
    held = {}

    def policy_fn(_):
        held["end"].send("played")
        return lambda observation: 0.0

    with envherd.Evaluator(Echo, policy_fn, 1) as evaluator:
        for _ in range(2):
            ours, held["end"] = multiprocessing.Pipe()
            for _ in range(2):
                evaluator.evaluate([0])
                assert ours.recv() == "played"
        held["lock"] = threading.Lock()
        with pytest.raises(pickle.PicklingError, match="make a new Evaluator"):
            evaluator.evaluate([0])
