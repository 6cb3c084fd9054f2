"""A Collector's policy through restarts, loads and Ctrl-C."""

import contextlib
import functools
import os
import pickle
import random
import signal

import gymnasium as gym
import numpy as np
import pytest
from lasting_envs import NORMALIZED, Curriculum, stacked
from marks import posix_only, with_numpy_1_26
from support import ROOT, assert_same, kill

import envherd

pytestmark = pytest.mark.by_value

cartpole = functools.partial(gym.make, "CartPole-v1")


class Recurrent:
    """Its actions depend on its memory, and on noise that it draws for each version of the weights."""

    def __init__(self):
        self.memory = None

    def load(self, weights):
        self.noise = weights + np.random.normal()
        return self

    def __call__(self, observations):
        before = 0.0 if self.memory is None else self.memory
        self.memory = 0.9 * before + observations[:, 0] + self.noise + np.random.normal(size=len(observations))
        return (np.sin(self.memory) > 0).astype(int), {"memory": self.memory.copy()}

    def reset(self, done):
        self.memory[done] = 0


def anew(weights):
    """A new policy for each version."""
    return Recurrent().load(weights)


def opened(policy_fn=None, make=cartpole, weights=0.0, **options):
    options = {"steps": 7, "groups": 2, "num_workers": 0, "recover": "replay", "keep": ["memory"], **options}
    return envherd.Collector([make] * 4, policy_fn or Recurrent().load, weights, **{"seed": 0, **options})


def train(collector, updates):
    """Every other batch has new weights."""
    batches = []
    for update in updates:
        batches.append(vars(collector.collect()))
        if update % 2:
            collector.publish(float(update))
    return batches


@pytest.mark.parametrize("policy_fn", [None, anew], ids=["one object", "one for each version"])
def test_a_kept_memory_comes_through_kills_and_loads(policy_fn):
    given = {"policy_fn": policy_fn, "make": stacked(Curriculum, *NORMALIZED), "keep": ["memory", "total_steps"]}
    with opened(**given) as collector:
        expected = train(collector, range(8))
    restarts = []
    with opened(**given, num_workers=2, max_restarts=9, on_restart=restarts.append) as collector:
        batches = []
        for update in range(3):
            kill(collector.stats()[0].pid)
            batches += train(collector, [update])
        state = collector.state_dict()
    for weights, updates in (1.0, range(3, 6)), (5.0, range(6, 8)):
        with opened(**given, weights=weights) as collector:
            assert collector.load_state_dict(pickle.loads(pickle.dumps(state))).all()
            batches += train(collector, updates)
            state = collector.state_dict()
    assert_same(batches, expected)
    assert [each.recovered for each in restarts] == [(0, 1)] * 3


def test_a_memory_that_is_not_kept_is_never_called_restored_and_its_episodes_are_cut(caplog):
    restarts = []
    with opened(keep=[], num_workers=2, max_restarts=1, on_restart=restarts.append) as collector:
        first = collector.state_dict()
        collector.collect()
        kill(collector.stats()[0].pid)
        assert collector.collect().valid[0].tolist() == [False, False, True, True]
        assert restarts[0].recovered == () and "keep=" in caplog.text
        assert not collector.load_state_dict(collector.state_dict()).any()
        assert collector.load_state_dict(first).all()


def test_a_kept_memory_is_reset_for_an_env_that_a_load_begins_anew():
    with opened() as collector:
        collector.collect()
        state = collector.state_dict()
        state["groups"][0]["policy"]["kept"]["memory"][:] = 1e6
        state["envs"]["envs"][1]["episode"] = None
        assert collector.load_state_dict(state).tolist() == [True, False, True, True]
        assert (collector.collect().extras["memory"][0] > 1000).tolist() == [True, False, False, False]


def test_a_name_that_neither_the_envs_nor_the_policy_have():
    with pytest.raises(ValueError, match="keep names 'memroy'"), opened(keep=["memory", "memroy"]) as collector:
        collector.collect()


