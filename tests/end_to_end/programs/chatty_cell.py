"""A notebook's cell."""

import logging
import os
import time
import warnings

import gymnasium as gym

import envherd


class Chatty(gym.Wrapper):
    def step(self, action):
        if action == 1:
            open("stuck", "w").close()
            time.sleep(999)
        return super().step(action)

    def talk(self):
        print("printed")
        os.write(2, b"native\n")
        warnings.warn("warned", stacklevel=1)
        logging.getLogger("sim").warning("logged")

    def fail(self):
        raise ValueError("from a worker")
