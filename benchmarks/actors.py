"""Items a second from two actors to a learner, against the queues that such programs use."""

import functools
import multiprocessing
import time
from collections.abc import Iterator

import harness
import numpy as np
import torch
import torch.multiprocessing

import envherd

ACTORS = 2
ROLLOUT = np.ones((47, 6, 8), np.float32)  # Pensieve's: 9 KB
FRAMES = np.ones((128, 4, 84, 84), np.uint8)  # 128 Atari observations: 3.6 MB
OURS, QUEUE = "envherd", "multiprocessing.Queue"
TORCH_QUEUES = {f"torch.multiprocessing.Queue, {name}": name for name in ("file_descriptor", "file_system")}


def rollout():
    return ROLLOUT


def frames():
    return FRAMES


# Tensors are made anew for each item: of one that it has sent before, torch's queue sends only a handle.
def tensors():
    return [torch.from_numpy(state) for state in ROLLOUT]


def frames_tensor():
    return torch.from_numpy(FRAMES)


def touch(item):
    """Read each page, so that memory which was only mapped is paid for too."""
    np.asarray(item).reshape(-1)[::4096].sum()


def rate(take, use, seconds):
    """Items a second, after a warm-up."""
    for span in (seconds / 3, seconds):
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < span or count < ACTORS:
            item = take()
            if use:
                use(item)
            count += 1
    return count / elapsed


def through_actors(make, use, capacity, seconds):
    def act(actor):
        while not actor.stopping:
            actor.send(make())

    with envherd.Actors(act, ACTORS, capacity=capacity) as actors:
        return rate(lambda: next(actors).data, use, seconds)


def produce(queue, make, stopping, finished, strategy):
    if strategy:
        torch.multiprocessing.set_sharing_strategy(strategy)
    torch.set_num_threads(1)
    while not stopping.value:
        queue.put(make())
    queue.put(None)
    finished.wait()  # were it to exit now, its tensors would be lost


def through_queue(make, use, capacity, seconds, strategy=None):
    context = (torch.multiprocessing if strategy else multiprocessing).get_context("fork")
    queue, stopping, finished = context.Queue(ACTORS * capacity), context.RawValue("b"), context.Event()
    arguments = queue, make, stopping, finished, strategy
    producers = [context.Process(target=produce, args=arguments, daemon=True) for _ in range(ACTORS)]
    for producer in producers:
        producer.start()
    result = rate(lambda: queue.get(), use, seconds)
    stopping.value = 1
    for _ in producers:
        while queue.get() is not None:
            pass
    finished.set()
    for producer in producers:
        producer.join()
    return result


def run(quick: bool = False) -> Iterator[harness.Table]:
    seconds, rounds = (0.02, 1) if quick else (0.5, 5)
    torch.set_num_threads(1)
    # Each workload: what envherd and the plain queue send, what torch's queue sends, and the capacity.
    workloads = [
        ("a 9 KB array", rollout, None, None, 2),
        ("a 9 KB array", rollout, None, None, 64),
        ("a list of 47 small tensors", tensors, tensors, None, 2),
        ("a 3.6 MB array", frames, frames_tensor, touch, 2),
    ]
    for title, make, make_tensors, use, capacity in workloads:
        contenders = {OURS: functools.partial(through_actors, make, use, capacity, seconds)}
        if make is not make_tensors:
            contenders[QUEUE] = functools.partial(through_queue, make, use, capacity, seconds)
        for name, strategy in TORCH_QUEUES.items() if make_tensors else ():
            contenders[name] = functools.partial(through_queue, make_tensors, use, capacity, seconds, strategy)
        table = harness.Table(
            f"{ACTORS} actors send {title}, capacity {capacity}", "items/s", harness.in_turns(contenders, rounds)
        )
        table.baseline = max(contenders.keys() - {OURS}, key=table.median)
        yield table


if __name__ == "__main__":
    for table in run():
        print(table, flush=True)
