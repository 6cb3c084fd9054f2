"""An env's calls behave as if one coroutine of the user's program had made them."""

import asyncio
import contextlib
import contextvars
import os
import socket

import pytest
from support import note
from tool_env import call_any, in_a_loop, until

from envherd import AsyncEnvs, RemoteError
from envherd._async.task import EnvTask


@in_a_loop
async def test_a_scope_of_anyios_may_span_the_factory_the_calls_and_close(tmp_path):
    anyio = pytest.importorskip("anyio")

    class Session:
        async def reset(self):
            await self.stack.aclose()
            group = await self.stack.enter_async_context(anyio.create_task_group())
            group.start_soon(anyio.sleep, 0)

        async def close(self):
            await self.stack.aclose()
            note(tmp_path, "left")

    async def make():
        env = Session()
        env.stack = contextlib.AsyncExitStack()
        env.stack.enter_context(anyio.CancelScope())
        return env

    async with AsyncEnvs(make, 1) as envs:
        for _ in range(3):
            await call_any(envs, "reset")
    assert os.listdir(tmp_path) == ["left"]


@in_a_loop
async def test_plain_and_async_calls_share_their_context_variables():
    class Env:
        def __init__(self):
            self.user = contextvars.ContextVar("user")
            self.user.set("built")

        def plain(self, name):
            self.token = self.user.set(name)
            return self.token.old_value

        async def waiting(self, name):
            await asyncio.sleep(0)
            return self.plain(name)

        async def undo(self):
            self.user.reset(self.token)
            return self.user.get()

    calls = [("waiting", "a"), ("waiting", "b"), ("plain", "c"), ("waiting", "d"), ("plain", "e"), ("undo",)]
    async with AsyncEnvs(Env, 1) as envs:
        assert [await call_any(envs, *call) for call in calls] == ["built", "a", "b", "c", "d", "d"]


@in_a_loop
async def test_async_generators_are_finished_at_the_end(tmp_path):
    class Env:
        async def stream(self):
            try:
                yield 1
            finally:
                await asyncio.sleep(0)
                note(tmp_path, "finished")

        async def step(self):
            self.open = self.stream()
            return await anext(self.open)

    async with AsyncEnvs(Env, 1) as envs:
        assert await call_any(envs, "step") == 1
        assert not os.listdir(tmp_path)
    assert os.listdir(tmp_path) == ["finished"]


@in_a_loop
async def test_a_task_that_is_left_behind_goes_on_between_calls_and_can_cancel_the_next(tmp_path):
    class Env:
        async def watch(self, holder):
            await until((tmp_path / "ping").exists)
            holder.cancel()
            note(tmp_path, "pong")

        async def reset(self):
            self.watching = asyncio.create_task(self.watch(asyncio.current_task()))

        async def step(self):
            return await asyncio.sleep(0, "stepped")

    async with AsyncEnvs(Env, 1) as envs:
        await call_any(envs, "reset")
        note(tmp_path, "ping")
        await until((tmp_path / "pong").exists)
        with pytest.raises(RemoteError, match="CancelledError"):
            await call_any(envs, "step")
        assert await call_any(envs, "step") == "stepped"


@in_a_loop
async def test_a_plain_method_may_end_all_the_tasks_of_the_loop():
    class Env:
        async def step(self):
            self.loop = asyncio.get_running_loop()
            return await asyncio.sleep(0, "stepped")

        def end_tasks(self):
            tasks = asyncio.all_tasks(self.loop)
            for task in tasks:
                task.cancel()
            self.loop.run_until_complete(asyncio.wait(tasks))

    async with AsyncEnvs(Env, 1, timeout=20) as envs:
        assert [await call_any(envs, name) for name in ("step", "end_tasks", "step")] == ["stepped", None, "stepped"]


@pytest.fixture
def task():
    task = EnvTask()
    yield task
    task.close()
    asyncio.set_event_loop(None)


def test_a_call_that_an_interrupt_cut_short_is_cancelled_before_the_next(task):
    events = []

    def interrupt():
        raise KeyboardInterrupt

    async def stuck():
        task.loop.call_soon(interrupt)
        try:
            await asyncio.sleep(3600)
        finally:
            events.append(asyncio.current_task())

    async def close():
        events.append(asyncio.current_task())

    with pytest.raises(KeyboardInterrupt):
        task.run(stuck())
    task.run(close())
    assert len(events) == 2 and events[0] is events[1]


def test_a_loop_that_cannot_watch_a_socket_still_runs_between_calls(task, monkeypatch):
    def refuse(*_):
        raise NotImplementedError

    monkeypatch.setattr(task.loop, "add_reader", refuse)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        task.loop.call_soon(theirs.send, b"!")
        task.run_until_readable(ours)
        assert ours.recv(1) == b"!"
