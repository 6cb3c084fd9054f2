"""Waits for a step that hangs, after printing the worker's pid."""

import asyncio
import os
import time

import envherd


class Env:
    def step(self):
        print(os.getpid(), flush=True)
        time.sleep(3600)


async def main():
    async with envherd.AsyncEnvs(Env, 1, timeout=600) as envs, envs.acquire() as env:
        await env.step()


asyncio.run(main())
