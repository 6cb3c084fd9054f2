import copy
import functools
import gc
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from marks import posix_only

import envherd

pytestmark = pytest.mark.by_value

ENVS, STEPS = 8, 12
WEIGHTS = {"w": np.zeros(4)}


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=17)


class Nested(gym.Env):
    observation_space = spaces.Dict(place=spaces.Box(-99, 99, (2,)), more=spaces.Tuple([spaces.Discrete(9)]))
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Dict(push=spaces.Box(-1, 1, (2,)))])
    metadata = {"envherd_pack": True}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = np.zeros(2, np.float32), int(self.np_random.integers(2, 9))
        return {"place": self.place, "more": (self.left,)}, {}

    def step(self, action):
        self.place, self.left = self.place + action[1]["push"], self.left - 1
        return {"place": self.place, "more": (self.left,)}, float(action[0]), self.left == 0, False, {}


class Once(gym.Wrapper):
    """At its 15th step it signals a process (by default its own), if it is the first to remove a file."""

    def __init__(self, fuse, number, pid=None):
        super().__init__(cartpole())
        self.fuse, self.number, self.pid, self.count, self.scale = fuse, number, pid, 0, 1.0

    def set_scale(self, scale):
        self.scale = scale

    def step(self, action):
        self.count += 1
        if self.count == 15 and self.fuse is not None and self.fuse.exists():
            self.fuse.unlink()
            os.kill(self.pid or os.getpid(), self.number)
        observation, reward, *rest = super().step(action)
        return observation, reward * self.scale, *rest


def with_one(tmp_path, *signal_and_pid):
    (fuse := tmp_path / "fuse").touch()
    return [functools.partial(Once, fuse if env == 5 else None, *signal_and_pid) for env in range(ENVS)]


def noisy(weights):
    def act(observations):
        score = observations @ weights["w"] + np.random.normal(size=len(observations))
        return (score > 0).astype(np.int64), {"score": score}

    return act


def make(env_fns=(cartpole,) * ENVS, policy_fn=noisy, weights=WEIGHTS, **options):
    options = {"steps": STEPS, "seed": 0, "groups": 4, "num_workers": 2, **options}
    return envherd.Collector(env_fns, policy_fn, weights, **options)


def train(collector, updates=range(4)):
    batches = []
    for update in updates:
        batches.append(collector.collect())
        collector.publish({"w": np.full(4, update + 1.0)})
    return batches


def collected(*arguments, **options):
    with make(*arguments, **options) as collector:
        return train(collector)


@functools.cache
def expected(lag=0):
    return collected(num_workers=0, lag=lag)


def tree_map(function, tree):
    if isinstance(tree, dict):
        return {key: tree_map(function, part) for key, part in tree.items()}
    return tuple(tree_map(function, part) for part in tree) if isinstance(tree, tuple) else function(tree)


def exactly(tree):
    return tree_map(lambda leaf: (np.asarray(leaf).dtype, np.shape(leaf), np.asarray(leaf).tobytes()), tree)


def assert_same(batches, others):
    for batch, other in zip(batches, others, strict=True):
        assert exactly(vars(batch)) == exactly(vars(other))


def pick(tree, index):
    return tree_map(lambda leaf: leaf[index], tree)


def assert_as_a_plain_loop(env_fn, batches, seed=0):
    steps, count = batches[0].rewards.shape
    envs, totals = [env_fn() for _ in range(count)], np.zeros((count, 2))
    seen = [env.reset(seed=seed + index)[0] for index, env in enumerate(envs)]
    for batch in batches:
        ends = 0
        for at in np.ndindex(steps, count):
            env = at[1]
            np.testing.assert_equal(pick(batch.observations, at), seen[env])
            seen[env], *results, _ = envs[env].step(pick(batch.actions, at))
            assert [batch.rewards[at], batch.terminations[at], batch.truncations[at]] == results
            totals[env] += results[0], 1
            if any(results[1:]):
                np.testing.assert_equal(pick(batch.final_observations, ends), seen[env])
                assert [batch.episode_returns[ends], batch.episode_lengths[ends]] == list(totals[env])
                seen[env], totals[env], ends = envs[env].reset()[0], 0, ends + 1
        assert len(batch.episode_returns) == ends and batch.valid.all()
        np.testing.assert_equal([pick(batch.last_observations, env) for env in range(count)], seen)
    assert sum(len(batch.episode_returns) for batch in batches) > 0


