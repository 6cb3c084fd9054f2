import asyncio
import contextlib
import dataclasses
import functools
import gc
import os
import pickle
import threading
import time

import numpy as np
import pytest
import support
from marks import linux_only
from support import assert_same, is_alive, note, report, wait_until_gone
from tool_env import ToolEnv, call_any, cancel, in_a_loop, until

import envherd
from envherd import AsyncEnvs
from envherd._async import leases
from envherd._runtime import system
from envherd._runtime.supervision import group


@dataclasses.dataclass
class Action:
    tool: str
    arguments: dict


def fail(error):
    raise error


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@in_a_loop
async def test_arguments_and_results_pass_as_they_are():
    fortran = np.asfortranarray(np.arange(90_000.0).reshape(300, 300))
    small = [None, "text", Action("search", {"query": "é"}), np.float32(2), np.eye(2)]
    large = ["é" * 500_000, os.urandom(500_000), fortran, fortran[::2], [{"n": n} for n in range(20_000)], {1, 2}]
    around_a_piece = [bytes(size) for size in range(65_480, 65_540, 3)]
    async with AsyncEnvs(ToolEnv, 1) as envs, envs.acquire() as env:
        assert await env.reset(seed=3, options="task") == ("3", {"options": "task"})
        for value in (*small, *large, *around_a_piece):
            assert_same(await env.call("echo", value, name=value), ((value,), {"name": value}))
            assert_same(await env.call("run", lambda each: each, value), value)
        assert (await env.call("run", np.ones, 100_000)).flags.writeable
        assert await env.call("kind") == "tool"
        assert (await env.call("run", envherd.worker_info)).env_index == env.index == 0
        with pytest.raises(TypeError, match="kind is no method"):
            await env.call("kind", 1)


@in_a_loop
async def test_a_gymnasium_id_needs_no_async_with_and_never_resets_by_itself():
    envs = AsyncEnvs("CartPole-v1", 1)
    async with envs.acquire() as env:
        await env.reset(seed=0)
        steps = 1
        while not (await env.step(1))[2]:
            steps += 1
        assert await env.call("gravity") == 9.8
        assert await env.call("steps_beyond_terminated") == 0
    (row,) = envs.stats()
    assert (row.label, row.steps, row.restarts) == ("env 0", steps, 0)
    assert min(row.memory, row.step_median, row.reset_median) > 0
    await envs.close()
    await envs.close()
    assert envs.stats()[0].state == "closed"


@in_a_loop
async def test_an_exception_has_its_type_and_traceback_and_the_env_stays():
    async with AsyncEnvs(ToolEnv, 1) as envs, envs.acquire() as env:
        await env.reset(seed=7)
        with pytest.raises(KeyError, match="no such room") as caught:
            await env.call("run", fail, KeyError("no such room"))
        assert "in fail\n" in report(caught.value)
        assert "(env 0, pid" in report(caught.value)
        # asyncio would take these for the end of the program, or of the task.
        for error in (SystemExit(3), KeyboardInterrupt(), asyncio.CancelledError(), StopIteration()):
            with pytest.raises(envherd.RemoteError, match=type(error).__name__) as caught:
                await asyncio.create_task(env.call("run", fail, error))
            assert "in fail\n" in report(caught.value)
        with pytest.raises(AttributeError, match="screenshot"):
            await env.call("screenshot")
        with pytest.raises(pickle.PicklingError, match=r"the call of step.*lock"):
            await env.step(threading.Lock())
        with pytest.raises(pickle.PicklingError, match=r"the result of run.*lock"):
            await env.call("run", threading.Lock)
        with pytest.raises(pickle.UnpicklingError, match=r"the result of run.*no number"):
            await env.call("run", Unloadable)
        assert await env.call("state") == "7"


