"""Passes counts that are far too large, with too little memory and time to act on them."""

import itertools
import resource

import numpy as np

import envherd

evaluator = envherd.Evaluator("CartPole-v1", print, 1)
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for name, mistake in [
    ("num_envs", lambda: envherd.make_vec("CartPole-v1", 10**8)),
    ("env_fns", lambda: envherd.VectorEnv(itertools.repeat(print))),
    ("num_workers", lambda: envherd.Pool(10**8)),
    ("num_workers", lambda: envherd.Evaluator("CartPole-v1", print, 10**8)),
    ("num_actors", lambda: envherd.Actors(print, 10**8)),
    ("threads_per_worker", lambda: envherd.Pool(1, threads_per_worker=10**8)),
    ("episodes", lambda: evaluator.evaluate([0], episodes=10**8)),
    ("times episodes", lambda: evaluator.evaluate(np.zeros(10**5), episodes=10**5)),
    ("population", lambda: evaluator.evaluate(range(10**9))),
    ("population", lambda: evaluator.evaluate(itertools.repeat(0))),
]:
    try:
        mistake()
    except ValueError as error:
        assert name in str(error) and "at most" in str(error), error
    else:
        raise SystemExit(name)
