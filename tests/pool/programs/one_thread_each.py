"""Counts the threads and the memory of 64 workers that use torch."""

from pathlib import Path

import numpy as np
import psutil
import torch

import envherd


def work(_):
    return float((torch.ones(200, 200) @ torch.ones(200, 200)).sum() + (np.ones((200, 200)) @ np.ones(200))[0])


def policy_fn(params):
    work(0)
    return lambda observation: 0


def check(workers):
    processes = [psutil.Process(row.pid) for row in workers.stats() if row.steps]
    names = [[Path(f"/proc/{one.id}/comm").read_text() for one in each.threads()] for each in processes]
    assert len(names) == 64 and {len(each) - each.count("envherd-stack\n") for each in names} == {1}
    assert max(each.memory_full_info().uss for each in processes) < 60e6


with envherd.Evaluator("CartPole-v1", policy_fn, 64) as evaluator:
    evaluator.evaluate(range(64))
    check(evaluator)
with envherd.Pool(64) as pool:
    while not all(row.steps for row in pool.stats()):
        list(pool.map(work, range(128)))
    check(pool)