@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"policy_in": "caller"}, {"num_workers": 0}], ids=str)
def test_a_batch_is_what_a_plain_loop_gives(options):
    batches = collected(seed=7, groups=None, **options)
    assert_as_a_plain_loop(cartpole, batches, seed=7)
    assert any(batch.truncations.any() for batch in batches) and any(batch.terminations.any() for batch in batches)


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_batches_are_the_same_for_any_worker_count(workers, lag):
    batches = collected(num_workers=workers, lag=lag)
    assert [batch.weights_version for batch in batches] == [[0, 1, 2, 3], [0, 0, 1, 2]][lag]
    assert_same(batches, expected(lag))


@pytest.mark.parametrize("options", [{"policy_in": "caller"}, {"num_workers": 8}], ids=str)
def test_a_policy_in_the_caller_gives_the_same_and_leaves_its_generators_alone(options):
    before = exactly(np.random.get_state())
    assert_same(collected(**options), expected())
    assert exactly(np.random.get_state()) == before


def test_groups_draw_different_numbers():
    scores = expected()[0].extras["score"]
    assert len(np.unique(scores)) == scores.size


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_nested_spaces(workers, extras):
    def policy_fn(_):
        def act(seen):
            actions = seen["more"][0] % 2, {"push": np.random.uniform(-1, 1, seen["place"].shape).astype(np.float32)}
            return (actions, {"left": seen["more"][0]}) if extras else actions

        return act

    batches = collected([Nested] * 4, policy_fn, num_workers=workers)
    assert_as_a_plain_loop(Nested, batches)
    assert exactly(batches[0].extras) == exactly({"left": batches[0].observations["more"][0]} if extras else {})


class Recurrent:
    """Counts the steps of each episode, whatever the weights."""

    age = 0

    def __call__(self, observations):
        self.age = self.age + np.ones(len(observations), int)
        return np.zeros(len(observations), int), {"age": self.age}

    def reset(self, done):
        self.age[done] = 0

    def policy_fn(self, weights):
        return self


@pytest.mark.parametrize("workers", [0, 2])
def test_a_recurrent_policy_is_told_of_ends_and_each_group_has_its_own(workers):
    batches = collected(policy_fn=Recurrent().policy_fn, num_workers=workers)
    for batch in batches:
        assert list(batch.extras["age"][batch.terminations | batch.truncations]) == list(batch.episode_lengths)
    assert sum(len(batch.episode_lengths) for batch in batches) > ENVS


def test_torch_weights_and_outputs():
    torch = pytest.importorskip("torch")
    net, runs = torch.nn.Linear(4, 2), []

    def policy_fn(weights):
        net.load_state_dict(weights)

        def act(observations):
            logits = net(torch.from_numpy(observations))
            return torch.distributions.Categorical(logits=logits).sample(), {"logits": logits}

        return act

    for workers in (0, 2):
        weights = copy.deepcopy(net.state_dict())
        with make(policy_fn=policy_fn, weights=weights, num_workers=workers) as collector:
            first = collector.collect()
            collector.publish(changed := {"weight": torch.zeros(2, 4), "bias": torch.tensor([0.0, 50.0])})
            changed["bias"].neg_()  # too late: it was copied
            runs.append([first, collector.collect()])
    assert_same(*runs)
    with torch.no_grad():
        assert np.allclose(first.extras["logits"], net(torch.from_numpy(first.observations)), atol=1e-6)
    assert set(first.actions.flat) == {0, 1} and runs[1][1].actions.all()


