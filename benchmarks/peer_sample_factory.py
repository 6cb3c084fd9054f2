"""Sample Factory's sampler: `python peer_sample_factory.py WORKLOAD ENVS STEPS [ITS FLAGS]`. See frameworks.py.

It needs Gymnasium 0.29, whose HalfCheetah is version 4, and whose frame stack has another name.
"""

import os
import sys
import tempfile

import frameworks
import gymnasium as gym
import harness
import numpy as np
from sample_factory.algo.sampling.simplified_sampling_api import SyncSamplingAPI
from sample_factory.algo.utils.env_info import obtain_env_info_in_a_separate_process
from sample_factory.algo.utils.rl_utils import samples_per_trajectory
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env


def make(name, *_, **__):
    if name != "pong":
        return gym.make({"cartpole": "CartPole-v1", "half_cheetah": "HalfCheetah-v4"}[name])
    from ale_py.env import AtariEnv

    frames = gym.wrappers.AtariPreprocessing(AtariEnv("pong", frameskip=1, repeat_action_probability=0))
    return gym.wrappers.TransformObservation(gym.wrappers.FrameStack(frames, 4), np.asarray)


if __name__ == "__main__":
    name, count, cores = sys.argv[1], int(sys.argv[2]), len(os.sched_getaffinity(0))
    register_env(name, make)
    with tempfile.TemporaryDirectory() as folder:
        # Its own length of a rollout, 32, lets a turn see many arrive.
        flags = (
            f"""--env {name} --train_dir {folder} --device cpu --use_rnn False --normalize_input False
            --encoder_mlp_layers 64 64 --nonlinearity {"relu" if name == "pong" else "tanh"}
            --encoder_conv_architecture convnet_atari --obs_scale {255 if name == "pong" else 1}
            --num_workers {cores} --num_envs_per_worker {count // cores} --batched_sampling True --worker_num_splits 1
            --decorrelate_experience_max_seconds 0 --decorrelate_envs_on_one_worker False""".split()
            + sys.argv[4:]
        )
        config = parse_full_cfg(parse_sf_args(flags)[0], flags)
        sampler = SyncSamplingAPI(config, obtain_env_info_in_a_separate_process(config))
        sampler.start()

        def collect():
            return samples_per_trajectory(sampler.get_trajectories_sync())

        def rate(seconds):
            """It never rests, so the clock starts when a rollout arrives that was not waiting."""
            while not sampler.traj_queue.empty():
                collect()
            collect()
            return harness.rate_of(collect, max(seconds, 2))

        collect()
        frameworks.serve(rate)
        sampler.stop()