@pytest.mark.parametrize(("groups", "workers"), [(4, 2), (1, 2), (2, 0)])
def test_a_collector_without_groups_takes_those_of_the_state(groups, workers, caplog):
    with opened(groups=groups) as collector:
        collector.collect()
        state = collector.state_dict()
        expected = train(collector, range(2))
    with opened(groups=None, num_workers=workers) as collector:
        assert collector.load_state_dict(state).all() and collector.groups == groups
        assert_same(train(collector, range(2)), expected)
    assert "runs in your process" not in caplog.text
    with opened(groups=3) as collector, pytest.raises(ValueError, match=f"Pass groups={groups}"):
        collector.load_state_dict(state)


def test_a_damaged_state_changes_nothing():
    with opened(lag=1) as collector, opened(lag=1) as plain:
        train(collector, range(2)), train(plain, range(2))
        state = collector.state_dict()
        train(collector, range(1)), train(plain, range(1))
        for holder in state, state["groups"][1], state["groups"][1]["policy"], state["batches"][0]:
            for key in set(holder) - {"infos", "episode_infos"}:
                value = holder.pop(key)
                with pytest.raises(ValueError, match="the state"):
                    collector.load_state_dict(state)
                holder[key] = value
        assert_same(train(collector, range(3)), train(plain, range(3)))


@with_numpy_1_26
def test_the_stored_state_of_format_1_opens():
    """It was saved after two batches, with a third in flight."""

    def policy_fn(_):
        return lambda seen: np.random.randint(2, size=len(seen), dtype=np.int64)  # as on Linux, where it was saved

    state = pickle.loads((ROOT / "tests" / "end_to_end" / "stored" / "collector-1.pickle").read_bytes())
    with opened(policy_fn, steps=6, lag=1, seed=5, keep=[]) as collector:
        expected = train(collector, [0] * 6)[2:]
    with opened(policy_fn, steps=6, lag=1, keep=[]) as collector:
        assert collector.load_state_dict(state).all()
        assert_same(train(collector, [0] * 4), expected)
    with opened(steps=6, lag=1, keep=[], num_workers=1) as recurrent:
        assert not recurrent.load_state_dict(state).any()


@with_numpy_1_26
@pytest.mark.parametrize("name", ["before the first batch", "after it", "a group for each worker, in the caller"])
def test_stored_states_of_format_2_go_on_as_they_did(name):
    def policy_fn(_):
        return lambda seen: ((np.random.random(len(seen)) + random.random()) > 1).astype(np.int64)

    stored = pickle.loads((ROOT / "tests" / "end_to_end" / "stored" / "collector-2.pickle").read_bytes())[name]
    env_fns = [cartpole] * len(stored["state"]["envs"]["envs"])
    with envherd.Collector(env_fns, policy_fn, steps=6, policy_in="caller", num_workers=0, recover="replay") as ours:
        assert ours.load_state_dict(stored["state"]).all()
        assert ours.collect().actions.tolist() == stored["next actions"]


@pytest.mark.slow
def test_atari_with_lives_resumes():
    pytest.importorskip("ale_py")
    wrappers = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    breakout = functools.partial(gym.make, "ale_py:ALE/Breakout-v5", obs_type="ram")
    given = {"make": stacked(wrappers.EpisodicLifeEnv, wrappers.FireResetEnv, env=breakout), "steps": 40}
    with opened(**given) as collector:
        assert collector.collect().terminations.any()
        state = collector.state_dict()
        expected = train(collector, range(1))
    with opened(**given) as collector:
        assert collector.load_state_dict(state).all()
        assert_same(train(collector, range(1)), expected)


