"""Episodes under random cancellations, hangs and kills. Each one that finishes must have its serial result."""

import asyncio
import contextlib
import logging
import os
import random
from collections import Counter

import psutil
import pytest
import support
from tool_env import ToolEnv, in_a_loop

import envherd

SOAK = "ENVHERD_SOAK" in os.environ
EPISODES = 5000 if SOAK else 300
ENVS = 16
SEED = int(os.environ.get("ENVHERD_SEED", 0))
# For each hundred episodes.
FATES = {"none": 64, "raise": 8, "cancel": 12, "give up a call": 6, "kill": 3, "crash": 3, "hang": 2, "hang, cancel": 2}


class PaddedEnv(ToolEnv):
    """Some answers take several pieces."""

    def step(self, action):
        observation, *rest = super().step(action)
        return observation * (20_000 if action == 0 else 1), *rest


def actions_of(episode):
    generator = random.Random(f"{SEED} actions {episode}")
    return [generator.randrange(20) for _ in range(generator.randint(2, 8))]


def play_serially(episode):
    env = PaddedEnv()
    return [hash(env.reset(seed=episode)[0]), *(hash(env.step(action)[0]) for action in actions_of(episode))]


async def strike(env, fate, generator, folder):
    """Does something to an episode between two steps."""
    loop = asyncio.get_running_loop()
    soon = generator.uniform(0, 0.003)
    if fate == "raise":
        with pytest.raises(ValueError, match="no number"):
            await env.call("run", int, "no number")
    elif fate == "give up a call":
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(env.call("run", bytes, 300_000), soon)
    elif fate == "cancel":
        loop.call_later(soon, asyncio.current_task().cancel)
    elif fate == "kill":  # it may land on this episode, on the next one in that env, or on none
        process = psutil.Process(await env.call("pid"))
        loop.call_later(soon, kill, process)
    elif fate == "crash":
        await env.call("run", support.start_simulator, folder)
        await env.call("run", support.segfault)
    elif fate.startswith("hang"):
        if fate == "hang, cancel":
            loop.call_later(soon, asyncio.current_task().cancel)
        await env.call("run", generator.choice([support.hang, support.hang_holding_the_gil]))


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


@pytest.mark.soak
@pytest.mark.timeout(1200 if SOAK else 300)
@in_a_loop
async def test_every_episode_that_finishes_has_its_serial_result(tmp_path, caplog):
    async def play(episode, fate, generator):
        actions = actions_of(episode)
        strike_at = generator.randrange(len(actions))
        async with envs.acquire() as env:
            seen = [hash((await env.reset(seed=episode))[0])]
            for step, action in enumerate(actions):
                if step == strike_at:
                    await strike(env, fate, generator, tmp_path)
                seen.append(hash((await env.step(action))[0]))
            return seen

    caplog.set_level(logging.ERROR, "envherd")
    generator = random.Random(SEED)
    fates = generator.choices(list(FATES), list(FATES.values()), k=EPISODES)
    async with envherd.AsyncEnvs(PaddedEnv, ENVS, timeout=2, max_restarts=EPISODES) as envs:
        tasks = [
            asyncio.create_task(play(episode, fate, random.Random(generator.random())))
            for episode, fate in enumerate(fates)
        ]
        given_up = set(generator.sample(range(EPISODES), EPISODES // 20))  # most of them while they wait for an env
        for episode in sorted(given_up):
            asyncio.get_running_loop().call_later(generator.uniform(0, EPISODES / 500), tasks[episode].cancel)
        results = await asyncio.gather(*tasks, return_exceptions=True)
        async with contextlib.AsyncExitStack() as stack:  # none has been lost on the way
            assert len({(await stack.enter_async_context(envs.acquire())).index for _ in range(ENVS)}) == ENVS

    outcomes = Counter(type(result).__name__ for result in results)
    print(dict(outcomes), sum(row.restarts for row in envs.stats()), "restarts")
    assert set(outcomes) == {"list", "CancelledError", "WorkerCrashed", "WorkerTimeout"}
    bystanders = 0
    for episode, (fate, result) in enumerate(zip(fates, results, strict=True)):
        if isinstance(result, list):
            assert result == play_serially(episode), episode
            assert fate not in ("crash", "hang", "hang, cancel")
        elif isinstance(result, asyncio.CancelledError):
            assert "cancel" in fate or episode in given_up
        elif isinstance(result, envherd.WorkerTimeout):
            assert "hang" in fate, result
        else:
            bystanders += fate not in ("kill", "crash")
    assert bystanders <= fates.count("kill")
    assert not any(support.is_alive(int(pid)) for pid in os.listdir(tmp_path))
    assert psutil.Process().children(recursive=True) == []
