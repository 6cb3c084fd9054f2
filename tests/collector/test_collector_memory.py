"""A policy's memory: it is each env's own, and is never lost in silence."""

import contextlib
import functools
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
from support import kill

import envherd


class Clock(gym.Env):
    """It observes the steps of its episode, which is what the policies here count."""

    observation_space = gym.spaces.Box(0, 99, (1,), np.int64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.now = 0
        return np.array([0]), {}

    def step(self, action):
        self.now += 1
        return np.array([self.now]), 0.0, self.now == self.length, False, {}


class Counter:
    def __init__(self, weights=None):
        self.age = None
        self.lock = threading.Lock()

    def __getstate__(self):
        return {"age": self.age}

    def load(self, weights):
        return self

    def __call__(self, observations):
        age = np.zeros(len(observations), int) if self.age is None else self.age
        self.age = age + 1
        return np.zeros(len(observations), int), {"age": age}

    def reset(self, done):
        self.age[done] = 0


class Outer:
    """It stays, and makes its core anew for each version."""

    def load(self, weights):
        self.core = Counter()
        return self

    def __call__(self, observations):
        return self.core(observations)

    def reset(self, done):
        self.core.reset(done)


def passing_on(counter, weights):
    def act(observations):
        return counter(observations)

    act.reset = counter.reset
    return act


def opened(policy_fn, **options):
    env_fns = [functools.partial(Clock, length) for length in (3, 5, 7, 11)]
    return envherd.Collector(env_fns, policy_fn, 0, **{"steps": 4, "num_workers": 0, **options})


def assert_counts_steps(collector):
    for version in range(1, 4):
        batch = collector.collect()
        assert batch.extras["age"].tolist() == batch.observations[..., 0].tolist()
        collector.publish(version)


@pytest.mark.parametrize(("options", "workers"), [({"num_workers": "auto"}, 4), ({"num_workers": 2, "groups": 1}, 2)])
def test_a_policy_in_the_caller_sees_all_envs_at_once_and_they_keep_their_workers(options, workers):
    with opened(Counter().load, policy_in="caller", **options) as collector:
        assert (collector.groups, collector.num_workers) == (1, workers)
        assert_counts_steps(collector)


IN_A_MODULE = Counter()


def from_the_module(weights):
    return IN_A_MODULE


@pytest.mark.parametrize(
    ("policy_fn", "options"),
    [
        (Counter().load, {"policy_in": "caller"}),
        (functools.partial(passing_on, Counter()), {"policy_in": "caller"}),
        (from_the_module, {"num_workers": 1}),
    ],
)
def test_groups_that_would_share_a_memory_are_refused(policy_fn, options):
    with opened(policy_fn, groups=2, **options) as collector, pytest.raises(ValueError, match="Pass groups=1"):
        collector.collect()


@pytest.mark.parametrize("options", [{"policy_in": "caller"}, {"num_workers": 1}], ids=str)
def test_a_kept_memory_moves_to_the_act_of_new_weights(options):
    with opened(Counter, keep=["age"], groups=2, **options) as collector:
        assert_counts_steps(collector)


def test_a_kept_memory_moves_to_a_new_part_of_the_same_act():
    with opened(Outer().load, keep=["core.age"]) as collector:
        assert_counts_steps(collector)


def test_policy_fn_may_change_a_kept_attribute_of_an_act_that_stays():
    class Versions:
        count = 0

        def load(self, weights):
            self.count += 1
            return self

        def __call__(self, observations):
            return np.full(len(observations), self.count % 2)

    with opened(Versions().load, keep=["count"]) as collector:
        assert collector.collect().actions.all()
        collector.publish(1)
        assert not collector.collect().actions.any()


def test_a_memory_that_new_weights_would_lose_is_named():
    with opened(Counter) as collector, pytest.raises(ValueError, match=r"add \['age'\] to keep="):
        assert_counts_steps(collector)


def test_a_new_act_may_use_a_memory_that_stays():
    with opened(functools.partial(passing_on, Counter())) as collector:
        assert_counts_steps(collector)


class Decaying(Counter):
    calls = 0

    def __call__(self, observations):
        self.calls += 1
        return super().__call__(observations)


def with_a_generator(weights):
    rng = np.random.default_rng(0)
    return lambda observations: rng.integers(2, size=len(observations))


def decorated(weights):
    draw = np.random.default_rng(0).integers
    calls = 0

    def count():
        nonlocal calls
        calls += 1

    @contextlib.contextmanager
    def quietly():
        yield

    @quietly()
    def act(observations):
        return count() or draw(2, size=len(observations))

    return act


def with_a_built_in_method(weights):
    draw = random.Random(0).getrandbits
    shared = random.getrandbits
    return lambda observations: np.array([draw(1) * shared(1) for _ in observations])


@pytest.mark.parametrize(
    ("policy_fn", "keep", "names"),
    [
        (Decaying, ["age"], ["calls"]),
        (with_a_generator, [], ["rng"]),
        (decorated, [], ["count.calls", "draw"]),
        (with_a_built_in_method, [], ["draw"]),
    ],
)
def test_a_policy_that_changes_what_is_not_kept_is_not_called_restored(policy_fn, keep, names, caplog):
    with opened(policy_fn, keep=keep, recover="replay", num_workers=1, max_restarts=1) as collector:
        collector.collect()
        assert not collector.load_state_dict(collector.state_dict()).any()
        assert caplog.text.count(f"add {names} to keep=") == 1
        collector.collect()
        kill(collector.stats()[0].pid)
        collector.collect()
        assert caplog.text.count(f"add {names} to keep=") == 2


class CountingInItsClass(Counter):
    total = 0

    def __call__(self, observations):
        type(self).total += 1
        return super().__call__(observations)


class CountingInAGenerator(Counter):
    def __init__(self, weights):
        super().__init__()
        self.total = (number for number in range(1000))

    def __call__(self, observations):
        next(self.total)
        return super().__call__(observations)


@pytest.mark.parametrize("policy_fn", [CountingInItsClass, CountingInAGenerator])
def test_nor_is_one_whose_count_has_no_pickle_or_lies_in_its_class(policy_fn, caplog):
    with opened(policy_fn, keep=["age"], recover="replay", num_workers=0) as collector:
        collector.collect()
        assert not collector.load_state_dict(collector.state_dict()).any()
    assert "add ['total'] to keep=" in caplog.text


def test_with_all_of_it_kept_it_is_restored(caplog):
    with opened(Decaying, keep=["age", "calls"], recover="replay") as collector:
        assert_counts_steps(collector)
        assert collector.load_state_dict(collector.state_dict()).all()
        assert_counts_steps(collector)
    assert not caplog.text


def test_the_half_of_a_torch_state_that_is_left_out_is_named(caplog):
    torch = pytest.importorskip("torch")

    class Network(torch.nn.Module):
        def __init__(self, weights):
            super().__init__()
            self.cell = torch.nn.LSTMCell(1, 2)
            self.register_buffer("hidden", torch.zeros(4, 2))
            self.cell.register_buffer("state", torch.zeros(4, 2))

        @torch.no_grad()
        def forward(self, seen):
            self.hidden, self.cell.state = self.cell(torch.as_tensor(seen).float(), (self.hidden, self.cell.state))
            return self.hidden.argmax(1)

    with opened(Network, keep=["hidden"], recover="replay") as collector:
        collector.collect()
        assert not collector.load_state_dict(collector.state_dict()).any()
    assert "add ['cell.state'] to keep=" in caplog.text
