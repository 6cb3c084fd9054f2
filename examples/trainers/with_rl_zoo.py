"""RL Zoo's training script on envherd's workers. It takes the arguments of `python -m rl_zoo3.train`."""

from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.train import train

from envherd.sb3 import VecEnv

ExperimentManager.default_vec_env_cls = VecEnv
train()
