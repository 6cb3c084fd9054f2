"""A user's own package."""

import os
import pathlib
import time

import gymnasium as gym


def machine():
    return os.environ.get("MACHINE")


class Cart(gym.Wrapper):
    "CartPole, which waits at a gate on a machine that the test names."

    def __init__(self, board):
        super().__init__(gym.make((pathlib.Path(__file__).parent / "env_id.txt").read_text()))
        self.board, self.machine, self.born = board, machine(), time.monotonic()

    def step(self, action):
        gate = self.board / f"gate {self.machine}"
        while gate.exists() and self.env.get_wrapper_attr("_elapsed_steps") >= 5:
            with open(self.board / "waiting", "a") as file:
                print(time.monotonic(), file=file)
            time.sleep(0.02)
        return self.env.step(action)


def policy(parameters):
    from simulator import late  # never imported by the caller

    return lambda observation: late.choose(observation @ parameters)


def act(actor):
    for count in range(10**9):
        actor.send((machine(), count, actor.weights()[0]))
