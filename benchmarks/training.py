"""SB3's PPO at its default settings on 8 envs, from building the envs to closing them. Torch uses every core."""

import functools
import time
from collections.abc import Iterator

import harness
import workloads
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from envherd.sb3 import VecEnv

CLASSES = {
    "envherd": VecEnv,
    "DummyVecEnv": DummyVecEnv,
    "SubprocVecEnv (fork)": functools.partial(SubprocVecEnv, start_method="fork"),
}


def train(make, vec_env_cls, steps, **settings):
    began = time.perf_counter()
    envs = make_vec_env(make, 8, seed=0, vec_env_cls=vec_env_cls)
    PPO("MlpPolicy", envs, seed=0, **settings).learn(steps)
    envs.close()
    return time.perf_counter() - began


def run(quick: bool = False) -> Iterator[harness.Table]:
    steps, rounds, settings = (64, 1, {"n_steps": 8}) if quick else (32_768, 5, {})
    train(workloads.cartpole, DummyVecEnv, 64, n_steps=8)  # torch's own first use
    for title, make in (("CartPole", workloads.cartpole), ("HalfCheetah", workloads.half_cheetah)):
        contenders = {name: functools.partial(train, make, cls, steps, **settings) for name, cls in CLASSES.items()}
        samples = harness.in_turns(contenders, rounds)
        yield harness.Table(f"PPO, {steps:,} steps of {title} x8", "seconds", samples, "DummyVecEnv")


if __name__ == "__main__":
    for table in run():
        print(table)
