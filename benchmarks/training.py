"""SB3's PPO at its default settings on 8 envs, and MaskablePPO's collection on 12. Torch uses every core."""

import functools
import time
from collections.abc import Iterator

import harness
import workloads
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from envherd.sb3 import VecEnv

CLASSES = {
    "envherd": VecEnv,
    "DummyVecEnv": DummyVecEnv,
    "SubprocVecEnv (fork)": functools.partial(SubprocVecEnv, start_method="fork"),
}
PHASES = "from start to finish", "collecting", "learning"


class Stopwatch(BaseCallback):
    collecting = 0.0

    def _on_rollout_start(self):
        self.collecting -= time.perf_counter()

    def _on_rollout_end(self):
        self.collecting += time.perf_counter()

    def _on_step(self):
        return True


def train(algorithm, make, count, vec_env_cls, steps, **settings):
    """The seconds of each of PHASES."""
    began, watch = time.perf_counter(), Stopwatch()
    envs = make_vec_env(make, count, seed=0, vec_env_cls=vec_env_cls)
    model, learning = algorithm("MlpPolicy", envs, seed=0, **settings), time.perf_counter()
    model.learn(steps, watch)
    learning = time.perf_counter() - learning - watch.collecting
    envs.close()
    return time.perf_counter() - began, watch.collecting, learning


def tables(title, phases, rounds, *arguments, steps, **settings):
    contenders = {name: functools.partial(train, *arguments, cls, steps, **settings) for name, cls in CLASSES.items()}
    samples = harness.in_turns(contenders, rounds)
    for phase in phases:
        seconds = {name: [each[PHASES.index(phase)] for each in runs] for name, runs in samples.items()}
        yield harness.Table(f"{title}, {steps:,} steps, {phase}", "seconds", seconds, "DummyVecEnv")


def run(quick: bool = False) -> Iterator[harness.Table]:
    steps, rounds, settings = (64, 1, {"n_steps": 8}) if quick else (16_384, 3, {})
    train(PPO, workloads.cartpole, 8, DummyVecEnv, 64, n_steps=8)  # torch's own first use
    yield from tables("PPO on HalfCheetah x8", PHASES, rounds, PPO, workloads.half_cheetah, 8, steps=steps, **settings)
    masked = {"steps": 6144, "n_steps": 512, "n_epochs": 1, "batch_size": 2048}
    yield from tables(
        "MaskablePPO on 12 envs of 50 us", ["collecting"], 2 * rounds - 1, MaskablePPO, workloads.Masked, 12, **masked
    )


if __name__ == "__main__":
    for table in run():
        print(table, flush=True)
