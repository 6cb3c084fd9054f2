"""What AsyncVectorEnv's users rely on, and the places where we do better."""

import functools
import multiprocessing
import os
import pickle
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from envs import Random, Scripted, scripted, zeros
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from support import assert_same, note, report, wait_until

import envherd
from envherd._runtime.system import machine

pytestmark = pytest.mark.by_value


@pytest.fixture
def envs():
    with envherd.VectorEnv(scripted(3), num_workers=2) as envs:
        envs.reset(seed=np.int64(5))
        yield envs


def gate(folder):
    """A function that waits until `note(folder, "open")`."""
    return functools.partial(wait_until, (folder / "open").exists, 100)


def test_attributes_calls_and_rendering(envs):
    assert isinstance(envs, gym.vector.VectorEnv)
    assert envs.metadata == {**Scripted.metadata, "autoreset_mode": AutoresetMode.NEXT_STEP}
    assert envs.np_random_seed == (5, 6, 7)
    assert [type(generator) for generator in envs.np_random] == [np.random.Generator] * 3
    assert [frame[0, 0, 0] for frame in envs.render()] == [0, 1, 2]
    assert envs.call("run", function=lambda: 7) == (7, 7, 7)
    envs.set_attr("level", [1, 2, 3])
    assert envs.get_attr("level") == (1, 2, 3)
    envs.set_attr("level", np.ones(3))
    assert_same(envs.get_attr("level"), (np.ones(3),) * 3)


def test_mistakes_leave_the_envs_usable_and_in_step(envs):
    mistakes = [
        (ValueError, "each of 3 envs, got 2", lambda: envs.step(np.zeros(2, int))),
        (ValueError, "each of 3 envs", lambda: envs.step(1)),
        (AttributeError, "levle", lambda: envs.get_attr("levle")),
        (ValueError, "use `step` directly", lambda: envs.call("step", 0)),
        (ValueError, "Got `2` values for 3", lambda: envs.set_attr("level", [1, 2])),
        (ValueError, "length must match", lambda: envs.reset(seed=[1])),
        (ValueError, "non-negative", lambda: envs.reset(seed=-1)),
        (TypeError, "must be a numpy array", lambda: envs.reset(options={"reset_mask": [True] * 3})),
        (ValueError, "at least one True", lambda: envs.reset(options={"reset_mask": np.zeros(3, bool)})),
        (Exception, "an argument of .* cannot be pickled", lambda: envs.call("run", threading.Lock())),
        (
            Exception,
            "result of the call of 'run' cannot be pickled",
            lambda: envs.call("run", lambda: threading.Lock()),
        ),
        (ValueError, "distinct", lambda: envs.send([0, 0], [1, 1])),
        (NoAsyncCallError, "prior call to `send`", envs.recv),
    ]
    for step, (kind, message, mistake) in enumerate(mistakes, 1):
        with pytest.raises(kind, match=message):
            mistake()
        assert envs.step(zeros(envs))[0][:, 2].tolist() == [step] * 3


def test_async_forms_raise_gymnasiums_errors(envs):
    begin = {
        "reset": envs.reset_async,
        "step": lambda: envs.step_async(zeros(envs)),
        "call": lambda: envs.call_async("pid"),
    }
    for name, start in begin.items():
        wait = getattr(envs, f"{name}_wait")
        with pytest.raises(NoAsyncCallError, match=f"Calling `{name}_wait` without any prior call to `{name}_async`"):
            wait()
        start()
        for other, again in begin.items():
            message = f"Calling `{other}_async` while waiting for a pending call to `{name}` to complete"
            with pytest.raises(AlreadyPendingCallError, match=message) as caught:
                again()
            assert caught.value.name == name
        assert wait(timeout=60)
    envs.close()
    envs.close(timeout=1, terminate=True)
    for use in (envs.reset, envs.render, envs.step_wait, lambda: envs.step(zeros(envs))):
        with pytest.raises(ClosedEnvironmentError, match=r"after a call to `close\(\)`"):
            use()


