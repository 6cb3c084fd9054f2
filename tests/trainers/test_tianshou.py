"""`envherd.tianshou.VectorEnv`, beside Tianshou's own vector env and under its collectors."""

import functools
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from support import kill
from walk_env import walks

import envherd

pytest.importorskip("tianshou")

from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, VectorEnvNormObs

from envherd.tianshou import VectorEnv

pytestmark = pytest.mark.timeout(300)  # the first replay buffer has Numba compile its code
cartpole = functools.partial(gym.make, "CartPole-v1")


class Left(Policy):
    def forward(self, batch, state=None):
        zeros = np.zeros(len(batch.obs), int)
        return Batch(act=zeros, state=zeros.copy(), policy=Batch(value=zeros))  # AsyncCollector needs all three


def ids(result):
    return [info["env_id"] for info in result[-1]]


def assert_equal(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_any_ids_in_any_order_give_what_tianshou_gives(num_workers):
    theirs, random, episodes = DummyVectorEnv([cartpole] * 4), np.random.default_rng(0), 0
    with VectorEnv([cartpole] * 4, num_workers=num_workers) as ours:
        assert (len(ours), ours.is_async, ours.action_space) == (4, False, theirs.action_space)
        ours.seed(3)
        for env in range(4):
            theirs.reset(env, seed=3 + env)
        assert_equal(ours.reset([3, 1, 0, 2]), theirs.reset([3, 1, 0, 2]))
        for turn in range(200):
            chosen = random.permutation(4)[: random.integers(1, 5)] if turn % 2 else np.arange(4)
            actions = random.integers(2, size=len(chosen))
            result = ours.step(actions, chosen)
            assert_equal(result, theirs.step(actions, chosen))
            if len(ended := chosen[result[2] | result[3]]):
                episodes += len(ended)
                assert_equal(ours.reset(ended), theirs.reset(ended))
    assert episodes > 10


def test_dict_observations_attributes_and_frames():
    with VectorEnv(walks(None, None), num_workers=1) as envs:
        observations, infos = envs.reset(options={"at": 2})
        assert [each["at"].tolist() for each in observations] == [[2], [2]]
        assert not infos[0]["heavy"]
        envs.set_env_attr("stride", 3, id=1)
        assert (envs.get_env_attr("stride"), envs.get_env_attr("absent", 0)) == ([1, 3], [None])
        assert envs.step([1, 1])[1].tolist() == [3, 5]
        assert envs.render() == ["at 3", "at 5"]
        assert not envs.reset(0)[1][0]["heavy"]


@pytest.mark.parametrize("waiting", [{"wait_num": 1}, {"timeout": 0.05}], ids=str)
def test_a_slow_env_is_returned_later(waiting, tmp_path):
    with VectorEnv(walks(str(tmp_path / "gate"), None), num_workers=2, **waiting) as envs:
        envs.reset()
        assert ids(envs.step([5, 1])) == [1]
        assert (envs.is_async, envs.waiting_id, envs.ready_id) == (True, [0], [1])
        for refused in (lambda: envs.step([1], 0), lambda: envs.reset(0), envs.render, envs.seed):
            with pytest.raises(AlreadyPendingCallError, match=r"envs \[0\]"):
                refused()
        envs.reset(1)
        assert envs.step([2], [1])[1].tolist() == [2]
        (tmp_path / "gate").touch()
        result = envs.step(None)
        assert (ids(result), result[1].tolist(), envs.waiting_id) == ([0], [5], [])
        with pytest.raises(NoAsyncCallError):
            envs.step(None)


def test_timeout_waits_for_one_env_and_worker_timeout_ends_a_hang(tmp_path):
    with VectorEnv(walks(str(tmp_path / "never")), timeout=0.01, worker_timeout=2) as envs:
        envs.reset()
        with pytest.raises(envherd.WorkerTimeout):
            envs.step([1])


@pytest.mark.parametrize(("recover", "truncated", "reward"), [("truncate", True, 0), ("replay", False, 4)])
def test_a_killed_worker_is_replaced_and_keeps_its_settings(recover, truncated, reward):
    with VectorEnv(walks(None, None), num_workers=2, max_restarts=1, recover=recover) as envs:
        envs.set_env_attr("stride", 2)
        pid = envs.reset()[1][0]["pid"]
        envs.step([1, 1])
        kill(pid)
        _, rewards, _, truncations, _ = envs.step([1, 1])
        assert (rewards.tolist(), truncations.tolist()) == ([reward, 4], [truncated, False])
        assert envs.reset(0)[1][0]["pid"] != pid
        assert envs.step([1], 0)[1].tolist() == [2]


def test_a_worker_that_is_too_large_is_replaced_between_episodes():
    with VectorEnv(walks(None, None), num_workers=1, max_worker_memory=1 << 20) as envs:
        pid, turns, deadline = envs.reset()[1][0]["pid"], 0, time.monotonic() + 30
        while envs.reset(0)[1][0]["pid"] == pid:
            assert time.monotonic() < deadline
            assert envs.step([8, int(not turns)])[2].tolist() == [True, False]
            turns += 1
        assert envs.step([2, 2])[1].tolist() == [2, 3]


def test_mistakes_are_refused_and_leave_the_envs_usable():
    with pytest.raises(ValueError, match="wait_num"):
        VectorEnv([cartpole], wait_num=2, num_workers=0)
    with pytest.raises(ValueError, match="timeout"):
        VectorEnv([cartpole], timeout=-1)
    with pytest.raises(TypeError, match="Tuple"):
        VectorEnv([lambda: gym.make("Blackjack-v1")], num_workers=0)
    with VectorEnv([cartpole] * 2, num_workers=1) as envs:
        envs.reset()
        for arguments, message in [((None,), "None only"), (([0],), "each of 2"), (([0, 0], [1, 1]), "distinct")]:
            with pytest.raises(ValueError, match=message):
                envs.step(*arguments)
        assert ids(envs.step([0, 0])) == [0, 1]
    envs.close()
    assert envs.is_closed
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


@pytest.mark.filterwarnings("ignore:Using async setting")
@pytest.mark.parametrize(("kind", "wait_num"), [(Collector, None), (AsyncCollector, 2)])
def test_collectors_gather_whole_episodes(kind, wait_num):
    with VectorEnv([cartpole] * 4, wait_num, num_workers=2) as envs:
        envs.seed(0)
        collector = kind(Left(envs.action_space[0]), envs, VectorReplayBuffer(4000, 4))
        for _ in range(2):
            collector.reset()
            stats = collector.collect(n_episode=9)
            assert stats.n_collected_episodes >= 9
            assert stats.returns.tolist() == stats.lens.tolist()
            assert 8 <= stats.lens.min() <= stats.lens.max() <= 11


def test_tianshous_wrapper_normalises_the_observations():
    with VectorEnv([cartpole] * 3, num_workers=0) as envs:
        observations, _ = VectorEnvNormObs(envs).reset()
        np.testing.assert_allclose(observations.mean(axis=0), 0, atol=1e-3)
