"""Every front end refuses a wrong kind of env, and a wrong result, in the same words."""

import asyncio
import importlib
import types

import gymnasium as gym
import numpy as np
import pytest

import envherd
from envherd._cli.check import running
from envherd._cli.sandbox import SandboxError, isolated
from envherd._cli.target import Target
from envherd._env import kinds

pytestmark = pytest.mark.by_value


class Plain(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), 0.0, True, False, {}


class FourValues(Plain):
    def step(self, action):
        return np.zeros(2, np.float32), 0.0, True, {}


class NoInfo(Plain):
    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32)


class TwoFlags(Plain):
    def step(self, action):
        return np.zeros(2, np.float32), 0.0, np.ones(2, bool), False, {}


class WordForInfo(Plain):
    def step(self, action):
        return np.zeros(2, np.float32), 0.0, True, False, "done"


def derived_from(module, name):
    """A user's env on another library's base class. To install `gym` would change what SB3 does in other tests."""
    base = type(name, (), {"__module__": module, "reset": Plain.reset, "step": Plain.step})
    return type("Mine", (base,), {})()


def old_gym():
    return derived_from("gym.core", "Env")


def dm_env():
    return derived_from("dm_env._environment", "Environment")


def turn_based():
    return importlib.import_module("pettingzoo").AECEnv()


def parallel():
    return importlib.import_module("pettingzoo").ParallelEnv()


def vector():
    return gym.vector.SyncVectorEnv([Plain])


def nothing():
    return None


def factory():
    return Plain


def play(envs):
    try:
        envs.reset()
        envs.step(np.zeros(1, int))
    finally:
        envs.close()


def adapter(name, needs):
    pytest.importorskip(needs)
    return importlib.import_module(f"envherd.{name}")


def collector(make, workers):
    policy_fn = lambda weights: lambda observations: np.zeros(len(observations), int)  # noqa: E731
    with envherd.Collector([make], policy_fn, steps=1, seed=0, num_workers=workers) as collecting:
        collecting.collect()


def evaluator(make, workers):
    with envherd.Evaluator(make, lambda parameters: lambda observation: 0, workers) as evaluating:
        evaluating.evaluate([0])


def command_line(make, workers):
    try:
        isolated(60, running.play, Target.parse(f"{__file__}:{make.__name__}"), 3, 60)
    except SandboxError as error:
        raise error.failure.raised.load() from None


async def start_and_close(make):
    async with envherd.AsyncEnvs(make, 1):
        pass


# Each takes a factory and `num_workers`, and plays a step.
FRONT_ENDS = {
    "VectorEnv": lambda make, workers: play(envherd.VectorEnv([make], num_workers=workers)),
    "sb3": lambda make, workers: play(adapter("sb3", "stable_baselines3").VecEnv([make], num_workers=workers)),
    "tianshou": lambda make, workers: play(adapter("tianshou", "tianshou").VectorEnv([make], num_workers=workers)),
    "pettingzoo": lambda make, workers: adapter("pettingzoo", "pettingzoo").ParallelVectorEnv(
        [make], num_workers=workers
    ),
    "Collector": collector,
    "Evaluator": evaluator,
    "evaluate_policy": lambda make, workers: envherd.evaluate_policy(lambda *_: [0], make, episodes=1),
    "command line": command_line,
    "AsyncEnvs": lambda make, workers: asyncio.run(start_and_close(make)),
}
KINDS = {
    old_gym: "got an env of the old `gym` package, .*GymV21CompatibilityV0.*GymV26CompatibilityV0",
    dm_env: "got a dm_env, .*DmControlCompatibilityV0",
    turn_based: r"got a turn-based PettingZoo env, .*envherd\.pettingzoo\.TurnBased",
    parallel: r"got a parallel PettingZoo env, .*pettingzoo\.Simultaneous.*AgentVecEnv.*ParallelVectorEnv",
    vector: "got a vector env, .*Return one env",
    nothing: "got None. Does the factory lack a `return`",
    factory: "got another factory, .*Call it first",
}
# These always start a process. What they share with the others is tried on few kinds, to save time.
FEW_KINDS = {"evaluate_policy": (old_gym,), "command line": (old_gym,), "AsyncEnvs": (nothing, factory)}


@pytest.mark.parametrize(
    ("front_end", "make"),
    [
        (name, make)
        for name in FRONT_ENDS
        for make in FEW_KINDS.get(name, KINDS)
        if (name, make) != ("pettingzoo", parallel)
    ],
)
def test_a_wrong_kind_of_env_is_named_with_what_to_do(front_end, make):
    if make in (turn_based, parallel):
        pytest.importorskip("pettingzoo")
    with pytest.raises(TypeError, match=f"an env factory must return .*, {KINDS[make]}"):
        FRONT_ENDS[front_end](make, 0)


@pytest.mark.parametrize("front_end", [name for name in FRONT_ENDS if name not in ("pettingzoo", "AsyncEnvs")])
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (FourValues, r"'s step must return \(observation, .*, info\), got 4 values. That is the old `gym`'s form"),
        (NoInfo, r"'s reset must return \(observation, info\), got array"),
        (TwoFlags, "'s terminated must be one number, got array"),
    ],
)
def test_a_wrong_result_is_named(front_end, make, words):
    with pytest.raises(TypeError, match=words):
        FRONT_ENDS[front_end](make, 0)


@pytest.mark.parametrize("front_end", ["evaluate_policy", "command line"])
def test_a_front_end_that_reads_infos_names_one_that_is_no_dict(front_end):
    with pytest.raises(TypeError, match="'s info must be a dict, got 'done'"):
        FRONT_ENDS[front_end](WordForInfo, 0)


def test_a_refusal_does_not_blame_the_settings_that_were_carried(script, run):
    script("LEVEL = 0\n\ndef make(result):\n    return result(LEVEL)", "simulator.py")
    source = """
        import envherd, simulator
        simulator.LEVEL = 1
        for result in lambda level: level / 0, lambda level: None:
            try:
                envherd.VectorEnv([lambda: simulator.make(result)], num_workers=1)
            except (ZeroDivisionError, TypeError) as error:
                print(type(error).__name__, "inherit=" in f"{error} {error.__notes__}")
    """
    assert run(source).stdout.splitlines() == ["ZeroDivisionError True", "WrongEnvError False"]


def test_the_pettingzoo_class_says_where_a_gymnasium_env_goes():
    with pytest.raises(TypeError, match=r"ParallelEnv, got a Gymnasium env, .*envherd\.VectorEnv"):
        FRONT_ENDS["pettingzoo"](Plain, 0)


def test_the_vector_envs_of_sb3_are_known():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    with pytest.raises(TypeError, match="got a vector env"):
        kinds.require_gymnasium_api(vec_env.DummyVecEnv([Plain]))


def test_an_evaluator_takes_a_plain_object():
    evaluator(lambda: types.SimpleNamespace(reset=Plain().reset, step=Plain().step), 0)
