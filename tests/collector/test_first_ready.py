"""`first_ready`, `rollouts=` and `lag` in the caller. The oracles are the lockstep collector and a plain loop."""

import collections
import contextlib
import copy
import functools
import gc
import os
import pickle
import random
import signal
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from marks import posix_only
from test_collector import cartpole, exactly, pick, tree_map

import envherd

pytestmark = [pytest.mark.timeout(120), pytest.mark.by_value]

ENVS, STEPS = 3, 5
KEYS = ["env_id", "elapsed_step"]


class Uneven(gym.Env):
    """Its results follow from its seed and its actions, and its pace from chance. It has text and vector rewards."""

    observation_space = spaces.Dict(place=spaces.Box(0, 2**31, (2,), np.int64), word=spaces.Text(9))
    action_space = spaces.Dict(move=spaces.Discrete(5))
    reward_space = spaces.Box(0, 9, (2,), np.float64)

    def __init__(self, pause=0.0):
        self.pause = pause

    def seen(self):
        time.sleep(self.pause * random.SystemRandom().random())
        return {"place": np.array([self.place, self.left]), "word": "a" * (1 + self.place % 5)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = int(self.np_random.integers(1000)), int(self.np_random.integers(1, 9))
        return self.seen(), {"left": self.left}

    def step(self, action):
        self.place, self.left = (self.place * 31 + int(action["move"])) % 1009, self.left - 1
        ended = self.left == 0
        reward = np.array([self.place % 7, 1.0])
        return self.seen(), reward, ended and self.place % 2 == 0, ended and self.place % 2 == 1, {"left": self.left}

    def pid(self):
        return os.getpid()


UNEVEN = [functools.partial(Uneven, pause) for pause in (0.004, 0.0, 0.001)]


def by_row(weights):
    def act(seen, infos):
        assert (infos["left"] == seen["place"][:, 1]).all()
        extras = {
            "version": np.full(len(seen["word"]), weights),
            "who": (infos["env_id"], {"at": infos["elapsed_step"]}),
        }
        return {"move": (seen["place"][:, 0] + weights) % 5}, extras

    return act


def make(env_fns=UNEVEN, policy_fn=by_row, weights=0, **options):
    usual = {"steps": STEPS, "seed": 0, "policy_in": "caller", "first_ready": True, "num_workers": len(env_fns)}
    infos = {"infos": ["left", *KEYS], "policy_infos": ["left", *KEYS]} if policy_fn is by_row else {}
    return envherd.Collector(env_fns, policy_fn, weights, **{**usual, **infos, **options})


def train(collector, shapes):
    batches = []
    for rollouts in shapes:
        batches.append(collector.collect(rollouts=rollouts))
        collector.publish(collector.weights_version + 1)
    return batches


def plainly(batch):
    return tree_map(lambda leaf: (np.asarray(leaf).dtype, np.asarray(leaf).tolist()), vars(batch)), batch.episode_infos


def assert_each_env_as_a_plain_loop(batches):
    """So no step is lost or given twice, and each lies where it should."""
    envs = [Uneven() for _ in range(ENVS)]
    seen = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    totals = [np.zeros(2) for _ in envs]
    for batch in batches:
        ends = {at: row for row, at in enumerate(zip(*np.nonzero(batch.terminations | batch.truncations), strict=True))}
        assert batch.valid.all() and batch.weights_version == batch.weights_versions.min()
        assert (batch.weights_versions == batch.extras["version"]).all()
        assert (batch.actions["move"] == (batch.observations["place"][..., 0] + batch.weights_versions) % 5).all()
        for column, env in enumerate(batch.env_ids):
            for at in ((step, column) for step in range(STEPS)):
                np.testing.assert_equal(pick(batch.observations, at), seen[env])
                assert pick(batch.extras["who"], at) == (env, {"at": totals[env][1]})
                seen[env], *results, info = envs[env].step(pick(batch.actions, at))
                totals[env] += results[0]
                np.testing.assert_equal([batch.rewards[at], batch.terminations[at], batch.truncations[at]], results)
                assert [batch.infos[key][at] for key in ("left", *KEYS)] == [info["left"], env, totals[env][1]]
                if at in ends:
                    np.testing.assert_equal(pick(batch.final_observations, ends[at]), seen[env])
                    np.testing.assert_equal(batch.episode_returns[ends[at]], totals[env])
                    assert (batch.episode_lengths[ends[at]], batch.episode_infos[ends[at]]) == (totals[env][1], info)
                    seen[env], totals[env] = envs[env].reset()[0], np.zeros(2)
            np.testing.assert_equal(pick(batch.last_observations, column), seen[env])


@functools.cache
def lockstep(lag):
    with make(first_ready=False, policy_in="workers", num_workers=0, lag=lag) as collector:
        return train(collector, [None] * 5)


@pytest.mark.parametrize(("lag", "workers"), [(0, 3), (1, 3), (2, 2), (1, 0)])
def test_a_plain_collect_is_the_same_as_in_lockstep(lag, workers):
    with make(lag=lag, num_workers=workers) as collector:
        batches = train(collector, [None] * 5)
    assert list(map(plainly, batches)) == list(map(plainly, lockstep(lag)))
    assert_each_env_as_a_plain_loop(batches)


def test_workers_supply_the_ids_and_keep_nested_extras_too():
    with make(first_ready=False, policy_in="workers", num_workers=2) as collector:
        assert list(map(plainly, train(collector, [None] * 5))) == list(map(plainly, lockstep(0)))


@pytest.mark.slow
@pytest.mark.parametrize("lag", [0, 1])
def test_no_step_is_lost_or_doubled_whatever_is_asked_for_and_through_saves(lag):
    draw = random.Random(lag)
    batches = []
    with make(lag=lag, recover="replay") as one, make(lag=1 - lag, recover="replay", num_workers=2, seed=9) as other:
        for _ in range(6):
            shapes = draw.choices([None, 1, 2, 2, 7], k=4)
            batches += train(one, shapes)
            assert [batch.rewards.shape for batch in batches[-4:]] == [(STEPS, each or ENVS, 2) for each in shapes]
            saved = pickle.dumps(one.state_dict())
            assert b"envherd" not in saved
            train(one, [2])
            other.publish(pickle.loads(saved)["weights_version"])
            assert other.load_state_dict(pickle.loads(saved)).all()
            one, other = other, one
    assert_each_env_as_a_plain_loop(batches)
    assert any((batch.weights_versions[0] < batch.weights_versions[-1]).any() for batch in batches)


class Gated(gym.Wrapper):
    """Its steps wait until a file is there."""

    def __init__(self, gate):
        super().__init__(Uneven())
        self.gate = gate

    def step(self, action):
        while not self.gate.exists():
            time.sleep(0.005)
        return super().step(action)


def test_an_env_that_is_stuck_holds_up_no_other_and_loses_nothing(tmp_path):
    with make([functools.partial(Gated, tmp_path / "gate"), Uneven, Uneven]) as collector:
        batches = train(collector, [4, 4])
        assert all(0 not in batch.env_ids for batch in batches)
        (tmp_path / "gate").touch()
        batches += train(collector, [None, 3])
    assert list(batches[2].weights_versions[:, 0]) == [0, 2, 2, 2, 2]
    assert_each_env_as_a_plain_loop(batches)


def test_a_thread_collects_one_batch_ahead_with_weights_of_its_own():
    rows, second_is_whole, learning = collections.Counter(), threading.Event(), threading.Event()

    def policy_fn(weights):
        def act(observations):
            if rows.total() >= ENVS * STEPS:
                learning.wait()
            rows[weights["w"][0]] += len(observations)
            if rows.total() == 2 * ENVS * STEPS:
                second_is_whole.set()
            return np.zeros(len(observations), int)

        return act

    weights = {"w": np.zeros(10_000)}
    with make([cartpole] * ENVS, policy_fn, weights, lag=1, num_workers=1) as collector:
        collector.collect()
        weights["w"] += 1
        collector.publish(weights)
        weights["w"] += 1
        assert len(collector.stats()) == 1  # which does not wait for the thread
        learning.set()
        assert second_is_whole.wait(60)
        collector.set_reset_options(None)  # which does
        assert rows == {0: 2 * ENVS * STEPS}
        assert [collector.collect().weights_version for _ in range(2)] == [0, 1] and set(rows) == {0, 1}
    assert "envherd-collector" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_an_error_in_the_thread_comes_out_of_the_next_collect(closed):
    def policy_fn(weights):
        return lambda observations: np.full(len(observations), 1 // (1 - weights))

    collector = make([cartpole], policy_fn, lag=1)
    train(collector, [None, None])
    with pytest.raises(ZeroDivisionError) as caught:
        collector.collect()
    assert "policy of group 0" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="cannot go on"):
        collector.collect()
    if closed:
        collector.close()
    del collector, caught
    gc.collect()


def test_a_dropped_collector_ends_its_thread_while_an_env_is_stuck(tmp_path):
    collector = make([functools.partial(Gated, tmp_path / "gate")], lag=1, timeout=30)
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        collector.collect()
    (tmp_path / "gate").touch()
    del collector
    gc.collect()
    assert "envherd-collector" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("lag", [0, 1])
def test_after_ctrl_c_it_goes_on(lag):
    asked = threading.Event()

    def policy_fn(weights):
        def act(*given):
            if asked.is_set():
                asked.clear()
                signal.raise_signal(signal.SIGINT)
            return by_row(weights)(*given)

        return act

    keys = ["left", *KEYS]
    batches = []
    with make(policy_fn=policy_fn, lag=lag, infos=keys, policy_infos=keys) as collector:
        for interrupted, then in [(None, None), (20, 20), (30, None)]:
            collector.set_reset_options(None)  # now nothing runs until `collect`
            asked.set()
            with pytest.raises(KeyboardInterrupt):
                collector.collect(interrupted)
            batches += train(collector, [then])
    assert_each_env_as_a_plain_loop(batches)


@posix_only
@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize(("lag", "recover"), [(0, "replay"), (1, "replay"), (1, "truncate")])
def test_a_killed_worker_is_replayed_or_marked(lag, recover):
    threads = []
    options = {"max_restarts": 1, "on_restart": lambda _: threads.append(threading.current_thread())}
    with make(lag=lag, recover=recover, **options) as collector:
        batches = train(collector, [2, 2])
        os.kill(collector.stats()[0].pid, signal.SIGKILL)
        batches += train(collector, [None] * 5)
    assert threads == [threading.main_thread()]
    if recover == "replay":
        assert_each_env_as_a_plain_loop(batches)
    else:
        assert_one_cut(batches, env=0)


def assert_one_cut(batches, env):
    def steps(get):
        return np.concatenate(
            [get(batch)[:, column] for batch in batches for column in np.flatnonzero(batch.env_ids == env)]
        )

    (made_up,) = np.flatnonzero(~steps(lambda batch: batch.valid))
    assert steps(lambda batch: batch.truncations)[made_up]
    assert list(steps(lambda batch: batch.rewards)[:, 1]) == list(steps(lambda batch: batch.valid))
    assert steps(lambda batch: batch.extras["who"][1]["at"])[made_up + 1] == 0
    assert all((batch.episode_returns[:, 1] == batch.episode_lengths).all() for batch in batches)


def state_with_an_open_rollout(collector):
    batches = []
    while True:
        batches += train(collector, [1])
        state = collector.state_dict()
        if open_ones := [each["env"] for each in state["rollouts"] if len(each["rewards"]) < STEPS]:
            return batches, state, open_ones[0]


def test_an_open_rollout_is_cut_if_its_episode_does_not_come_back():
    with make(recover="replay") as collector:
        batches, state, env = state_with_an_open_rollout(collector)
        for damage in ({"env": 7}, {"rewards": np.zeros(0)}, {"observations": []}):
            with pytest.raises(ValueError, match=r"damaged: .*a rollout"):
                collector.load_state_dict({**state, "rollouts": [{**state["rollouts"][0], **damage}]})
        state["envs"]["envs"][env].update(episode=None, obstacle="it is a test")
        assert list(collector.load_state_dict(state)) == [each != env for each in range(ENVS)]
        batches += train(collector, [None] * (len(state["rollouts"]) + 2))
    assert_one_cut(batches, env)
    other = make(recover="replay", first_ready=False, num_workers=0)
    with other, pytest.raises(ValueError, match="first_ready=True and steps=5"):
        other.load_state_dict(state)


class Counting:
    """Counts each episode's steps, in a memory with a row for each env."""

    def __init__(self, weights):
        self.memory = np.zeros(ENVS, int)

    def __call__(self, observations, infos):
        ids = infos["env_id"]
        self.memory[ids[infos["elapsed_step"] == 0]] = 0
        self.memory[ids] += 1
        return np.random.randint(2, size=len(ids)), {"count": self.memory[ids]}


def test_a_kept_memory_and_the_generators_go_through_publish_and_load():
    before = exactly(np.random.get_state())
    options = {"policy_infos": KEYS, "infos": KEYS, "keep": ["memory"], "recover": "replay", "num_workers": 0}
    with make([cartpole] * ENVS, Counting, **options) as one, make([cartpole] * ENVS, Counting, **options) as other:
        train(one, [2, 2])
        assert other.load_state_dict(one.state_dict()).all()
        for batch in train(other, [2] * 8):
            assert (batch.extras["count"] == batch.infos["elapsed_step"]).all()
    assert exactly(np.random.get_state()) == before


def test_an_envs_own_keys_are_not_replaced():
    class Named(gym.Wrapper):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"env_id": "pole"}

    def policy_fn(weights):
        return lambda seen, infos: (np.zeros(len(seen), int), {"id": infos["env_id"], "given": infos["_env_id"]})

    with make([lambda: Named(cartpole())], policy_fn, policy_infos=KEYS, num_workers=0) as collector:
        extras = collector.collect().extras
    assert list(extras["id"][:2, 0]) == ["pole", None] and list(extras["given"][:2, 0]) == [True, False]


