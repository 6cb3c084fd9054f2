"""Tianshou's DQN on envherd's workers."""

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from envherd.tianshou import VectorEnv

np.random.seed(0)
torch.manual_seed(0)
env_fns = [lambda: gym.make("CartPole-v1")] * 8

with VectorEnv(env_fns) as training_envs, VectorEnv(env_fns) as test_envs:  # in place of SubprocVectorEnv
    training_envs.seed(0)
    test_envs.seed(100)
    policy = DiscreteQLearningPolicy(
        model=Net(state_shape=4, action_shape=2, hidden_sizes=[64, 64]),
        action_space=training_envs.action_space[0],
        eps_training=0.2,
    )
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=2e-3), n_step_return_horizon=5, target_update_freq=50)
    result = dqn.run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(dqn, training_envs, VectorReplayBuffer(20_000, 8), exploration_noise=True),
            test_collector=Collector(dqn, test_envs),
            max_epochs=10,
            epoch_num_steps=1600,
            collection_step_num_env_steps=16,
            update_step_num_gradient_steps_per_sample=0.125,
            batch_size=64,
            test_step_num_episodes=8,
            stop_fn=lambda mean_return: mean_return >= 100,
            show_progress=False,
        )
    )
print("mean return:", result.best_reward)
