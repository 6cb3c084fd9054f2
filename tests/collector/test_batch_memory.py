"""A batch's memory is used again, but never while the program can still see it."""

import weakref

import gymnasium as gym
import numpy as np
import pytest

import envherd


class Frames(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (200, 200), np.uint8)
    action_space = gym.spaces.Discrete(1)
    count = 0

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.count += 1
        return np.full((200, 200), self.count, np.uint8), 0.0, False, False, {}


@pytest.mark.parametrize(
    ("options", "rollouts"),
    [
        ({}, None),
        ({"policy_in": "caller"}, None),
        ({"policy_in": "caller", "first_ready": True, "lag": 1}, None),
        ({"policy_in": "caller", "first_ready": True, "lag": 1}, 2),
    ],
)
def test_a_view_of_a_dropped_batch_stays_as_it_was(options, rollouts):
    def policy_fn(_):
        return lambda observations: np.zeros(len(observations), int)

    with envherd.Collector([Frames] * 2, policy_fn, steps=3, num_workers=1, **options) as collector:
        views = [
            collector.collect(rollouts).observations[1, :, :1],
            memoryview(collector.collect(rollouts).observations),
        ]
        expected = [np.array(view) for view in views]
        earlier = []
        for _ in range(8):
            whole = collector.collect(rollouts).observations.base
            earlier.append(weakref.ref(whole))
        assert sum(each() is whole for each in earlier) > 1
        for view, copy in zip(views, expected, strict=True):
            np.testing.assert_array_equal(view, copy)
