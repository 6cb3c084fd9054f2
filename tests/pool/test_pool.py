"""envherd.Pool as an Executor, and under every kind of failure."""

import asyncio
import concurrent.futures as futures
import gc
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from support import hang, hang_holding_the_gil, report, segfault, wait_until, wait_until_gone

import envherd

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


def echo(value):
    return value


def wait_for(path):
    path.with_suffix(".begun").touch()
    wait_until(path.exists, 100)


def note_and_crash(folder, number, crashes):
    """Leaves a mark for each time that it runs."""
    with open(folder / str(number), "a") as file:
        file.write("x")
    if len((folder / str(number)).read_text()) <= crashes:
        os._exit(3)
    return number


def call(function, *args):
    return function and function(*args)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


def test_it_is_an_executor():
    async def main():
        return await asyncio.gather(*(asyncio.get_running_loop().run_in_executor(pool, pow, 2, n) for n in range(4)))

    with envherd.Pool(2) as pool:
        assert isinstance(pool, futures.Executor)
        assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert list(pool.map(pow, range(3000), [2] * 3000, chunksize=7)) == [n * n for n in range(3000)]
        assert {f.result() for f in futures.as_completed([pool.submit(echo, n) for n in range(50)])} == set(range(50))
        assert asyncio.run(main()) == [1, 2, 4, 8]
        large = np.arange(2_000_000.0).reshape(2000, 1000).T
        back = pool.submit(echo, large).result()
        assert np.array_equal(back, large) and back.flags.writeable
        with futures.ThreadPoolExecutor(4) as threads:
            assert list(threads.map(lambda n: pool.submit(echo, n).result(), range(200))) == list(range(200))
        with pytest.raises(futures.TimeoutError):
            next(pool.map(time.sleep, [0.5], timeout=0))
    assert sum(row.steps for row in pool.stats()) >= 3256
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(echo, 1)


def test_a_bad_task_fails_alone():
    with envherd.Pool(1) as pool:
        error = pool.submit(int, "x").exception()
        assert type(error) is ValueError and "task 0" in report(error)
        assert isinstance(pool.submit(sys.exit, 2).exception(), SystemExit)
        with pytest.raises(pickle.PicklingError, match="the argument 'value' is a lock"):
            pool.submit(echo, value=threading.Lock()).result()
        with pytest.raises(pickle.PicklingError, match="the task's result"):
            pool.submit(lambda: threading.Lock()).result()
        with pytest.raises(pickle.UnpicklingError, match="no number"):
            pool.submit(Unloadable).result()
        with pytest.raises(ValueError, match="no number"):
            pool.submit(echo, Unloadable()).result()
        with pytest.raises(TypeError, match="must be a function"):
            pool.submit(3)
        assert pool.submit(echo, 1).result() == 1
        assert pool.stats()[0].restarts == 0


@pytest.mark.parametrize("retries", [0, 1])
def test_a_crash_costs_only_its_own_task_and_no_other_runs_twice(tmp_path, retries):
    crashes = {100: 1, 101: 9, 250: 9}
    with envherd.Pool(2, retries=retries) as pool:
        tasks = [pool.submit(note_and_crash, tmp_path, n, crashes.get(n, 0)) for n in range(300)]
    for number, task in enumerate(tasks):
        assert len((tmp_path / str(number)).read_text()) == 1 + min(retries, crashes.get(number, 0))
        if crashes.get(number, 0) > retries:
            assert isinstance(task.exception(), envherd.WorkerCrashed)
            assert f"task {number}," in str(task.exception())
        else:
            assert task.result() == number


def test_a_timeout_costs_only_its_own_task():
    # The initializer imports this module, which on a slow machine takes longer than the timeout.
    with envherd.Pool(1, timeout=3, initializer=call, initargs=(None,)) as pool:
        tasks = [pool.submit(call, hang_holding_the_gil if n == 50 else None) for n in range(100)]
    assert [n for n, task in enumerate(tasks) if task.exception()] == [50]
    assert isinstance(tasks[50].exception(), envherd.WorkerTimeout)


def test_a_worker_killed_while_idle_costs_no_task():
    with envherd.Pool(1) as pool:
        pid = pool.submit(os.getpid).result()
        psutil.Process(pid).kill()
        wait_until_gone([pid])
        assert pool.submit(os.getpid).result() != pid


def test_no_task_waits_behind_a_long_one_or_runs_twice(tmp_path):
    with envherd.Pool(2) as pool:
        tasks = [
            pool.submit(wait_for, tmp_path / "go") if n == 200 else pool.submit(note_and_crash, tmp_path, n, 0)
            for n in range(400)
        ]
        long = tasks.pop(200)
        assert not futures.wait(tasks, 60).not_done and not long.done()
        (tmp_path / "go").touch()
    assert all((tmp_path / str(task.result())).read_text() == "x" for task in tasks)


