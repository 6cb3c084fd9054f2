"""Whether envs share a process does not show in their results."""

import collections
import contextvars
import dataclasses
import functools
import gc
import os
import random
import sys

import gymnasium as gym
import numpy as np
import pytest

import envherd
from envherd._runtime.system import machine
from envherd._runtime.worker.randomness.seeding import ProgramSeeds
from envherd._vector.worker.building import Builder
from envherd._vector.worker.packing.rule import Judge, is_packable, is_stock

SEEN = []


class Counting(gym.RewardWrapper):
    total = 0

    def reward(self, reward):
        type(self).total += 1
        return self.total


class Noting(gym.RewardWrapper):
    def reward(self, reward):
        SEEN.append(reward)
        return len(SEEN)


class Scaling(gym.RewardWrapper):
    def reward(self, reward):
        self.last = np.clip(reward, 0, 1) * self.np_random.random()
        return self.last


def rewarded(function):
    return lambda env: gym.wrappers.TransformReward(env, function)


@pytest.mark.parametrize(
    ("wrapper", "packs"),
    [
        (Scaling, True),
        (gym.wrappers.NormalizeObservation, True),
        (rewarded(lambda reward: np.clip(reward, -10, 10)), True),
        (Counting, False),
        (Noting, False),
        (rewarded(lambda reward: np.random.normal()), True),
        (rewarded(lambda reward, draw=random.random: draw()), True),
        (rewarded(lambda reward: len(os.getcwd())), False),
    ],
)
def test_auto_packs_only_wrappers_that_keep_to_themselves(wrapper, packs):
    assert is_packable(wrapper(gym.make("CartPole-v1"))) is packs


class Tally:
    def __init__(self):
        self.count = 0

    def bump(self):
        self.count += 1
        return self.count


@dataclasses.dataclass
class Settings:
    scale: float = 2.0

    def load(self, scale):
        self.scale = scale

    def scaled(self, reward):
        return self.scale * reward


def counter():
    count = 0

    def bump(_):
        nonlocal count
        count += 1
        return count

    return bump


TALLY = Tally()
SETTINGS = Settings()
BUMP = counter()
VISITS = np.zeros(1)
TABLES = {"seen": [], "scale": 2}
NOISE = gym.spaces.Discrete(5)
LAST = contextvars.ContextVar("last")
the_tally = functools.cache(lambda: Tally())


def with_a_default(reward, seen=[]):  # noqa: B006
    seen.append(reward)


def through_an_alias(reward):
    visits = VISITS
    visits += reward


def note(where, reward):
    where.append(reward)


class WithAClassAttribute(gym.RewardWrapper):
    tally = Tally()

    def reward(self, reward):
        return self.tally.bump()


class WithADefault(gym.RewardWrapper):
    def __init__(self, env, tally=Tally()):  # noqa: B008
        super().__init__(env)
        self.tally = tally

    def reward(self, reward):
        return self.tally.bump()


class Holding(gym.RewardWrapper):
    def __init__(self, env, seen):
        super().__init__(env)
        self.seen = seen

    def reward(self, reward):
        self.seen.append(reward)


@dataclasses.dataclass(frozen=True)
class Frozen:
    bounds: tuple = (-1, 1)


FROZEN = Frozen()


class WithConstants(gym.RewardWrapper):
    scale = 2.0

    def __init__(self, env):
        super().__init__(env)
        self.tally = Tally()
        self.settings = Settings()
        self.recent = collections.deque(maxlen=4)

    def reward(self, reward):
        self.recent.append(self.tally.bump())
        return np.clip(self.settings.scaled(reward) * self.scale, *FROZEN.bounds)


class Stamping(gym.RewardWrapper):
    def reward(self, reward):
        Stamping.last = reward


class StampingTheEnv(gym.RewardWrapper):
    def reward(self, reward):
        type(self.unwrapped).stamp = reward


def stamp(cls, reward):
    cls.stamp = reward


