"""Spaces whose class exists only once an env has been built, as grid2op's do."""

import pickle
import threading

import gymnasium as gym
import pytest
from gymnasium import spaces

import envherd

built_here = []


def make_plain():
    built_here.append(None)
    return gym.make("CartPole-v1")


def make_late(only_in_workers=False, can_be_copied=False):
    env = make_plain()
    if envherd.worker_info() or not only_in_workers:
        members = {"__module__": __name__, "lines": 5 if can_be_copied else threading.Lock()}
        globals().setdefault("Late", type("Late", (spaces.Discrete,), members))
        env.action_space = globals()["Late"](2)
    return env


@pytest.fixture(autouse=True)
def nothing_built_yet():
    built_here.clear()
    globals().pop("Late", None)


def test_workers_send_a_copy_of_the_class_and_no_env_is_built_in_the_caller():
    with envherd.VectorEnv([lambda: make_late(can_be_copied=True)] * 3) as envs:
        late = type(envs.single_action_space)
        assert (late.__name__, late.lines) == ("Late", 5)
        assert {type(space) for space in envs.get_attr("action_space")} == {late}
    assert built_here == []


def test_a_vector_env_builds_one_env_in_the_caller_only_if_it_must():
    envherd.VectorEnv([make_plain] * 3).close()
    assert built_here == []
    with envherd.VectorEnv([make_late] * 3) as envs:
        assert type(envs.single_action_space) is globals()["Late"]
    assert len(built_here) == 1


def test_so_does_evaluate_policy():
    report = envherd.evaluate_policy(lambda _, episodes: [0] * len(episodes), make_late, episodes=2, success=None)
    assert report.tasks["make_late"].returns.all()
    assert len(built_here) == 1


def test_if_that_does_not_help_the_class_is_named():
    with pytest.raises(pickle.UnpicklingError, match=r"this process lacks.*'Late'"):
        envherd.VectorEnv([lambda: make_late(only_in_workers=True)])