def test_waiting_tasks_can_be_cancelled(tmp_path):
    with envherd.Pool(1) as pool:
        first = pool.submit(wait_for, tmp_path / "go")
        second, third = (pool.submit(note_and_crash, tmp_path, n, 0) for n in range(2))
        wait_until((tmp_path / "go.begun").exists)
        assert second.cancel() and not first.cancel()
        pool.shutdown(wait=False, cancel_futures=True)
        assert not futures.wait([second, third], 60).not_done
        (tmp_path / "go").touch()
    assert first.result() is None and third.cancelled()
    assert not (tmp_path / "0").exists() and not (tmp_path / "1").exists()


def test_close_settles_every_future():
    pool = envherd.Pool(1)
    running, waiting = pool.submit(hang), pool.submit(echo, 1)
    wait_until(running.running)
    pool.close()
    assert waiting.cancelled() and "closed before task 0" in str(running.exception(0))


def test_with_no_worker_left_every_future_fails(tmp_path):
    with envherd.Pool(1, max_restarts=1) as pool:
        gate = [pool.submit(segfault)]
        gate[0].exception()
        gate += [pool.submit(lambda: (wait_for(tmp_path / "go"), segfault()))]
        queued = pool.submit(echo, 1)
        (tmp_path / "go").touch()
        behind = queued.exception()
        assert "used up max_restarts=1" in str(gate[1].exception())
        assert isinstance(behind, futures.BrokenExecutor) and isinstance(behind.__cause__, envherd.WorkerCrashed)
        with pytest.raises(envherd.WorkerError, match="no worker left"):
            pool.submit(echo, 1)


def test_a_collected_pool_finishes_its_tasks_and_ends(tmp_path):
    pool = envherd.Pool(1)
    tasks = pool.submit(wait_for, tmp_path / "go"), pool.submit(os.getpid)
    del pool
    gc.collect()
    (tmp_path / "go").touch()
    wait_until_gone([tasks[1].result(60)], 60)


def test_a_script_sees_its_present_globals_and_waits_for_its_tasks_at_exit(run_file):
    assert run_file("present_globals.py").stdout.split() == ["2", "2", "3", "3", "7"]


def test_an_uncaught_error_does_not_wait_for_tasks(run):
    run("import time, envherd; pool = envherd.Pool(1); pool.submit(time.sleep, 999); 1 / 0", code=1)


@posix
def test_ctrl_c_during_shutdown_ends_the_tasks():
    pool = envherd.Pool(1)
    task = pool.submit(hang)
    wait_until(task.running)
    with pytest.raises(KeyboardInterrupt), pool:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    assert isinstance(task.exception(0), envherd.WorkerError)


def test_tasks_from_a_script_see_the_globals_that_its_initializer_set(run_file):
    assert run_file("initializer_globals.py").stdout == "('built', 1, True, 2) ('built', 1, True, 2) None {}\n"


def exit_in_an_inner_pool():
    with envherd.Pool(1) as inner:
        inner.submit(sys.exit, "no display").result()


def test_a_workers_exit_survives_pickling_and_so_another_pool():
    with envherd.Pool(1) as pool:
        error = pool.submit(sys.exit, "no display").exception()
        copy, cause = pickle.loads(pickle.dumps((error, error.__cause__)))
        assert (type(copy), copy.args, copy.code, str(cause)) == (
            type(error),
            error.args,
            error.code,
            str(error.__cause__),
        )
        nested = pool.submit(exit_in_an_inner_pool).exception()
    assert isinstance(nested, SystemExit) and "no display" in str(nested)


def test_initargs_and_max_tasks_per_child():
    def prepare(name, value):
        os.environ[name] = value

    with envherd.Pool(1, initializer=prepare, initargs=("ROLE", "scout"), max_tasks_per_child=3) as pool:
        seen = list(pool.map(lambda _: (os.getpid(), os.environ["ROLE"]), range(8)))
        assert [seen.count(each) for each in dict.fromkeys(seen)] == [3, 3, 2] and seen[-1][1] == "scout"
        assert pool.stats()[0].restarts == 0


def test_a_task_opens_workers_of_its_own_on_the_scripts_classes(run):
    done = run("""
        import gymnasium as gym, envherd

        class Note:
            pass

        class Echoing(gym.Wrapper):
            def echo(self, value):
                return value

        def trial():
            with envherd.VectorEnv([lambda: Echoing(gym.make("CartPole-v1"))], num_workers=1) as envs:
                return envs.call("echo", Note())[0]

        with envherd.Pool(1) as pool:
            print(type(pool.submit(trial).result()) is Note)
    """)
    assert done.stdout == "True\n"
