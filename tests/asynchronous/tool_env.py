"""An env with no spaces, which does what it is told, and what the tests of AsyncEnvs share."""

import asyncio
import functools
import hashlib
import os
import time

import support


class ToolEnv:
    kind = "tool"

    def __init__(self):
        self.state = None
        self.kept = []

    def reset(self, seed=None, options=None):
        self.state = str(seed)
        return self.state, {"options": options}

    def step(self, action):
        """Each observation depends on the seed and on all the actions since."""
        self.state = hashlib.sha1(f"{self.state} {action}".encode()).hexdigest()[:12]
        return self.state, 1.0, False, False, {}

    def echo(self, *args, **kwargs):
        return args, kwargs

    def run(self, function, *args):
        return function(*args)

    def pid(self):
        return os.getpid()

    def gated(self, folder, result=None):
        """Says that it has begun, and ends once the test lets it."""
        support.note(folder, "begun")
        while not os.path.exists(os.path.join(folder, "go")):
            time.sleep(0.005)
        self.state = "through the gate"
        return result

    def leak(self, size):
        self.kept.append(b"x" * size)


def in_a_loop(test):
    """Runs an `async def` test with `asyncio.run`, and fails it if the loop had anything to complain of."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: complaints.append(context))
            await test(*args, **kwargs)

        complaints = []
        asyncio.run(main())
        assert complaints == []

    return run


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "still not true after 30 s"
        await asyncio.sleep(0.005)


async def call_any(envs, name, *args):
    async with envs.acquire() as env:
        return await env.call(name, *args)


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
