"""Trains today's Stable-Baselines3 on procgen, which stays in a Python of its own time.

    micromamba create -p ~/envs/old -c conda-forge python=3.8 pip
    ~/envs/old/bin/pip install procgen==0.10.7 gym==0.23.1 numpy==1.23.5
    pip install ".[sb3]"
    python examples/procgen_ppo.py --python ~/envs/old

The default of 20,480 steps on one level shows that the pipeline works, and is too few to reach CoinRun's coin.
The benchmark is 200 levels and 25 million steps.
"""

import argparse
import functools
import statistics

from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor

import envherd
from envherd.sb3 import VecEnv

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--python", required=True, help="the interpreter, venv or conda environment that has procgen")
parser.add_argument("--game", default="coinrun", help="(default: %(default)s)")
parser.add_argument("--levels", type=int, default=1, help="how many levels; 0 for no limit (default: %(default)s)")
parser.add_argument("--envs", type=int, default=8, help="(default: %(default)s)")
parser.add_argument("--steps", type=int, default=20_480, help="env steps to train for (default: %(default)s)")
parser.add_argument("--seed", type=int, default=0, help="env i gets this seed plus i (default: %(default)s)")
args = parser.parse_args()
if min(args.steps, args.envs) < 1 or min(args.seed, args.levels) < 0:
    parser.error("--steps and --envs must be at least 1, and --seed and --levels at least 0")


def make_env(index):
    # procgen takes its seed only when it is made.
    kwargs = {"num_levels": args.levels, "distribution_mode": "easy", "rand_seed": args.seed + index}
    return Monitor(envherd.ExternalEnv(f"procgen:procgen-{args.game}-v0", python=args.python, kwargs=kwargs))


with VecEnv([functools.partial(make_env, index) for index in range(args.envs)]) as envs:
    model = PPO(
        "CnnPolicy", envs, n_steps=128, batch_size=256, n_epochs=3, learning_rate=5e-4, ent_coef=0.01, verbose=1
    )
    model.learn(args.steps)
    games = list(model.ep_info_buffer)

print(f"Trained for {model.num_timesteps:,} steps.")
if games:
    score = statistics.mean(game["r"] for game in games)
    length = statistics.mean(game["l"] for game in games)
    print(f"The last {len(games)} episodes had a mean score of {score:.1f}, in {length:.0f} steps.")
