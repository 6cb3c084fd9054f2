"""`AgentVecEnv`, against a plain PettingZoo loop and against SuperSuit."""

import os

import numpy as np
import pytest
from gymnasium import spaces
from support import assert_same, kill

pytest.importorskip("pettingzoo", minversion="1.25")
pytest.importorskip("stable_baselines3")
pytest.importorskip("mpe2")

from multi_agent_envs import PlainLoop, Relay, Shifts, spread, zombies
from pettingzoo.utils import BaseParallelWrapper
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

from envherd.pettingzoo import Simultaneous
from envherd.sb3 import AgentVecEnv, VecEnv


def rows_of(loops):
    return np.array([loop.observations[agent] for loop in loops for agent in loop.agents])


@pytest.mark.parametrize("arguments", [{"num_workers": 0}, {"num_workers": 2, "max_restarts": 3}])
def test_it_equals_a_plain_loop_under_vec_monitor_and_through_kills(arguments):
    rng, loops = np.random.default_rng(0), [PlainLoop(Shifts, 7 + env) for env in range(2)]
    totals, cuts = np.zeros((2, 3), np.float32), []
    with AgentVecEnv([Shifts] * 2, **arguments) as inner:
        envs = VecMonitor(inner)
        assert envs.seed(7) == [7, 7, 7, 8, 8, 8]
        assert_same(envs.reset(), rows_of(loops))
        for step in range(70):
            if inner.num_workers and step in (11, 30):
                kill(inner.stats()[1].pid)
            actions = rng.integers(3, size=(2, 3))
            observations, rewards, dones, infos = envs.step(actions.ravel() if step % 2 else list(actions.flat))
            for env, loop in enumerate(loops):
                rows = slice(3 * env, 3 * env + 3)
                earned, terminations, truncations = loop.step(dict(zip(loop.agents, actions[env], strict=True)))
                totals[env] += earned.astype(np.float32)
                assert_same(rewards[rows], earned.astype(np.float32))
                assert dones[rows].tolist() == [not loop.env.agents] * 3
                for place, (agent, info) in enumerate(zip(loop.agents, infos[rows], strict=True)):
                    expected = {**loop.infos.get(agent, {}), "TimeLimit.truncated": False}
                    if not loop.env.agents:
                        cuts.append(truncations[place] and not terminations[place])
                        expected |= {"TimeLimit.truncated": cuts[-1], "terminal_observation": loop.observations[agent]}
                        assert info.pop("episode")["r"] == totals[env, place]
                    np.testing.assert_equal(info, expected)
                if not loop.env.agents:
                    totals[env] = 0
                    loop.reset()
                    assert inner.reset_infos[rows] == [{"began": 0}, {}, {"began": 0}]
            assert_same(observations, rows_of(loops))
            assert_same(inner.agent_mask, np.concatenate([loop.mask for loop in loops]))
    assert 5 < sum(cuts) < len(cuts) - 5


def of_supersuit(env, count):
    supersuit = pytest.importorskip("supersuit")
    envs = supersuit.pettingzoo_env_to_vec_env_v1(env)
    return supersuit.concat_vec_envs_v1(envs, count, base_class="stable_baselines3")


def last_observations(infos):
    return [info.get("terminal_observation") for info in infos]


def test_it_gives_supersuits_observations_rewards_and_flags():
    theirs = of_supersuit(spread(), 2)
    with AgentVecEnv([spread] * 2, num_workers=0) as ours:
        ours.seed(5)
        assert_same(ours.reset(), theirs.venv.reset(seed=5)[0])
        for step, actions in enumerate(np.random.default_rng(0).integers(5, size=(16, 6)), 1):
            (*results, infos), (*expected, their_infos) = ours.step(actions), theirs.step(actions)
            np.testing.assert_equal([*results, last_observations(infos)], [*expected, last_observations(their_infos)])
            assert results[2].all() == (step % 7 == 0)


def test_it_gives_the_results_of_black_death_without_its_made_up_last_step():
    theirs = of_supersuit(pytest.importorskip("supersuit").black_death_v3(zombies()), 1)
    ends, gaps = 0, 0
    with AgentVecEnv([zombies], num_workers=0) as ours:
        ours.seed(5)
        assert_same(ours.reset(), theirs.venv.reset(seed=5)[0])
        for actions in np.random.default_rng(0).integers(6, size=(200, 4)):
            (*results, infos), (observations, rewards, dones, _) = ours.step(actions), theirs.step(actions)
            if results[2].any() and not dones.any():
                np.testing.assert_equal(last_observations(infos), list(observations))
                observations, nothing, dones, _ = theirs.step(actions)
                assert not nothing.any()
            np.testing.assert_equal(results, [observations, rewards, dones])
            ends += dones.any()
            gaps += not ours.agent_mask.all()
    assert ends and gaps


def test_without_replay_a_restart_truncates_the_agents_that_were_acting():
    with AgentVecEnv([Shifts], max_restarts=1, recover="truncate") as envs:
        envs.set_attr("wage", 0.0)
        last = envs.reset()
        kill(envs.stats()[0].pid)
        _, rewards, dones, infos = envs.step(np.ones(3, int))
        assert dones.all() and not rewards.any() and all(info["worker_restarted"] for info in infos)
        assert [info["TimeLimit.truncated"] for info in infos] == [True, False, True]
        assert_same(np.array([info["terminal_observation"] for info in infos]), last)
        assert envs.get_attr("wage") == [0.0] * 3


