"""Episodes of two steps. With seeds 0 to 3, one env in four succeeds, and one says nothing of success."""

import gymnasium as gym


class Goal(gym.Env):
    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, key):
        self.key = key

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return 0, {self.key: True}

    def step(self, action):
        self.at += 1
        info = {self.key: float(self.at == 1 or self.np_random_seed == 0)}
        return self.at, float(action), self.at == 2, False, {} if self.np_random_seed == 3 else info


for key in ("is_success", "success"):
    gym.register(f"{key}-v0", Goal, kwargs={"key": key})
