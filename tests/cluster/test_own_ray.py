"""A program that has no cluster."""

import pytest
from support import wait_until_gone

from cluster import lab

pytestmark = lab.needs("nothing")


@pytest.mark.timeout(300)
def test_a_local_ray_lasts_as_long_as_some_group_needs_it(run_file):
    done = run_file("own_ray.py", timeout=280)
    wait_until_gone([int(pid) for pid in done.stdout.splitlines()[-1].split()], 60)
    assert "Traceback" not in done.stderr
    assert "workers share" not in done.stderr


@pytest.mark.timeout(300)
def test_a_local_ray_outlasts_the_thread_that_started_it(run):
    source = """
        import asyncio, envherd

        async def main():
            async with envherd.AsyncEnvs("CartPole-v1", 1, backend="ray") as envs, envs.acquire() as env:
                await env.reset()
                return envherd.Pool(1, backend="ray", max_restarts=0)

        with asyncio.run(main()) as pool:
            print(list(pool.map(abs, [-1, -2])))
    """
    assert run(source, timeout=280).stdout.endswith("[1, 2]\n")
