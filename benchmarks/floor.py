"""The least that a process for each env can cost: each blocks on an eventfd, steps, and signals. No data moves."""

import itertools
import os
import signal
import traceback

from envherd._cli.rates import steps_a_second

AVAILABLE = hasattr(os, "eventfd")


def serve(make, seed, go, done):
    env = make()
    env.reset(seed=seed)
    env.action_space.seed(seed)
    ended = False
    for action in itertools.cycle([env.action_space.sample() for _ in range(61)]):
        os.eventfd_write(done, 1)
        os.eventfd_read(go)
        if ended:  # as in Gymnasium's vector envs, a reset counts as a step
            env.reset()
            ended = False
        else:
            _, _, terminated, truncated, _ = env.step(action)
            ended = terminated or truncated


class Floor:
    """It forks, so make it before anything starts a thread."""

    def __init__(self, make, count):
        make().close()  # so that the processes share what it imports
        self._done = os.eventfd(0)
        self._go = [os.eventfd(0) for _ in range(count)]
        self._pids = []
        for seed, go in enumerate(self._go):
            if pid := os.fork():
                self._pids.append(pid)
                continue
            try:
                serve(make, seed, go, self._done)
            except Exception:
                traceback.print_exc()
                os.eventfd_write(self._done, count + 1)
            finally:
                os._exit(1)
        self._wait()

    def _wait(self):
        left = len(self._go)
        while left > 0:
            left -= os.eventfd_read(self._done)
        if left:
            raise RuntimeError("an env of the floor has failed")

    def _run(self, steps):
        for _ in range(steps):
            for go in self._go:
                os.eventfd_write(go, 1)
            self._wait()

    def rate(self, seconds):
        """Env steps a second, over about `seconds`."""
        return steps_a_second(self._run, seconds) * len(self._go)

    def close(self):
        for pid in self._pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        for descriptor in (self._done, *self._go):
            os.close(descriptor)
