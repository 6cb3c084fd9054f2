"""Rewards with several entries, and actions from other libraries."""

import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import envherd

pytestmark = pytest.mark.by_value


class Objectives(gym.Env):
    """Its episodes last two steps. Action 1 gives a number, 2 the wrong shape, and 3 crashes once."""

    observation_space = Discrete(3)
    action_space = Discrete(4)
    reward_space = Box(-9, 9, (2,))

    def reset(self, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        if action == 3 and not envherd.worker_info().restarts:
            os._exit(1)
        self.time += 1
        reward = {1: 5.0, 2: [1, 2, 3]}.get(int(action), [self.time, -1])
        return self.time, reward, self.time == 2, False, {}


@pytest.mark.parametrize("name", ["deep-sea-treasure-v0", "mo-halfcheetah-v5"])
@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2, "shared_memory": False}, {}], ids=str)
def test_results_equal_mo_gymnasiums(name, options):
    mo = pytest.importorskip("mo_gymnasium")
    env_fns = [lambda: mo.make(name, max_episode_steps=7)] * 3
    theirs = mo.wrappers.vector.MOSyncVectorEnv(env_fns)
    theirs.action_space.seed(0)
    with envherd.VectorEnv(env_fns, **options) as ours:
        assert ours.reward_space == theirs.reward_space
        np.testing.assert_equal(ours.reset(seed=0), theirs.reset(seed=0))
        for _ in range(30):
            actions = theirs.action_space.sample()
            got = ours.step(actions)
            wanted = theirs.step(actions)
            np.testing.assert_equal(got, wanted)
            assert got[1].dtype == wanted[1].dtype


def test_a_wrapper_may_turn_the_vectors_into_numbers():
    env_fns = [lambda: gym.wrappers.TransformReward(Objectives(), sum)] * 2
    with envherd.VectorEnv(env_fns, num_workers=0) as envs:
        envs.reset()
        assert [envs.step([0, 0])[1].tolist() for _ in range(4)] == [[0, 0], [1, 1], [0, 0], [0, 0]]


def test_first_ready_rewards_follow_the_env_ids():
    with envherd.VectorEnv([Objectives] * 3, num_workers=0) as envs:
        envs.reset()
        envs.send([0], [2])
        assert envs.recv()[1].tolist() == [[1, -1]]


@pytest.mark.parametrize(("recover", "reward"), [("truncate", [0, 0]), ("replay", [2, -1])])
def test_vectors_last_through_a_restart(recover, reward):
    with envherd.VectorEnv([Objectives], max_restarts=1, recover=recover) as envs:
        envs.reset()
        envs.step([0])
        assert envs.step([3])[1].tolist() == [reward]


@pytest.mark.parametrize(
    ("action", "words"), [(1, "env 1 gave one number"), (2, r"env 1's reward must be numbers of shape \(2,\)")]
)
def test_a_reward_of_another_shape_names_its_env(action, words):
    with envherd.VectorEnv([Objectives] * 2, num_workers=0) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=words):
            envs.step([0, action])
        envs.reset()
        assert envs.step([0, 0])[1].tolist() == [[1, -1]] * 2


def test_a_vector_without_a_reward_space_says_what_to_declare():
    class Undeclared(Objectives):
        reward_space = None

    with envherd.VectorEnv([Undeclared], num_workers=0) as envs:
        envs.reset()
        with pytest.raises(TypeError, match="give every env a `reward_space`"):
            envs.step([0])


class Echo(gym.Env):
    observation_space = Discrete(1)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.action = action
        return 0, 0.0, False, False, {}


