"""Has envherd start a local Ray, twice."""

import os

import psutil
import ray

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
