"""What the tests of `ExternalEnv` share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from external.far import directly
from gymnasium import spaces
from support import assert_same

import envherd

FAR = Path(__file__).with_name("external") / "far"
SPACES = {"observation_space": spaces.Box(-np.inf, np.inf, (4096,)), "action_space": spaces.Discrete(110)}
SEGFAULT, EXIT, SLEEP, GIL, KEY, ODD, LEAVE = range(100, 107)
# A command that passes on neither descriptors nor signals, nor the way that its child has died.
_BETWEEN = "import subprocess, sys; print('welcome', flush=True); subprocess.call(sys.argv[1:])"


def behind_a_command(python=sys.executable):
    return [sys.executable, "-S", "-c", _BETWEEN, os.fspath(python)]


def plain(python=sys.executable, **kwargs):
    return envherd.ExternalEnv(entry_point="sims:Plain", python=python, cwd=FAR, kwargs=kwargs, **SPACES)


def call(env, name, *arguments):
    return env.get_wrapper_attr(name)(*arguments)


def assert_plays_as_directly(env, python, name, action, steps=directly.STEPS, variables=()):
    """Returns how many episodes ended."""
    command = [f"{python}/bin/python", FAR / "directly.py", name]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **dict(variables)}, timeout=200)
    assert done.returncode == 0, done.stderr

    def step(action):
        observation, reward, terminated, truncated, info = env.step(action)
        return observation, reward, terminated or truncated, info

    trace = directly.play(lambda seed: env.reset(seed=seed)[0], step, action, steps)
    assert trace == json.loads(done.stdout.splitlines()[-1])
    return len(trace) - steps - 1


def assert_runs_in_each_front_end(make, action, policy="MlpPolicy"):
    """`make` gives an env whose results follow from a seed, and `action` is one that it takes."""
    from stable_baselines3 import PPO

    from envherd.sb3 import VecEnv

    with make() as env:
        first = env.reset(seed=0)[0]
        results = [env.step(action) for _ in range(4)]

    def act(observations, *_):
        return np.stack([action] * len(observations))

    with envherd.VectorEnv([make] * 2) as envs:
        assert_same(envs.reset(seed=0)[0][0], first)
        assert_same([envs.step(np.stack([action] * 2))[0][0] for _ in results], [result[0] for result in results])
    with envherd.Collector([make], lambda _: act, 0, steps=4, seed=[0]) as collector:
        assert_same(collector.collect().last_observations[0], results[-1][0])
    report = envherd.evaluate_policy(act, make, episodes=2, num_envs=1, max_steps=4, success=None, progress=False)
    assert [length for task in report.tasks.values() for length in task.lengths] == [4, 4]
    with VecEnv([make]) as envs:
        assert PPO(policy, envs, n_steps=8, batch_size=8, n_epochs=1, seed=0).learn(16).num_timesteps == 16
