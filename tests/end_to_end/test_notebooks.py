"""In a real Jupyter kernel, and a real Spyder kernel."""

import contextlib
import os
import sys

import psutil
import pytest
from marks import posix_only
from support import program_text, wait_until, wait_until_gone

jupyter_client = pytest.importorskip("jupyter_client")
pytestmark = [posix_only, pytest.mark.filterwarnings("ignore::DeprecationWarning"), pytest.mark.slow]


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def finish(self, request):
        """What the console shows for a request."""
        shown = []
        while True:
            message = self.client.get_iopub_msg(timeout=90)
            content = message["content"]
            if message["msg_type"] == "stream":
                shown.append(content["text"])
            elif message["msg_type"] == "error":
                shown += content["traceback"]
            elif content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == request:
                return "".join(shown)

    def run(self, code):
        return self.finish(self.client.execute(code, stop_on_error=False))


@contextlib.contextmanager
def kernel(module, folder):
    pytest.importorskip(module.partition(".")[0])
    manager = jupyter_client.KernelManager(connection_file=str(folder / "kernel.json"))
    manager.kernel_spec.argv = [sys.executable, "-m", module, "-f", "{connection_file}"]
    variables = {"IPYTHONDIR": str(folder / "ipython"), "SPY_UMR_ENABLED": "True", "SPY_TESTING": "True"}
    manager.start_kernel(cwd=str(folder), env={**os.environ, **variables})
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(90)
        yield Kernel(manager, client)
    finally:
        family = [process.pid for process in psutil.Process(manager.provisioner.pid).children(recursive=True)]
        client.stop_channels()
        manager.shutdown_kernel(now=True)
        wait_until_gone(family)


def test_jupyter(tmp_path):
    with kernel("ipykernel_launcher", tmp_path) as jupyter:
        jupyter.run(program_text(__file__, "chatty_cell.py"))
        shown = jupyter.run("with envherd.make_vec('CartPole-v1', wrappers=[Chatty]) as envs: envs.call('talk')")
        for words in ("printed", "native", "UserWarning: warned", "logged"):
            assert words in shown
        shown = jupyter.run("envs = envherd.make_vec('CartPole-v1', 2, wrappers=[Chatty]); envs.call('fail')")
        assert "from a worker" in shown
        assert "worker 0 (env 0" in shown
        request = jupyter.client.execute("envs.reset(); envs.step([0, 1])", stop_on_error=False)
        wait_until((tmp_path / "stuck").exists, 60)
        jupyter.manager.interrupt_kernel()
        assert "KeyboardInterrupt" in jupyter.finish(request)
        assert "rewards [1. 1.]" in jupyter.run("envs.reset(); print('rewards', envs.step([0, 0])[1])")


def test_async_envs_in_jupyters_running_loop(tmp_path):
    with kernel("ipykernel_launcher", tmp_path) as jupyter:
        jupyter.run("""
import asyncio, os, envherd
class Game:
    def step(self, action):
        return os._exit(3) if action == "crash" else action.upper()
async def play(action):
    async with envs.acquire() as env:
        return await env.step(action)
envs = await envherd.AsyncEnvs(Game, 2).start()
""")
        assert "WorkerCrashed" in jupyter.run("await play('crash')")
        assert "['A', 'B', 'C']" in jupyter.run("print(await asyncio.gather(*map(play, 'abc')))")
        assert "closed" in jupyter.run("await envs.close(); print(envs.stats())")


def test_spyder_runs_a_file_twice_with_a_helper_edited_between(tmp_path, script):
    helper = """
        import gymnasium as gym
        def make():
            print("building version {0}")
            return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: {0})
    """
    program = script("""
        import envherd, helper
        print("top level")
        with envherd.VectorEnv([helper.make] * 2) as envs:
            envs.reset()
            print("rewards", envs.step([0, 0])[1])
        envherd.VectorEnv([lambda: 1 / 0])
    """)
    with kernel("spyder_kernels.console", tmp_path) as spyder:
        for version in (1, 22):
            script(helper.format(version), "helper.py")
            shown = spyder.run(f"%runfile {program} --wdir")
            assert shown.count(f"building version {version}\n") == 2, shown
            assert "top level\n" in shown
            assert f"rewards [{version}. {version}.]" in shown
            assert "ZeroDivisionError" in shown
            assert "worker 0 (env 0" in shown


def test_pdb_in_a_worker_talks_through_the_notebook(tmp_path):
    cell = """
import envherd
from gymnasium.envs.classic_control import CartPoleEnv
class Stopping(CartPoleEnv):
    def step(self, action):
        secret = 6 * 7
        breakpoint()
        return super().step(action)
with envherd.VectorEnv([Stopping]) as envs:
    envs.reset(seed=0)
    print("rewards", envs.step([0])[1])
"""
    with kernel("ipykernel_launcher", tmp_path) as notebook:
        request = notebook.client.execute(cell, allow_stdin=True)
        for line in ("p secret + 1", "c"):
            assert notebook.client.get_stdin_msg(timeout=60)["content"]["prompt"] == "(Pdb worker 0, env 0) "
            notebook.client.input(line)
        shown = notebook.finish(request)
    assert "43" in shown
    assert "rewards [1.]" in shown
