"""A real browser under AsyncEnvs. However its worker ends, none of its processes is left."""

import asyncio
import contextlib
import shutil
import subprocess
import sys
import tempfile

import psutil
import pytest
from support import is_alive, wait_until_gone

import envherd

pytest.importorskip("miniwob")
import browser_env

pytestmark = [
    pytest.mark.skipif(
        not (shutil.which("chromium") and shutil.which("chromedriver")),
        reason="needs Debian's chromium and chromium-driver",
    ),
    pytest.mark.timeout(300),
]


@pytest.fixture
def folder():
    """Not `tmp_path`, which is too long for the path of Chromium's socket."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:
        yield path


def browser_of(worker, folder, index):
    """The driver, the browser, and any helper that has left the worker's family, as a crash handler does."""
    found = set(psutil.Process(worker).children(recursive=True))
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if f"{folder}/env{index}" in " ".join(process.cmdline()):
                found.add(process)
    names = set()
    for process in found:
        with contextlib.suppress(psutil.Error):
            names.add(process.name())
    assert {"chromedriver", "chromium"} <= names
    return [process.pid for process in found]


async def click_the_button(env):
    observation, _ = await env.reset(seed=0)
    button = next(element for element in observation["dom_elements"] if element["tag"] == "button")
    _, reward, terminated, _, _ = await env.step(button["ref"])
    assert terminated
    assert reward > 0
    assert observation["screenshot"].any()


async def hang_the_page(env, worker, browser):
    with pytest.raises(envherd.WorkerTimeout, match=r"during call\('run_script'\)"):
        await env.call("run_script", "while (true) {}")


async def freeze_the_browser(env, worker, browser):
    for pid in browser:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pid).suspend()
    with pytest.raises(envherd.WorkerTimeout, match="during reset"):
        await env.reset(seed=1)


async def kill_the_worker(env, worker, browser):
    psutil.Process(worker).kill()
    with pytest.raises(envherd.WorkerCrashed, match="SIGKILL"):
        await env.reset(seed=1)


def test_a_browser_ends_with_its_worker_and_the_one_beside_it_goes_on(folder):
    async def main():
        async with envherd.AsyncEnvs(lambda: browser_env.Browser(folder), 2, timeout=10) as envs:
            async with envs.acquire() as bystander:
                spared = browser_of(await bystander.call("pid"), folder, bystander.index)
                browser = []
                for fault in (hang_the_page, freeze_the_browser, kill_the_worker, None):
                    async with envs.acquire() as env:
                        assert not any(map(is_alive, browser)), "the last browser has outlived its worker"
                        await click_the_button(env)
                        worker = await env.call("pid")
                        browser = browser_of(worker, folder, env.index)
                        if fault is not None:
                            await fault(env, worker, browser)
                    await click_the_button(bystander)
            assert envs.stats()[bystander.index].restarts == 0
        assert not any(map(is_alive, browser + spared))

    asyncio.run(main())


def test_a_browser_ends_when_the_program_is_killed(folder):
    with subprocess.Popen([sys.executable, browser_env.__file__, folder], stdout=subprocess.PIPE) as program:
        try:
            browser = browser_of(int(program.stdout.readline()), folder, 0)
            family = [process.pid for process in psutil.Process(program.pid).children(recursive=True)]
        finally:
            program.kill()
    wait_until_gone(browser + family)
