"""`Simultaneous` in every front end, against a plain PettingZoo loop."""

import copy
import functools
import os
import zlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from marks import only_in_soak
from support import kill

import envherd
from envherd._vector.worker.packing.rule import is_packable

pytest.importorskip("pettingzoo", minversion="1.25")
pytest.importorskip("mpe2")

import pettingzoo
from multi_agent_envs import PlainLoop, Relay, Shifts, spread, world_comm, zombies

from envherd._pettingzoo.joint_env import JointEnv
from envherd.pettingzoo import Simultaneous, TurnBased

pytestmark = pytest.mark.by_value


def joined(make, state=False):
    return Simultaneous(make(), state=state)


def choose(observations):
    """One env's actions, which depend on every byte that each agent sees."""
    return {agent: zlib.crc32(np.asarray(seen).tobytes()) % 3 for agent, seen in observations.items()}


def act(observations, *_):
    seen = observations["observation"]
    return {agent: np.array([choose({agent: row})[agent] for row in rows]) for agent, rows in seen.items()}


def at(batch, *index):
    return {key: at(part, *index) for key, part in batch.items()} if isinstance(batch, dict) else batch[index]


def observed(loop):
    return {"observation": loop.observations, "agent_mask": loop.mask, "state": loop.env.state()}


def episode(make, seed):
    """The returns and the length."""
    loop, rewards = PlainLoop(make, seed), []
    while loop.env.agents:
        rewards.append(loop.step(choose(loop.observations))[0])
    return functools.reduce(np.add, rewards), len(rewards)


def compare_rollouts(make, steps, killing=False, **arguments):
    """Returns how many episodes ended, and how often an agent came back."""
    loops, ends, returns = [PlainLoop(make, 3 + env) for env in range(2)], 0, 0
    arguments |= {"max_restarts": 5, "recover": "replay"} if killing else {}
    factories = [functools.partial(joined, make, state=True)] * 2
    flags = ["terminations", "truncations"]
    with envherd.Collector(factories, lambda _: act, steps=steps, seed=3, infos=flags, **arguments) as collector:
        for number in range(3):
            if killing and number:
                kill(collector.stats()[-1].pid)
            batch, finals = collector.collect(), 0
            assert batch.valid.all()
            for step, env in np.ndindex(steps, 2):
                loop, before = loops[env], loops[env].mask
                np.testing.assert_equal(at(batch.observations, step, env), observed(loop))
                rewards, terminations, truncations = loop.step(choose(loop.observations))
                np.testing.assert_equal(batch.rewards[step, env], rewards)
                np.testing.assert_equal([batch.infos[key][step, env] for key in flags], [terminations, truncations])
                is_over, is_cut = not loop.env.agents, (truncations > terminations).any()
                assert batch.terminations[step, env] == (is_over and not is_cut)
                assert batch.truncations[step, env] == (is_over and is_cut)
                returns += (loop.mask > before).sum()
                if is_over:
                    np.testing.assert_equal(at(batch.final_observations, finals), observed(loop))
                    finals += 1
                    loop.reset()
            ends += finals
    return ends, returns


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": 0},
        {"num_workers": 2, "policy_in": "caller", "first_ready": True, "killing": True},
        {"num_workers": 2, "killing": True},
        {"num_workers": 1, "policy_in": "caller", "killing": True},
    ],
)
def test_rollouts_of_agents_that_leave_and_come_back_equal_a_plain_loop(arguments):
    ends, returns = compare_rollouts(Shifts, 15, **arguments)
    assert ends > 10 and returns > 10


@pytest.mark.parametrize("workers", [1, *(pytest.param(count, marks=only_in_soak) for count in (0, 2))])
@pytest.mark.parametrize(("make", "steps"), [(world_comm, 9), (zombies, 60)])
def test_rollouts_of_real_envs_equal_a_plain_loop_through_kills(make, steps, workers):
    ends, _ = compare_rollouts(make, steps, killing=workers > 0, num_workers=workers)
    assert ends >= 2


