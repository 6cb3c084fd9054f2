"""What goes wrong in a running worker is named, and what it says is heard."""

import functools
import logging
import os
import pickle
import signal
import sys
import threading
import time
import warnings

import gymnasium as gym
import numpy as np
import psutil
import pytest
from envs import scripted, zeros
from gymnasium import spaces
from marks import posix_only
from support import hang, hang_holding_the_gil, kill, note, report, segfault, wait_until, wait_until_gone

import envherd

pytestmark = pytest.mark.by_value


def raiser(error):
    def raise_it():
        raise error()

    return raise_it


class Odd(Exception):
    def __init__(self, joint, *, angle):
        super().__init__(f"joint {joint} at {angle}")
        self.angle = angle


class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("moment", "stage"),
    [("init", "the building of its env"), ("reset", "reset"), (1, "step"), ("call", "the call of 'run'")],
)
def test_an_exception_keeps_its_type_and_names_its_place(moment, stage):
    fail = raiser(lambda: KeyError("arm"))
    with pytest.raises(KeyError) as caught, envherd.VectorEnv(scripted(4, {3: {moment: fail}}), num_workers=2) as envs:
        envs.reset()
        envs.step(zeros(envs))
        envs.call("run", lambda: envherd.worker_info().env_index == 3 and fail())
    assert caught.value.args == ("arm",)
    cause = str(caught.value.__cause__)
    assert "worker 1 (env 3, pid" in cause
    assert f"during {stage}" in cause
    assert "in raise_it\n    raise error()" in cause


def test_odd_exceptions_and_sys_exit():
    with envherd.VectorEnv(scripted(1)) as envs:
        with pytest.raises(Odd, match="joint 2 at 90") as odd:
            envs.call("run", raiser(lambda: Odd(2, angle=90)))
        assert odd.value.angle == 90
        with pytest.raises(envherd.RemoteError, match="Unpicklable: holds a lock") as remote:
            envs.call("run", raiser(Unpicklable))
        assert "in raise_it" in str(remote.value.__cause__)
        for kind in (SystemExit, envherd.RemoteError):
            with pytest.raises(kind, match="SystemExit: 3"):
                envs.call("run", lambda: sys.exit(3))
        with pytest.raises(pickle.PicklingError, match="the key 'f' is a generator"):
            envs.call("run", lambda: {"f": (x for x in ())})
        assert envs.call("run", lambda: "alive") == ("alive",)


def test_sys_exit_in_an_env_does_not_end_the_program_in_silence(run):
    done = run("import sys, envherd\nenvherd.VectorEnv([lambda: sys.exit(0)])", code=1)
    assert "SystemExit: 0" in done.stderr
    assert "worker 0" in done.stderr


def with_last_words(fault):
    print("physics: contact buffer overflow", file=sys.stderr)
    fault()


@pytest.mark.parametrize(
    ("fault", "words", "frame"),
    [
        (segfault, "was killed by SIGSEGV", "in segfault"),
        (os.abort, "was killed by SIGABRT", "in with_last_words"),
        (functools.partial(os._exit, 3), "exited with code 3", ""),
    ],
)
def test_a_crash_is_reported_with_its_stack_and_output(fault, words, frame):
    env_fns = scripted(4, {0: {1: hang}, 3: {1: functools.partial(with_last_words, fault)}})
    envs = envherd.VectorEnv(env_fns, num_workers=2)
    pid = envs.call("pid")[3]
    envs.reset()
    for _ in range(2):  # and again at each later use
        with pytest.raises(envherd.WorkerCrashed) as caught:
            envs.step(zeros(envs))
        message = str(caught.value)
        assert message.startswith(f"worker 1 (env 3, pid {pid}) {words}")
        for part in ("during step", frame, "    physics: contact buffer overflow", "max_restarts="):
            assert part in message
    envs.close(terminate=True)


@posix_only
def test_a_crash_is_seen_although_a_grandchild_holds_the_channel(tmp_path):
    def fork_and_die():
        if (pid := os.fork()) == 0:
            hang()
        note(tmp_path, pid)
        segfault()

    with envherd.VectorEnv(scripted(1)) as envs:
        with pytest.raises(envherd.WorkerCrashed, match="SIGSEGV"):
            envs.call("run", fork_and_die)
        wait_until_gone([int(name) for name in os.listdir(tmp_path)])


