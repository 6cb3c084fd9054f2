"""An env as they were written for `gym` before 0.22."""

import gym
import numpy as np


class Painter(gym.Env):
    metadata = {"render.modes": ["rgb_array"], "video.frames_per_second": 9}
    action_space = gym.spaces.MultiDiscrete([2, 3])
    observation_space = gym.spaces.Dict([("z", gym.spaces.Discrete(9)), ("a", gym.spaces.MultiBinary(2))])

    def reset(self):
        return self.observation_space.sample()

    def step(self, action):
        return self.reset(), 0, False, {}

    def render(self, mode="human"):
        return np.ones((2, 2, 3), np.uint8) if mode == "rgb_array" else None


gym.envs.register("Painter-v0", entry_point=Painter, max_episode_steps=1)
