"""Actors under random kills, for a long time, and short of memory."""

import collections
import contextlib
import itertools
import logging
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from marks import linux_only
from support import wait_until

import envherd
from envherd import Actors

SOAK = "ENVHERD_SOAK" in os.environ
# In words: under and over the size from which arrays are not copied, and over the size of a ring.
SIZES = [1, 1100, 5000, 70_000, 400_000]


def weights_for(version):
    return {"a": np.full(30_000 + version % 3 * 50_000, version), "b": np.full(10, version)}


@pytest.mark.soak
@pytest.mark.timeout(3000 if SOAK else 300)
def test_every_completed_send_survives_a_kill_at_any_moment(tmp_path, caplog):
    kills, count = 1000 if SOAK else 20, 3
    caplog.set_level(logging.ERROR, "envherd")

    def contents(life, number):  # local, so that a restart need not import this module
        return np.arange(SIZES[number * 7 % 11 % len(SIZES)]) + (life << 40) + (number << 20)

    def act(actor):
        life = envherd.worker_info().restarts
        # The file's length is the actor's own count of the sends that returned.
        with open(tmp_path / f"{actor.index}-{life}", "wb", buffering=0) as tally:
            for number in itertools.count():
                weights = actor.weights()
                if isinstance(weights, str):
                    return
                versions = {int(each) for array in weights.values() for each in (array.min(), array.max())}
                actor.send((os.getpid(), life, number, contents(life, number), versions, len(weights["a"])))
                tally.write(b".")
                if number == 0 and life % 2 and hasattr(signal, "setitimer"):
                    # Most kills from outside find the actor waiting. This one strikes only while it is at work.
                    signal.setitimer(signal.ITIMER_PROF, random.uniform(0.001, 0.01))

    def kill_soon(process):
        time.sleep(random.uniform(0, 0.05))
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()

    received, killers = collections.Counter(), []
    with Actors(act, count, weights_for(0), capacity=3, max_restarts=2 * kills) as actors:
        newest_life = [0] * count
        for message in actors:
            pid, life, number, array, versions, length = message.data
            assert life >= newest_life[message.actor]
            newest_life[message.actor] = life
            assert number == received[message.actor, life]
            received[message.actor, life] += 1
            assert np.array_equal(array, contents(life, number))
            assert versions == {message.weights_version}
            assert length == len(weights_for(message.weights_version)["a"])
            if number == 0 and not (life % 2 and hasattr(signal, "setitimer")):
                with contextlib.suppress(psutil.NoSuchProcess):
                    killers.append(threading.Thread(target=kill_soon, args=(psutil.Process(pid),)))
                    killers[-1].start()
            actors.publish("stop" if sum(newest_life) >= kills else weights_for(actors.weights_version + 1))
        restarts = sum(row.restarts for row in actors.stats())
    for killer in killers:
        killer.join()
    assert restarts >= kills
    for path in tmp_path.iterdir():
        # One more may have come: the kill can fall between the item's last byte and the tally.
        assert received[tuple(map(int, path.name.split("-")))] - path.stat().st_size in (0, 1)
    print(f"{restarts} kills, {received.total()} items, {actors.weights_version} versions of the weights")


@pytest.mark.soak
@pytest.mark.timeout(3000 if SOAK else 300)
def test_memory_stays_flat_with_a_slow_learner():
    items = 1_000_000 if SOAK else 20_000

    def act(actor):
        for number in itertools.count():
            actor.send({"number": number, "states": np.full((47, 6, 8), number, np.float32)})

    sizes = []
    with Actors(act, 2, capacity=32) as actors:
        for number, _ in zip(range(1, items + 1), actors, strict=False):
            if number % 500 == 0:  # let the actors get as far ahead as they may
                wait_until(lambda: sum(row.steps for row in actors.stats()) == number + 64)  # noqa: B023
            if number % (items // 10) == 0:
                sizes.append([psutil.Process().memory_info().rss, *(row.memory for row in actors.stats())])
    growth = np.max(sizes, axis=0) - sizes[0]
    print(f"growth over {items:,} items, in KB, of the learner and each actor: {growth // 1024}")
    assert growth.max() < 1 << 20


@linux_only
def test_with_little_shared_memory_an_item_streams_and_weights_are_refused(run_file):
    done = run_file("little_shared_memory.py")
    streamed, refusal, after = done.stdout.splitlines()
    assert (streamed, after) == ("True", "1 small")
    assert "shared memory" in refusal
    assert "ulimit -f" in refusal
