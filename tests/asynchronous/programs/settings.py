"""Prints what a worker sees of settings that belong to the loop's thread, or to its task. It never closes the envs."""

import asyncio
import decimal
import sys
import threading

import gymnasium.envs.classic_control.acrobot as acrobot
import numpy as np

import envherd

# Only a fork can give a worker this.
unpicklable = (n for n in range(3)) if sys.argv[1] == "snapshot" else iter(range(3))


class Env:
    def reset(self):
        return decimal.getcontext().prec, np.geterr()["over"], acrobot.AcrobotEnv.dt, next(unpicklable)

    async def step(self):
        return threading.current_thread() is threading.main_thread()


async def main():
    global envs
    envs = envherd.AsyncEnvs(Env, 1)
    assert "envherd._runtime.system" not in sys.modules, "the event loop was held for the import of the runtime"
    with decimal.localcontext() as context, np.errstate(over="raise"):
        context.prec = 7
        async with envs.acquire() as env:
            print(*await env.reset(), await env.step())


acrobot.AcrobotEnv.dt = 0.5
asyncio.run(main())
