"""The envs that the vector benchmarks step."""

import time

import gymnasium as gym
import numpy as np


def cartpole():
    return gym.make("CartPole-v1")


def half_cheetah():
    import mujoco

    mujoco.set_mju_user_warning(lambda _: None)  # or it prints, and writes a log file, for each env
    return gym.make("HalfCheetah-v5")


def pong():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    frames = gym.wrappers.AtariPreprocessing(gym.make("PongNoFrameskip-v4"))
    return gym.wrappers.FrameStackObservation(frames, 4)


class Camera(gym.Env):
    """Costs almost nothing but its 240x320x3 observation."""

    observation_space = gym.spaces.Box(0, 255, (240, 320, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        self.picture = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self.picture, {}

    def step(self, action):
        self.picture[0, 0, 0] = action
        return self.picture, 0.0, False, False, {}


class Sleeper(gym.Env):
    """Waits for something outside: 5 ms a step, or a log-normal time (sigma 1) with that mean."""

    observation_space = gym.spaces.Box(0, 1, (4,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, heavy_tailed=False):
        self.heavy_tailed = heavy_tailed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        time.sleep(0.005 * (self.np_random.lognormal(-0.5, 1) if self.heavy_tailed else 1))
        return np.zeros(4, np.float32), 0.0, False, False, {}


class Masked(gym.Env):
    """Computes for 50 microseconds a step, and has an action mask."""

    observation_space = gym.spaces.Box(0, 1, (4,))
    action_space = gym.spaces.Discrete(4)
    metadata = {"envherd_pack": True}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        end, self.time = time.perf_counter() + 50e-6, self.time + 1
        while time.perf_counter() < end:
            pass
        return np.zeros(4, np.float32), 0.0, self.time == 100, False, {}

    def action_masks(self):
        return np.arange(4) != self.time % 4


class SlowReset(Sleeper):
    """Waits 1 ms a step and 200 ms a reset. Its episodes last 20 to 200 steps."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.left = self.np_random.integers(20, 201)
        time.sleep(0.2)
        return result

    def step(self, action):
        time.sleep(0.001)
        self.left -= 1
        return np.zeros(4, np.float32), 0.0, self.left == 0, False, {}
