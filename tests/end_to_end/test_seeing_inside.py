"""pdb in a worker, `envherd top`, titles and recent figures."""

import json
import subprocess
import sys
import time

import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from marks import linux_only, posix_only
from support import kill, program_text, wait_until

import envherd

STOPPING = """
import envherd
from gymnasium.envs.classic_control import CartPoleEnv
class Stopping(CartPoleEnv):
    def step(self, action):
        secret = 6 * 7
        breakpoint()
        return super().step(action)
with envherd.VectorEnv([CartPoleEnv, Stopping, Stopping], num_workers=3, timeout=2) as envs:
    envs.reset(seed=0)
    print("rewards", envs.step([0, 0, 0])[1])
"""
TROUBLED = program_text(__file__, "troubled.py")


@posix_only
def test_pdb_opens_on_the_terminal_one_worker_at_a_time_and_the_time_limit_pauses(script):
    pexpect = pytest.importorskip("pexpect")
    terminal, seen = pexpect.spawn(sys.executable, [str(script(STOPPING))], timeout=60, encoding="utf-8"), []
    try:
        for _ in range(2):
            terminal.expect(r"\(Pdb worker (\d), env \1\) ")
            seen.append(terminal.match[1])
            terminal.sendline("p __import__('time').sleep(2.5) or secret + 1")
            terminal.expect(rf"43\s+\(Pdb worker {seen[-1]}")
            terminal.sendline("c")
        terminal.expect_exact("rewards [1. 1. 1.]")
    finally:
        terminal.close(force=True)
    assert sorted(seen) == ["1", "2"]


def test_without_a_terminal_the_error_says_what_to_do(run):
    assert "num_workers=0" in run(STOPPING, code=1, stdin=subprocess.DEVNULL).stderr


def test_the_users_own_hook_is_respected(run, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert "rewards" in run(STOPPING, stdin=subprocess.DEVNULL).stdout


@pytest.mark.slow
@linux_only
def test_top_points_to_the_slow_the_leaking_and_the_stuck(script, tmp_path):
    def look():
        command = [sys.executable, "-m", "envherd", "top", str(job.pid), "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)["jobs"][0]

    with subprocess.Popen([sys.executable, script(TROUBLED), tmp_path / "stick"], stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"running\n"
            view = look()
            assert "slow" in view["workers"][1]["flags"]
            assert view["workers"][1]["slowest_env"] == 5
            assert "leaking" in view["workers"][2]["flags"]
            wait_until(lambda: psutil.Process(view["workers"][2]["pid"]).memory_info().rss > 200e6, 90)
            (tmp_path / "stick").touch()
            wait_until(lambda: "worker 3 (envs 12-15) has been in step env 14" in look()["verdict"])
            assert "large" in look()["workers"][2]["flags"]
        finally:
            job.kill()


class SlowToReset(CartPoleEnv):
    def reset(self, **arguments):
        time.sleep(0.05)
        return super().reset(**arguments)


@linux_only
def test_a_worker_has_a_title():
    with envherd.VectorEnv([CartPoleEnv] * 4, num_workers=2) as envs:
        title = " ".join(psutil.Process(envs.stats()[1].pid).cmdline())
    assert "worker 1" in title
    assert "2-3" in title


def test_recent_figures_keep_steps_and_resets_apart():
    with envherd.VectorEnv([SlowToReset]) as envs:
        envs.reset(seed=0)
        for _ in range(40):
            envs.step([0])
        figures = envs.stats().as_dict()
    assert figures["envherd/worker0/reset_median"] >= 0.04 > figures["envherd/worker0/step_median"] > 0


def test_a_replays_reset_is_not_taken_out_of_the_next_step():
    with envherd.VectorEnv([SlowToReset], recover="replay", max_restarts=1) as envs:
        envs.reset(seed=0)
        envs.step([0])
        assert envs.stats()[0].step_median > 0
        kill(envs.stats()[0].pid)
        envs.step([1])
        assert envs.stats()[0].step_median > 0