def test_jax_weights_and_outputs():
    jnp = pytest.importorskip("jax.numpy")

    def policy_fn(weights):
        return lambda seen: (jnp.argmax(seen @ weights["w"] + weights["b"], 1), {"sum": jnp.sum(seen, 1)})

    with make(policy_fn=policy_fn, weights={"w": jnp.zeros((4, 2)), "b": jnp.array([1, 0])}, num_workers=1) as jaxed:
        first = jaxed.collect()
        jaxed.publish({"w": jnp.zeros((4, 2)), "b": jnp.array([0, 1])})
        assert not first.actions.any() and jaxed.collect().actions.all()
    assert type(first.actions) is np.ndarray
    assert np.allclose(first.extras["sum"], first.observations.sum(2), atol=1e-6)


def raises(observations):
    raise ZeroDivisionError("no luck")


def changes_extras(observations):
    return np.zeros(len(observations), int), {"ab"[np.random.randint(2)]: observations}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("act", "kind", "words"),
    [
        (raises, ZeroDivisionError, "no luck"),
        (lambda seen: np.zeros((len(seen), 3)), ValueError, "of shape (2, 3)"),
        (lambda seen: None, ValueError, "lack a `return`"),
        (lambda seen: (np.zeros(2, int), {"value": 1.0}), ValueError, "the extra 'value' of shape ()"),
        (changes_extras, ValueError, "changed its extras"),
        (None, TypeError, "policy_fn must return a function"),
    ],
)
def test_a_faulty_policy_is_named_and_not_restarted(act, kind, words, workers):
    restarts = []
    options = {"max_restarts": 2, "on_restart": restarts.append} if workers else {}
    with make(policy_fn=lambda _: act, num_workers=workers, **options) as collector:
        with pytest.raises(kind) as caught:
            collector.collect()
        text = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
        assert words in text and "policy of group 0 (envs 0" in text and not restarts
        with pytest.raises(RuntimeError):
            collector.collect()


def test_weights_of_another_structure_are_refused_and_do_no_harm():
    with make(num_workers=0) as collector:
        with pytest.raises(ValueError, match=r"weights\['w'\] was of shape \(4,\), and is of shape \(5,\)"):
            collector.publish({"w": np.zeros(5)})
        with pytest.raises(ValueError, match=r"weights\['b'\] was missing"):
            collector.publish({**WEIGHTS, "b": 1})
        assert_same(train(collector), expected())


def test_a_batch_too_large_is_refused_before_any_env_is_made(tmp_path):
    with pytest.raises(envherd.ResourceLimitError, match="fewer steps or envs"):
        make([(tmp_path / "made").touch] * 50_000, steps=1_000_000)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "options",
    [{"steps": 0}, {"lag": -1}, {"groups": 9}, {"policy_in": "gpu"}, {"lag": 1, "policy_in": "caller"}],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make(**options)


@posix_only
@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"policy_in": "caller"}], ids=str)
def test_after_ctrl_c_it_goes_on_with_the_same_batch(tmp_path, options):
    lag = options.get("lag", 0)
    with make(with_one(tmp_path, signal.SIGINT, os.getpid()), steps=16, **options) as collector:
        with pytest.raises(KeyboardInterrupt):
            collector.collect()
        assert_same(train(collector), collected(steps=16, lag=lag, num_workers=0))


@posix_only
@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"policy_in": "caller"}], ids=str)
def test_with_replay_a_killed_worker_changes_nothing(tmp_path, options):
    restarts = []
    envs = with_one(tmp_path, signal.SIGKILL)
    batches = collected(envs, recover="replay", max_restarts=1, on_restart=restarts.append, **options)
    assert len(restarts) == 1
    assert_same(batches, expected(options.get("lag", 0)))


