"""MiniWoB's click-test in headless Chromium. As a program, it opens one in a worker and waits to be killed."""

import asyncio
import os
import shlex
import shutil
import sys
from pathlib import Path

import gymnasium
import miniwob
from miniwob.action import ActionTypes

import envherd

# The pages are files, and the browser is to reach nothing else.
FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"),
]


class Browser(gymnasium.Wrapper):
    """Keeps the browser's files in a folder for each env, by which a test can know its processes."""

    def __init__(self, folder):
        home = Path(folder, f"env{envherd.worker_info().index}")
        home.mkdir(exist_ok=True)
        launcher = home / "chromium"  # MiniWoB takes no flags, but it takes a program
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join([shutil.which("chromium"), *FLAGS])} "$@"\n')
        launcher.chmod(0o700)
        os.environ.update(dict.fromkeys(["HOME", "TMPDIR", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"], str(home)))
        os.environ.update(MINIWOB_CHROME_BINARY=str(launcher), MINIWOB_CHROMEDRIVER=shutil.which("chromedriver"))
        gymnasium.register_envs(miniwob)
        super().__init__(gymnasium.make("miniwob/click-test-v1"))

    def step(self, element):
        return super().step(self.unwrapped.create_action(ActionTypes.CLICK_ELEMENT, ref=element))

    def run_script(self, script):
        return self.unwrapped.instance.driver.execute_script(script)

    def pid(self):
        return os.getpid()


async def main(folder):
    async with envherd.AsyncEnvs(lambda: Browser(folder), 1) as envs, envs.acquire() as env:
        print(await env.call("pid"), flush=True)
        await env.call("run_script", "while (true) {}")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