@pytest.mark.parametrize("then", ["wait again", "step"])
def test_a_timed_out_wait_leaves_the_envs_in_step(tmp_path, then, caplog):
    with envherd.VectorEnv(scripted(2, {0: {1: gate(tmp_path)}})) as envs:
        envs.reset()
        envs.step_async(zeros(envs))
        with pytest.raises(multiprocessing.TimeoutError, match=r"`step_wait` has timed out after 0\.05 second"):
            envs.step_wait(0.05)
        note(tmp_path, "open")
        if then == "wait again":
            assert envs.step_wait()[0][:, 2].tolist() == [1, 1]
        assert envs.step(zeros(envs))[0][:, 2].tolist() == [2, 2]
        assert ("results are lost" in caplog.text) == (then == "step")


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"env_fns": []}, ValueError, "env_fns is empty"),
        ({"env_fns": [Scripted()]}, TypeError, r"env_fns\[0\] must be a function"),
        ({"env_fns": "CartPole-v1"}, TypeError, "make_vec"),
        ({"env_fns": [lambda: None]}, TypeError, "lack a `return`"),
        ({"max_concurrency": 1.5}, ValueError, "positive integer"),
        ({"worker": print}, ValueError, "custom `worker`"),
        ({"num_workers": -1}, ValueError, "num_workers must be at least 0"),
        ({"num_workers": "all"}, ValueError, "'auto' or an integer"),
        ({"timeuot": 3}, TypeError, "Did you mean 'timeout'"),
        ({"timeout": -1}, ValueError, "more than 0 seconds"),
        ({"autoreset_mode": "next"}, ValueError, "NextStep"),
        ({"observation_mode": "any"}, ValueError, "observation_mode"),
        ({"env_vars": {"A": None}}, TypeError, r"env_vars\['A'\]"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, kind, message):
    with pytest.raises(kind, match=message):
        envherd.VectorEnv(**{"env_fns": scripted(1), **arguments})


@pytest.mark.parametrize("num_workers", [1, 2])
def test_one_env_object_from_two_factories_is_refused(num_workers):
    env = gym.wrappers.TimeLimit(Scripted(), 5)
    with pytest.raises(ValueError, match=r"env_fns\[0\] and env_fns\[1\] returned the same env"):
        envherd.VectorEnv([lambda: env, lambda: gym.wrappers.TimeLimit(env, 9)], num_workers=num_workers)


def test_observation_modes():
    env_fns = [functools.partial(Random, spaces.Box(0, high, (2,)), spaces.Discrete(2)) for high in (1, 2)]
    with pytest.raises(RuntimeError, match="observation spaces are not equivalent"):
        envherd.VectorEnv(env_fns)
    with pytest.raises(RuntimeError, match="action space different"):
        envherd.VectorEnv([functools.partial(Random, spaces.Discrete(2), spaces.Discrete(n)) for n in (2, 3)])
    for mode in ("different", (spaces.Box(0, 9, (2, 2)), spaces.Box(0, 9, (2,)))):
        theirs = gym.vector.SyncVectorEnv(env_fns, observation_mode=mode)
        with envherd.VectorEnv(env_fns, True, True, "fork", False, None, mode) as ours:
            assert ours.observation_space == theirs.observation_space
            assert_same(ours.reset(seed=0), theirs.reset(seed=0))


class Echo(gym.Env):
    """Keeps its actions, reuses one array for everything that it returns, and gives the info it is told to."""

    observation_space = spaces.Box(0, 99, (2,), np.float64)
    action_space = spaces.Box(0, 1, (2,), np.float32)

    def __init__(self):
        self.kept, self.buffer, self.info, self.done = [], np.zeros(2), {}, False

    def reset(self, *, seed=None, options=None):
        self.buffer[:] = 0
        return self.buffer, self.info

    def step(self, action):
        self.kept.append(action)
        self.buffer += 1
        return self.buffer, 0, self.done, False, self.info

    def reuse_in_info(self, nested):
        self.info = {"inner": {"array": self.buffer}} if nested else {"array": self.buffer}


def test_actions_arrive_uncast_and_may_be_kept():
    batches = [np.full((2, 2), value, dtype) for value, dtype in enumerate(["f8", "f8", "f2", "u1", ">f4", "c8"])]
    with envherd.VectorEnv([Echo] * 2, num_workers=1) as envs:
        envs.reset()
        for batch in batches:
            envs.step(batch)
        assert_same(envs.get_attr("kept")[1], [batch[1] for batch in batches])


