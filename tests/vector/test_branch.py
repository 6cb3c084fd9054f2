"""`VectorEnv.branch`. The oracle is the real env's own future."""

import functools
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import branching_envs
import gymnasium as gym
import numpy as np
import psutil
import pytest
from branching_envs import Counter, Keeper, Noisy, Reaching, linger, make, misbehave, play
from gymnasium.error import AlreadyPendingCallError
from gymnasium.vector.utils import iterate
from marks import linux_only
from support import ctrl_c_soon, is_alive, kill, report, wait_until, wait_until_gone

import envherd

pytestmark = [linux_only, pytest.mark.by_value]
SOAK = "ENVHERD_SOAK" in os.environ
soak = [pytest.mark.soak, pytest.mark.skipif(not SOAK, reason="the others are its short form")]


@pytest.fixture(scope="module")
def counters():
    with envherd.VectorEnv([Counter] * 2, num_workers=1) as envs:
        envs.reset(seed=0)
        yield envs


def copies_of(envs):
    return psutil.Process(envs.stats()[0].pid).children()


def real_step(envs, action):
    """The results of env 1, when both take this action."""
    observations, *scalars, _ = envs.step(np.array([action] * 2))
    return list(iterate(envs.observation_space, observations))[1], *(each[1] for each in scalars)


def as_bytes(steps):
    def of(seen):
        return [of(seen[key]) for key in sorted(seen)] if isinstance(seen, dict) else np.asarray(seen).tobytes()

    return [(of(seen), float(reward), bool(ended), bool(cut)) for seen, reward, ended, cut in steps]


@pytest.mark.filterwarnings("ignore:.*WEATHER.* has changed")
@pytest.mark.parametrize(
    ("name", "package"),
    [
        (None, "gymnasium"),
        ("HalfCheetah-v5", "mujoco"),
        ("LunarLander-v3", "Box2D"),
        pytest.param("BipedalWalker-v3", "Box2D", marks=soak),
        pytest.param("ALE/Pong-v5", "ale_py", marks=soak),
        pytest.param("MiniGrid-Dynamic-Obstacles-16x16-v0", "minigrid", marks=soak),
    ],
)
def test_a_kept_copy_has_the_real_future_and_the_real_run_is_the_same_without_it(name, package):
    pytest.importorskip(package)
    factory = Noisy if name is None else functools.partial(make, name, package)
    runs = []
    for branching in (True, False):
        with envherd.VectorEnv([factory] * 2, num_workers=1, recover="replay") as envs:
            envs.reset(seed=4)
            envs.single_action_space.seed(0)
            actions = [envs.single_action_space.sample() for _ in range(45)]
            if package == "minigrid":
                actions = [action % 2 for action in actions]  # it only turns, and so never collides
            steps = [real_step(envs, action) for action in actions[:20]]
            if branching:
                envs.branch(play, [actions[::-1]] * 2, env_id=1)
                other, foreseen = envs.branch(play, [actions[:25], actions[20:]], env_id=1, seeds="keep")
            steps += [real_step(envs, action) for action in actions[20:]]
            if branching:
                assert len(foreseen) == 25 and as_bytes(foreseen) == as_bytes(steps[20:])
                assert name is None or as_bytes(other) != as_bytes(foreseen)
            runs.append((as_bytes(steps), envs.stats()[0].steps))
            if branching and name is not None:
                assert envs.load_state_dict(envs.state_dict())[1]["restored"].all()
    assert runs[0] == runs[1]