class Interrupted(Recurrent):
    """Presses Ctrl-C in the middle of each fifth call."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __call__(self, observations):
        result = super().__call__(observations)
        self.calls += 1
        if self.calls % 5 == 0:
            os.kill(os.getpid(), signal.SIGINT)
        return result


@posix_only
@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_inside_a_policy_in_the_caller_changes_no_batch(workers):
    with opened(anew, policy_in="caller") as collector:
        expected = [vars(collector.collect()) for _ in range(4)]
    policies = [Interrupted(0), Interrupted(2)]  # one for each group, and not in the same step
    batches = []
    interrupts = 0
    with opened(lambda weights: policies.pop().load(weights), policy_in="caller", num_workers=workers) as collector:
        while len(batches) < 4:
            try:
                batches.append(vars(collector.collect()))
            except KeyboardInterrupt:
                interrupts += 1
    assert_same(batches, expected)
    assert interrupts == 28 // 5 + 30 // 5


@posix_only
def test_a_second_ctrl_c_stops_a_policy_that_hangs():
    def hang(observations):
        while True:
            os.kill(os.getpid(), signal.SIGINT)

    with opened(lambda _: hang, policy_in="caller", keep=[]) as collector, pytest.raises(KeyboardInterrupt):
        collector.collect()


@pytest.mark.parametrize(("options", "said"), [({"num_workers": 4}, 1), ({"num_workers": 2}, 0), ({}, 0)])
def test_a_policy_that_cannot_run_in_the_workers_says_so_once(options, said, caplog):
    with opened(lag=1, **options) as collector:
        train(collector, range(2))
    assert caplog.text.count("lag=1 overlaps nothing") == caplog.text.count("pass num_workers=2") == said


class InterruptsAReplay(gym.Wrapper):
    """Presses Ctrl-C in the first step after `marker` has been made."""

    def __init__(self, marker):
        super().__init__(cartpole())
        self._press = functools.partial(os.kill, int(marker.name), signal.SIGINT)
        self._take = marker.unlink

    def step(self, action):
        with contextlib.suppress(FileNotFoundError):
            self._take()
            self._press()
        return super().step(action)


@posix_only
def test_after_ctrl_c_in_a_load_it_collects_only_once_that_is_done_again(tmp_path):
    marker = tmp_path / str(os.getpid())
    with opened(make=functools.partial(InterruptsAReplay, marker), num_workers=2) as collector:
        collector.collect()
        state = collector.state_dict()
        expected = vars(collector.collect())
        marker.touch()
        with pytest.raises(KeyboardInterrupt):
            collector.load_state_dict(state)
        with pytest.raises(RuntimeError, match="Call it again"):
            collector.collect()
        assert collector.load_state_dict(state).all()
        assert_same(vars(collector.collect()), expected)


@pytest.mark.parametrize("policy_in", ["workers", "caller"])
def test_an_episode_that_a_restart_cuts_has_its_statistics(policy_in):
    make = lambda: gym.wrappers.RecordEpisodeStatistics(cartpole())  # noqa: E731
    policy_fn = lambda _: lambda observations: np.zeros(len(observations), int)  # noqa: E731
    with envherd.Collector([make], policy_fn, steps=3, max_restarts=1, policy_in=policy_in) as collector:
        collector.collect()
        kill(collector.stats()[0].pid)
        statistics = collector.collect().episode_infos[0]["episode"]
    assert (statistics["r"], statistics["l"]) == (3.0, 3)


def test_a_kept_path_may_lead_through_a_torch_module():
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.core = torch.nn.Module()
            self.core.register_buffer("hidden", torch.zeros(2))

        def load(self, weights):
            return self

        def forward(self, observations):
            self.core.hidden = 0.9 * self.core.hidden + torch.as_tensor(observations[:, 2])
            return (self.core.hidden > 0).long(), {"hidden": self.core.hidden}

    with opened(Network().load, keep=["core.hidden"]) as collector:
        collector.collect()
        state = collector.state_dict()
        expected = collector.collect().extras
    with opened(Network().load, keep=["core.hidden"]) as collector:
        assert collector.load_state_dict(state).all()
        assert_same(collector.collect().extras, expected)
