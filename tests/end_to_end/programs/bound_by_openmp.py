"""Imports torch, whose OpenMP binds this thread to one core. Prints the cores that workers have."""

import os

cores = os.sched_getaffinity(0)

import torch  # noqa: E402

import envherd  # noqa: E402


def look():
    torch.ones(100_000).sum()
    return os.sched_getaffinity(0)


assert len(os.sched_getaffinity(0)) == 1
for inherit in ("auto", "all"):
    with envherd.Pool(1, inherit=inherit) as pool:
        print(pool.submit(look).result() == cores)