def foreign(kind, values):
    if kind.startswith("jax"):
        array = pytest.importorskip("jax.numpy").array(values, kind.split()[1])
        return np.asarray(array) if kind.endswith("numpy") else array
    torch = pytest.importorskip("torch")
    return torch.tensor(values, dtype=getattr(torch, kind), requires_grad=True) * 1


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "jax float32", "jax bfloat16", "jax bfloat16 in numpy"])
def test_envs_get_numpys_arrays_in_place_of_other_libraries(kind):
    values = [[0.5, 1], [-1, 0.25]]
    box = Box(-1, 1, (2,))

    def check(actions):
        assert [(type(each), each.dtype) for each in actions] == [(np.ndarray, np.float32)] * 2
        assert np.array(actions).tolist() == values

    with envherd.VectorEnv([lambda: Echo(box)] * 2, num_workers=0) as envs:
        envs.reset()
        for batch in foreign(kind, values), [foreign(kind, row) for row in values]:
            envs.step(batch)
            check(envs.get_attr("action"))
            envs.send(batch)
            envs.recv(2)
            check(envs.get_attr("action"))
    with envherd.VectorEnv([lambda: Echo(Dict(move=box))] * 2, num_workers=0) as envs:
        envs.reset()
        envs.step({"move": foreign(kind, values)})
        check([action["move"] for action in envs.get_attr("action")])


BOX = Box(-9, 9, (2,))
NESTED = Dict(move=BOX, more=gym.spaces.Tuple([Discrete(3), Dict(use=gym.spaces.MultiBinary(2))]))
BATCHES = [
    (Discrete(9), [[1, 2], [True, False], [1, 2.0], [2**70, 1], [np.int8(1), np.int8(2)], [np.array(1), np.array(2)]]),
    (Box(-9, 9, ()), [[0.5, 1.5], (0.5, 1.5), [np.float32(1), np.float64(2)]]),
    (
        BOX,
        [[np.ones(2), np.zeros(2)], [np.ones(2), np.zeros(2, int)], [[1, 2], [3, 4]], [1, 2], np.ones((2, 2), ">f4")],
    ),
    (
        NESTED,
        [
            {"move": np.eye(2), "more": (np.array([1, 2], np.int16), {"use": np.eye(2, dtype=bool)})},
            {"more": (np.array([0, 1]), {"use": np.eye(2, dtype=np.int8)}), "move": np.ones((2, 2), np.float32)},
            {"move": [[1, 2], [3, 4]], "more": ([1, 2], {"use": np.eye(2)})},
        ],
    ),
]


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 0, "recover": "replay"}], ids=str)
@pytest.mark.parametrize(("space", "batches"), BATCHES)
def test_envs_get_the_types_that_a_plain_loop_gives_them(space, batches, options):
    env_fns = [lambda: Echo(space)] * 2
    theirs = gym.vector.SyncVectorEnv(env_fns)
    theirs.reset()
    with envherd.VectorEnv(env_fns, **options) as ours:
        ours.reset()
        for batch in batches:
            ours.step(batch)
            theirs.step(batch)
            assert repr(ours.get_attr("action")) == repr(theirs.get_attr("action"))


def test_a_dicts_keys_are_not_played():
    with envherd.VectorEnv([lambda: Echo(Discrete(9))] * 2, num_workers=0) as envs:
        envs.reset()
        for call in envs.step, envs.send:
            with pytest.raises(TypeError, match="got the dict"):
                call({0: 5, 1: 7})
        envs.step([5, 7])
        assert envs.get_attr("action") == (5, 7)


@pytest.mark.parametrize(("module", "function"), [("torch", "tensor"), ("jax.numpy", "array")])
def test_seeds_and_reset_masks_may_be_other_libraries_arrays(module, function):
    array = getattr(pytest.importorskip(module), function)
    with envherd.make_vec("CartPole-v1", num_envs=2, num_workers=0) as envs:
        expected, _ = envs.reset(seed=[3, 4])
        assert np.array_equal(envs.reset(seed=array([3, 4]))[0], expected)
        observations, _ = envs.reset(options={"reset_mask": array([True, False])})
        assert (observations == expected).all(axis=1).tolist() == [False, True]
