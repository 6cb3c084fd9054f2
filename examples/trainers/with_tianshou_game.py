"""Tianshou's DQN learns tic-tac-toe against random moves, on envherd's workers."""

import numpy as np
import torch
from pettingzoo.classic import tictactoe_v3
from tianshou.algorithm import DQN, MultiAgentOffPolicyAlgorithm
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.algorithm.random import MARLRandomDiscreteMaskedOffPolicyAlgorithm
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import PettingZooEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

from envherd.tianshou import VectorEnv


def make_game():
    return PettingZooEnv(tictactoe_v3.env())


np.random.seed(0)
torch.manual_seed(0)
game = make_game()
policy = DiscreteQLearningPolicy(
    model=Net(state_shape=(3, 3, 2), action_shape=9, hidden_sizes=[64, 64]),
    action_space=game.action_space,
    eps_inference=0.2,  # Tianshou does not tell each player's policy when it is training
)
dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=2e-3), gamma=0.9, n_step_return_horizon=4, target_update_freq=50)
opponent = MARLRandomDiscreteMaskedOffPolicyAlgorithm(game.action_space)
players = MultiAgentOffPolicyAlgorithm(algorithms=[dqn, opponent], env=game)

with VectorEnv([make_game] * 8, num_workers=2) as envs:  # in place of SubprocVectorEnv
    envs.seed(0)
    players.run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(players, envs, VectorReplayBuffer(20_000, 8), exploration_noise=True),
            max_epochs=1,
            epoch_num_steps=6400,
            collection_step_num_env_steps=64,
            update_step_num_gradient_steps_per_sample=0.0625,
            batch_size=128,
            multi_agent_return_reduction=lambda returns: returns[:, 0],
            show_progress=False,
        )
    )
    games = Collector(players, envs).collect(n_episode=200, reset_before_collect=True)
print("mean return:", games.returns[:, 0].mean())  # a column for each player
