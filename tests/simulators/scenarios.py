"""What a simulator's script does with its `make`. It is run as `script.py SCENARIO RESULT_FILE`."""

import copy
import functools
import logging
import pickle
import sys
import warnings

import gymnasium as gym
import numpy as np
import psutil
from gymnasium.vector import SyncVectorEnv

import envherd

NUM_ENVS = 2
SEED = 7
EPISODE_STEPS = 8
STEPS = 22  # into the third episode
SAVED_AT = 13


class SeedEachReset(gym.Wrapper):
    """For an env that takes a new seed from the system whenever `reset` gets none, and so never runs alike twice."""

    def reset(self, *, seed=None, options=None):
        if seed is None:
            seed = int(self.np_random.integers(2**31))
        return self.env.reset(seed=seed, options=options)


def short(make, index):
    return gym.wrappers.TimeLimit(make(index), EPISODE_STEPS)


def factories(make):
    return [functools.partial(short, make, index) for index in range(NUM_ENVS)]


def play(envs, indices, before_step=lambda step: None):
    """For each env, all that it gave: its first observation, each step's results, and a last frame if it renders."""
    observations, _ = envs.reset(seed=[SEED + index for index in indices])
    later = play_from(0, envs, indices, before_step)
    return [[[first], *rest] for first, rest in zip(rows(envs, observations), later, strict=True)]


def play_from(first_step, envs, indices, before_step=lambda step: None):
    actions = np.stack([actions_of(envs.single_action_space, index) for index in indices], axis=1)
    steps = []
    for step in range(first_step, STEPS):
        before_step(step)
        observations, *results, _ = envs.step(actions[step])
        steps.append((rows(envs, observations), *results))
    if envs.render_mode == "rgb_array":
        steps.append((envs.render(),))
    return [[[part[row] for part in step] for step in steps] for row in range(len(indices))]


def actions_of(space, index):
    space = copy.deepcopy(space)
    space.seed(index)
    return [space.sample() for _ in range(STEPS)]


def rows(envs, observations):
    return list(gym.vector.utils.iterate(envs.observation_space, observations))


def reference(make):
    """A SyncVectorEnv for each env in turn. Together they would share the global generators and the GL context."""
    played = []
    for index, factory in enumerate(factories(make)):
        envs = SyncVectorEnv([factory])
        played += play(envs, [index])
        envs.close()
    return played


def at_the_defaults(make):
    with envherd.VectorEnv(factories(make)) as envs:
        return play(envs, range(NUM_ENVS))


def probed(make, keep_open):
    """Without a probe env in the caller, and then with one, which has been stepped and rendered."""
    without = at_the_defaults(make)
    probe = make(0)
    probe.reset(seed=0)
    probe.step(probe.action_space.sample())
    if probe.render_mode == "rgb_array":
        probe.render()
    if not keep_open:
        probe.close()
    beside = at_the_defaults(make)
    if keep_open:
        probe.close()
    return without, beside


def disturbed(make, keep):
    """Env 0 loses its worker in its first episode, and env 1 in its second. New envs then resume from just before.

    For each of these three, it returns whether envherd called it exact, and all that the env gave.
    """
    victims = {3: 0, SAVED_AT: 1}
    restarts = []
    states = []

    def disturb(step):
        if step == SAVED_AT:
            states.append(envs.state_dict())
        if step in victims:
            psutil.Process(envs.stats()[victims[step]].pid).kill()

    options = {"num_workers": NUM_ENVS, "recover": "replay", "keep": keep}
    with envherd.VectorEnv(factories(make), max_restarts=1, on_restart=restarts.append, **options) as envs:
        played = play(envs, range(NUM_ENVS), disturb)
    with envherd.VectorEnv(factories(make), **options) as envs:
        _, infos = envs.load_state_dict(states[0])
        resumed = play_from(SAVED_AT, envs, range(NUM_ENVS))
    return {
        "first": (bool(restarts[0].recovered), played[0]),
        "later": (bool(restarts[1].recovered), played[1]),
        "resumed": (bool(infos["restored"][1]), played[1][: 1 + SAVED_AT] + resumed[1]),
    }


class Complaints(logging.Handler):
    """What envherd warns of. A simulator's own warnings, and a slow start on a busy machine, are left out."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.texts = []
        logging.getLogger("envherd").addHandler(self)
        warnings.showwarning = self.show_warning

    def emit(self, record):
        self.texts.append(record.getMessage())

    def show_warning(self, message, *_):
        if "envherd" in str(message) and "has not answered for" not in str(message):
            self.texts.append(str(message))


SCENARIOS = {
    "reference": reference,
    "closed probe": functools.partial(probed, keep_open=False),
    "open probe": functools.partial(probed, keep_open=True),
}


def main(make, keep):
    scenario, result_file = sys.argv[1:]
    complaints = Complaints()
    result = disturbed(make, keep) if scenario == "disturbed" else SCENARIOS[scenario](make)
    with open(result_file, "wb") as file:
        pickle.dump((result, complaints.texts), file)
