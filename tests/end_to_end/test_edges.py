"""How workers end, what surrounds the program, and what a mistake gets."""

import ctypes
import itertools
import math
import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from envs import scripted, zeros
from marks import linux_only, posix_only
from support import hang, note, wait_until, wait_until_gone

import envherd


def test_close_waits_for_a_slow_close_and_for_writers_and_says_where_it_is(tmp_path, capsys):
    def save_video():
        wait_until((tmp_path / "said").exists)
        note(tmp_path, "video")

    def start_writer():
        threading.Thread(target=lambda: (wait_until((tmp_path / "video").exists), note(tmp_path, "data"))).start()

    envs = envherd.VectorEnv(scripted(3, {0: {"close": save_video}, 1: {"reset": start_writer}, 2: {1: hang}}))
    envs.reset()
    envs.step_async(zeros(envs))
    with ThreadPoolExecutor(1) as thread:
        closing = thread.submit(envs.close)
        said = wait_until(lambda: capsys.readouterr().err)
        note(tmp_path, "said")
        closing.result()
    assert "worker 0 (env 0" in said and "after 5 seconds during close" in said and "in save_video" in said
    assert "the wait for its threads" in said and sorted(os.listdir(tmp_path)) == ["data", "said", "video"]


@pytest.mark.parametrize("cut_by", ["the limit", "timeout"])
def test_a_close_that_never_ends_is_cut_and_leaves_nothing(cut_by, monkeypatch):
    monkeypatch.setattr("envherd._runtime.supervision.group.CLOSE_GRACE", 11 if cut_by == "the limit" else 1000)
    envs = envherd.VectorEnv(scripted(1, on={"close": hang}), timeout=3 if cut_by == "timeout" else None)
    pids = envs.call("pid")
    envs.close()
    assert not any(map(psutil.pid_exists, pids))


def test_each_log_line_arrives_once_where_it_would_have_gone(run, script, tmp_path):
    script(
        """
        import logging
        log = logging.getLogger("sim")
        log.setLevel("DEBUG")
        log.addHandler(logging.FileHandler("sim.log", mode="w"))
        log.addHandler(logging.StreamHandler())
        def work():
            logging.basicConfig(filename="never.log")
            own = logging.getLogger("own")
            own.addHandler(logging.FileHandler("own.log"))
            log.debug("hidden"), log.info("worked"), own.warning("mine")
        """,
        "sim.py",
    )
    done = run("""
        import logging, envherd, sim
        logging.basicConfig(filename="root.log", format="%(processName)s %(message)s")
        sim.log.setLevel("INFO")
        sim.log.info("before")
        with envherd.Pool(1) as pool:
            pool.submit(sim.work).result()
    """)
    logs = {path.name: path.read_text().splitlines() for path in tmp_path.glob("*.log")}
    assert done.stderr.splitlines() == logs.pop("sim.log") == ["before", "worked"]
    assert logs == {
        "root.log": ["MainProcess before", "EnvherdWorker-0 worked", "EnvherdWorker-0 mine"],
        "own.log": ["mine"],
    }


def test_a_slow_reader_gets_all_the_output(script, tmp_path):
    source = """
        import envherd
        with envherd.Pool(1) as pool:
            pool.submit(lambda: [print("x" * 99) for _ in range(5000)]).result()
            open("printed", "w").close()
    """
    with subprocess.Popen([sys.executable, script(source)], stdout=subprocess.PIPE, cwd=tmp_path) as program:
        wait_until((tmp_path / "printed").exists)
        with pytest.raises(subprocess.TimeoutExpired):
            program.wait(4)
        assert len(program.stdout.read().splitlines()) == 5000


@pytest.mark.parametrize("method", ["gather", "recv"])
def test_ctrl_c_at_any_call_loses_no_item_and_leaves_no_handler(method):
    """A signal's handler runs where a call begins or a C function returns. Each of those places gets its turn."""
    got, handler = [], signal.getsignal(signal.SIGINT)
    with envherd.Actors(lambda actor: [actor.send(n) for n in itertools.count()], 2, capacity=500) as actors:
        wait_until(lambda: min(row.steps for row in actors.stats()) == 500)
        for place in range(120):
            countdown = itertools.count(place, -1)

            def interrupt(frame, event, argument, countdown=countdown):
                if event in ("call", "c_return") and "_actors" in frame.f_code.co_filename and not next(countdown):
                    signal.raise_signal(signal.SIGINT)

            try:
                sys.setprofile(interrupt)
                taken = getattr(actors, method)()
            except KeyboardInterrupt:
                continue
            finally:
                sys.setprofile(None)
            got += taken if method == "gather" else [taken]
    for actor in range(2):
        numbers = [message.data for message in got if message.actor == actor]
        assert numbers and numbers == list(range(len(numbers)))
    assert signal.getsignal(signal.SIGINT) is handler


