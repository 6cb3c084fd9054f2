import functools
import os
import signal

import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate
from support import assert_same, report

import envherd

pytest.importorskip("pettingzoo", minversion="1.25")

import pettingzoo
from multi_agent_envs import Relay, world_comm, zombies

from envherd.pettingzoo import ParallelVectorEnv

pytestmark = pytest.mark.by_value


def sample(envs):
    return {agent: envs.action_space(agent).sample() for agent in envs.possible_agents}


def row(batch, env):
    return {key: row(value, env) for key, value in batch.items()} if isinstance(batch, dict) else batch[env]


def info_of(columns, env):
    return {
        key: info_of(column, env) if isinstance(column, dict) and key != "final_obs" else column[env]
        for key, column in columns.items()
        if f"_{key}" in columns and columns[f"_{key}"][env]
    }


def is_blank(value):
    return all(map(is_blank, value.values())) if isinstance(value, dict) else isinstance(value, str) or not value.any()


def compare_with_serial(make, steps, **arguments):
    """Returns how many episodes ended, and how often an env had some agents absent and some acting."""
    serial, episodes, gaps = [make() for _ in range(3)], 0, 0
    same_step = arguments.get("autoreset_mode") == "SameStep"
    with ParallelVectorEnv([make] * 3, **arguments) as envs:
        agents = envs.possible_agents
        for agent in agents:
            assert envs.single_observation_space(agent) == serial[0].observation_space(agent)
            envs.action_space(agent).seed(1)
        first, _ = envs.reset(seed=5)
        for index, env in enumerate(serial):
            theirs, _ = env.reset(seed=5 + index)
            np.testing.assert_equal(*({a: each[a] for a in env.agents} for each in (row(first, index), theirs)))
        for time in range(steps):
            actions = sample(envs)
            observations, *scalars, infos = envs.step(actions)
            split = {agent: list(iterate(envs.action_space(agent), actions[agent])) for agent in agents}
            for index, env in enumerate(serial):
                acted, finals = list(env.agents), {}
                if acted:
                    seen, *numbers, told = env.step({agent: split[agent][index] for agent in acted})
                else:
                    (seen, told), numbers = env.reset(), [{}] * 3
                present = shown = {*acted, *env.agents}
                episodes += not env.agents
                if same_step and not env.agents:
                    state = {"final_state": env.state()}
                    finals = {agent: {"final_obs": seen[agent], "final_info": told[agent]} | state for agent in present}
                    seen, told = env.reset()
                    shown = env.agents
                gaps += 0 < len(env.agents) < len(agents)
                for agent in agents:
                    assert envs.agent_mask[agent][index] == (agent in env.agents)
                    expected = [values.get(agent, 0) if agent in present else 0 for values in numbers]
                    expected[0] = numbers[0].get(agent, 0)  # a reward counts even for an absent agent
                    assert [values[agent][index] for values in scalars] == expected
                    np.testing.assert_equal(info_of(infos[agent], index), told.get(agent, {}) | finals.get(agent, {}))
                    if agent in shown:
                        np.testing.assert_equal(row(observations[agent], index), seen[agent])
                    else:
                        assert is_blank(row(observations[agent], index))
            assert [values[agents[0]].dtype for values in scalars] == [np.float64, bool, bool]
            if time % 6 == 0:
                assert_same(envs.state(), np.stack([env.state() for env in serial]))
    return episodes, gaps


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_mpe2_equals_a_serial_loop(mode):
    pytest.importorskip("mpe2")
    assert compare_with_serial(world_comm, 28, autoreset_mode=mode) == (6, 0)


@pytest.mark.slow
def test_an_env_whose_agents_die_equals_a_serial_loop():
    pytest.importorskip("pygame")
    episodes, gaps = compare_with_serial(zombies, 170)
    assert episodes >= 2 and gaps >= 10


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(("odd", "shared"), [(False, True), (False, False), (True, True)])
def test_agents_that_join_and_leave_equal_a_serial_loop(mode, odd, shared):
    make = functools.partial(Relay, odd)
    episodes, gaps = compare_with_serial(make, 13, autoreset_mode=mode, shared_memory=shared, num_workers=2)
    assert episodes == 6 and gaps > 20


