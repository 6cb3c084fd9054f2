"""RLlib's env runners, one on each core: `python peer_rllib.py WORKLOAD ENVS STEPS`. See frameworks.py."""

import os
import sys

import frameworks
import gymnasium as gym
import harness
import numpy as np
import ray
import workloads
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

NAME, COUNT, STEPS, CORES = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), len(os.sched_getaffinity(0))
MLP = DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="tanh")
CNN = DefaultModelConfig(
    conv_filters=[[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]], head_fcnet_hiddens=[512]
)


def make(_):
    env = getattr(workloads, NAME)()
    if NAME != "pong":
        return env
    pictures = gym.spaces.Box(0, 1, (84, 84, 4), np.float32)  # its CNN takes floats, with the channels last
    return gym.wrappers.TransformObservation(env, lambda each: each.transpose(1, 2, 0) / np.float32(255), pictures)


os.environ["PYTHONPATH"] = os.path.dirname(os.path.abspath(__file__))
ray.init("local", include_dashboard=False, logging_level="ERROR", log_to_driver=False)
tune.register_env(NAME, make)
runners = (
    PPOConfig()
    .environment(NAME)
    .env_runners(num_env_runners=CORES, num_envs_per_env_runner=COUNT // CORES, rollout_fragment_length=STEPS)
    .training(train_batch_size_per_learner=COUNT * STEPS)
    .rl_module(model_config=CNN if NAME == "pong" else MLP)
    .build_algo()
    .env_runner_group
)


def collect():
    parts = runners.foreach_env_runner(lambda runner: runner.sample(), local_env_runner=False)
    return sum(len(episode) for part in parts for episode in part)


collect()
frameworks.serve(lambda seconds: harness.rate_of(collect, seconds))