@posix_only
@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("options", [{}, {"lag": 1}, {"policy_in": "caller"}], ids=str)
def test_without_replay_what_a_restart_made_up_is_marked(tmp_path, options):
    with make(with_one(tmp_path, signal.SIGKILL), max_restarts=1, **options) as collector:
        collector.configure("set_scale", 2.0)
        batches = train(collector)
    valid, cut, rewards, actions = (
        np.concatenate([getattr(batch, name) for batch in batches])
        for name in ("valid", "truncations", "rewards", "actions")
    )
    assert list((~valid).sum(0)) == [0] * 4 + [1] * 4
    assert cut[~valid].all() and (rewards == 2.0 * valid).all()
    assert all((batch.episode_returns == 2.0 * batch.episode_lengths).all() for batch in batches)
    unbroken = np.concatenate([batch.actions for batch in expected(options.get("lag", 0))])
    assert (actions[:, :4] == unbroken[:, :4]).all()


@pytest.mark.parametrize(("lag", "before", "after"), [(0, 2, 0), (1, 0, 2), (1, 2, 1)])
def test_a_state_goes_on_in_another_collector(lag, before, after):
    with make(recover="replay", lag=lag, num_workers=before) as collector:
        first = train(collector, range(2))
        saved = pickle.dumps(collector.state_dict())
        assert_same(first + train(collector, range(2, 4)), expected(lag))
    assert b"envherd" not in saved
    with make(weights={"w": np.full(4, 2.0)}, recover="replay", lag=lag, num_workers=after, seed=99) as collector:
        assert collector.load_state_dict(pickle.loads(saved)).all()
        assert_same(train(collector, range(2, 4)), expected(lag)[2:])


def test_loading_a_state_goes_back_to_the_weights_that_were_published_last():
    with make(recover="replay") as collector:
        train(collector, range(2))
        state = collector.state_dict()
        collector.collect()
        collector.publish({"w": np.full(4, 9.0)})
        collector.load_state_dict(state)
        assert collector.collect().weights_version == 2
        collector.publish({"w": np.full(4, 2.0)})
        collector.load_state_dict(state)
        assert_same(train(collector, range(2, 4)), expected()[2:])


@pytest.mark.slow
def test_memory_does_not_grow_over_1000_batches():
    def sizes():
        gc.collect()
        workers = sum(each.memory_info().rss for each in psutil.Process().children(recursive=True))
        return np.array([tracemalloc.get_traced_memory()[0], workers])

    with make([cartpole] * 2, steps=2, groups=None, num_workers=1, lag=1, recover="replay") as collector:
        tracemalloc.start()
        try:
            train(collector, range(100))
            readings = [sizes()]
            for _ in range(2):
                train(collector, range(1000))
                readings.append(sizes())
        finally:
            tracemalloc.stop()
    # A leak shows in both stretches. A process's resident size can also rise once, by a megabyte.
    caller, workers = np.diff(readings, axis=0).min(axis=0)
    assert caller < 100_000 and workers < 1_000_000


def test_a_worker_that_is_replaced_for_its_size_changes_nothing():
    class Growing(gym.Wrapper):
        def step(self, action):
            self.kept = np.ones(150_000_000, np.uint8) if "kept" not in vars(self) else self.kept
            return super().step(action)

    def policy_fn(weights):
        return lambda seen: (noisy(weights)(seen)[0], {"pid": np.full(len(seen), os.getpid())})

    batches = collected(
        [lambda: Growing(cartpole()), *[cartpole] * (ENVS - 1)], policy_fn, max_worker_memory=140_000_000
    )
    assert len({batch.extras["pid"][0, 0] for batch in batches}) > 1
    for batch, other in zip(batches, expected(), strict=True):
        assert exactly({**vars(batch), "extras": {}}) == exactly({**vars(other), "extras": {}})


def test_a_recorded_failure_comes_back(tmp_path):
    def policy_fn(weights):
        return raises if weights["w"][0] == 2 else noisy(weights)

    with pytest.raises(ZeroDivisionError):
        collected(policy_fn=policy_fn, num_workers=1, record=tmp_path)
    (record,) = tmp_path.iterdir()
    command = [sys.executable, "-m", "envherd", "replay", record]
    done = subprocess.run(command, capture_output=True, text=True, cwd=os.path.dirname(__file__))
    assert done.returncode == 1 and "no luck" in done.stdout + done.stderr
