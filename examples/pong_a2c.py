"""Trains Stable-Baselines3's A2C on Atari Pong, with 8 envs in envherd's workers.

    pip install ".[examples]"
    python examples/pong_a2c.py --steps 25000

There is no `if __name__ == "__main__":` here, and none is needed: workers never run this file.
25,000 steps show that the pipeline works. Winning at Pong takes millions.
"""

import argparse
import statistics
import time

import ale_py
import gymnasium
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from envherd.sb3 import VecEnv

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=25_000, help="env steps to train for (default: %(default)s)")
parser.add_argument("--seed", type=int, default=0, help="env i gets this seed plus i (default: %(default)s)")
args = parser.parse_args()
if args.steps < 1 or args.seed < 0:
    parser.error("--steps must be at least 1, and --seed at least 0")

gymnasium.register_envs(ale_py)

# The one change from the usual script: VecEnv where SubprocVecEnv stood.
with make_atari_env("PongNoFrameskip-v4", n_envs=8, seed=args.seed, vec_env_cls=VecEnv) as envs:
    model = A2C(
        "CnnPolicy",
        VecFrameStack(envs, n_stack=4),
        n_steps=5,
        learning_rate=7e-4,
        ent_coef=0.01,
        vf_coef=0.5,
        seed=args.seed,
        verbose=1,
    )
    began = time.perf_counter()
    model.learn(args.steps)
    seconds = time.perf_counter() - began
    print(envs.stats())

print(f"Trained for {model.num_timesteps:,} steps in {seconds:.0f} s.")
if scores := [game["r"] for game in model.ep_info_buffer]:
    print(f"The last {len(scores)} games had a mean score of {statistics.mean(scores):.1f}.")
