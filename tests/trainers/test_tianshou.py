"""`envherd.tianshou.VectorEnv`, beside Tianshou's own vector env and under its collectors."""

import functools
import pickle
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from support import assert_same, kill
from walk_env import cliff_walk, walks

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


class Words(gym.Space):
    """Gymnasium knows nothing of it, and no two are equal."""


def worded(size):
    space = gym.spaces.Dict({"words": Words(), "state": gym.spaces.Box(-9, 9, (size,))})
    return gym.wrappers.TransformObservation(cartpole(), lambda state: {"words": "pole", "state": state[:size]}, space)


def test_a_custom_space_is_taken_and_the_arrays_beside_it_must_agree():
    with VectorEnv([functools.partial(worded, 4)] * 2, num_workers=0) as envs:
        assert [each["words"] for each in envs.reset()[0]] == ["pole", "pole"]
    with pytest.raises(RuntimeError, match="common shape and dtype"):
        VectorEnv([functools.partial(worded, size) for size in (4, 3)], num_workers=0)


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


@pytest.mark.parametrize(("options", "truncated", "reward"), [({"recover": "truncate"}, True, 0), ({}, False, 4)])
def test_a_killed_worker_is_replaced_and_keeps_its_settings(options, truncated, reward):
    with VectorEnv(walks(None, None), num_workers=2, max_restarts=1, **options) as envs:
        envs.set_env_attr("stride", 2)
        pid = envs.reset()[1][0]["pid"]
        envs.step([1, 1])
        kill(pid)
        _, rewards, _, truncations, _ = envs.step([1, 1])
        assert (rewards.tolist(), truncations.tolist()) == ([reward, 4], [truncated, False])
        assert envs.reset(0)[1][0]["pid"] != pid
        assert envs.step([1], 0)[1].tolist() == [2]


def test_configure_reaches_the_envs_named_and_lasts_through_a_restart():
    with VectorEnv(walks(None, None, None), num_workers=1, max_restarts=1) as envs:
        assert envs.configure("set_stride", 2) == [2, 2, 2]
        assert envs.configure("set_stride", stride=3, id=1) == [3]
        assert envs.configure_each("set_stride", [4], env_ids=[2]) == [4]
        with pytest.raises(AttributeError, match="absent"):
            envs.configure("absent")
        pid = envs.reset()[1][0]["pid"]
        kill(pid)
        assert envs.reset()[1][0]["pid"] != pid
        assert envs.step([1, 1, 1])[1].tolist() == [2, 3, 4]


def play(envs, turns):
    """Pushes left, and resets each env whose episode has ended, as Tianshou's collectors do."""
    results = []
    for _ in range(turns):
        results.append(envs.step([0] * len(envs)))
        if len(ended := np.flatnonzero(results[-1][2])):
            results.append(envs.reset(ended))
    return results


def test_a_loaded_state_goes_on_as_the_saved_envs_did():
    with VectorEnv([cartpole] * 3, num_workers=2, recover="replay") as envs:
        envs.seed(0)
        envs.set_env_attr("gravity", 30.0, id=1)
        envs.reset()
        before = play(envs, 13)[-1][0]
        state = pickle.dumps(envs.state_dict())
        expected = play(envs, 30)
    with VectorEnv([cartpole] * 3, num_workers=1, recover="replay") as envs:
        observations, infos = envs.load_state_dict(pickle.loads(state))
        assert [info["restored"] for info in infos] == [True] * 3
        assert_same(observations, before)
        assert envs.get_env_attr("gravity") == [9.8, 30.0, 9.8]
        assert_same(play(envs, 30), expected)


def test_a_state_from_another_class_is_refused():
    with envherd.VectorEnv([cartpole] * 2, num_workers=0, recover="replay", autoreset_mode="Disabled") as others:
        others.reset(seed=0)
        state = others.state_dict()
    with (
        VectorEnv([cartpole] * 2, num_workers=0, recover="replay") as envs,
        pytest.raises(ValueError, match="gymnasium"),
    ):
        envs.load_state_dict(state)


def test_a_state_is_not_saved_while_an_env_steps(tmp_path):
    with VectorEnv(walks(str(tmp_path / "gate"), None), wait_num=1, num_workers=2, recover="replay") as envs:
        envs.reset()
        envs.step([1, 1])
        with pytest.raises(AlreadyPendingCallError, match=r"save envs \[0\]"):
            envs.state_dict()
        (tmp_path / "gate").touch()
        envs.step(None)
        assert envs.load_state_dict(envs.state_dict())[0][0]["at"].tolist() == [1]


def test_a_record_comes_back_with_its_attributes_set_on_the_unwrapped_env(tmp_path):
    with VectorEnv([cliff_walk], record=tmp_path) as envs:
        envs.set_env_attr("stride", 2)
        envs.reset()
        envs.step([1])
        envs.set_env_attr("stride", 5)
        with pytest.raises(RuntimeError, match="fell at 7"):
            envs.step([1])
    (path,) = tmp_path.iterdir()
    done = subprocess.run([sys.executable, "-m", "envherd", "replay", path], capture_output=True, text=True, timeout=90)
    assert done.returncode == 1, done
    assert "fell at 7" in done.stdout.partition("It came back")[2], done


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


def test_seed_reaches_the_action_space_of_an_env_that_has_its_own_seed_method():
    def make():
        env = gym.make("Pendulum-v1")
        env.seed = lambda seed: [seed]
        return env

    theirs = DummyVectorEnv([make] * 2)
    with VectorEnv([make] * 2) as ours:
        assert ours.seed(5) == theirs.seed(5)
        assert_equal(*([space.sample() for space in envs.action_space] for envs in (ours, theirs)))
