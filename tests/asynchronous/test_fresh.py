"""`AsyncEnvs.acquire(fresh=True)`."""

import asyncio
import functools
import os
import random
import time

import pytest
from support import is_alive
from tool_env import ToolEnv, call_any, cancel, in_a_loop, until

import envherd
from envherd import AsyncEnvs


def leave_a_mark():
    """Returns whether an earlier task has left one in this process."""
    found = "ENVHERD_TEST_MARK" in os.environ
    os.environ["ENVHERD_TEST_MARK"] = "1"
    return found


async def call_fresh(envs, name, *args):
    async with envs.acquire(fresh=True) as env:
        return await env.call(name, *args)


def steered(folder):
    """A build waits while there is a file "hold", and fails if it can take away a file "fail"."""
    if (folder / "hold").exists():
        (folder / "held").touch()
    while (folder / "hold").exists():
        time.sleep(0.005)
    if (folder / "fail").exists():
        (folder / "fail").unlink()
        raise OSError("no licence")
    return ToolEnv()


async def ask_and_hold_the_build(envs, folder):
    (folder / "hold").touch()
    task = asyncio.create_task(call_fresh(envs, "pid"))
    await until((folder / "held").exists)
    return task


@in_a_loop
async def test_each_task_has_a_process_of_its_own_and_that_is_no_restart():
    restarts = []
    async with AsyncEnvs(ToolEnv, 2, max_restarts=0, on_restart=restarts.append) as envs:
        look = lambda: (leave_a_mark(), os.getpid(), random.random())  # noqa: E731
        seen = await asyncio.gather(*(call_fresh(envs, "run", look) for _ in range(6)))
        marks, pids, draws = zip(*seen, strict=True)
        assert not any(marks) and len(set(pids)) == len(set(draws)) == 6
        await until(lambda: sum(map(is_alive, pids)) == 2)
        assert await call_any(envs, "run", leave_a_mark)
    assert restarts == []


@in_a_loop
async def test_other_tasks_are_served_during_the_build_and_do_not_take_its_env(tmp_path):
    async with AsyncEnvs(functools.partial(steered, tmp_path), 2) as envs:
        old = [await call_any(envs, "pid") for _ in range(2)]
        task = await ask_and_hold_the_build(envs, tmp_path)
        async with envs.acquire() as env:
            assert await env.call("pid") in old
            (tmp_path / "hold").unlink()
            assert await task not in old


@in_a_loop
async def test_an_env_that_was_built_for_a_cancelled_task_is_still_fresh(tmp_path):
    builds = tmp_path / "builds"

    def make():
        with builds.open("a") as file:
            file.write("x")
        return steered(tmp_path)

    async with AsyncEnvs(make, 1) as envs:
        await call_any(envs, "run", leave_a_mark)
        await cancel(await ask_and_hold_the_build(envs, tmp_path))
        (tmp_path / "hold").unlink()
        assert not await call_fresh(envs, "run", leave_a_mark)
    assert builds.read_text() == "xx"


@in_a_loop
async def test_a_build_that_fails_is_tried_again_until_no_env_is_left(tmp_path):
    async with AsyncEnvs(functools.partial(steered, tmp_path), 1, max_restarts=1) as envs:
        await call_any(envs, "run", leave_a_mark)
        (tmp_path / "fail").touch()
        assert not await call_fresh(envs, "run", leave_a_mark)
        (tmp_path / "fail").touch()
        with pytest.raises(envherd.WorkerError, match=r"no env is left.*no licence"):
            await call_fresh(envs, "pid")


@in_a_loop
async def test_closing_fails_the_task_that_waits_for_a_build(tmp_path):
    envs = AsyncEnvs(functools.partial(steered, tmp_path), 1)
    await call_any(envs, "pid")
    task = await ask_and_hold_the_build(envs, tmp_path)
    closing = asyncio.create_task(envs.close())
    with pytest.raises(envherd.WorkerError, match="have been closed"):
        await task
    (tmp_path / "hold").unlink()
    await closing


def test_fresh_must_be_a_bool():
    with pytest.raises(TypeError, match="fresh must be True or False"):
        AsyncEnvs(ToolEnv, 1).acquire(fresh="no")
