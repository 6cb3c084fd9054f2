"""State that outlives an episode, in the places where programs put it: helpers, containers and replaced envs."""

import dataclasses
import itertools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers.utils import RunningMeanStd
from lasting_envs import Drift, stacked

import envherd

EXACT = [True, True], True


def play(envs, steps):
    return [envs.step(np.full(envs.num_envs, step % 2))[:4] for step in range(steps)]


def resumed(make, steps=47, before=lambda envs: None, after=lambda envs: None, **options):
    """The mask of restored envs, and whether the next 40 steps are those of the saved envs."""
    options = {"num_workers": 0, "recover": "replay", **options}
    with envherd.VectorEnv([make] * 2, **options) as envs:
        before(envs)
        envs.reset(seed=0)
        play(envs, steps)
        after(envs)
        state = pickle.dumps(envs.state_dict())
        expected = play(envs, 40)
    with envherd.VectorEnv([make] * 2, **options) as envs:
        restored = envs.load_state_dict(pickle.loads(state))[1]["restored"]
        return restored.tolist(), pickle.dumps(play(envs, 40)) == pickle.dumps(expected)


class Alternating(gym.Env):
    """A zero-sum game whose winner changes with each episode."""

    observation_space = action_space = gym.spaces.Discrete(2)
    reward_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self):
        self.winners = itertools.cycle([[1, -1], [-1, 1]])

    def reset(self, *, seed=None, options=None):
        self.rewards = itertools.repeat(next(self.winners))
        return 0, {}

    def step(self, action):
        return 0, next(self.rewards), False, False, {}


def test_a_replay_checks_each_entry_of_a_vector_reward():
    def next_episode(envs):
        envs.reset()
        play(envs, 1)

    assert resumed(Alternating, after=next_episode)[0] == [False, False]


class Teacher:
    def __init__(self, env):
        self.env = env
        self.lessons = 0

    def teach(self):
        self.lessons += 1
        self.env.unwrapped.pull = self.lessons


class Taught(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.teacher = Teacher(self)

    def reset(self, **arguments):
        self.teacher.teach()
        return super().reset(**arguments)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_kept_value_that_refers_to_the_env_refers_to_the_new_one(num_workers):
    assert resumed(stacked(Taught), keep=["teacher"], num_workers=num_workers) == EXACT


def test_an_inner_env_may_be_kept_whole():
    assert resumed(stacked(Taught, gym.Wrapper), keep=["env"]) == EXACT


@dataclasses.dataclass
class Task:
    level: int = 0
    tries: int = 0


class Trying(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.task = Task()

    def reset(self, **arguments):
        self.task.level += 1
        self.task.tries += 1
        return super().reset(**arguments)


def test_to_keep_a_part_of_an_attribute_does_not_hide_the_rest(caplog):
    assert resumed(stacked(Trying), keep=["task.level", "task.tries"]) == EXACT
    assert resumed(stacked(Trying), keep=["task.level"])[0] == [False, False]
    assert "keep=['task']" in caplog.text


class TryingLater(gym.Wrapper):
    task = None

    def reset(self, **arguments):
        self.task = self.task or Task()
        return super().reset(**arguments)


def test_a_path_that_a_new_env_lacks_says_what_to_keep():
    with pytest.raises(ValueError, match=r"keep names 'task.level'.* Name 'task' instead"):
        resumed(stacked(TryingLater), keep=["task.level"])


class OwnScaling(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.statistics = RunningMeanStd()

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.statistics.update(np.array([reward]))
        return observation, reward / np.sqrt(self.statistics.var + 1), *rest


def test_an_object_of_plain_values_is_compared(caplog):
    just_reset = {"after": lambda envs: envs.reset()}
    assert resumed(stacked(OwnScaling), keep=["statistics"], **just_reset) == EXACT
    assert resumed(stacked(OwnScaling), **just_reset)[0] == [False, False]
    assert "keep=['statistics']" in caplog.text


class Prizes(gym.Wrapper):
    """Draws only as an episode ends, so that no replay of half an episode shows a generator that was missed."""

    def __init__(self, env, make, draw):
        super().__init__(env)
        self.make, self.draw = make, draw
        self.source = make()

    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        return observation, float(self.draw(self.source)) if terminated else reward, terminated, *rest


class LatePrizes(Prizes):
    """Its generator takes the place of a None, so it never has another number of attributes."""

    def __init__(self, env):
        super().__init__(env, lambda: None, lambda source: source.random())

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.source = np.random.default_rng(seed)
        return super().reset(seed=seed, options=options)


def with_torch(env):
    torch = pytest.importorskip("torch")
    return Prizes(env, lambda: torch.Generator().manual_seed(1), lambda source: torch.rand(1, generator=source))


def nested_space():
    return gym.spaces.Dict({"goal": gym.spaces.Tuple([gym.spaces.Discrete(1000)])}, seed=1)


SOURCES = {
    "a space": lambda env: Prizes(env, lambda: gym.spaces.Discrete(1000, seed=1), lambda space: space.sample()),
    "a nested space": lambda env: Prizes(env, nested_space, lambda space: space.sample()["goal"][0]),
    "containers": lambda env: Prizes(env, lambda: {"a": [np.random.default_rng(1)]}, lambda it: it["a"][0].random()),
    "torch's": with_torch,
    "made by a reset": LatePrizes,
}


@pytest.mark.parametrize("wrapper", SOURCES.values(), ids=SOURCES)
def test_generators_are_found(wrapper):
    assert resumed(lambda: wrapper(gym.make("CartPole-v1"))) == EXACT


class Switching(gym.Wrapper):
    """Builds the env inside it anew for each task, and for each seed, as PettingZoo's card games do."""

    def __init__(self):
        super().__init__(gym.wrappers.NormalizeReward(Drift()))

    def set_task(self, pull):
        self.env = gym.wrappers.NormalizeReward(Drift())
        self.unwrapped.pull = pull

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.set_task(self.unwrapped.pull)
        return super().reset(seed=seed, options=options)


@pytest.mark.parametrize("steps", [2, 47])
@pytest.mark.parametrize("after", [lambda envs: None, lambda envs: envs.reset()], ids=["running", "just reset"])
def test_an_inner_env_that_was_replaced_is_followed(steps, after):
    assert resumed(Switching, steps, before=lambda envs: envs.configure("set_task", 2.0), after=after) == EXACT


class Remembering(gym.Wrapper):
    """It holds the env's first generator, which a seed then replaces."""

    def __init__(self, env, hold):
        super().__init__(env)
        self.unwrapped.first = hold(env.np_random)


@pytest.mark.parametrize("hold", [lambda it: it, lambda it: [it], lambda it: (it,)], ids=["bare", "list", "tuple"])
def test_two_generators_that_are_one_in_a_new_env_are_parted(hold):
    assert resumed(lambda: Remembering(Drift(), hold)) == EXACT
