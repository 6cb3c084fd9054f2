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
