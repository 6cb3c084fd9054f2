"""Other libraries' vector envs, each at every setting that could be its best."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
import tempfile

import gymnasium as gym
import numpy as np

from envherd._runtime.system import machine


class Stepped:
    """Gives `Meter` the little that it needs of a peer with an interface of its own."""

    def __init__(self, count, make, reset, step, close):
        with make() as env:
            self.single_observation_space, action_space = env.observation_space, env.action_space
        self.num_envs, self.single_action_space = count, action_space
        self.action_space = gym.vector.utils.batch_space(action_space, count)
        self.reset, self.step, self.close = (lambda seed: reset()), step, close


def subproc(make, count):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    return SubprocVecEnv([make] * count, start_method="fork")


def torchrl(make, count, workers):
    import torch
    from torchrl.envs import GymWrapper, ParallelEnv, SerialEnv

    def one():
        return GymWrapper(make(), categorical_action_encoding=True)

    each = one if workers == count else functools.partial(SerialEnv, count // workers, one)
    envs = ParallelEnv(workers, each, mp_start_method="fork")
    state = envs.reset()

    def observe():
        return (state["observation" if "observation" in state.keys() else "pixels"].flatten(0, state.ndim - 1),)  # noqa: SIM118

    def step(actions):
        nonlocal state
        state["action"] = torch.from_numpy(actions).reshape(envs.action_spec.shape)
        state = envs.step_and_maybe_reset(state)[1]
        return observe()

    return Stepped(count, make, observe, step, envs.close)


def envpool(make, count, task, threads):
    import envpool

    envs = envpool.make(task, env_type="gymnasium", num_envs=count, num_threads=threads)
    return Stepped(count, make, envs.reset, envs.step, envs.close)


def pufferlib(make, count, workers):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        undo.callback(os.chdir, os.getcwd())
        os.chdir(folder)  # its import leaves a link in the working folder
        import pufferlib.emulation
        import pufferlib.vector

    def one(buf=None, seed=None):
        return pufferlib.emulation.GymnasiumPufferEnv(env_creator=make, buf=buf)

    multiprocessing.set_start_method("fork", force=True)  # TorchRL sets another
    envs = pufferlib.vector.make(one, backend=pufferlib.vector.Multiprocessing, num_envs=count, num_workers=workers)
    return Stepped(count, make, envs.reset, lambda actions: envs.step(np.asarray(actions)), envs.close)


def settings(make, count, envpool_task):
    """For each peer that is installed, the ways to build it."""
    cores = machine.usable_cores()
    packed = max(workers for workers in range(1, cores + 1) if count % workers == 0)
    ways = functools.partial(functools.partial, make=make, count=count)
    peers = {
        ("SyncVectorEnv", "gymnasium"): [lambda: gym.vector.SyncVectorEnv([make] * count)],
        ("AsyncVectorEnv", "gymnasium"): [lambda: gym.vector.AsyncVectorEnv([make] * count, context="fork")],
        ("SB3 SubprocVecEnv", "stable_baselines3"): [ways(subproc)],
        ("TorchRL ParallelEnv", "torchrl"): [ways(torchrl, workers=workers) for workers in {packed, min(count, 16)}],
        ("PufferLib", "pufferlib"): [ways(pufferlib, workers=workers) for workers in {1, packed}],
    }
    if envpool_task:
        builders = [ways(envpool, task=envpool_task, threads=threads) for threads in {1, cores}]
        peers["EnvPool (its own C++ envs)", "envpool"] = builders
    return {name: builders for (name, package), builders in peers.items() if importlib.util.find_spec(package)}