def die_once(make, marker):
    """Its process is killed in the third step of the first episode that any of them plays."""

    class Doomed(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 3 and not marker.exists():
                marker.touch()
                kill(os.getpid())
            return super().step(action)

    return Doomed(joined(make))


@pytest.mark.parametrize("workers", [2, pytest.param(1, marks=only_in_soak)])
@pytest.mark.parametrize("make", [Shifts, spread, pytest.param(zombies, marks=only_in_soak)])
def test_reports_equal_a_plain_loop_through_kills(make, workers, tmp_path):
    seeds = [4, 5, 6]
    returns, lengths = zip(*(episode(make, seed) for seed in seeds), strict=True)
    factory = functools.partial(die_once, make, tmp_path / "suite")
    (task,) = envherd.evaluate_policy(
        act, factory, seed=seeds, num_envs=workers, success=None, max_restarts=1
    ).tasks.values()
    np.testing.assert_equal([task.returns, task.lengths], [np.array(returns), np.array(lengths)])

    factory = functools.partial(die_once, make, tmp_path / "pool")
    with envherd.Evaluator(
        factory, lambda _: lambda seen: choose(seen["observation"]), num_workers=workers, max_restarts=2
    ) as evaluator:
        result = evaluator.evaluate([0], seed=seeds)
    np.testing.assert_equal([result.returns[0], result.lengths[0]], [np.array(returns), np.array(lengths)])
    assert (tmp_path / "suite").exists() and (tmp_path / "pool").exists()


def test_evaluate_policy_reports_a_return_for_each_player_of_a_game():
    from pettingzoo.classic import tictactoe_v3

    def first_legal(observations, episodes):
        return observations["action_mask"].argmax(axis=1)

    report = envherd.evaluate_policy(
        first_legal, {"game": lambda: TurnBased(tictactoe_v3.env())}, 2, 0, 1, success=None
    )
    assert report.tasks["game"].returns.tolist() == [[1, -1]] * 2


def test_a_vector_env_takes_unlike_agents_reaches_the_env_and_goes_back_to_a_state():
    with envherd.VectorEnv([lambda: Simultaneous(Relay(odd=True))] * 2, num_workers=1, recover="replay") as envs:
        envs.reset(seed=0)
        envs.set_attr("wage", [1.0, 10.0])
        actions = envs.action_space.sample()
        for _ in range(8):  # into the second episode
            envs.step(actions)
        state = envs.state_dict()
        observations, rewards, *_, infos = expected = envs.step(actions)
        assert rewards.tolist() == [[3, 3, 3], [30, 30, 30]]
        assert observations["agent_mask"].tolist() == [[False, True, True]] * 2
        np.testing.assert_equal(infos["second"]["action"], actions["second"])
        assert [each.tolist() for each in envs.call("state")] == [[3, 2]] * 2
        assert envs.load_state_dict(state)[1]["restored"].all()
        np.testing.assert_equal(envs.step(actions), expected)


def test_one_agent_still_has_an_entry():
    from mpe2 import simple_v3

    with envherd.Collector([lambda: Simultaneous(simple_v3.parallel_env())] * 2, lambda _: act, num_workers=0) as envs:
        assert envs.collect().rewards.shape[1:] == (2, 1)


def test_it_is_packed_when_the_env_inside_would_be():
    for make, packed in [(spread, True), (zombies, True), (Relay, True), (Shifts, False)]:
        assert is_packable(JointEnv(make())) == is_packable(Simultaneous(make())) == packed
    assert is_packable(gym.wrappers.TimeLimit(Simultaneous(spread()), 5))


SHARED = Relay()


def test_two_adapters_of_one_env_are_refused():
    with pytest.raises(ValueError, match="the same env object"):
        envherd.VectorEnv([lambda: Simultaneous(SHARED)] * 2, num_workers=0)


@pytest.mark.filterwarnings("ignore")
def test_it_is_a_gymnasium_env_whose_results_are_the_callers_own():
    check_env(gym.wrappers.TransformReward(Simultaneous(spread(), state=True), np.sum), skip_render_check=True)
    env = Simultaneous(Shifts())
    assert list(env.action_space) == list(env.observation_space["observation"]) == Shifts.possible_agents
    env.reset(seed=0)[0]["observation"]["max"][:] = 5
    assert not env.reset(seed=0)[0]["observation"]["max"].any()
    env = Simultaneous(spread())
    env.reset(seed=0)
    first = env.step(env.action_space.sample())
    kept = copy.deepcopy(first)
    env.step(env.action_space.sample())
    np.testing.assert_equal(first, kept)


def test_an_agent_that_has_left_is_still_paid():
    env = Simultaneous(Relay())
    env.reset(seed=0)
    assert sum(env.step(env.action_space.sample())[1] for _ in range(5)).tolist() == [15] * 3


def test_a_timer_that_the_games_reset_keeps_reaches_no_later_episode():
    def make():
        return type(zombies().unwrapped)(spawn_delay=7, max_cycles=30)

    def parallel():
        return pettingzoo.utils.aec_to_parallel(make())

    def watch(observation):
        seen.append(zlib.crc32(observation["observation"]["archer_0"].tobytes()))
        return dict.fromkeys(observation["observation"], 0)

    seen = []
    with envherd.Evaluator(lambda: Simultaneous(parallel()), lambda _: watch, 0) as evaluator:
        evaluator.evaluate([0, 0], seed=[1])
    assert seen[:30] == seen[30:]


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"got a factory.*Call it first, and pass the env"):
        Simultaneous(spread)
    with pytest.raises(TypeError, match=r"Simultaneous takes a pettingzoo.ParallelEnv, got a turn-based.*TurnBased"):
        Simultaneous(pettingzoo.utils.parallel_to_aec(Relay()))
    with pytest.raises(TypeError, match="state=True needs the env's `state_space`"):
        Simultaneous(type("Stateless", (Relay,), {"state_space": None})(), state=True)
    env = Simultaneous(Relay())
    good = env.action_space.sample()
    with pytest.raises(ResetNeeded):
        env.step(good)
    env.reset()
    with pytest.raises(TypeError, match="must be a dict with an entry for each agent"):
        env.step([0, 0, 0])
    with pytest.raises(ValueError, match=r"lacks \['second'\]"):
        env.step({"first": 0})
    env.step({agent: good[agent] for agent in ("first", "second")})
    assert [env.step(good)[2:4] for _ in range(4)] == [(False, False)] * 3 + [(False, True)]
    with pytest.raises(ResetNeeded, match="no agent is left"):
        env.step(good)
    env.reset()
    env.set_wrapper_attr("spoil", lambda env, result: result[4].update(truncations={}))
    with pytest.raises(ValueError, match="infos have the key 'truncations'"):
        env.step(good)
