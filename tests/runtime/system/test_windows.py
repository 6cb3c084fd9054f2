"""What only Windows has: jobs, consoles, launchers and exit codes."""

import ctypes
import faulthandler
import os
import shutil
import signal
import subprocess
import sys
import threading
import venv
import warnings

import psutil
import pytest
import support
from envs import scripted, zeros
from support import hang, hang_holding_the_gil, kill, note, report, start_simulator, wait_until

import envherd
from envherd._runtime import system
from envherd._runtime.backends.local import environment

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

TESTS = os.path.dirname(support.__file__)


def violate_access():
    """ctypes would catch one in its own call, so a thread of the system jumps to nowhere."""
    ctypes.windll.kernel32.CreateThread(None, 0, ctypes.c_void_p(8), None, 0, None)
    hang()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (violate_access, r"was killed by an access violation \(0xC0000005\)(?s:.*)in violate_access"),
        (lambda: faulthandler._raise_exception(0xC0000374, 1), r"heap corruption \(0xC0000374\)"),
        (lambda: faulthandler._raise_exception(0xC0001234, 1), "was killed by exception 0xC0001234"),
        (lambda: os.abort(), "was killed by SIGABRT"),
        (lambda: os._exit(3), "exited with code 3 "),
        (lambda: os._exit(-1), "exited with code -1 "),
    ],
)
def test_exit_codes_have_names(fault, words):
    with envherd.VectorEnv(scripted(1)) as envs, pytest.raises(envherd.WorkerCrashed, match=words):
        envs.call("run", fault)


def test_a_worker_that_dies_before_it_has_read_anything_is_reported(script, tmp_path):
    script("import os\nos.write(2, b'bad DLL')\nos._exit(7)", "sitecustomize.py")
    large = bytes(5_000_000)  # more than any pipe or ring holds
    with pytest.raises(envherd.WorkerCrashed, match=r"(?s)exited with code 7 during start-up.*bad DLL"):
        envherd.VectorEnv([lambda: large], env_vars={"PYTHONPATH": tmp_path}, start_timeout=None)


def test_an_interpreter_that_is_gone_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "command", lambda: [str(tmp_path / "python.exe")])
    monkeypatch.setattr(sys, "_base_executable", None)
    with pytest.raises(envherd.WorkerCrashed, match=r"could not be started: .WinError 2"):
        envherd.VectorEnv(scripted(1))


@pytest.mark.crowd
@pytest.mark.timeout(600)
def test_more_workers_than_one_wait_has_room_for():
    with envherd.VectorEnv(scripted(66), num_workers=66, start_timeout=500, warn_after=None) as envs:
        envs.reset()
        assert envs.step(zeros(envs))[0][:, 0].tolist() == list(range(66))
        pids = envs.call("pid")
        kill(pids[65])
        with pytest.raises(envherd.WorkerCrashed, match="worker 65"):
            envs.step(zeros(envs))
    assert not any(map(psutil.pid_exists, pids))


def test_more_workers_than_select_has_room_for_are_refused():
    with pytest.raises(envherd.ResourceLimitError, match=r"600 workers need .* is 512 descriptors"):
        envherd.VectorEnv(scripted(600), num_workers=600)


def test_a_dead_workers_simulators_end_with_it_and_no_others(tmp_path):
    def start():
        (folder := tmp_path / str(envherd.worker_info().index)).mkdir()
        start_simulator(folder)

    with envherd.VectorEnv(scripted(2, on={"init": start}), max_restarts=1) as envs:
        envs.reset()
        lost, kept = (int(os.listdir(tmp_path / name)[0]) for name in "01")
        kill(envs.call("pid")[0])
        assert envs.step(zeros(envs))[3].tolist() == [True, False]
        assert (psutil.pid_exists(lost), psutil.pid_exists(kept)) == (False, True)


def test_workers_inherit_no_handle_of_the_callers():
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    with envherd.VectorEnv(scripted(1)), open(reader, "rb") as pipe:
        os.close(writer)
        assert pipe.read() == b""  # would wait for as long as a worker held the other end


def test_a_worker_survives_being_asked_for_its_stack_and_no_later_report_repeats_it(tmp_path):
    def compute():
        note(tmp_path, "began")
        while (tmp_path / "began").exists():
            sum(range(100_000))
        return "done"

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the start takes longer than warn_after
        envs = envherd.VectorEnv(scripted(1), warn_after=1)
    with envs:
        for _ in range(2):
            envs.call_async("run", compute)
            wait_until((tmp_path / "began").exists)
            with pytest.raises(RuntimeWarning, match="in compute"), warnings.catch_warnings():
                warnings.simplefilter("error")
                wait_until(lambda: not envs.stats())
            (tmp_path / "began").unlink()
            assert envs.call_wait() == ("done",)
        with pytest.raises(envherd.WorkerCrashed) as caught:
            envs.call("run", lambda: os._exit(5))
    assert "in compute" not in report(caught.value)


