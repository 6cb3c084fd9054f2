"""Calls that the event loop makes by itself. Here every call counts as quick, however loaded the machine is."""

import asyncio
import os
import threading
import warnings

import numpy as np
import pytest
import support
from support import assert_same, note
from tool_env import ToolEnv, cancel, in_a_loop, until

import envherd
from envherd import AsyncEnvs
from envherd._async import shortcut


class LoadedIn:
    """Unpickles as the thread that does it."""

    def __reduce__(self):
        return threading.current_thread, ()


class Quick(ToolEnv):
    def same(self, value):
        return value

    def of_the_users(self):
        return LoadedIn()

    def long(self):
        return b"!" * 300_000

    def warn(self):
        warnings.warn("look out", stacklevel=1)

    def fail(self):
        raise KeyError("!")

    def crash(self):
        support.segfault()

    def wait_in(self, folder):
        note(folder, "begun")
        support.wait_until(lambda: os.path.exists(os.path.join(folder, "go")))
        return "late"


@pytest.fixture
def taken(monkeypatch):
    """The names of the calls whose answers the loop has taken."""
    names = []
    take_answer = shortcut.Shortcut._take_answer

    def noting(self, slot, call):
        names.append(call.name)
        take_answer(self, slot, call)

    monkeypatch.setattr(shortcut, "QUICK_NS", 1e18)
    monkeypatch.setattr(shortcut, "LOOK_FOR", 60)
    monkeypatch.setattr(shortcut.Shortcut, "_take_answer", noting)
    return names


@in_a_loop
async def test_the_loop_takes_only_short_plain_answers(taken, recwarn):
    async with AsyncEnvs(Quick, 1, backend="local") as envs, envs.acquire() as env:
        for value in [None, "!", {"a": [1.5, b"."]}, np.eye(2), np.float32(1)] * 10:
            assert_same(await env.call("same", value), value)
            assert await env.call("of_the_users") is not threading.current_thread()
            assert await env.call("long") == b"!" * 300_000
            with pytest.raises(KeyError):
                await env.call("fail")
            await asyncio.sleep(0.001)  # the loop's way is open only while the thread sleeps
        await env.call("warn")
        assert any("look out" in str(each.message) for each in recwarn)
        with pytest.raises(envherd.WorkerCrashed):
            await env.call("crash")
    assert set(taken) == {"same"}


@in_a_loop
async def test_other_tasks_run_while_the_loop_looks_and_a_cancelled_call_answers_no_other(taken, tmp_path):
    async with AsyncEnvs(Quick, 1, backend="local") as envs, envs.acquire() as env:
        while not taken:
            await env.call("same", 0)
        slow = asyncio.create_task(env.call("wait_in", str(tmp_path)))
        await until((tmp_path / "begun").exists)
        await cancel(slow)
        following = asyncio.create_task(env.call("same", "mine"))
        note(tmp_path, "go")
        assert await following == "mine"