def test_a_list_in_the_weights_may_change_its_length():
    def policy_fn(weights):
        return lambda seen: (np.zeros(len(seen), int), {"rivals": np.full(len(seen), len(weights["rivals"]))})

    with make([cartpole], policy_fn, {"rivals": [], "pair": (1, 2)}, num_workers=0) as collector:
        for count in (2, 3, 1):
            collector.publish({"rivals": [np.zeros(2)] * count, "pair": (1, 2)})
            assert (collector.collect().extras["rivals"] == count).all()
        with pytest.raises(ValueError, match=r"weights\['rivals'\]\[0\] was of shape \(2,\), and is of shape \(3,\)"):
            collector.publish({"rivals": [np.zeros(3)] * 2, "pair": (1, 2)})
        with pytest.raises(ValueError, match=r"weights\['pair'\]\[2\] was missing"):
            collector.publish({"rivals": [], "pair": (1, 2, 3)})


def test_what_is_on_a_device_stays_there():
    """Torch's meta device has no data, so any trip through the CPU would raise."""
    torch = pytest.importorskip("torch")
    net = torch.nn.Linear(4, 2, device="meta")

    def policy_fn(weights):
        assert weights["net"].weight is weights["tied"] is not net.weight
        return lambda seen: (np.zeros(len(seen), int), {"out": (weights["net"](torch.as_tensor(seen, device="meta")),)})

    weights = {"net": net, "tied": net.weight}
    with make([cartpole] * 2, policy_fn, weights, num_workers=0, recover="replay") as collector:
        collector.collect(rollouts=1)
        collector.load_state_dict(collector.state_dict())
        (out,) = collector.collect(rollouts=3).extras["out"]
    assert (out.device.type, out.shape, out.requires_grad) == ("meta", (STEPS, 3, 2), False)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_thread_never_undoes_the_updates_of_a_learner_that_publishes_copies(is_shared):
    torch = pytest.importorskip("torch")
    agent = torch.nn.Linear(4, 2)
    agent.register_buffer("calls", torch.zeros(()))
    actor = agent if is_shared else copy.deepcopy(agent)
    torch.nn.init.zeros_(agent.bias)
    updates = 0

    def policy_fn(weights):
        actor.load_state_dict(weights)

        def act(seen):
            actor.calls += 1  # the policy's own changes are no fault
            return actor(torch.from_numpy(seen)).argmax(1)

        return act

    refusal = pytest.raises(ValueError, match=r"changes too.*network of its own")
    with (
        make([cartpole], policy_fn, copy.deepcopy(agent.state_dict()), lag=1) as collector,
        refusal if is_shared else contextlib.nullcontext(),
    ):
        for _ in range(4):
            collector.collect()
            with torch.no_grad():
                agent.bias += 1
            updates += 1
            collector.publish(copy.deepcopy(agent.state_dict()))
    assert agent.bias.tolist() == [updates] * 2