@in_a_loop
async def test_tasks_get_envs_in_the_order_in_which_they_asked():
    async def take(number):
        async with envs.acquire():
            served.append(number)

    served = []
    async with AsyncEnvs(ToolEnv, 1) as envs:
        async with envs.acquire():
            tasks = [asyncio.create_task(take(number)) for number in range(30)]
            await asyncio.sleep(0)
            await cancel(tasks.pop(4))
        await take("late")
    assert served == [*range(4), *range(5, 30), "late"]


@in_a_loop
async def test_a_task_that_is_cancelled_at_any_turn_of_the_loop_costs_no_env():
    async def play(number):
        async with envs.acquire() as env:
            assert await env.call("echo", number) == ((number,), {})

    async with AsyncEnvs(ToolEnv, 1) as envs:
        for number in range(300):
            task = asyncio.create_task(play(number))
            for _ in range(number % 60):
                await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
            await play(-number)
        assert envs.stats()[0].restarts == 0


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [(support.segfault, envherd.WorkerCrashed, "in segfault"), (support.hang, envherd.WorkerTimeout, "in hang")],
)
@in_a_loop
async def test_a_lost_env_fails_its_holder_alone_and_is_replaced(tmp_path, fault, error, words):
    async def on_restart(restart):
        restarts.append((restart.envs, type(restart.error), threading.current_thread()))

    restarts = []
    async with AsyncEnvs(ToolEnv, 2, timeout=2, on_restart=on_restart) as envs:
        async with envs.acquire() as other, envs.acquire() as env:
            await other.reset(seed=1)
            await env.reset(seed=2)
            await env.call("run", support.start_simulator, tmp_path)
            with pytest.raises(error, match=words):
                await env.call("run", fault)
            # The new env is for others, and this handle must never reach it.
            assert await call_any(envs, "state") is None
            assert not is_alive(int(*os.listdir(tmp_path)))
            with pytest.raises(error, match=r"acquire\(\) again"):
                await env.step(0)
            assert await other.call("state") == "1"
        assert restarts == [((env.index,), error, threading.main_thread())]


@in_a_loop
async def test_an_env_that_dies_between_calls_fails_the_next_one_unless_it_was_free():
    async with AsyncEnvs(ToolEnv, 1) as envs:
        async with envs.acquire() as env:
            support.kill(await env.call("pid"))
            with pytest.raises(envherd.WorkerCrashed):
                await env.step(0)
        support.kill(await call_any(envs, "pid"))
        await until(lambda: envs.stats()[0].restarts == 2)
        assert await call_any(envs, "state") is None


@in_a_loop
async def test_an_env_given_back_in_mid_call_is_not_handed_out_until_that_ends(tmp_path):
    async def take():
        async with envs.acquire() as env:
            return (tmp_path / "go").exists(), await env.call("state")

    async with AsyncEnvs(ToolEnv, 1) as envs:
        first = asyncio.create_task(call_any(envs, "gated", tmp_path, "the first's answer" * 10_000))
        await until((tmp_path / "begun").exists)
        await cancel(first)
        second = asyncio.create_task(take())
        await asyncio.wait([second], timeout=0.3)
        note(tmp_path, "go")
        assert await second == (True, "through the gate")


@in_a_loop
async def test_a_holder_goes_on_after_a_call_that_it_gave_up(tmp_path):
    async with AsyncEnvs(ToolEnv, 1) as envs, envs.acquire() as env:
        first = asyncio.create_task(env.call("gated", tmp_path, "dropped"))
        await until((tmp_path / "begun").exists)
        with pytest.raises(RuntimeError, match="`step` was called on env 0 while its `gated` is still awaited"):
            await env.step(0)
        first.cancel()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(env.reset(seed="never sent"), 0.05)
        note(tmp_path, "go")
        assert await env.call("state") == "through the gate"


