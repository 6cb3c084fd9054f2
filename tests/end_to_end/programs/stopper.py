"""Registers the env Stopper-v0."""

import os
import signal

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv


class Stopper(PendulumEnv):
    count = 0

    def step(self, action):
        self.count += 1
        if self.count == 70 and "PPO_PID" in os.environ:
            os.kill(int(os.environ["PPO_PID"]), signal.SIGTERM)
        return super().step(action)


gym.register("Stopper-v0", Stopper, max_episode_steps=50)
