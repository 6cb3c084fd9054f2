"""A program that has no cluster."""

import pytest
from support import wait_until_gone

from cluster import lab

pytestmark = lab.needs("nothing")


@pytest.mark.timeout(300)
def test_a_local_ray_lasts_as_long_as_some_group_needs_it(run):
    source = """
        import os, psutil, ray
        import envherd

        count = len(os.sched_getaffinity(0)) + 1
        with envherd.Pool(count, backend="ray") as pool:
            with envherd.make_vec("CartPole-v1", 2, backend="ray") as envs:
                assert envs.reset()[0].shape == (2, 4)
            assert list(pool.map(abs, [-1, -2])) == [1, 2]
            family = psutil.Process().children(recursive=True)
            assert any(process.name() == "raylet" for process in family)
        assert not ray.is_initialized()
        assert not psutil.wait_procs(family, 60)[1]

        never_closed = envherd.make_vec("CartPole-v1", 2, backend="ray")
        print(*(process.pid for process in psutil.Process().children(recursive=True)))
    """
    done = run(source, timeout=280)
    wait_until_gone([int(pid) for pid in done.stdout.splitlines()[-1].split()], 60)
    assert "Traceback" not in done.stderr
    assert "workers share" not in done.stderr