def test_a_worker_killed_between_steps():
    with envherd.VectorEnv(scripted(2)) as envs:
        envs.reset()
        envs.step(zeros(envs))
        kill(envs.call("pid")[1])
        wait_until(lambda: envs.stats()[1].state == "failed")
        with pytest.raises(envherd.WorkerCrashed, match=r"worker 1 .* between calls"):
            envs.step(zeros(envs))


@posix_only
def test_the_loss_of_the_reaper_is_reported():
    with envherd.VectorEnv(scripted(2)) as envs:
        envs.reset()
        pids = envs.call("pid")
        (reaper,) = (process for process in psutil.Process(pids[0]).parents() if process.ppid() == os.getpid())
        kill(reaper.pid)
        with pytest.raises(envherd.WorkerCrashed, match=r"reaper process .* SIGKILL"):
            for _ in range(100_000):
                envs.step(zeros(envs))
        wait_until_gone(pids)


@pytest.mark.parametrize("fault", [hang, hang_holding_the_gil])
def test_a_stuck_env_is_warned_of_and_then_killed(fault):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the start takes longer than warn_after
        envs = envherd.VectorEnv(scripted(2, {1: {1: fault}}), warn_after=1, timeout=3)
    with envs, pytest.warns(RuntimeWarning) as warned, pytest.raises(envherd.WorkerTimeout) as caught:
        pid = envs.call("pid")[1]
        envs.reset()
        envs.step(zeros(envs))
    for message in (str(warned[-1].message), str(caught.value)):
        assert f"worker 1 (env 1, pid {pid})" in message
        assert f"in {fault.__name__}\n" in message
    assert warned[-1].filename == __file__


@posix_only
def test_a_suspended_worker_times_out_and_is_called_so():
    with envherd.VectorEnv(scripted(1), timeout=2) as envs:
        envs.reset()
        os.kill(envs.call("pid")[0], signal.SIGSTOP)
        with pytest.raises(envherd.WorkerTimeout, match="suspended"):
            envs.step(zeros(envs))


def test_a_pausing_caller_causes_no_timeout_and_idle_workers_use_no_cpu():
    with envherd.VectorEnv(scripted(2), timeout=1.5) as envs:
        envs.reset()
        envs.step(zeros(envs))
        workers = [psutil.Process(pid) for pid in envs.call("pid")]
        before = [sum(worker.cpu_times()[:2]) for worker in workers]
        envs.call_async("run", functools.partial(bytes, 1_000_000))  # an answer that has to wait for us
        envs.stats()
        time.sleep(2)
        assert max(sum(worker.cpu_times()[:2]) - then for worker, then in zip(workers, before, strict=True)) < 0.1
        assert len(envs.call_wait()[1]) == 1_000_000
        assert envs.step(zeros(envs))[0][:, 2].tolist() == [2, 2]


class Returns(gym.Env):
    observation_space = spaces.Dict(arm=spaces.Box(-9, 9, (2,)), camera=spaces.Box(0, 255, (1,), np.uint8))
    action_space = spaces.Discrete(1)
    result = None

    def step(self, action):
        return self.result


def test_a_result_that_breaks_the_contract_is_named():
    good = {"arm": [0.1, 2], "camera": np.array([7.0])}
    cases = [
        ({**good, "arm": np.zeros(3)}, r"observation\['arm'\] of the wrong shape.* shape \(2,\).* got shape \(3,\)"),
        ({**good, "arm": 1.0}, "wrong shape"),
        ({"arm": good["arm"]}, r"lacks 'camera'.* the keys \['arm'\]"),
        ({**good, "camera": np.array([0.5])}, r"observation\['camera'\] whose cast would turn 0.5 into 0"),
        ({**good, "camera": np.array([300])}, "300 into 44"),
        ({**good, "arm": np.array([0, 1e300])}, "into inf"),
        ({**good, "arm": [None, 1]}, "not made of real numbers"),
    ]
    results = [((observation, 0, False, False, {}), message) for observation, message in cases] + [
        ((good, 0, False, {}), "step must return .* got 4 values"),
        ((good, None, False, False, {}), "reward must be one number, got None"),
        ((good, 0, np.ones(2), False, {}), "terminated must be one number"),
        ((good, 0, False, False, None), "info must be a dict"),
    ]
    fine = good, np.array([2.0]), np.False_, 0, {}
    with envherd.VectorEnv([Returns] * 2, num_workers=1) as envs:
        for result, message in results:
            envs.set_attr("result", [fine, result])
            with pytest.raises((ValueError, TypeError), match=f"env 1.*{message}"):
                envs.step(zeros(envs))
        envs.set_attr("result", [fine, fine])
        observations, rewards, *_ = envs.step(zeros(envs))
    assert (observations["camera"].tolist(), rewards.tolist()) == ([[7], [7]], [2, 2])


