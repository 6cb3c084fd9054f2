"""Tianshou's `PettingZooEnv` in `envherd.tianshou.VectorEnv`, beside Tianshou's own vector env."""

import functools
import os
import pickle
import threading

import numpy as np
import pytest
from support import assert_same, kill

pytest.importorskip("tianshou")

import torch
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import BaseWrapper
from tianshou.algorithm import DQN, MultiAgentOffPolicyAlgorithm
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, PettingZooEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net
from tqdm import tqdm

from envherd.tianshou import VectorEnv

pytestmark = pytest.mark.timeout(300)  # the first replay buffer has Numba compile its code
tqdm.set_lock(threading.RLock())  # its own lock would start a resource tracker, which outlives the test


class Stakes(BaseWrapper):
    stake = 1

    def set_stake(self, stake):
        self.stake = stake
        return stake

    def pid(self, _):
        return os.getpid()

    def step(self, action):
        super().step(action)
        for agent in self.rewards:
            self.rewards[agent] *= self.stake


def make_game():
    return PettingZooEnv(Stakes(tictactoe_v3.env()))


def kill_worker(envs, env):
    kill(envs.call_each("pid", [None], env_ids=[env])[0])


def train(envs, before_collecting=lambda epoch, steps: None):
    """Two DQNs play each other. Returns their weights, and all that they were given."""
    np.random.seed(0)
    torch.manual_seed(0)
    game = make_game()
    learners = []
    for seat in range(2):
        model = Net(state_shape=(3, 3, 2), action_shape=9, hidden_sizes=[16])
        game.action_space.seed(seat)
        policy = DiscreteQLearningPolicy(model=model, action_space=game.action_space, eps_inference=0.5)
        learners.append(DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-2), n_step_return_horizon=2))
    players = MultiAgentOffPolicyAlgorithm(algorithms=learners, env=game)
    buffer = VectorReplayBuffer(400, len(envs))
    envs.seed(0)
    players.run_training(
        OffPolicyTrainerParams(
            training_collector=Collector(players, envs, buffer, exploration_noise=True),
            max_epochs=1,
            epoch_num_steps=400,
            collection_step_num_env_steps=20,
            update_step_num_gradient_steps_per_sample=0.05,
            batch_size=16,
            multi_agent_return_reduction=lambda returns: returns[:, 0],
            training_fn=before_collecting,
            show_progress=False,
        )
    )
    return {
        "weights": [weights.detach().numpy() for weights in players.parameters()],
        "given": [buffer.rew, buffer.act, buffer.terminated, buffer.truncated],
        "seen": [[each.agent_id, each.obs, each.mask] for each in (buffer.obs, buffer.obs_next)],
    }


@functools.cache
def with_tianshous_class():
    result = train(DummyVectorEnv([make_game] * 4))
    assert result["weights"]
    assert (result["given"][0] == 1).sum(axis=0).min() > 3  # each player has won some games
    return result


@pytest.mark.parametrize("num_workers", [0, 1, 3])
def test_training_equals_that_on_dummy_vector_env(num_workers):
    with VectorEnv([make_game] * 4, num_workers=num_workers) as envs:
        assert_same(train(envs), with_tianshous_class())


def test_training_is_the_same_through_replays(caplog):
    restarts = []
    with VectorEnv(
        [make_game] * 4, num_workers=2, max_restarts=2, recover="replay", on_restart=restarts.append
    ) as envs:

        def before_collecting(epoch, steps):
            if steps in (20, 140, 260):
                kill_worker(envs, 0 if steps == 140 else 3)

        assert_same(train(envs, before_collecting), with_tianshous_class())
    assert [restart.recovered for restart in restarts] == [(2, 3), (0, 1), (2, 3)]
    assert "differs" not in caplog.text


def test_training_goes_on_through_a_restart_which_cuts_only_its_workers_games():
    with VectorEnv([make_game] * 4, num_workers=2, max_restarts=1, recover="truncate") as envs:
        result = train(envs, lambda epoch, steps: kill_worker(envs, 0) if steps == 20 else None)
    rewards, _, _, truncated = result["given"]
    cut = np.flatnonzero(truncated)
    assert cut.tolist() == [5, 105]  # the sixth step of envs 0 and 1, each of which has 100 rows
    assert rewards[cut].tolist() == [[0, 0], [0, 0]]


def play(envs, moves):
    return [envs.step([move] * len(envs)) for move in moves]


@pytest.mark.parametrize("recover", ["truncate", "replay"])
def test_configure_and_set_env_attr_last_through_a_restart(recover):
    with VectorEnv([make_game] * 2, num_workers=2, max_restarts=1, recover=recover) as envs:
        envs.reset()
        assert envs.configure("set_stake", 5, id=1) == [5]
        envs.set_env_attr("note", "kept", id=1)
        kill_worker(envs, 1)
        envs.reset()
        assert play(envs, [0, 3, 1, 4, 2])[-1][1].tolist() == [[1, -1], [5, -5]]
        assert envs.get_env_attr("note") == [None, "kept"]


@pytest.mark.parametrize("moves_made", [0, 3])
def test_a_second_game_is_resumed(moves_made):
    moves = [0, 3, 1, 4, 2]
    with VectorEnv([make_game] * 2, num_workers=2, recover="replay") as envs:
        envs.configure("set_stake", 3, id=0)
        envs.reset()
        play(envs, moves)  # its last rewards stay in `PettingZooEnv` until the next game's first move
        before = [envs.reset(), *play(envs, moves[:moves_made])][-1][0]
        state = pickle.dumps(envs.state_dict())
        expected = play(envs, moves[moves_made:])
    with VectorEnv([make_game] * 2, num_workers=0, recover="replay") as envs:
        observations, infos = envs.load_state_dict(pickle.loads(state))
        assert [info["restored"] for info in infos] == [True, True]
        assert_same(observations, before)
        assert_same(play(envs, moves[moves_made:]), expected)
    assert expected[-1][1].tolist() == [[3, -3], [1, -1]]
