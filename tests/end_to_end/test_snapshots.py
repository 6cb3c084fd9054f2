"""A snapshot that the user did not ask for costs them nothing else."""

import concurrent.futures
import importlib.util
import os
import signal
import threading

import numpy as np
import psutil
import pytest
from envs import Scripted
from marks import linux_only
from support import kill, wait_until_gone

import envherd

pytestmark = [linux_only, pytest.mark.filterwarnings("ignore:envherd forks your program")]


def holding(**attributes):
    """A factory that needs a snapshot, for an env with these attributes."""
    lock = threading.Lock()

    def make():
        env = Scripted()
        vars(env).update(attributes, lock=lock)
        return env

    return make


def snapshot_of(envs):
    return psutil.Process(envs.call("pid")[0]).parent()


@pytest.mark.parametrize("front_end", ["envs", "pool"])
def test_what_the_program_closes_is_closed(front_end, run_file):
    run_file("snapshot_beside_open_files.py", front_end)


def test_what_workers_can_reach_stays_open_and_its_text_is_written_once(tmp_path):
    with open(tmp_path / "notes", "w") as notes:
        notes.write("header\n")
        hidden = np.array([{"deep": [*range(1000), notes]}])
        with envherd.VectorEnv([holding(note=lambda: hidden[0]["deep"][-1].write("env\n"))] * 2, num_workers=2) as envs:
            envs.call("note")
    assert (tmp_path / "notes").read_text() == "header\nenv\nenv\n"


@pytest.mark.parametrize("mode", ["rb", "a+b"])
def test_each_worker_reads_a_file_from_where_it_was_also_after_a_restart(mode, tmp_path):
    (tmp_path / "data").write_bytes(b"abcdefgh")
    with open(tmp_path / "data", mode, buffering=0) as data:
        data.seek(1)
        with envherd.VectorEnv([holding(read=lambda: data.read(2))] * 2, num_workers=2, max_restarts=1) as envs:
            assert envs.call("read") == (b"bc", b"bc")
            assert data.read(3) == b"bcd"
            kill(envs.call("pid")[0])
            assert envs.call("read") == (b"bc", b"de")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM] if os.name == "posix" else [])
def test_a_killed_reaper_is_replaced_and_workers_start_from_the_same_state(number):
    level = [1]
    with envherd.VectorEnv([holding(level=level)] * 2, num_workers=2, max_restarts=6) as envs:
        level[0] = 2
        for _ in range(2):
            reaper = snapshot_of(envs).parent()
            workers = envs.call("pid")
            reaper.send_signal(number)
            wait_until_gone([reaper.pid, *workers])
            assert envs.get_attr("level") == ([1], [1])
        last = snapshot_of(envs)
        left = [last.pid, last.ppid(), *envs.call("pid")]
    wait_until_gone(left)


def test_a_snapshot_whose_reaper_was_killed_ends_with_its_group():
    with envherd.VectorEnv([holding()]) as envs:
        snapshot = snapshot_of(envs)
        kill(snapshot.ppid())
    wait_until_gone([snapshot.pid])


@pytest.mark.parametrize("reaper_too", [False, True])
def test_a_killed_snapshot_is_named_and_not_retried(reaper_too):
    with envherd.VectorEnv([holding()], max_restarts=50) as envs:
        snapshot = snapshot_of(envs)
        reaper = snapshot.ppid()
        kill(snapshot.pid)
        if reaper_too:
            kill(reaper)
        with pytest.raises(envherd.WorkerCrashed, match=r"(?s)snapshot of your program .* was killed.*make new ones"):
            envs.reset()
        assert envs.stats()[0].restarts <= 3


class Counting:
    def __init__(self, lock):
        self.lock = lock
        self.calls = 0

    def load(self, weights):
        return self

    def __call__(self, observations):
        self.calls += 1
        return np.zeros(len(observations), int), {"calls": np.full(len(observations), self.calls)}


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("lock", [None, threading.Lock()], ids=["pickles", "does not pickle"])
def test_each_group_has_a_policy_of_its_own(lock, num_workers):
    policy = Counting(lock)
    with envherd.Collector([holding()] * 2, policy.load, steps=3, groups=2, num_workers=num_workers) as collector:
        assert collector.collect().extras["calls"][-1].tolist() == [3, 3]
    assert policy.calls == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "module"), [("JAX", "jax"), ("gRPC", "grpc"), ("CUDA", "torch")])
def test_a_started_runtime_is_refused_where_workers_use_it_and_otherwise_named(name, module, run_file):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"needs {module}")
    assert run_file("snapshot_beside_runtimes.py", name).stdout.split() == ["ran", "refused", "warned", "True"]


def test_under_a_debugger_a_snapshot_is_refused(run_file):
    pytest.importorskip("debugpy")
    done = run_file("snapshot_under_debugpy.py", launcher=["-m", "debugpy", "--listen", "127.0.0.1:0"])
    assert "'lock'" in done.stdout and "debugger" in done.stdout and "num_workers=0" in done.stdout


@pytest.mark.slow
@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two cores")
def test_openmps_binding_of_the_program_reaches_no_worker_however_it_starts(run_file):
    pytest.importorskip("torch")
    done = run_file("bound_by_openmp.py", env={**os.environ, "OMP_PROC_BIND": "true"})
    assert done.stdout.split() == ["True", "True"]


def test_a_worker_that_has_used_a_thread_pool_ends_by_itself(capfd):
    def use_a_pool():
        threading.main_thread().pool = concurrent.futures.ThreadPoolExecutor(1)
        return threading.main_thread().pool.submit(abs, -1).result()

    with concurrent.futures.ThreadPoolExecutor(1) as ours:
        ours.submit(int).result()
        with envherd.VectorEnv([holding(use_a_pool=use_a_pool)], timeout=5) as envs:
            assert envs.call("use_a_pool") == (1,)
    assert "took too long" not in capfd.readouterr().err