def test_a_thread_may_not_load_weights_into_the_learners_network():
    torch = pytest.importorskip("torch")
    agent = torch.nn.Linear(4, 2)
    actor = copy.deepcopy(agent)

    def policy_fn(weights):
        actor.load_state_dict(weights)
        assert agent is not actor and not torch.is_grad_enabled()
        return lambda seen: actor(torch.from_numpy(seen)).argmax(1)

    with make([cartpole], policy_fn, actor.state_dict(), lag=1) as collector, torch.no_grad():
        collector.collect()
        collector.publish(agent.state_dict())
        with pytest.raises(ValueError, match="network of its own"):
            collector.publish(actor.state_dict())


@pytest.mark.parametrize(
    ("options", "words"),
    [({"groups": 1}, "leave groups out"), ({"policy_in": "workers"}, "needs policy_in='caller'")],
)
def test_a_mode_that_cannot_work_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        make(**options)


def test_a_reset_and_bad_numbers_of_rollouts_are_refused():
    class Resetting(Counting):
        def reset(self, done):
            pass

    with make([cartpole], Resetting, num_workers=0) as collector, pytest.raises(ValueError, match="elapsed_step"):
        collector.collect()
    with make(first_ready=False, num_workers=0) as collector, pytest.raises(ValueError, match="first_ready=True"):
        collector.collect(rollouts=2)
    with make(num_workers=0) as collector:
        for rollouts in (0, 1.5, 10**9):
            with pytest.raises((ValueError, TypeError), match="rollouts"):
                collector.collect(rollouts=rollouts)
        assert collector.collect(rollouts=1).valid.shape == (STEPS, 1)