@pytest.mark.filterwarnings("ignore:.*WEATHER.* has changed")
def test_every_generator_is_seeded_anew_in_a_way_that_a_seeded_run_repeats():
    def draws(envs, **arguments):
        return np.array(envs.branch(lambda env, _: env.step(0)[0], range(2), env_id=1, **arguments))

    runs = []
    for workers in (1, 2):
        with envherd.VectorEnv([Noisy] * 2, num_workers=workers) as envs:
            envs.reset(seed=7)
            runs.append(np.concatenate([draws(envs), draws(envs), draws(envs, seeds=np.array([5, 2**70], object))]))
            assert (draws(envs, seeds=[5, 5]) == runs[-1][4]).all()
            real = envs.step(np.zeros((2, 1)))[0][1]
            assert len(np.unique([*runs[-1], real])) == 7 * 8
            envs.reset(seed=7)
            assert (draws(envs) == runs[-1][:2]).all()
            envs.reset(seed=8)
            assert (draws(envs) != runs[-1][:2]).all()
    assert (runs[0] == runs[1]).all()


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def test_a_copy_has_its_files_and_shared_memory_to_itself(tmp_path):
    def play_and_drop(env, actions):
        steps = play(env, actions)
        del env.temporary
        env.log.close()
        return steps

    with envherd.VectorEnv([functools.partial(Keeper, tmp_path)]) as envs:
        envs.reset()
        for _ in range(3):
            envs.step([0])
        before = contents(tmp_path)
        for steps in envs.branch(play_and_drop, [[0] * 3] * 3):
            assert [step[:2] for step in steps] == [(4, 1), (5, 1), (6, 1)]
        assert contents(tmp_path) == before
        assert [each.tolist() for each in envs.step([0])[:2]] == [[4], [1]]
        assert (tmp_path / "log").read_text().split() == ["1", "2", "3", "4"]


@pytest.mark.parametrize("video", [False, pytest.param(True, marks=soak)])
def test_a_monitor_and_a_video_write_nothing_in_a_copy(tmp_path, video):
    monitor = pytest.importorskip("stable_baselines3.common.monitor").Monitor

    def recorded():
        env = gym.make("CartPole-v1", max_episode_steps=3, render_mode="rgb_array")
        env = gym.wrappers.RecordVideo(env, str(tmp_path / "videos"), lambda _: True) if video else env
        return monitor(env, str(tmp_path / "run"))

    def finish(env, _):
        lengths = []
        for _ in range(2):
            lengths.append(len(play(env, [0] * 3)))
            env.reset()
        env.close()
        return lengths

    with envherd.VectorEnv([recorded]) as envs:
        envs.reset(seed=0)
        envs.step([0])
        before = contents(tmp_path)
        assert envs.branch(finish, range(2)) == [[2, 3]] * 2
        assert contents(tmp_path) == before
        for _ in range(3):
            envs.step([0])
    assert len((tmp_path / "run.monitor.csv").read_text().splitlines()) == 3
    assert len(list(tmp_path.rglob("*.mp4"))) == 2 * video


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        ("start_child", r"has a child process \(pid \d+, sleep 600\)"),
        ("connect", r"has a connection \(socket:"),
        ("open_device", r"has a device \(/dev/pt"),
        ("serve_by_thread", "'inbox', a Queue, is served by the thread 'physics'"),
        ("drive_by_thread", "can be changed by the thread 'clock'"),
        ("start_native_thread", r"native code has started a thread in its process \('solver'\)"),
    ],
)
def test_an_env_with_a_part_outside_is_refused_by_what_was_observed(counters, spoil, words):
    counters.call_each("run", [getattr(branching_envs, spoil)], [0])
    try:
        with pytest.raises(RuntimeError, match=f"env 0 cannot be copied, for .*{words}"):
            counters.branch(misbehave, [None])
    finally:
        counters.call_each("run", [lambda env: vars(env).pop("undo")() and None], [0])
    assert counters.branch(misbehave, [None]) == [1]


def test_what_the_env_does_not_depend_on_is_no_obstacle():
    def busy(env):
        import pygame

        pygame.init()
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        envherd.worker_info().free_port()
        subprocess.run(["true"], check=True)
        np.ones((300, 300)) @ np.ones((300, 300))

    pytest.importorskip("pygame")
    variables = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    with envherd.VectorEnv([Counter], threads_per_worker=2, env_vars=variables) as envs:
        envs.call("run", busy)
        assert envs.branch(lambda env, size: (np.ones((size, size)) @ np.ones((size, size))).max(), [300]) == [300]


def test_an_inherited_pipe_is_an_obstacle_only_to_the_env_that_holds_it():
    ours, theirs = multiprocessing.Pipe()

    def connected():
        env = Counter()
        env.simulator = theirs
        return env

    with ours, theirs, envherd.VectorEnv([Counter, connected], inherit="all") as envs:
        assert envs.branch(misbehave, [None], env_id=0) == [1]
        with pytest.raises(RuntimeError, match="env 1 cannot be copied, for its process has a connection"):
            envs.branch(misbehave, [None], env_id=1)