@posix_only
@pytest.mark.parametrize("moment", ["reset", 1])
def test_a_forked_child_that_returns_writes_nothing(moment):
    def make():
        env = scripted(1)[0]()

        def split():
            if child := os.fork():
                env.level = child
            else:
                wait_until(lambda: os.read(gate[0], 1))
                env.index = 999

        gate = os.pipe()
        env.on, env.release = {moment: split}, lambda: (os.write(gate[1], b"!"), os.waitpid(env.level, 0))
        return env

    with envherd.VectorEnv([make], copy=False) as envs:
        view = envs.reset()[0]
        view = envs.step(zeros(envs))[0] if moment == 1 else view
        envs.call("release")
        assert view[0, 0] == 0 and envs.step(zeros(envs))[0][0, 0] == 0


@linux_only
@pytest.mark.parametrize("inherit", ["auto", "all"])
def test_workers_stay_through_a_signal_that_the_caller_handles_and_only_then(inherit, run_file):
    done = run_file("handled_signals.py", inherit)
    assert "reaper process was sent SIGTERM" in done.stdout and "SIGKILL" not in done.stdout


@linux_only
@pytest.mark.parametrize("inherit", ["auto", "all"])
@pytest.mark.parametrize("set_first", [True, False])
def test_workers_stay_if_a_handler_has_removed_itself_before_they_see_the_signal(inherit, set_first, run_file):
    """A handler that is set after the workers start is unknown to them, so then only the fork server is late."""
    done = run_file("handler_removes_itself.py", inherit, set_first)
    assert done.stdout == "(9.8, 9.8) (9.8, 9.8)\n"


@posix_only
def test_no_standard_streams_and_a_default_sigpipe(run_file, tmp_path):
    run_file("no_standard_streams.py")
    assert (tmp_path / "done").exists()


@linux_only
def test_a_look_at_the_stack_does_not_interrupt_a_native_wait():
    def wait_natively():
        return ctypes.CDLL(None).poll(None, 0, 1500)

    with (
        envherd.VectorEnv(scripted(1), warn_after=0.3, start_timeout=None) as envs,
        pytest.warns(RuntimeWarning, match="in wait_natively"),
    ):
        assert envs.call("run", wait_natively) == (0,)


@pytest.mark.slow
def test_seeding_leaves_the_cuda_driver_alone():
    torch = pytest.importorskip("torch")

    def forbid():
        torch.cuda.is_available = torch.cuda.init = lambda: 1 / 0

    with envherd.VectorEnv(scripted(1, on={"init": forbid})) as envs:
        envs.reset(seed=3)
        assert envs.call("run", lambda: torch.initial_seed()) == (3,)


@linux_only
def test_a_forked_child_in_a_session_of_its_own_ends_with_its_worker(tmp_path):
    def detach():
        if not os.fork():
            os.setsid()
            os.closerange(0, 100)
            note(tmp_path, os.getpid())
            select.select([], [], [])
        wait_until(lambda: os.listdir(tmp_path))
        os.abort()

    with envherd.VectorEnv(scripted(1, on={"reset": detach}), max_restarts=1) as envs:
        envs.reset()
        wait_until_gone(list(map(int, os.listdir(tmp_path))), seconds=0)


def test_a_second_thread_gets_an_error_and_disturbs_nothing(tmp_path):
    on = {1: lambda: (note(tmp_path, "in"), wait_until((tmp_path / "go").exists))}
    with envherd.VectorEnv(scripted(1, on=on)) as envs, ThreadPoolExecutor(1) as thread:
        envs.reset()
        stepping = thread.submit(envs.step, zeros(envs))
        wait_until((tmp_path / "in").exists)
        for use in (envs.reset, envs.stats, envs.render, lambda: envs.step(zeros(envs))):
            with pytest.raises(RuntimeError, match="another thread"):
                use()
        note(tmp_path, "go")
        assert stepping.result()[1] == envs.step(zeros(envs))[1] == [1]


@linux_only
def test_each_count_past_its_limit_is_refused_at_once(run_file):
    run_file("counts_past_limits.py")


def test_an_infinite_time_limit_is_none_and_nan_is_refused():
    with pytest.raises(ValueError, match="timeout"):
        envherd.Pool(1, timeout=math.nan)
    envs = envherd.VectorEnv(scripted(1), timeout=math.inf, start_timeout=math.inf, warn_after=math.inf)
    envs.reset_async()
    with pytest.raises(ValueError, match="timeout"):
        envs.reset_wait(math.nan)
    assert envs.reset_wait(math.inf)[0].shape == (1, 3)
    envs.close(timeout=math.inf)


@pytest.mark.parametrize("command", ["check", "bench"])
def test_an_envs_escapes_stay_text(command, script):
    path = script("def make():\n    print('\\x1b[2Jloud')\n    raise ValueError('\\x1b]52;c;evil\\x07 \\x9b2J')")
    done = subprocess.run([sys.executable, "-m", "envherd", command, f"{path}:make", "--verbose"], capture_output=True)
    text = (done.stdout + done.stderr).decode()
    assert "\\x1b]52;c;evil" in text and "\\x1b[2Jloud" in text and not {"\x1b", "\x07", "\x9b"} & set(text)


@pytest.mark.parametrize("start", ["clean", pytest.param("snapshot", marks=linux_only)])
def test_the_programs_variables_are_left_as_they_were(start, run_file):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("KMP_")}
    assert run_file("watches_its_variables.py", start, env=variables).stdout == "[]\n"
