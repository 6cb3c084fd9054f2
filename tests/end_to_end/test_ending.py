"""However the caller ends, nothing is left."""

import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import support
from envs import scripted, zeros
from marks import linux_only, posix_only
from support import ctrl_c_soon, hang, hang_holding_the_gil, note, start_simulator, wait_until, wait_until_gone

import envherd
from envherd._program import walk

TESTS = os.path.dirname(support.__file__)
SOAK = "ENVHERD_SOAK" in os.environ


@pytest.fixture
def launch(script, tmp_path):
    """Starts a program that has `envs`, each with a simulator, and waits until env 1 is stuck in a step."""
    programs = []

    def start(ending, stuck="hang_holding_the_gil"):
        for name in ("pids", "tmp"):
            (tmp_path / name).mkdir()
        source = f"""
import os, sys, time, envherd
sys.path.insert(0, {TESTS!r})
from envs import scripted, zeros
from support import *
def stick():
    note(".", "stuck")
    {stuck}()
on = {{"init": lambda: start_simulator("pids"), "close": lambda: note(".", f"closed{{envherd.worker_info().index}}")}}
envs = envherd.VectorEnv(scripted(2, {{1: {{**on, 1: stick}}, 0: on}}))
envs.reset()
{ending}
"""
        program = subprocess.Popen(
            [sys.executable, str(script(source))],
            cwd=tmp_path,
            env={**os.environ, "TMPDIR": str(tmp_path / "tmp")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=(lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) if os.name == "posix" else None,
        )
        programs.append(program)
        wait_until((tmp_path / "stuck").exists, 90)
        family = [process.pid for process in psutil.Process(program.pid).children(recursive=True)]
        assert {int(name) for name in os.listdir(tmp_path / "pids")} < set(family)
        return program, family

    yield start
    for program in programs:
        with program:
            program.kill()


@pytest.mark.parametrize("how", ["return", "uncaught error", "os._exit", "terminate", "kill"])
def test_nothing_outlives_the_caller(how, launch, tmp_path):
    last = {"uncaught error": "1 / 0", "os._exit": "os._exit(0)"}.get(how, "")
    stuck = "hang_holding_the_gil" if how == "kill" else "hang"
    program, family = launch(f"envs.step_async(zeros(envs))\nsys.stdin.readline()\n{last}", stuck)
    shared = [region.path for region in psutil.Process(program.pid).memory_maps() if region.path.startswith("/dev/shm")]
    if how in ("terminate", "kill"):
        getattr(program, how)()
    program.communicate(timeout=60)
    wait_until_gone(family)
    assert os.listdir(tmp_path / "tmp") == []
    assert not any(map(os.path.exists, shared))
    if os.name == "posix":
        assert (tmp_path / "closed0").exists()


@posix_only
def test_nothing_outlives_a_killed_caller_whose_forked_child_lives_on(launch):
    program, family = launch(
        "if os.fork() == 0:\n    note('.', f'child {os.getpid()}')\n    sys.stdin.read()\n    os._exit(0)\n"
        "wait_until(lambda: any('child' in name for name in os.listdir()))\nenvs.step(zeros(envs))"
    )
    child = next(int(name[6:]) for name in os.listdir(psutil.Process(program.pid).cwd()) if "child" in name)
    program.kill()
    wait_until_gone(set(family) - {child})


@posix_only
def test_ctrl_c_at_a_terminal_is_one_keyboard_interrupt(launch):
    program, family = launch("envs.step(zeros(envs))", "hang")
    os.killpg(program.pid, signal.SIGINT)
    assert program.communicate(timeout=60)[1].count("KeyboardInterrupt") == 1
    wait_until_gone(family)


@posix_only
def test_after_ctrl_c_the_envs_can_be_reset_although_one_is_still_stuck(launch):
    program, _ = launch(
        "try:\n    envs.step(zeros(envs))\nexcept KeyboardInterrupt:\n"
        "    envs.reset()\n    print(envs.step(zeros(envs))[0][:, 2], [row.restarts for row in envs.stats()])"
    )
    os.killpg(program.pid, signal.SIGINT)
    assert program.communicate(timeout=60)[0] == "[1. 1.] [0, 1]\n"


@posix_only
def test_close_gives_each_env_its_chance_and_then_uses_force(tmp_path):
    def closer(env, then=lambda: None):
        return {"close": lambda: (note(tmp_path, env), then())}

    def stubborn():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hang_holding_the_gil()

    # In pairs: a close that hangs, a step that hangs, a close that raises, and one that only SIGKILL ends.
    special = {env: closer(env) for env in range(8)}
    special |= {0: closer(0, hang), 2: {**closer(2), 1: hang}, 4: closer(4, lambda: 1 / 0), 7: closer(7, stubborn)}
    envs = envherd.VectorEnv(scripted(8, special), num_workers=4)
    pids = envs.call("pid")
    envs.reset()
    envs.step_async(zeros(envs))
    began = time.monotonic()
    envs.close(timeout=5)
    assert time.monotonic() - began < 10
    assert sorted(os.listdir(tmp_path)) == list("01234567")
    assert not any(map(psutil.pid_exists, pids))


def test_a_worker_flushes_its_files_and_runs_its_exit_handlers(tmp_path):
    def prepare():
        import atexit

        sys.kept = open(tmp_path / "log", "w")  # noqa: SIM115
        sys.kept.write("buffered")
        atexit.register(note, tmp_path, "atexit")
        threading.Thread(target=hang, daemon=True).start()

    envherd.VectorEnv(scripted(1, on={"init": prepare})).close()
    assert ((tmp_path / "log").read_text(), (tmp_path / "atexit").exists()) == ("buffered", True)


def test_envs_that_are_dropped_close_themselves(tmp_path):
    envs = envherd.VectorEnv(scripted(1, on={"init": functools.partial(start_simulator, tmp_path)}))
    pids = [*envs.call("pid"), *map(int, os.listdir(tmp_path))]
    del envs
    gc.collect()
    wait_until_gone(pids, 1)


@pytest.mark.parametrize("case", ["setting", pytest.param("factory", marks=linux_only), "space"])
def test_an_error_that_a_start_overcomes_keeps_no_dropped_front_end_alive(run_file, script, case):
    script("NUMBERS = (number for number in range(3))" if case == "setting" else "", "settings.py")
    script("import gymnasium\nclass Two(gymnasium.spaces.Discrete): pass", "vendor/late.py")
    assert run_file("drops_front_ends.py", case).stdout == f"built here: {case == 'space'}\n"


@posix_only
def test_a_forked_child_neither_closes_nor_disturbs_our_workers(run_file):
    done = run_file("forks_a_child.py")
    assert done.stdout == "True\nTrue\n[1. 1.] (2, 2)\n"


@pytest.mark.slow
@pytest.mark.soak
@pytest.mark.timeout(1200 if SOAK else 300)
def test_cycles_of_create_and_close_leave_nothing():
    me = psutil.Process()

    def cycle_and_measure(cycles):
        for _ in range(cycles):
            with envherd.VectorEnv(scripted(2), num_workers=2) as envs:
                envs.reset()
                envs.step(zeros(envs))
        del envs
        gc.collect()
        handles = me.num_fds() if os.name == "posix" else me.num_handles()
        return handles, threading.active_count(), len(me.children(recursive=True)), me.memory_info().rss

    # The allocator takes some 15 cycles to level off, in a program as large as the whole suite.
    *before, memory_before = cycle_and_measure(30 if SOAK else 3)
    blocks_before = sys.getallocatedblocks()
    *after, memory_after = cycle_and_measure(500 if SOAK else 8)
    print(
        f"descriptors, threads, processes: {before} to {after}; memory grew by {memory_after - memory_before:,} bytes"
    )
    assert all(now <= then for now, then in zip(after, before, strict=True))
    if SOAK:
        assert memory_after - memory_before < 4 << 20
    else:  # too few cycles for resident memory to level off
        assert sys.getallocatedblocks() - blocks_before < 4000


def test_what_a_start_has_looked_at_is_freed_without_a_full_collection():
    """A program seldom has one, so the garbage of hundreds of starts would add up."""
    envherd.VectorEnv(scripted(2), num_workers=2).close()
    gc.collect()
    with walk.without_collection():
        envherd.VectorEnv(scripted(2), num_workers=2).close()
        assert gc.collect() < 200


def test_a_ctrl_c_that_is_long_past_costs_a_slow_worker_no_restart(tmp_path):
    on = {1: lambda: wait_until((tmp_path / "go").exists), 2: lambda: time.sleep(4)}
    with envherd.VectorEnv(scripted(1, on=on)) as envs:
        envs.reset()
        envs.send(zeros(envs))
        with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
            envs.recv()
        note(tmp_path, "go")
        envs.recv()
        envs.send(zeros(envs))
        envs.reset()
        assert envs.stats()[0].restarts == 0