def test_an_env_that_reaches_outside_as_it_steps_is_stopped_but_fn_is_not(tmp_path):
    kept = tmp_path / "kept"
    kept.write_text("whole")
    with socket.create_server(("127.0.0.1", 0)) as server, envherd.VectorEnv([Reaching]) as envs:
        server.setblocking(False)
        address = server.getsockname()
        for deed, words in [
            (lambda: socket.create_connection(address), "makes a connection to"),
            (lambda: subprocess.run(["rm", kept], check=True), "starts the child process 'rm'"),
            (kept.unlink, "changes .*kept"),
            (lambda: os.open(kept, os.O_WRONLY | os.O_TRUNC), "writes to .*kept"),
        ]:
            with pytest.raises(RuntimeError, match=f"this env cannot be copied, for it {words}"):
                envs.branch(lambda env, deed: env.step(deed), [deed])
        with pytest.raises(BlockingIOError):
            server.accept()
        assert kept.read_text() == "whole"
        envs.branch(lambda env, text: kept.write_text(text), ["from fn"])
        assert kept.read_text() == "from fn"


def test_a_failure_names_its_plan_and_costs_the_worker_nothing():
    with envherd.VectorEnv([Counter] * 2, num_workers=1, timeout=1, max_restarts=1) as envs:
        envs.reset()
        pid = envs.stats()[0].pid
        for plan, kind, words in [
            ("raise", KeyError, ["no such lever", "in misbehave"]),
            ("crash", envherd.WorkerCrashed, ["SIGSEGV", "in misbehave", "the lever is stuck"]),
            ("gil", envherd.WorkerTimeout, ["timeout=1", "in hang_holding_the_gil", "the lever is stuck"]),
            ("exit", envherd.WorkerCrashed, ["exited with code 0"]),
            ("lock", pickle.PicklingError, ["the result of plan 2"]),
        ]:
            with pytest.raises(kind) as caught:
                envs.branch(misbehave, [None, None, plan, "hang"], env_id=1)
            for each in (*words, "a copy of env 1", "during plan 2", "The real env is as it was"):
                assert each in report(caught.value)
            assert not copies_of(envs)
        assert envs.step([0, 0])[0].tolist() == [1, 1]
        assert (envs.stats()[0].pid, envs.stats()[0].restarts) == (pid, 0)


def test_a_slow_copy_is_named_and_a_warning_is_shown_once(counters, recwarn):
    counters.branch(misbehave, ["warn"] * 3)
    assert len(recwarn) == 1 and "the lever is loose" in str(recwarn.pop().message)
    with (
        envherd.VectorEnv([Counter], warn_after=0.5) as envs,
        pytest.raises(RuntimeWarning, match=r"(?s)plan 1.*in hang"),
    ):
        warnings.simplefilter("error", RuntimeWarning)
        envs.branch(misbehave, [None, "hang"])


def test_ctrl_c_ends_the_copies_and_the_env_goes_on(counters, tmp_path):
    with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
        counters.branch(linger, [tmp_path] * 50)
    assert counters.branch(misbehave, [None]) == [1]
    assert not any(is_alive(int(each.name)) for each in tmp_path.iterdir())
    assert counters.stats()[0].restarts == 0


def test_a_killed_program_leaves_no_copy(script, tmp_path):
    here = Path(__file__).parent
    (pids := tmp_path / "pids").mkdir()
    source = f"""
        import sys
        sys.path[:0] = [{str(here)!r}, {str(here.parent)!r}]
        import envherd
        from branching_envs import Counter, linger
        envherd.VectorEnv([Counter]).branch(linger, [{str(pids)!r}] * 50)
    """
    with subprocess.Popen([sys.executable, script(source)]) as program:
        wait_until(lambda: any(pids.iterdir()), 60)
        everyone = [each.pid for each in psutil.Process(program.pid).children(recursive=True)]
        program.kill()
    wait_until_gone([*everyone, *(int(each.name) for each in pids.iterdir())])


@pytest.mark.parametrize("recover", ["replay", "truncate"])
def test_a_lost_env_is_copied_only_if_it_was_replayed(recover):
    with envherd.VectorEnv([Counter], max_restarts=1, recover=recover) as envs:
        envs.reset()
        envs.step([0])
        kill(envs.stats()[0].pid)
        if recover == "replay":
            assert envs.branch(misbehave, [None]) == [2]
        else:
            with pytest.raises(RuntimeError, match="lost with its worker"):
                envs.branch(misbehave, [None])


