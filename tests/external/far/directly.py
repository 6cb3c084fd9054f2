"""The oracle: plays an env in its own Python with no envherd, and prints a digest of each result.

python directly.py PLAY
"""

import hashlib
import json
import random
import sys

import numpy as np

STEPS = 250
MINIGRID = "gym_minigrid:MiniGrid-Dynamic-Obstacles-Random-6x6-v0"
PROCGEN = {"num_levels": 20, "rand_seed": 4, "distribution_mode": "easy"}


def digest(value):
    if isinstance(value, dict):
        return {key: digest(part) for key, part in value.items()}
    if isinstance(value, (np.ndarray, np.generic)):
        return [value.dtype.str, list(value.shape), hashlib.md5(value.tobytes()).hexdigest()]
    return repr(value)


def play(reset, step, action, steps=STEPS):
    """`reset` takes a seed or None, and gives an observation. `step` gives four values."""
    trace = [digest(reset(3))]
    for number in range(steps):
        observation, reward, done, info = step(action(number))
        trace.append([digest(observation), digest(reward), bool(done), digest(info)])
        if done:
            trace.append(digest(reset(None)))
    return trace


def choice_of(count):
    return lambda number: random.Random(number).randrange(count)


def torques(number):
    return (number + np.arange(7)) % 5 / 4 - 0.5  # exact, so that it is the same in each NumPy


def lift():
    import robosuite

    options = {"has_renderer": False, "has_offscreen_renderer": False, "use_camera_obs": False}
    controller = robosuite.load_controller_config(default_controller="OSC_POSE")
    return robosuite.make("Lift", robots="Panda", horizon=12, controller_configs=controller, **options)


def _robosuite():
    env = lift()

    def reset(seed):
        if seed is not None:
            np.random.seed(seed)
        return env.reset()

    return play(reset, env.step, torques, 30)


def _gym(name):
    import gym

    if ":" in name:
        module, name = name.split(":")
        __import__(module)
    is_procgen = name.startswith("procgen")
    env = gym.make(name, **(PROCGEN if is_procgen else {}))
    is_new = gym.__version__ >= "0.26"

    def reset(seed):
        if is_new:
            return env.reset(seed=seed)[0]
        if seed is not None and not is_procgen:
            env.seed(seed)
        return env.reset()

    def step(action):
        observation, reward, *flags, info = env.step(action)
        return observation, reward, any(flags), info

    return play(reset, step, choice_of(env.action_space.n))


if __name__ == "__main__":
    print(json.dumps(_robosuite() if sys.argv[1] == "robosuite" else _gym(sys.argv[1])))
