"""AsyncEnvs beside `asyncio.to_thread`: many envs that wait, the cost of a call, and how long the loop is held."""

import asyncio
import contextlib
import functools
import logging
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import harness
import numpy as np

import envherd

OURS, THREADS = "envherd", "asyncio.to_thread"
STEP_SECONDS = 0.05
EPISODE_STEPS = 20
TEXT = "You are in a maze of twisty little passages. " * 20
TICK = 0.001


class WaitingEnv:
    def __init__(self, seconds):
        self.seconds = seconds

    def reset(self, seed=None):
        return TEXT, {}

    def step(self, action):
        if self.seconds:
            time.sleep(self.seconds)
        return TEXT, 0.0, False, False, {"valid": True}

    def frames(self, megabytes):
        return np.ones((megabytes, 1 << 20), np.uint8)

    def crash(self):
        os._exit(1)


class InThread:
    """An env as people wrap it."""

    def __init__(self, env):
        self.reset = functools.partial(asyncio.to_thread, env.reset)
        self.step = functools.partial(asyncio.to_thread, env.step)


@contextlib.asynccontextmanager
async def ours(seconds, count):
    async with envherd.AsyncEnvs(functools.partial(WaitingEnv, seconds), count) as envs:
        yield envs.acquire


@contextlib.asynccontextmanager
async def threads(seconds, count):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(count))
    yield lambda: contextlib.nullcontext(InThread(WaitingEnv(seconds)))


async def share_of_ideal(opened, count, episodes):
    """Each of `count` tasks plays `episodes`, and gets an env anew for each."""

    async def play(acquire, episodes, steps):
        for _ in range(episodes):
            async with acquire() as env:
                await env.reset()
                for _ in range(steps):
                    await env.step("go north")

    async with opened(STEP_SECONDS, count) as acquire:
        await asyncio.gather(*(play(acquire, 1, 2) for _ in range(count)))
        began = time.perf_counter()
        await asyncio.gather(*(play(acquire, episodes, EPISODE_STEPS) for _ in range(count)))
        return 100 * episodes * EPISODE_STEPS * STEP_SECONDS / (time.perf_counter() - began)


async def microseconds_a_call(opened, count, calls):
    async with opened(0, count) as acquire, acquire() as env:
        times = []
        for _ in range(calls):
            began = time.perf_counter()
            await env.step("go north")
            times.append(time.perf_counter() - began)
        return 1e6 * statistics.mean(times[calls // 10 :])


async def longest_holds(count, megabytes):
    """For each stage of a run, the most milliseconds by which a timer was late."""
    holds = {}

    @contextlib.asynccontextmanager
    async def stage(name):
        async def tick():
            while not over:
                began = time.perf_counter()
                await asyncio.sleep(TICK)
                holds[name] = max(holds.get(name, 0), 1e3 * (time.perf_counter() - began - TICK))

        over = False
        ticker = asyncio.create_task(tick())
        await asyncio.sleep(0)
        yield
        over = True
        await ticker

    async def play(method, *arguments, times=1):
        async with envs.acquire() as env:
            for _ in range(times):
                with contextlib.suppress(envherd.WorkerCrashed):
                    await env.call(method, *arguments)

    frames = np.ones((megabytes, 1 << 20), np.uint8)
    async with stage("start"):
        envs = await envherd.AsyncEnvs(functools.partial(WaitingEnv, STEP_SECONDS), count).start()
    async with stage("steps"):
        await asyncio.gather(*(play("step", "go north", times=EPISODE_STEPS) for _ in range(count)))
    async with stage("stats()"):
        envs.stats()
    async with stage("a restart"):
        await play("crash")
        while any(row.state == "starting" for row in await asyncio.to_thread(envs.stats)):
            await asyncio.sleep(0.05)
    async with stage(f"a result of {megabytes} MB"):
        await play("frames", megabytes)
    async with stage(f"an argument of {megabytes} MB"):
        await play("step", frames)
    async with stage("close"):
        await envs.close()
    return holds


def compare(measure, rounds, *arguments):
    def contender(opened):
        return lambda: asyncio.run(measure(opened, *arguments))

    return harness.in_turns({OURS: contender(ours), THREADS: contender(threads)}, rounds)


def run(quick: bool = False) -> Iterator[harness.Table]:
    logging.getLogger("envherd").setLevel(logging.ERROR)  # the restarts are on purpose
    count = 4 if quick else 128
    rounds = 1 if quick else 5
    shares = compare(share_of_ideal, rounds, count, 1 if quick else 3)
    yield harness.Table(f"{count} envs that wait 50 ms a step", "% of the ideal rate", shares, THREADS)
    costs = compare(microseconds_a_call, rounds, count, 20 if quick else 3000)
    yield harness.Table(f"A step that does nothing, with {count} envs open", "microseconds", costs, THREADS)
    runs = [asyncio.run(longest_holds(count, 1 if quick else 100)) for _ in range(rounds)]
    holds = {name: [each[name] for each in runs] for name in runs[0]}
    yield harness.Table(f"The longest that the loop is held, with {count} envs", "ms", holds)


if __name__ == "__main__":
    for table in run():
        print(table, flush=True)