@in_a_loop
async def test_without_a_timeout_a_hang_that_was_given_up_is_still_stopped(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(leases, "PATIENCE", 0.1)
    async with AsyncEnvs(ToolEnv, 1, max_restarts=0) as envs:
        pid = await call_any(envs, "pid")
        hung = asyncio.create_task(call_any(envs, "gated", tmp_path))
        await until((tmp_path / "begun").exists)
        await cancel(hung)
        assert await call_any(envs, "pid") != pid
        assert not is_alive(pid)
    assert "still inside gated" in caplog.text


@pytest.mark.parametrize("why", ["there is a timeout", "it is still awaited"])
@in_a_loop
async def test_a_slow_call_is_left_to_end(tmp_path, monkeypatch, why):
    monkeypatch.setattr(leases, "PATIENCE", 0.01)
    async with AsyncEnvs(ToolEnv, 1, timeout=60 if why == "there is a timeout" else None) as envs:
        async with envs.acquire() as env:
            slow = asyncio.create_task(env.call("gated", tmp_path, "wanted"))
            await until((tmp_path / "begun").exists)
        if why == "there is a timeout":
            await cancel(slow)
        await asyncio.sleep(0.5)
        note(tmp_path, "go")
        assert await call_any(envs, "state") == "through the gate"
        assert slow.cancelled() or await slow == "wanted"


@in_a_loop
async def test_when_no_env_is_left_all_who_wait_fail_with_the_cause(caplog):
    async with AsyncEnvs(ToolEnv, 2, max_restarts=1) as envs:
        tasks = [call_any(envs, "run", support.segfault) for _ in range(7)]
        errors = await asyncio.gather(*tasks, return_exceptions=True)
        assert [type(error) for error in errors] == [envherd.WorkerCrashed] * 4 + [envherd.WorkerError] * 3
        with pytest.raises(envherd.WorkerError, match=r"no env is left.*used up max_restarts=1") as caught:
            await call_any(envs, "pid")
        assert "in segfault" in report(caught.value)
    assert "goes on with 1 envs" in caplog.text


@in_a_loop
async def test_an_env_that_cannot_be_built_again_is_the_cause():
    def make():
        return fail(OSError("no licence")) if envherd.worker_info().restarts else ToolEnv()

    async with AsyncEnvs(make, 1, max_restarts=2) as envs:
        with pytest.raises(envherd.WorkerCrashed):
            await call_any(envs, "run", os._exit, 1)
        with pytest.raises(envherd.WorkerError, match="no licence") as caught:
            await call_any(envs, "pid")
        assert type(caught.value.__cause__) is OSError


@in_a_loop
async def test_a_first_start_that_fails():
    with pytest.raises(ZeroDivisionError):
        async with AsyncEnvs(lambda: 1 / 0, 2):
            pass
    with pytest.raises(envherd.WorkerError, match=r"could not be started.*lack a `return`"):
        await call_any(AsyncEnvs(lambda: None, 1), "pid")


@in_a_loop
async def test_a_start_that_is_cancelled_ends_its_workers(tmp_path):
    def make():
        note(tmp_path, os.getpid())
        support.hang()

    entering = asyncio.create_task(AsyncEnvs(make, 1).__aenter__())
    await until(lambda: os.listdir(tmp_path))
    await cancel(entering)
    assert not is_alive(int(*os.listdir(tmp_path)))


@in_a_loop
async def test_closing_fails_all_who_wait_and_goes_on_if_it_is_cancelled(tmp_path):
    class Closing(ToolEnv):
        def close(self):
            note(tmp_path, "closed")

    envs = await AsyncEnvs(Closing, 1).start()
    tasks = [asyncio.create_task(call_any(envs, "gated", tmp_path)) for _ in range(2)]
    await until((tmp_path / "begun").exists)
    closing = asyncio.create_task(envs.close())
    for task in (*tasks, call_any(envs, "pid")):
        with pytest.raises(envherd.WorkerError, match="have been closed"):
            await task
    await cancel(closing)
    note(tmp_path, "go")
    await envs.close()
    assert (tmp_path / "closed").exists()
    assert not is_alive(envs.stats()[0].pid)


@in_a_loop
async def test_misuse_is_named():
    async with AsyncEnvs(ToolEnv, 1, warn_after=None) as envs:
        acquisition = envs.acquire()
        async with acquisition as env:
            with pytest.raises(TypeError, match="name of a method"):
                await env.call(ToolEnv.pid)
        with pytest.raises(RuntimeError, match="`step` was called on env 0 after it was given back"):
            await env.step(0)
        with pytest.raises(RuntimeError, match="entered already"):
            await acquisition.__aenter__()
        with pytest.raises(TypeError, match=r"async with envs\.acquire"):
            await envs.acquire()
        with pytest.raises(TypeError, match="async with"), envs:
            pass


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"env_fn": ToolEnv()}, "one function that makes an env"),
        ({"env_fn": [ToolEnv]}, "one function that makes an env"),
        ({"num_envs": 0}, "at least 1"),
        ({"num_workers": 2}, "pass num_envs"),
        ({"timout": 1}, "Did you mean 'timeout'"),
        ({"recover": "replay"}, "unexpected keyword"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        AsyncEnvs(**{"env_fn": ToolEnv, **arguments})


@in_a_loop
async def test_tasks_that_wait_for_each_other_are_warned_of_and_a_long_queue_is_not(recwarn):
    def warned():
        return [each for each in recwarn if "none can come free" in str(each.message)]

    async def take_two():
        async with envs.acquire(), envs.acquire():
            pass

    async with AsyncEnvs(ToolEnv, 1, warn_after=0.1) as envs:
        async with envs.acquire():
            stuck = asyncio.create_task(take_two())
            await asyncio.sleep(0.4)
            assert not warned()
        await until(warned)
        await cancel(stuck)
        assert await call_any(envs, "kind") == "tool"


@in_a_loop
async def test_async_methods_share_one_loop_and_a_hang_shows_its_line(tmp_path):
    class Remote:
        async def connect(self):
            self.opened = asyncio.get_running_loop()
            return self

        async def step(self, action):
            await asyncio.sleep(action)
            return asyncio.get_running_loop() is self.opened

        def own_loop(self):
            return asyncio.run(asyncio.sleep(0, "done"))

        async def close(self):
            note(tmp_path, "closed")

    async def make():
        return await Remote().connect()

    line = Remote.step.__code__.co_firstlineno + 1
    async with AsyncEnvs(make, 1, timeout=2) as envs:
        async with envs.acquire() as env:
            assert await env.call("own_loop") == "done"
            assert await env.step(0) is True
            with pytest.raises(
                envherd.WorkerTimeout, match=f"step, last seen waiting at test_async_envs.py, line {line}"
            ):
                await env.step(3600)
        assert await call_any(envs, "step", 0) is True
    assert (tmp_path / "closed").exists()


@in_a_loop
async def test_an_env_that_passes_the_memory_limit_is_replaced_between_holders():
    async with AsyncEnvs(ToolEnv, 1, max_worker_memory=400e6, max_restarts=0) as envs:
        pid = await call_any(envs, "pid")
        async with envs.acquire() as env:
            await env.call("leak", 400_000_000)
            await asyncio.sleep(0.2)
            assert await env.call("pid") == pid
        # Where measuring is slow, it is not done each time that the env is given back.
        deadline = time.monotonic() + 30
        while await call_any(envs, "pid") == pid:
            assert time.monotonic() < deadline, "the env was never replaced"
        assert envs.stats()[0].restarts == 0


@in_a_loop
async def test_an_env_that_is_built_above_the_memory_limit_is_still_handed_out():
    async with AsyncEnvs(ToolEnv, 1, max_worker_memory=1 << 20) as envs:
        assert await call_any(envs, "kind") == "tool"


def test_the_envs_outlast_their_loop_and_end_when_they_are_dropped():
    restarts = []
    envs = AsyncEnvs(ToolEnv, 1, on_restart=restarts.append)
    pid = asyncio.run(call_any(envs, "pid"))
    assert asyncio.run(call_any(envs, "pid")) == pid
    support.kill(pid)
    support.wait_until(lambda: restarts)
    pid = asyncio.run(call_any(envs, "pid"))
    del envs
    gc.collect()
    wait_until_gone([pid])


class Stalls:
    """Its pickling, or its unpickling, lasts until the event loop has had a turn."""

    began = threading.Event()
    loop_ran = threading.Event()

    def __init__(self, caller, when, padding=b""):
        self.state = caller, when, padding

    def stall(self, when):
        if self.state[:2] == (os.getpid(), when):
            Stalls.began.set()
            assert Stalls.loop_ran.wait(20), "the event loop is held"

    def __getstate__(self):
        self.stall("pickled")
        return self.state

    def __setstate__(self, state):
        self.state = state
        self.stall("unpickled")


async def while_stalled(awaitable, meanwhile=None):
    Stalls.began.clear()
    Stalls.loop_ran.clear()
    task = asyncio.ensure_future(awaitable)
    await until(Stalls.began.is_set)
    if meanwhile is not None:
        await asyncio.wait_for(meanwhile, 15)
    Stalls.loop_ran.set()
    return await task


@in_a_loop
async def test_nothing_is_pickled_on_the_loop_and_a_large_value_holds_up_no_other_env():
    captured = Stalls(os.getpid(), "pickled")
    envs = AsyncEnvs(functools.partial(lambda _: ToolEnv(), captured), 2)
    async with await while_stalled(envs.start()):
        await while_stalled(call_any(envs, "step", captured), meanwhile=call_any(envs, "pid"))
        await while_stalled(call_any(envs, "run", Stalls, os.getpid(), "unpickled"))
        large = call_any(envs, "run", Stalls, os.getpid(), "unpickled", bytes(1 << 20))
        await while_stalled(large, meanwhile=call_any(envs, "pid"))


@linux_only
@in_a_loop
async def test_envs_that_compute_start_and_close_a_few_at_a_time_and_those_that_wait_all_at_once(tmp_path, monkeypatch):
    class Busy:
        def __init__(self):
            self.compute("start")
            note(tmp_path / "waiting", os.getpid())
            support.wait_until(lambda: len(os.listdir(tmp_path / "waiting")) == 6)

        def close(self):
            self.compute("close")

        def compute(self, when):
            note(tmp_path / "computing", os.getpid())
            end = time.process_time() + 0.1
            while time.process_time() < end:
                pass
            note(tmp_path, f"{when} {len(os.listdir(tmp_path / 'computing'))}")
            os.remove(tmp_path / "computing" / str(os.getpid()))

    (tmp_path / "waiting").mkdir()
    (tmp_path / "computing").mkdir()
    monkeypatch.setattr(system.machine, "usable_cores", lambda: 1)
    monkeypatch.setattr(group, "_START_PACE", 60)  # however loaded the machine is
    monkeypatch.setattr(group, "_CLOSE_PACE", 60)
    async with AsyncEnvs(Busy, 6, backend="local"):
        pass
    for when in ("start", "close"):
        # Two to a core, and a little more for those that slept for a moment, on the disk or on a lock.
        assert 1 <= max(int(path.name.split()[1]) for path in tmp_path.glob(f"{when} *")) <= 4


def test_uvloop():
    uvloop = pytest.importorskip("uvloop")

    async def main():
        async with AsyncEnvs(ToolEnv, 2) as envs:
            calls = [call_any(envs, "run", support.segfault), *(call_any(envs, "run", str, n) for n in range(20))]
            return await asyncio.gather(*calls, return_exceptions=True)

    crash, *results = uvloop.run(main())
    assert type(crash) is envherd.WorkerCrashed
    assert results == [str(n) for n in range(20)]