def test_copies_run_side_by_side_and_results_are_in_order(tmp_path):
    def meet(env, plan):
        """Plan 0 ends only once plan 1 has been and gone."""
        if plan == 1:
            (tmp_path / str(os.getpid())).touch()
        wait_until(lambda: plan or [each for each in tmp_path.iterdir() if not psutil.pid_exists(int(each.name))])
        return plan, np.full(300_000, plan).sum(), os.sched_getaffinity(0)

    cores = os.sched_getaffinity(0)
    with envherd.make_vec("CartPole-v1", len(cores)) as envs:
        if envs.num_workers < 2:
            pytest.skip("needs two cores")
        pinned = psutil.Process(envs.stats()[0].pid).cpu_affinity()
        assert envs.branch(meet, iter(range(3))) == [(plan, 300_000 * plan, cores) for plan in range(3)]
        assert psutil.Process(envs.stats()[0].pid).cpu_affinity() == pinned


def test_each_copy_gets_a_pipe_that_fn_holds(counters):
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer:
        counters.branch(lambda env, plan: writer.send(plan), range(3))
        assert {reader.recv() for _ in range(3)} == {0, 1, 2}


def test_an_external_env_is_refused():
    with envherd.VectorEnv([lambda: envherd.ExternalEnv("CartPole-v1", python=sys.executable)]) as envs:
        envs.reset()
        with pytest.raises(RuntimeError, match="cannot be copied, for its process has a child process"):
            envs.branch(misbehave, [None])


def test_fn_has_its_present_globals(counters):
    namespace = {"__name__": "__main__"}
    exec("def scaled(env, plan): return SCALE * plan", namespace)
    for namespace["SCALE"] in (2, 3):
        assert counters.branch(namespace["scaled"], np.arange(2)) == [0, namespace["SCALE"]]


@pytest.mark.timeout(900)
def test_many_copies_leave_nothing_behind(counters):
    worker = psutil.Process(counters.stats()[0].pid)

    def held():
        return worker.num_fds(), len(worker.memory_maps(grouped=False)), psutil.Process().num_fds()

    counters.branch(misbehave, [None] * 20)
    before, memory = held(), worker.memory_info().rss
    for _ in range(500 if SOAK else 3):
        assert counters.branch(misbehave, [None] * 20) == [1] * 20
    assert not copies_of(counters) and held() == before
    assert worker.memory_info().rss - memory < 1 << 20


def test_wrong_calls_are_refused(counters):
    for arguments, kind, words in [
        ((None, [0]), TypeError, "fn must be a function"),
        ((misbehave, 3), TypeError, "plans must be a list"),
        ((misbehave, {"a": 1}), TypeError, "plans must be a list"),
        ((misbehave, [0, threading.Lock()]), pickle.PicklingError, r"plans\[1\]"),
        ((misbehave, [0], 2), ValueError, "env_id must be from 0 to 1"),
        ((misbehave, [0], [0]), TypeError, "env_id must be the index of one env"),
        ((misbehave, [0], 0, 5), TypeError, "seeds must be None, 'keep', or a list"),
        ((misbehave, [0], 0, "same"), TypeError, "seeds must be None, 'keep', or a list"),
        ((misbehave, [0], 0, [1, 2]), ValueError, "each of 1 plans, got 2"),
        ((misbehave, [0], 0, [-1]), ValueError, "non-negative integer"),
    ]:
        with pytest.raises(kind, match=words):
            counters.branch(*arguments)
    assert counters.branch(misbehave, []) == []
    with envherd.VectorEnv([Counter], num_workers=0) as envs, pytest.raises(RuntimeError, match="num_workers=0"):
        envs.branch(misbehave, [None])


def test_an_env_in_flight_is_refused_and_its_neighbour_is_not():
    with envherd.VectorEnv([Counter] * 2, num_workers=1) as envs:
        envs.reset()
        envs.send([0], [1])
        with pytest.raises(AlreadyPendingCallError, match="before `recv`"):
            envs.branch(misbehave, [None], env_id=1)
        assert envs.branch(misbehave, [None], env_id=0) == [1]
        assert envs.recv()[0].tolist() == [1]


@pytest.mark.slow
def test_the_portable_path_says_why_it_has_no_copies(run):
    source = "import envherd\nenvherd.make_vec('CartPole-v1', 1).branch(print, [0])"
    assert "safe only on Linux" in run(source, code=1, env={**os.environ, "ENVHERD_PORTABLE": "1"}).stderr
