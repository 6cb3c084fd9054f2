"""Steps that are alike take short cuts: infos in shared memory, flags not stored. What changes must still arrive."""

import collections
import functools
import warnings

import gymnasium as gym
import numpy as np
import pytest
from envs import scripted, zeros
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import assert_same, segfault

import envherd

SHARED = {}


class Telling(gym.Env):
    """Its info at each step is what `tell(index, step)` gives. It ends where that has "end"."""

    observation_space, action_space = spaces.Box(0, 999, (2,), np.float32), spaces.Discrete(2)

    def __init__(self, index, tell):
        self.index, self.tell, self.steps = index, tell, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        info = self.tell(self.index, self.steps)
        return np.array([self.index, self.steps], np.float32), 1.0, "end" in info, False, info


def usual(index, step):
    return {"x": index + step / 8, "n": index * step}


def in_one_dict(index, step):
    SHARED.update(usual(index, step))
    return SHARED


def now_and_then_in_one_array(index, step, array=np.zeros(2)):  # noqa: B008
    array[:] = index
    return {**usual(index, step), "a": array} if step % 6 == 5 else usual(index, step)


def but_for(odd_one, everyone=False):
    return lambda index, step: odd_one if step % 6 == 5 and (everyone or index == 1) else usual(index, step)


TELLS = {
    "the usual": usual,
    "one dict for all envs": in_one_dict,
    "one array for all envs": now_and_then_in_one_array,
    "none from one": but_for({}),
    "none from any": but_for({}, everyone=True),
    "other keys": but_for({"y": 1.0, "m": 2}),
    "another order": but_for({"n": 2, "x": 1.0}),
    "another type": but_for({"x": np.float32(0.5), "n": 1}, everyone=True),
    "a subclass of dict": but_for(collections.OrderedDict(x=0.5, n=1)),
    "text": but_for({"x": 0.5, "n": 1, "word": "hello"}),
    "an ending": but_for({"x": 0.5, "n": 1, "end": True}),
    "arrays": lambda index, step: {"a": np.full(3, index + step)},
    "NumPy's booleans": lambda index, step: {"b": np.bool_(step % 2)},
    "rows too wide for the sheet": lambda index, step: {"a": np.full(1000, index + step)},
    "more schemas than the sheet lists": lambda index, step: {f"k{step // 2}": index},
}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_infos_equal_sync_vector_envs_whatever_changes(mode):
    def env_fns():
        return [functools.partial(Telling, index, usual) for index in range(5)]

    theirs = SyncVectorEnv(env_fns(), autoreset_mode=mode)
    with envherd.VectorEnv(env_fns(), autoreset_mode=mode, num_workers=2) as ours:
        kept = [("reset", ours.reset(), theirs.reset())]
        for name, tell in TELLS.items():
            for envs in (ours, theirs):
                envs.set_attr("tell", tell)
            kept += [(name, ours.step(zeros(ours)), theirs.step(zeros(ours))) for _ in range(140)]
    for name, one, other in kept:
        assert_same(one, other, name)


def test_an_integer_that_outgrows_its_column_arrives_whole():
    def tell(index, step):
        return {"n": 2**70 if (index, step) == (1, 9) else step}

    with envherd.VectorEnv([functools.partial(Telling, index, tell) for index in range(2)], num_workers=1) as envs:
        envs.reset()
        columns = [envs.step(zeros(envs))[4]["n"].tolist() for _ in range(10)]
    assert columns[7:] == [[8, 8], [9, 2**70], [10, 10]]


def test_a_lost_worker_leaves_no_info_behind():
    def tell(index, step):
        if (index, step) == (3, 9):
            segfault()
        return usual(index, step)

    env_fns = [functools.partial(Telling, index, tell) for index in range(4)]
    with envherd.VectorEnv(env_fns, num_workers=2, max_restarts=1) as envs:
        envs.reset()
        infos = [envs.step(zeros(envs))[4] for _ in range(11)]
    assert [info["_n"].tolist() for info in infos[8:]] == [[True, True, False, False]] * 2 + [[True] * 4]
    assert infos[8]["worker_restarted"].tolist() == [False, False, True, True]
    assert infos[10]["n"].tolist() == [0, 11, 2, 3]


@pytest.mark.parametrize("lockstep_steps", [0, 1])
def test_flags_from_first_ready_steps_do_not_linger(lockstep_steps):
    with envherd.VectorEnv(scripted(2, length=6), num_workers=1) as envs:
        envs.reset()
        ends = [envs.step(zeros(envs))[2][0] for _ in range(4 + lockstep_steps)]
        while len(ends) < 6:
            envs.send(zeros(envs))
            ends.append(envs.recv(2)[2][0])
        ends += [envs.step(zeros(envs))[2][0] for _ in range(11)]
    assert np.flatnonzero(ends).tolist() == [5, 12]


def test_a_warning_comes_with_its_own_step_although_the_step_has_no_reply():
    with envherd.VectorEnv(scripted(1, on={9: lambda: warnings.warn("careful", stacklevel=1)})) as envs:
        envs.reset()
        for _ in range(8):
            envs.step(zeros(envs))
        with pytest.warns(UserWarning, match="careful"):
            assert envs.step(zeros(envs))[0][0, 2] == 9


@pytest.mark.parametrize("actions", [np.zeros(1, np.int64), np.zeros(3, np.int64), np.zeros((), np.int64)])
def test_a_wrong_batch_is_refused_after_many_right_ones(actions):
    with envherd.VectorEnv(scripted(2), num_workers=2) as envs:
        envs.reset()
        for _ in range(5):
            envs.step(zeros(envs))
        with pytest.raises(ValueError, match="one action for each of 2 envs"):
            envs.step(actions)
        assert envs.step(zeros(envs))[0][:, 2].tolist() == [6, 6]


@pytest.mark.parametrize("dtype", [">f4", "<f2", "<i8", "u1"])
def test_a_vector_of_any_dtype_arrives(dtype):
    space = spaces.Box(0, 999 if "f" in dtype else 99, (2,), np.dtype(dtype))

    def make():
        return gym.wrappers.TransformObservation(Telling(7, usual), lambda seen: seen.astype(dtype), space)

    with envherd.VectorEnv([make]) as envs:
        envs.reset()
        assert [envs.step(zeros(envs))[0].tolist() for _ in range(2)] == [[[7, 1]], [[7, 2]]]