def test_output_warnings_and_logs_reach_the_caller(capsys, caplog):
    class Special(UserWarning):
        pass

    def talk():
        print("out [red]é")
        os.write(2, b"native \xff\n")
        warnings.warn("careful", Special, stacklevel=1)
        logging.getLogger("sim").debug("hidden")
        logging.getLogger("sim").info("level %d", 3, extra={"lock": threading.Lock()})
        try:
            raise OSError("inner")
        except OSError:
            logging.getLogger("sim").exception("handled")

    caplog.set_level(logging.INFO, "sim")
    with envherd.VectorEnv(scripted(2, on={1: talk})) as envs:
        envs.reset()
        with pytest.warns(Special, match="careful"):
            envs.step(zeros(envs))
    out, err = capsys.readouterr()
    assert (out.count("out [red]é"), err.count("native \ufffd")) == (2, 2)
    records = [(record.levelname, record.getMessage()) for record in caplog.records if record.name == "sim"]
    assert sorted(records) == [("ERROR", "handled")] * 2 + [("INFO", "level 3")] * 2
    assert "OSError: inner" in caplog.text


def test_a_flood_of_output_blocks_nothing_even_when_the_console_is_stuck(monkeypatch):
    class StuckConsole:
        released, size = threading.Event(), 0

        def write(self, text):
            self.released.wait(100)
            self.size += text.count("x")

        def flush(self):
            pass

    with envherd.VectorEnv(scripted(2, on={1: lambda: print("x" * 5_000_000)})) as envs:
        monkeypatch.setattr(sys, "stdout", console := StuckConsole())
        envs.reset()
        envs.step(zeros(envs))
        assert console.size == 0
        console.released.set()
        wait_until(lambda: console.size == 10_000_000)


def test_stats_show_a_leak_and_a_stall(tmp_path):
    def leak():
        sys.leaked = b"x" * 80_000_000

    gate = functools.partial(wait_until, (tmp_path / "open").exists, 100)
    with envherd.VectorEnv(scripted(3, {2: {1: leak, 2: gate}}), num_workers=2) as envs:
        envs.reset()
        before = envs.stats()
        envs.step(zeros(envs))
        assert [row.pid for row in envs.stats()] == list(envs.call("pid"))[1:]
        envs.step_async(zeros(envs))
        wait_until(lambda: "step, stalled" in envs.stats()[1].state and envs.stats()[0].state == "idle")
        idle, stalled = stats = envs.stats()
        note(tmp_path, "open")
    assert (idle.steps, stalled.steps, idle.restarts) == (4, 1, 0)
    assert stalled.memory - before[1].memory > 60_000_000 > idle.memory - before[0].memory
    assert stalled.busy > idle.busy > 0
    assert idle.step_time > 0
    heading, *rows = str(stats).splitlines()
    assert heading.split()[:4] == ["worker", "holds", "pid", "steps"]
    assert "envs 0-1" in rows[0]
    assert envs.stats()[1].state == "closed"


def test_failures_of_two_kinds_are_both_named():
    with envherd.VectorEnv(scripted(3), num_workers=3) as envs:
        envs.set_attr("on", [{1: lambda: 1 / 0}, {1: lambda: 1 / 0}, {1: lambda: {}["k"]}])
        envs.reset()
        envs.step_async(zeros(envs))
        wait_until(lambda: all(row.state == "idle" for row in envs.stats()))
        with pytest.raises(ZeroDivisionError) as caught:
            envs.step_wait()
    assert "2 workers in all: 0-1" in report(caught.value)
    assert "Also, worker 2 (env 2" in report(caught.value)