class Checking(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.total = 0

    def reward(self, reward):
        self.total += type(reward) is float


class OnlyReading(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.tally = Tally()
        self.seen = []
        self.settings = SETTINGS

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward *= TABLES["scale"] + VISITS[0] + SETTINGS.scale
        self.seen.append(reward)
        info["bumps"] = self.last = self.tally.bump()
        return observation, self.settings.scaled(reward), terminated, truncated, info


@pytest.mark.parametrize(
    ("wrapper", "packs"),
    [
        (OnlyReading, False),
        (WithConstants, True),
        (Stamping, False),
        (StampingTheEnv, False),
        (lambda env: rewarded(lambda reward: stamp(env.unwrapped.__class__, reward))(env), False),
        (lambda env: rewarded(lambda reward: stamp(gym.Env, reward))(env), False),
        (Checking, True),
        (rewarded(lambda reward, note=SEEN.append: note(reward)), False),
        (lambda env: Holding(env, {"inside": [SEEN]}), False),
        (lambda env: Holding(env, []), True),
        (lambda env: Holding(env, SEEN), False),
        (WithAClassAttribute, False),
        (WithADefault, False),
        (rewarded(lambda reward: TALLY.bump()), False),
        (rewarded(lambda reward: the_tally().bump()), False),
        (rewarded(lambda reward: BUMP(reward)), False),
        (rewarded(with_a_default), False),
        (rewarded(through_an_alias), False),
        (rewarded(lambda reward: note(SEEN, reward)), False),
        (rewarded(lambda reward: np.add(VISITS, reward, out=VISITS)), False),
        (rewarded(lambda reward: setattr(SETTINGS, "scale", reward)), False),
        (rewarded(lambda reward: TABLES["seen"].append(reward)), False),
        (rewarded(lambda reward: NOISE.sample()), False),
        (rewarded(lambda reward: LAST.set(reward)), False),
        (lambda env: gym.wrappers.TransformReward(env, BUMP), False),
    ],
)
def test_auto_does_not_pack_wrappers_that_can_reach_a_shared_object_that_can_change(wrapper, packs):
    env = wrapper(gym.make("CartPole-v1"))
    assert is_packable(env, wrapper) is packs


@pytest.mark.parametrize(
    ("wrapper", "name"),
    [
        (Noting, "test_packing.SEEN"),
        (Counting, "Counting.total"),
        (WithAClassAttribute, "WithAClassAttribute.tally"),
        (lambda env: Holding(env, VISITS), "test_packing.VISITS"),
    ],
)
def test_the_rule_names_the_object(wrapper, name):
    assert name in Judge().obstacle(wrapper(gym.make("CartPole-v1")), wrapper)


def test_a_list_in_a_known_envs_class_counts_only_under_wrappers_from_elsewhere():
    assert is_packable(gym.make("Acrobot-v1"))
    assert "AcrobotEnv.AVAIL_TORQUE" in Judge().obstacle(Scaling(gym.make("Acrobot-v1")))


def test_only_envs_that_hold_no_code_from_elsewhere_skip_the_swap():
    def pendulum():
        return gym.make("Pendulum-v1")

    assert is_stock(gym.wrappers.RecordEpisodeStatistics(gym.wrappers.RescaleAction(pendulum(), 0, 1)))
    assert not is_stock(Scaling(pendulum()))
    assert not is_stock(gym.wrappers.TransformReward(pendulum(), np.random.normal))
    env = pendulum()
    env.unwrapped.np_random = np.random
    assert not is_stock(env)


def test_an_env_that_does_not_pack_is_alone_even_if_its_factory_looks_like_the_others():
    count = 2 * machine.usable_cores()

    def make(index):
        env = gym.make("CartPole-v1")
        env.pid = os.getpid()
        return Noting(env) if index % 2 else env

    with envherd.VectorEnv([functools.partial(make, index) for index in range(count)]) as envs:
        envs.reset()
        assert envs.step(np.zeros(count, int))[1].tolist() == [1] * count
        assert len(set(envs.get_attr("pid"))) == count


def test_envs_packed_on_request_keep_their_own_generators_variables_and_folder(tmp_path):
    def make(index):
        os.makedirs(tmp_path / str(index), exist_ok=True)
        os.chdir(tmp_path / str(index))
        os.environ["SLOT"] = str(10 * index)
        noise = rewarded(
            lambda _: np.random.normal() + random.random() + int(os.environ["SLOT"]) + int(os.getcwd()[-1])
        )
        return noise(gym.make("CartPole-v1"))

    def rewards(workers):
        with envherd.VectorEnv([lambda index=index: make(index) for index in range(3)], num_workers=workers) as envs:
            envs.reset(seed=0)
            return [envs.step(np.zeros(3, int))[1].tolist() for _ in range(3)]

    assert rewards(1) == rewards(3) == rewards("auto")


def setting_errors(index, when):
    def reward(_):
        found = np.geterr()["under"] == "raise"
        if when == "step":
            np.seterr(under="raise" if index else "ignore")
        return float(found)

    if when == "build" and index:
        np.seterr(under="raise")
    return rewarded(reward)(gym.make("CartPole-v1"))


@pytest.mark.parametrize("when", ["build", "step"])
@pytest.mark.parametrize("workers", [0, 1])
def test_packed_envs_keep_their_own_settings_of_numpy(when, workers):
    env_fns = [functools.partial(setting_errors, index, when) for index in (1, 0, 1)]
    with envherd.VectorEnv(env_fns, num_workers=workers) as envs:
        envs.reset(seed=0)
        envs.step([0] * 3)
        assert envs.step([0] * 3)[1].tolist() == [1, 0, 1]
        assert np.geterr()["under"] == "ignore"


def test_packed_envs_keep_their_own_callbacks_of_mujoco():
    pytest.importorskip("mujoco")

    def make(push):
        import mujoco

        env = gym.make("InvertedPendulum-v5")
        if push:
            mujoco.set_mjcb_control(lambda model, data: data.ctrl.fill(push))
        return env

    def observations(workers):
        with envherd.VectorEnv([functools.partial(make, push) for push in (1, 0, -1)], num_workers=workers) as envs:
            envs.reset(seed=0)
            return envs.step(np.zeros((3, 1), np.float32))[0]

    apart = observations(3)
    assert apart[0, 2] > apart[1, 2] > apart[2, 2] and np.array_equal(observations(1), apart)


def test_a_setting_prevents_packing_only_if_it_is_a_callback_that_keeps_state():
    mujoco = pytest.importorskip("mujoco")

    def workers_with(set_up):
        with envherd.make_vec(lambda: set_up() and gym.make("CartPole-v1"), count) as envs:
            envs.reset(seed=0)
            envs.step([0] * count)
            return envs.num_workers

    count = machine.usable_cores() + 1
    seen = []
    assert workers_with(lambda: [np.seterr(under="raise")]) < count
    assert workers_with(lambda: [mujoco.set_mju_user_warning(lambda _: None)]) < count
    assert workers_with(lambda: [mujoco.set_mju_user_warning(lambda text: seen.append(text))]) == count


@pytest.mark.parametrize("levels", [("raise", "raise"), ("raise", "warn"), ("ignore", "raise")])
def test_stock_envs_are_switched_only_if_their_settings_differ(levels):
    def make(level):
        np.seterr(under=level)
        return gym.make("CartPole-v1")

    builder = Builder(lambda env: env, ProgramSeeds.fresh())
    with np.errstate(under="ignore"):
        for index, level in enumerate(levels):
            builder.build(index, functools.partial(make, level), [])
        isolated = builder.isolated()
        assert bool(isolated) == (levels[0] != levels[1])
        for index, level in enumerate(levels):
            if isolated:
                isolated[index].enter()
            assert np.geterr()["under"] == level


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="renders through Mesa's EGL")
def test_packed_mujoco_envs_draw_in_their_own_contexts():
    pytest.importorskip("mujoco")

    def frames(workers):
        env_fns = [
            lambda name=name: gym.make(name, render_mode="rgb_array", width=48, height=48)
            for name in ("Walker2d-v5", "HalfCheetah-v5")
        ]
        with envherd.VectorEnv(
            env_fns, num_workers=workers, env_vars={"MUJOCO_GL": "egl", "EGL_PLATFORM": "surfaceless"}
        ) as envs:
            envs.reset(seed=0)
            return np.array([envs.render() for _ in range(2)])

    apart = frames(2)
    assert apart.std() > 10 and np.array_equal(frames(1), apart)


def pays_for_slowed_layers():
    """Its reward counts inner layers whose attributes have moved into a `__dict__`. All its layers are Gymnasium's."""

    def count(_):
        inner = sys._getframe(1).f_locals["self"].env  # a closure that held it would have it watched
        parts = [part for layer in (inner, inner.unwrapped) for part in gc.get_referents(layer)]
        return sum(type(part) is dict and bool({"env", "state"} & part.keys()) for part in parts)

    return gym.wrappers.TransformReward(gym.make("CartPole-v1"), count)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="other Pythons store attributes in other ways")
@pytest.mark.parametrize("recover", ["truncate", "replay"])
def test_looking_into_an_env_does_not_make_it_slower(recover):
    looked_at = pays_for_slowed_layers()
    vars(looked_at.unwrapped)
    looked_at.reset()
    assert looked_at.step(0)[1] == 1
    with envherd.VectorEnv([pays_for_slowed_layers] * 2, num_workers=1, recover=recover) as envs:
        envs.reset(seed=0)
        assert envs.step([0, 0])[1].tolist() == [0, 0]