@pytest.mark.parametrize("nested", [False, True])
def test_final_observation_and_info_survive_an_env_that_reuses_its_array(nested):
    with envherd.VectorEnv([Echo], autoreset_mode=AutoresetMode.SAME_STEP) as envs:
        envs.reset()
        envs.call("reuse_in_info", nested)
        envs.set_attr("done", True)
        observations, *_, infos = envs.step(np.zeros((1, 2)))
    final = infos["final_info"]["inner"] if nested else infos["final_info"]
    assert (observations[0, 0], infos["final_obs"][0][0], final["array"][0, 0]) == (0, 1, 1)


def test_infos_are_widened_and_never_cut():
    cases = [
        ([0, 0.7], np.array([0, 0.7])),
        ([True, 3], np.array([1, 3])),
        ([np.float32(1), 0.1], np.array([1, 0.1])),
        ([0.5, 2], np.array([0.5, 2])),
        ([1, "one"], np.array([1, "one"], object)),
        ([1, 2**70], np.array([1, 2**70], object)),
    ]
    with envherd.VectorEnv([Echo] * 2) as envs:
        for values, expected in cases:
            envs.set_attr("info", [{"x": value} for value in values])
            column = envs.reset()[1]["x"]
            assert (column.dtype, column.tolist()) == (expected.dtype, expected.tolist())
        envs.set_attr("info", [{"x": np.ones(size)} for size in (1, 2)])
        assert [len(array) for array in envs.reset()[1]["x"]] == [1, 2]


def test_views_outlive_close():
    with envherd.VectorEnv(scripted(2), copy=False) as envs:
        view = envs.reset()[0]
        assert any(np.shares_memory(view, envs.reset()[0]) for _ in range(2))
    assert view[:, 0].tolist() == [0, 1]


def test_a_finished_env_steps_on_when_autoreset_is_disabled():
    with envherd.VectorEnv(scripted(1, length=1), autoreset_mode=AutoresetMode.DISABLED) as envs:
        envs.reset()
        envs.step(zeros(envs))
        assert envs.step(zeros(envs))[0][:, 2].tolist() == [2] * envs.num_envs


def test_max_concurrency_bounds_the_workers_at_work(tmp_path):
    def visit():
        note(tmp_path, os.getpid())
        time.sleep(0.02)
        present = len(os.listdir(tmp_path))
        os.remove(tmp_path / str(os.getpid()))
        assert present <= 2

    with envherd.VectorEnv(scripted(5, on={"reset": visit, 1: visit, 2: visit}), max_concurrency=2) as envs:
        envs.reset()
        envs.step(zeros(envs))
        envs.send(zeros(envs))
        assert envs.recv(min_envs=5)[0][:, 2].tolist() == [2] * 5


@pytest.mark.slow
def test_make_vec_takes_an_id_a_spec_or_a_factory():
    limit = functools.partial(gym.wrappers.TimeLimit, max_episode_steps=1)
    for env in ("Pendulum-v1", gym.spec("Pendulum-v1"), functools.partial(gym.make, "Pendulum-v1")):
        with envherd.make_vec(env, 2, wrappers=[limit], env_kwargs={"g": 3.0}) as envs:
            envs.reset()
            assert envs.get_attr("g") == (3.0, 3.0)
            assert envs.step(envs.action_space.sample())[3].all()
    with pytest.raises(gym.error.NameNotFound, match="Did you mean: `CartPole`"):
        envherd.make_vec("CartPol-v1", 2)


class Packable(Scripted):
    metadata = {"envherd_pack": True}


def holders(envs):
    return [row.label for row in envs.stats()]


def test_auto_packs_only_what_is_known_to_be_safe(tmp_path):
    count = machine.usable_cores() + 3
    with envherd.make_vec("CartPole-v1", count) as envs:
        assert envs.num_workers == machine.usable_cores()
    for kind, workers in ((Scripted, count), (Packable, machine.usable_cores())):
        folder = tmp_path / kind.__name__
        folder.mkdir()
        on = {"init": lambda folder=folder: note(folder, os.urandom(8).hex())}
        with envherd.VectorEnv([functools.partial(kind, on)] * count) as envs:
            assert len(set(envs.call("pid")) - {os.getpid()}) == workers
            assert envs.reset()[0][:, 0].tolist() == list(range(count))
            assert len(os.listdir(folder)) == count