def test_close_interrupts_what_hangs_and_kills_what_will_not_listen(tmp_path):
    def closer(env, then=lambda: None):
        return {"close": lambda: (note(tmp_path, env), then())}

    def deaf():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        hang()

    special = {env: closer(env) for env in range(6)}
    special |= {0: closer(0, hang), 2: closer(2, hang_holding_the_gil), 5: closer(5, deaf)}
    envs = envherd.VectorEnv(scripted(6, special), num_workers=3)
    pids = envs.call("pid")
    envs.close()
    assert sorted(os.listdir(tmp_path)) == list("012345")
    assert not any(map(psutil.pid_exists, pids))
    wait_until(lambda: not any(thread.name.startswith("envherd") for thread in threading.enumerate()))


def test_ctrl_c_reaches_the_caller_alone(run, tmp_path):
    done = run(
        f"""
        import ctypes, os, sys, threading, envherd
        sys.path.insert(0, {TESTS!r})
        from envs import scripted, zeros
        from support import hang, note, start_simulator, wait_until
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)  # in case the test runner ignores it
        def stick():
            note(".", "stuck")
            hang()
        def press():
            wait_until(lambda: os.path.exists("stuck"), 90)
            ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
        os.mkdir("pids")
        special = {{0: {{"init": lambda: start_simulator("pids")}}, 1: {{1: stick}}}}
        with envherd.VectorEnv(scripted(2, special)) as envs:
            envs.reset()
            threading.Thread(target=press).start()
            try:
                envs.step(zeros(envs))
            except KeyboardInterrupt:
                envs.reset()
                print(envs.step(zeros(envs))[0][:, 2], [row.restarts for row in envs.stats()])
                print(__import__("psutil").pid_exists(int(os.listdir("pids")[0])))
        """,
        creationflags=subprocess.CREATE_NO_WINDOW,  # a console of its own, or we would be interrupted too
    )
    assert done.stdout == "[1. 1.] [0, 1]\nTrue\n"
    assert "KeyboardInterrupt" not in done.stderr


def test_a_worker_has_a_console_but_no_window():
    def look():
        kernel32 = ctypes.windll.kernel32
        return kernel32.GetConsoleCP() != 0, kernel32.GetConsoleWindow(), sys.stdin.read()

    with envherd.VectorEnv(scripted(1)) as envs:
        assert envs.call("run", look) == ((True, 0, ""),)


@pytest.mark.parametrize("program", ["python.exe", "pythonw.exe"])
def test_a_virtualenv_in_a_folder_with_spaces_and_accents(program, script, tmp_path):
    home = tmp_path / "Jos\u00e9 \u6a21\u578b & co"
    venv.create(home / "my venv")
    packages = home / "my venv" / "Lib" / "site-packages"
    shutil.copytree(os.path.dirname(envherd.__file__), packages / "envherd")
    (packages / "outer.pth").write_text("\n".join(path for path in sys.path if "site-packages" in path))
    source = """
        import os, sys, gymnasium as gym, envherd
        def make():
            print("\u6a21\u578b")
            env = gym.make("CartPole-v1")
            env.facts = os.getpid(), sys.prefix, sys.executable, os.getcwd(), envherd.__file__
            return env
        with envherd.VectorEnv([make]) as envs:
            envs.reset()
            ours = envs.stats()[0].pid, sys.prefix, sys.executable, os.getcwd(), envherd.__file__
            assert envs.get_attr("facts") == (ours,), envs.get_attr("facts")
        with open("result", "w", encoding="utf-8") as file:
            file.write(f"{sys.stdout is None} {envherd.__file__}")
    """
    command = [home / "my venv" / "Scripts" / program, script(source, home / "tr\u00e4in me.py")]
    windowed = program == "pythonw.exe"
    flags = subprocess.DETACHED_PROCESS if windowed else 0
    done = subprocess.run(command, cwd=home, capture_output=not windowed, creationflags=flags, timeout=100)
    assert done.returncode == 0, done.stderr
    assert (home / "result").read_text(encoding="utf-8") == f"{windowed} {packages / 'envherd' / '__init__.py'}"


def test_a_block_that_is_used_again_is_zeroed():
    file, size = system.MemoryFile.create(), 3 << 19
    file.reserve(0, size)
    memory = file.map(0, size)
    memory[:] = b"x" * size
    assert file.map(0, size)[-1:] == b"x"
    file.discard(0, memory)
    file.reserve(0, size)
    assert file.map(0, size)[:] == bytes(size)
    file.close()
