"""envherd.Evaluator on a benchmark's tasks: a list of seeds, and each episode's last info."""

import threading

import gymnasium as gym
import numpy as np
import pytest

import envherd


class Task(gym.Env):
    """Its seed is its task. It is solved by the action `seed % 2`, after three steps."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.task, self.steps = seed, 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        info = {"task": self.task, "steps": self.steps, "is_success": action == self.task % 2}
        return 0, float(self.task), self.steps == 3, False, info


class Locked(Task):
    def step(self, action):
        *results, info = super().step(action)
        return *results, {**info, "lock": threading.Lock()}


def constant(action):
    return lambda observation: action


@pytest.mark.parametrize("num_workers", [0, 2])
def test_each_candidate_plays_the_listed_seeds_and_gets_their_last_infos(num_workers):
    seeds = [3, 14, 3, 0, 2**40]
    with envherd.Evaluator(Task, constant, num_workers) as evaluator:
        result = evaluator.evaluate([0, 1], seed=seeds)
    assert result.seeds.tolist() == [seeds, seeds]
    assert result.returns.tolist() == [[3 * seed for seed in seeds]] * 2
    assert list(result.infos) == [
        [{"task": seed, "steps": 3, "is_success": action == seed % 2} for seed in seeds] for action in (0, 1)
    ]


@pytest.mark.parametrize("seeds", [range(2, 4), np.array([2, 3])], ids=["range", "array"])
def test_an_episode_cut_by_max_steps_gives_the_info_of_its_last_step(seeds):
    with envherd.Evaluator(Task, constant, 0) as evaluator:
        (infos,) = evaluator.evaluate([0], seed=seeds, max_steps=2).infos
    assert [(info["task"], info["steps"]) for info in infos] == [(2, 2), (3, 2)]


def test_a_value_that_cannot_be_pickled_arrives_as_its_text():
    with envherd.Evaluator(Locked, constant, 1) as evaluator:
        info = evaluator.evaluate([0], seed=[4]).infos[0][0]
    assert info["task"] == 4
    assert "lock" in info["lock"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": []}, "empty list"),
        ({"seed": [1, -1]}, "each seed"),
        ({"seed": [1, 2], "episodes": 3}, "leave out episodes="),
        ({"seed": [1, 2], "seeding": "independent"}, "leave out episodes= and seeding="),
    ],
)
def test_a_wrong_list_of_seeds_is_refused(arguments, message):
    with envherd.Evaluator(Task, constant, 0) as evaluator, pytest.raises(ValueError, match=message):
        evaluator.evaluate([0], **arguments)