def test_auto_keeps_an_unknown_env_apart_from_packable_ones():
    with envherd.VectorEnv([Packable, Packable, Scripted, Scripted, Packable, Scripted, Packable, Packable]) as envs:
        pids = envs.call("pid")
        assert envs.reset()[0][:, 0].tolist() == list(range(8))
    assert [pids.count(pids[env]) for env in (2, 3, 5)] == [1, 1, 1]


def test_an_uneven_split():
    with envherd.VectorEnv(scripted(7), num_workers=3) as envs:
        assert holders(envs) == ["envs 0-2", "envs 3-4", "envs 5-6"]


def test_a_slow_env_holds_nobody_up(tmp_path):
    with envherd.VectorEnv(scripted(3, {0: {1: gate(tmp_path)}})) as envs:
        envs.reset()
        envs.send(zeros(envs), [0, 1, 2])
        for step in range(1, 4):
            observations, *_, ids = envs.recv(min_envs=2)
            assert (ids.tolist(), observations[:, 2].tolist()) == ([1, 2], [step, step])
            envs.send([0, 0], ids)
        with pytest.raises(ValueError, match=r"envs \[0\] were already sent"):
            envs.send([0], [0])
        with pytest.raises(ValueError, match="would wait for ever"):
            envs.recv(min_envs=4)
        with pytest.raises(AlreadyPendingCallError, match="`send`"):
            envs.step(zeros(envs))
        with pytest.raises(multiprocessing.TimeoutError):
            envs.recv(min_envs=3, timeout=0.05)
        note(tmp_path, "open")
        assert envs.call("pid")
        assert envs.recv(min_envs=3)[0][:, 2].tolist() == [1, 4, 4]
        envs.send(zeros(envs))
        assert envs.reset()[0][:, 1:].tolist() == [[1, 0]] * 3
        assert envs.step(zeros(envs))[0][:, 2].tolist() == [1] * 3


def test_an_exception_in_first_ready_stepping_spares_the_other_envs():
    with envherd.VectorEnv(scripted(2, {0: {1: lambda: 1 / 0}})) as envs:
        envs.reset()
        envs.send(zeros(envs))
        with pytest.raises(ZeroDivisionError) as caught:
            envs.recv(min_envs=2)
        assert "env 0" in report(caught.value)
        assert envs.recv()[-1].tolist() == [1]


def test_messages_larger_than_the_channel_cross_both_ways(envs):
    big = np.random.default_rng(0).bytes(3_000_001)
    envs.set_attr("level", big)
    assert envs.get_attr("level") == (big,) * 3


def test_stats_during_a_step_lose_none_of_its_infos():
    with envherd.VectorEnv([Echo] * 2) as envs:
        envs.set_attr("info", {"x": 1})
        envs.reset()
        for _ in range(5):
            envs.step_async(np.zeros((2, 2)))
            wait_until(lambda: all(row.state == "idle" for row in envs.stats()))
            envs.stats()
            assert envs.step_wait()[4]["x"].tolist() == [1, 1]


def test_make_vec_takes_the_envs_own_arguments_and_describes_itself_as_gymnasium_does(run):
    program = """
        import pickle
        import gymnasium as gym

        if __name__ == "__main__":
            theirs = gym.make_vec("Pendulum-v1", 2, "async", g=3.0)
            print(pickle.dumps(theirs.spec).hex())
            theirs.close()
        """
    # Not in this process: multiprocessing keeps its fork server and its resource tracker until the program ends.
    their_spec = pickle.loads(bytes.fromhex(run(program).stdout))
    with envherd.make_vec("Pendulum-v1", 2, g=3.0, timeout=60) as envs, envherd.make_vec(envs.spec) as again:
        assert envs.spec == their_spec and envs.get_attr("g") == again.get_attr("g") == (3.0, 3.0)
        envs.reset()
        with pytest.raises(TypeError) as caught:
            envs.step(0)
        assert isinstance(caught.value, ValueError)
    with pytest.raises(TypeError, match="Did you mean 'max_restarts'"):
        envherd.make_vec("CartPole-v1", max_restart=1)