@pytest.mark.parametrize("error", [NotImplementedError, KeyError])
def test_an_env_with_no_state_at_its_end_has_no_final_state(error, recwarn):
    class Stateless(Relay):
        def state(self):
            raise error

    with ParallelVectorEnv([Stateless], autoreset_mode="SameStep", num_workers=0) as envs:
        envs.reset()
        *_, infos = [envs.step(sample(envs))[4] for _ in range(5)]
    assert "final_obs" in infos[7] and "final_state" not in infos[7]
    assert any("no `final_state`" in str(each.message) for each in recwarn) == (error is KeyError)


def test_known_envs_are_packed_and_others_are_not():
    pytest.importorskip("mpe2")

    class Mine(Relay):
        metadata = {}

    count = (os.cpu_count() or 1) + 1
    with ParallelVectorEnv([world_comm] * count) as envs:
        assert envs.num_workers < count
    with ParallelVectorEnv([Mine] * 3) as envs:
        assert envs.num_workers == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Overriding environment")
def test_workers_know_the_envs_that_the_caller_registered(monkeypatch):
    pytest.importorskip("mpe2")
    if not hasattr(pettingzoo, "parallel_registry"):
        pytest.skip("this PettingZoo has no registry")
    spec = pettingzoo.EnvSpec("mine/relay-v0", lambda odd: Relay(odd), {"odd": True})
    monkeypatch.setitem(pettingzoo.parallel_registry, spec.id, spec)
    with ParallelVectorEnv([lambda: pettingzoo.make("parallel", "mine/relay-v0")]) as envs:
        assert envs.single_action_space(7) == Relay(odd=True).action_space(7)
    with ParallelVectorEnv([lambda: pettingzoo.make("parallel", "mpe/simple_v3", max_cycles=1)]) as envs:
        envs.reset()
        assert envs.step(sample(envs))[3]["agent_0"].all()


def test_actions_arrive_uncast_and_absent_agents_may_be_left_out():
    with ParallelVectorEnv([Relay] * 2, num_workers=1) as envs:
        for dtypes, extra in [((np.int8, np.float64), {7: np.zeros((2, 2), int)}), ((np.uint16, np.float16), {})]:
            envs.reset()
            actions = {"first": np.array([1, 3], dtypes[0]), "second": np.full((2, 2), 0.1, dtypes[1])}
            infos = envs.step(actions | extra)[4]
            assert_same({agent: infos[agent]["action"] for agent in actions}, actions)
            assert infos[7] == {}
        assert envs.step({"first": [2, 0], "second": [[0, 1]] * 2})[4]["first"]["action"].tolist() == [2, 0]


def test_wrong_actions_are_refused_before_any_is_sent():
    with ParallelVectorEnv([Relay] * 2, num_workers=1) as envs:
        with pytest.raises(ResetNeeded):
            envs.step(sample(envs))
        envs.reset()
        good = sample(envs)
        for actions, words in [
            ([good, good], "must be a dict"),
            (good | {"third": good["first"]}, r"the keys \['third'\]"),
            ({"first": good["first"]}, r"lacks \['second'\]"),
            (good | {"first": np.zeros(3, int)}, "agent 'first'.*each of 2 envs, got 3"),
            (good | {"first": 1}, "agent 'first'.*must be a batch"),
        ]:
            with pytest.raises((TypeError, ValueError), match=words):
                envs.step(actions)
        envs.step(good)
        assert envs.get_attr("clock") == (1, 1)


def test_results_are_the_callers_own():
    with ParallelVectorEnv([Relay] * 2, num_workers=1) as envs:
        envs.reset(seed=0)
        observations, rewards, *_ = envs.step(sample(envs))
        mask, kept = envs.agent_mask, observations["first"].copy()
        for _ in range(2):
            envs.step(sample(envs))
        assert_same(observations["first"], kept)
        assert rewards["first"].tolist() == [1, 1] and mask["first"].all()


