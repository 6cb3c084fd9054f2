"""Work whose results can be compared between back ends. Workers import this module."""

import numpy as np


def linear_policy(parameters):
    return lambda observation: int(observation @ parameters > 0)


def population(seed, size=24):
    return np.random.default_rng(seed).normal(size=(size, 4))


def trajectory(envs, steps):
    envs.action_space.seed(0)
    return [envs.reset(seed=3), *(envs.step(envs.action_space.sample()) for _ in range(steps))]
