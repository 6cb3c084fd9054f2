"""Steps that are alike take short cuts: infos in shared memory, flags not stored. What changes must still arrive."""

import collections
import copy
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
from envherd._vector.buffers.infos import Packer, as_columns, as_dicts

pytestmark = pytest.mark.by_value

SHARED = {}


class Telling(gym.Env):
    """Its info at each step is what `tell(index, step)` gives. It ends where that has "end"."""

    observation_space = spaces.Box(0, 999, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, index, tell):
        self.index = index
        self.tell = tell
        self.steps = 0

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
    "words of any length": lambda index, step: {"n": step, "word": "é" * (index * step), "none": None},
    "nested": lambda index, step: {"r": {"x": step / 2, "in": {"a": np.full(2, index), "w": "go"}, "e": {}}, "n": 1},
    "nested in some": lambda index, step: {"r": {"x": 1.0, f"k{index % 2}": step}} if (index + step) % 3 else {},
    "only empty dicts": lambda index, step: {"e": {}},
    "sequences": lambda index, step: {"at": (index, step), "seen": [np.float32(step)] * index, "bytes": b"a\0"},
    "keys that are numbers": lambda index, step: {"by_level": {index % 2: step, 7: 0.5}},
    "a nested subclass of dict": lambda index, step: {"c": collections.Counter(a=step), "h": np.float16(index)},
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
            kept += [
                (name, ours.step(zeros(ours)), theirs.step(zeros(ours)))
                for _ in range(140 if name.startswith("more") else 24)
            ]
    for name, one, other in kept:
        assert_same(one, other, name)


@pytest.mark.parametrize("name", TELLS)
def test_each_envs_own_info_comes_back_as_it_was(name):
    """As SB3's and Tianshou's classes hand them out."""
    packer = Packer()
    for step in range(1, 7):
        wanted = {}
        for index in range(3):
            packer.add(index, info := TELLS[name](index, step))
            wanted.update({index: dict(copy.deepcopy(info))} if info else {})
        assert repr(sorted(as_dicts(packer.take()))) == repr(sorted(wanted.items()))


def test_a_dict_goes_whole_into_the_column_of_an_earlier_envs_word():
    packer = Packer()
    packer.add(0, {"d": "none"})
    packer.add(1, {"d": {"x": 1}})
    columns = {}
    as_columns(packer.take(), 2, columns)
    assert columns["d"].tolist() == ["none", {"x": 1}]


def test_tensors_in_infos_stay_tensors():
    torch = pytest.importorskip("torch")

    def tell(index, step):
        graded = torch.ones(2, requires_grad=True)
        return {"t": torch.tensor([index, step]), "s": torch.tensor(0.5), "b": graded.detach().bfloat16(), "g": graded}

    env_fns = [functools.partial(Telling, index, tell) for index in range(2)]
    theirs = SyncVectorEnv(env_fns)
    theirs.reset()
    with envherd.VectorEnv(env_fns, num_workers=0) as ours:
        ours.reset()
        pairs = [(ours.step(zeros(ours))[4], theirs.step(zeros(ours))[4]) for _ in range(4)]
    assert [repr(one) for one, _ in pairs] == [repr(other) for _, other in pairs]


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