class Nested(BaseParallelWrapper):
    calls = 0

    def observation_space(self, agent):
        return spaces.Dict({"seen": self.env.observation_space(agent), "clock": spaces.Discrete(9)})

    def reset(self, seed=None, options=None):
        observations, infos = self.env.reset(seed, options)
        return {agent: {"seen": seen, "clock": self.env.clock} for agent, seen in observations.items()}, infos

    def count(self):
        self.calls += 1
        return self.calls


def test_an_attribute_that_is_called_env_need_not_be_one():
    def make():
        env = Shifts()
        env.env = "maze"
        return env

    with AgentVecEnv([make], num_workers=0) as envs:
        assert not envs.has_attr("level") and not envs.has_attr("upper")
        envs.set_attr("level", 2)
        assert envs.get_attr("level", 0) == [2] and envs.get_attr("env", 0) == ["maze"]
        assert envs.env_is_wrapped(Shifts, 0) == [False]


def test_the_render_mode_is_the_envs_own_if_it_has_one():
    with AgentVecEnv([Shifts], num_workers=0) as envs:
        assert envs.get_attr("render_mode", 0) == [None]
        envs.set_attr("render_mode", "ansi")
        assert envs.get_attr("render_mode", 0) == ["ansi"]


def test_indices_count_rows_and_each_env_is_called_once():
    with AgentVecEnv([lambda: Nested(Shifts())] * 2, num_workers=0, recover="replay") as envs:
        assert envs.env_method("count", indices=[4, 3]) == [1, 1]
        assert envs.env_method("count") == [1, 1, 1, 2, 2, 2]
        envs.set_attr("wage", 2.0, indices=-1)
        assert envs.get_attr("wage") == [1.0] * 3 + [2.0] * 3 and envs.get_attr("count", 0)[0].__name__ == "count"
        assert envs.has_attr("wage") and not envs.has_attr("action_masks")
        assert envs.env_is_wrapped(Nested) == [True] * 6 and envs.env_is_wrapped(VecMonitor, 0) == [False]
        envs.set_options([{"clock": 2}] * 3 + [{"clock": 5} for _ in range(3)])
        envs.seed(0)
        first = envs.reset()
        assert first["clock"].tolist() == [2, 0, 2, 5, 0, 5] and first["seen"].shape == (6, 2)
        assert_same(envs.load_state_dict(envs.state_dict())[0], first)
        with pytest.raises(ValueError, match="env 1 has one reset"):
            envs.set_options([{}] * 5 + [{"clock": 1}])
        with pytest.raises(IndexError, match="from -6 to 5"):
            envs.get_attr("wage", 6)
        with pytest.raises(ValueError, match=r"each of 6 envs, got 2\. AgentVecEnv counts each agent"):
            envs.step(np.zeros(2, int))


@pytest.mark.parametrize(("make", "steps"), [(spread, 9), (Shifts, 40)])
def test_a_state_from_a_later_episode_is_restored(make, steps):
    with AgentVecEnv([make], num_workers=0, recover="replay") as envs:
        envs.seed(0)
        envs.reset()
        for _ in range(steps):
            observations, *_ = envs.step(np.zeros(3, int))
        while make is Shifts and envs.get_attr("clock")[0]:  # at an episode's start, no step has overwritten anything
            observations, *_ = envs.step(np.zeros(3, int))
        state = envs.state_dict()
    with AgentVecEnv([make], num_workers=0, recover="replay") as envs:
        loaded, infos = envs.load_state_dict(state)
    assert_same(loaded, observations)
    assert all(info["restored"] for info in infos)


def test_agents_whose_spaces_differ_are_refused_by_name():
    with pytest.raises(ValueError, match=r"one observation space for all agents, but 'first' has Box.* 'second' has"):
        AgentVecEnv([Relay], num_workers=0)


@pytest.mark.soak
@pytest.mark.skipif("ENVHERD_SOAK" not in os.environ, reason="it trains for a minute")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_ppo_learns_simple_spread(seed):
    import torch
    from mpe2 import simple_spread_v4

    torch.set_num_threads(1)
    with AgentVecEnv([simple_spread_v4.parallel_env] * 32) as inner:
        envs = VecMonitor(inner)
        model = PPO("MlpPolicy", envs, 2e-3, n_steps=50, batch_size=600, n_epochs=4, gamma=0.9, seed=seed)

        def score():
            envs.seed(1000)
            return evaluate_policy(model, envs, 2 * 96, deterministic=False)[0]

        before = score()
        model.learn(120_000)
        after = score()
    print(f"seed {seed}: from {before:.1f} to {after:.1f}")
    assert after > before + 3


def test_vec_env_refuses_a_simultaneous_at_once():
    with pytest.raises(TypeError, match=r"Use envherd\.sb3\.AgentVecEnv"):
        VecEnv([lambda: Simultaneous(Shifts())], num_workers=0)