def test_without_autoreset_the_caller_resets_some_envs():
    with ParallelVectorEnv([Relay] * 2, autoreset_mode=AutoresetMode.DISABLED, num_workers=1) as envs:
        envs.reset()
        for _ in range(3):
            envs.step(sample(envs))
        observations, _ = envs.reset(options={"reset_mask": np.array([False, True]), "clock": 1})
        assert observations["second"]["clock"].tolist() == [3, 1]
        assert [mask.tolist() for mask in envs.agent_mask.values()] == [[False, True], [True, True], [True, False]]
        for _ in range(2):
            envs.step(sample(envs))
        envs.step(sample(envs))  # a finished env is stepped on, as Gymnasium's vector envs do
        assert envs.stats()[0].steps == 12


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_restart_truncates_the_agents_that_were_acting(mode):
    with ParallelVectorEnv([Relay] * 2, autoreset_mode=mode, num_workers=2, max_restarts=1) as envs:
        envs.reset(seed=0)
        envs.set_attr("wage", [1.0, 10.0])
        for _ in range(2):
            last, *_ = envs.step(sample(envs))
        os.kill(envs.stats()[1].pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        observations, rewards, terminations, truncations, infos = envs.step(sample(envs))
        assert [row(rewards, env) for env in range(2)] == [{"first": 3, "second": 3, 7: 3}, dict.fromkeys(rewards, 0)]
        assert not any(flags.any() for flags in terminations.values())
        assert [flags.tolist() for flags in truncations.values()] == [[False, False], [False, True], [False, False]]
        assert infos["second"]["worker_restarted"].tolist() == [False, True]
        if mode == "SameStep":
            np.testing.assert_equal(infos["second"]["final_obs"][1], row(last["second"], 1))
        else:
            np.testing.assert_equal(row(observations["second"], 1), row(last["second"], 1))
            assert not any(mask[1] for mask in envs.agent_mask.values())
            envs.step(sample(envs))
        assert row(envs.agent_mask, 1) == {"first": True, "second": True, 7: False}
        assert envs.step(sample(envs))[1]["first"][1] == 10


def test_a_crash_names_the_env():
    with ParallelVectorEnv([Relay] * 2, num_workers=1) as envs:
        envs.reset()
        envs.set_attr("crash_at", [None, 1])
        with pytest.raises(envherd.WorkerCrashed, match=r"env 1.* during step"):
            envs.step(sample(envs))


def test_an_env_that_breaks_the_interface_is_told_how():
    with ParallelVectorEnv([Relay] * 2, num_workers=1) as envs:
        for spoil, words in [
            (lambda env, result: result.pop(), "must return (observations, rewards"),
            (lambda env, result: result[0].pop("first"), "no observation for 'first'"),
            (lambda env, result: result[0].update(first=np.zeros(4)), "observation['first'] of the wrong shape"),
            (lambda env, result: result[1].update(second=None), "reward of agent 'second' must be one number"),
            (lambda env, result: result[4].update(second=None), "info of agent 'second' must be a dict"),
            (lambda env, result: env.agents.append("ghost"), "'ghost', which is not among its `possible_agents`"),
        ]:
            envs.reset()
            envs.set_attr("spoil", [None, spoil])
            with pytest.raises((TypeError, ValueError)) as caught:
                envs.step(sample(envs))
            assert words in report(caught.value) and "env 1" in report(caught.value)


def test_infos_may_have_any_keys():
    with ParallelVectorEnv([Relay] * 2, num_workers=1) as envs:
        envs.reset()
        extra = {"first": {3: 0.5, "a/b": {"c": "text"}}, "common": {"weather": 2}}
        envs.set_attr("spoil", [None, lambda env, result: result[4].update(extra)])
        infos = envs.step(sample(envs))[4]
        assert {key: info_of(infos[key], 1) for key in extra} == extra


def test_attributes_are_reached_through_wrappers():
    pytest.importorskip("mpe2")
    with ParallelVectorEnv([world_comm] * 2, num_workers=1) as envs:
        envs.set_attr("max_cycles", [1, 2])
        envs.reset()
        assert envs.get_attr("max_cycles") == (1, 2)
        assert envs.step(sample(envs))[3]["agent_0"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("factories", "words"),
    [
        ([lambda: pettingzoo.utils.parallel_to_aec(Relay())], "turn-based"),
        ([lambda: type("Open", (Relay,), {"possible_agents": []})()], "no `possible_agents`"),
        ([Relay, lambda: Relay(odd=True)], "observation space of 7 must be the same in every env"),
        ([Relay, lambda: type("Few", (Relay,), {"possible_agents": ["first"]})()], "possible_agents must be equal"),
    ],
)
def test_unfit_envs_are_refused(factories, words):
    with pytest.raises((TypeError, RuntimeError), match=words):
        ParallelVectorEnv(factories, num_workers=1)
