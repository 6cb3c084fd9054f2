"""Every wait that runs out raises one error, which both of the usual `except` clauses catch."""

import multiprocessing
import time

import gymnasium as gym
import pytest

import envherd


class SlowStep(gym.Wrapper):
    def step(self, action):
        time.sleep(0.5)
        return super().step(action)


def test_either_except_catches_the_timeout_of_actors_and_of_a_vector_env():
    with (
        envherd.Actors(lambda actor: actor.weights(wait=True), 1) as actors,
        pytest.raises(TimeoutError) as from_actors,
    ):
        actors.recv(timeout=0)
    with envherd.VectorEnv([lambda: SlowStep(gym.make("CartPole-v1"))]) as envs:
        envs.reset(seed=0)
        envs.send([0], [0])
        with pytest.raises(TimeoutError) as from_envs:
            envs.recv(timeout=0.001)
        envs.recv()
    assert isinstance(from_actors.value, multiprocessing.TimeoutError)
    assert isinstance(from_envs.value, multiprocessing.TimeoutError)
