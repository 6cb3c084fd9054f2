"""A supervised group of workers: what every front end is built on."""

from __future__ import annotations

import itertools
import logging
import mmap
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, NoReturn

from envherd._runtime import pickling, preload, restarts
from envherd._runtime.backends import open_host
from envherd._runtime.channel import CALL, RAW, REPLY, SETUP, Buffer, Payload
from envherd._runtime.context import Context
from envherd._runtime.host import CLOSE_GRACE
from envherd._runtime.interrupts import uninterrupted
from envherd._runtime.memory import Block
from envherd._runtime.options import Options
from envherd._runtime.pulse import Pulser
from envherd._runtime.reports import Failure
from envherd._runtime.status import BUSY_NS, STEPS
from envherd._runtime.supervisor import Supervisor
from envherd._runtime.throttle import Throttle
from envherd._runtime.worker import Worker

log = logging.getLogger("envherd")

RING_SIZE = 1 << 16
_RESTART_GRACE = 2.0
# After one failure, how long to listen for the next, so that they are reported together.
_ECHO_RUNNING, _ECHO_STARTING = 0.02, 2.0

# Called before a restart. Returns the recipe for the worker's new service.
Revive = Callable[[Worker], bytes]


def recipe(build: Callable[..., object], *arguments: object) -> bytes:
    """Describes a worker's service: the worker calls `build(*arguments)` and gets a `serving.Service`."""
    return pickling.dumps((build, arguments), "the worker's set-up")


class Group(Supervisor):
    """Workers that are started, asked, restarted and closed together. For one thread at a time, but see `wake`."""

    def __init__(self, options: Options, code: Iterable[pickling.Parcel], ring_size: int = RING_SIZE) -> None:
        """`code` is what the workers will run, from which the modules to preload are chosen."""
        self.new_tag = itertools.count(1).__next__
        self._context = pickle.dumps(Context.capture(options.initializer))
        # The initializer comes before the user's imports, because it may prepare for them.
        modules = [] if options.initializer else preload.modules_for(code)
        super().__init__(open_host(options, ["gymnasium", *modules], ring_size), options)
        self._crowd = 1.0
        self._finalizer = weakref.finalize(self, self._host.close, CLOSE_GRACE)

    @property
    def shares_memory(self) -> bool:
        return self._host.shares_memory

    def cores(self) -> int:
        """How many workers can compute at once."""
        return self._host.cores()

    def share(self, size: int) -> tuple[Block, mmap.mmap]:
        """A zeroed block of memory that every worker can open, and the caller's map of it."""
        return self._host.share(size)

    def publish(self, parts: Sequence[Buffer]) -> int:
        """Write a value once for all workers, who read it from `Session.board`. Returns its version, from 1."""
        self.check_open()
        return self._host.publish(parts)

    def limit_busy(self, most: int) -> None:
        """From now on, let at most `most` workers work on requests at once."""
        self._throttle = Throttle(most, self.workers)

    # Starting

    def start(self, recipes: Sequence[bytes], labels: Sequence[str] | None = None, remark: str = "") -> list[Worker]:
        """Add a worker for each recipe, and wait until all are ready. On any failure the group is closed."""
        try:
            self._host.admit(len(recipes), self.workers[0].process if self.workers else None)
            first = len(self.workers)
            self._crowd = (first + len(recipes)) / self.cores()
            for data, label in zip(recipes, labels or [""] * len(recipes), strict=True):
                with uninterrupted():
                    worker = Worker(len(self.workers), label, data)
                    self._spawn(worker, None)
                    self.workers.append(worker)
            added = self.workers[first:]
            while True:
                if any(worker.failure for worker in added):
                    self._raise(added, 0, None, remark)
                starting = [worker for worker in added if not worker.ready]
                if not starting:
                    break
                self.wait(starting, polled=True)  # the workers need the cores
            self._host.refresh()  # the last pid
            for worker in added:
                worker.created = monotonic()
        except BaseException as error:
            self.close(1.0)
            ours = type(error) in (OSError, BlockingIOError, RuntimeError) and error.__cause__ is None
            if ours and (limit := self._host.diagnose(str(error), False, len(recipes))):
                raise limit from error
            raise
        return added

    def resume_start(self, worker: Worker, method: str, arguments: tuple[Any, ...]) -> int:
        """Like `send_calls`, for a call that belongs to the worker's start and so falls under `start_timeout`."""
        tag = worker.start_tag = self.send_calls([worker], method, [arguments])
        return tag

    def _spawn(self, worker: Worker, after: Any) -> None:
        worker.process = self._host.spawn(worker.index, after)
        worker.inbox = worker.process.inbox
        worker.ready, worker.failure, worker.last_sent, worker.spawned = False, None, 0, monotonic()
        worker.cut_short = 0
        beat = min([10.0, *(limit / 4 for limit in (self.options.timeout, self.options.warn_after) if limit)])
        setup = worker.index, worker.restarts, self._crowd, beat, self._context, worker.recipe
        worker.process.send(SETUP, 0, pickle.dumps(setup))

    # Requests

    def send(self, worker: Worker, tag: int, payload: Payload, kind: int = RAW) -> None:
        """Send a request without blocking. `tag` comes from `new_tag`; several workers may share one."""
        worker.requests[tag] = kind, payload
        if self._throttle is None:
            worker.process.send(kind, tag, payload)
            worker.last_sent = tag
        else:
            self._throttle.hold(worker, tag)
            self._throttle.release()

    def send_calls(self, workers: Sequence[Worker], method: str, arguments: Sequence[tuple[Any, ...]]) -> int:
        """Have each worker call a method of its service. Returns the tag; the answers are pickles."""
        payloads = [pickling.dumps((method, each), "an argument") for each in arguments]
        tag = self.new_tag()
        for worker, payload in zip(workers, payloads, strict=True):
            self.send(worker, tag, payload, CALL)
        return tag

    def pulser(self) -> Pulser | None:
        """A way to pulse every worker, if all are idle and well. Drop it after any other request or restart."""
        if not self.shares_memory or self._throttle is not None:
            return None
        if any(worker.failure or worker.busy or worker.requests for worker in self.workers):
            return None
        return self._host.pulser(self.workers)

    def gather_pulse(self, pulser: Pulser, deadline: float | None, revive: Revive) -> list[Payload] | None:
        """Like a fragile `gather`, for the last pulse. Answers that are empty may be left out."""
        tag = pulser.tag
        if tag not in self.workers[0].requests:
            answers = pulser.collect()
            if answers is not None:
                if self._news:
                    self._read_news()
                return answers
            request = RAW, bytes([pulser.code])
            for worker in reversed(self.workers):  # from here on it is an ordinary request
                worker.requests[tag], worker.process.awaited_pulse = request, tag
        return self._gather_slowly(self.workers, tag, deadline, revive, True, True)

    def gather(
        self,
        workers: Sequence[Worker],
        tag: int,
        deadline: float | None = None,
        revive: Revive | None = None,
        fragile: bool = False,
    ) -> list[Payload] | None:
        """Every worker's answer to `tag`, or None at `deadline`. Failures go to `mend`."""
        poll = self._host.poll
        answers = []
        for worker in workers:
            if tag not in worker.inbox:
                poll(worker.process)
            kind, payload = worker.inbox.get(tag) or (None, b"")
            if kind != REPLY:
                return self._gather_slowly(workers, tag, deadline, revive, fragile, kind is None)
            answers.append(payload)
        if self._news:
            self._read_news()
        for worker in workers:
            del worker.requests[tag], worker.inbox[tag]
        return answers

    def _gather_slowly(
        self,
        workers: Sequence[Worker],
        tag: int,
        deadline: float | None,
        revive: Revive | None,
        fragile: bool,
        polled: bool,
    ) -> list[Payload] | None:
        in_time = True
        while True:
            owing = []
            for worker in workers:
                if tag not in worker.inbox:
                    worker.process.drain()
                if tag not in worker.inbox or worker.inbox[tag][0] != REPLY:
                    self.mend(worker, tag, revive, fragile)
                    owing.append(worker)
            if not owing:
                self._read_news()
                return [worker.take(tag) for worker in workers]
            if not in_time:
                return None
            in_time = self.wait(owing[-1:], deadline, polled)  # the last to be asked is likely the last to answer
            polled = len(owing) == 1 or polled

    # Failures

    def mend(self, worker: Worker, tag: int, revive: Revive | None = None, fragile: bool = False) -> None:
        """If a request has failed, restart its worker and send it again, or raise.

        A lost process is restarted if there is a `revive`. So is one whose request raised, if `fragile`
        says that an exception leaves its service unfit for use.
        """
        failure = worker.trouble(tag)
        if failure is None:
            return
        remark: str | None = ""
        if revive is not None and (fragile or failure is worker.failure):
            remark = self.restart(worker, failure, revive, tag)
        if remark is not None:
            self._raise([each for each in self.workers if tag in each.requests], tag, failure, remark)

    def restart(self, worker: Worker, failure: Failure, revive: Revive | None = None, tag: int = 0) -> str | None:
        """Restart a worker if `max_restarts` allows. If not, return the remark for `failure.error`."""
        with uninterrupted():
            now = monotonic()
            tries = worker.retries[1] if tag and worker.retries[0] == tag else 0
            worker.start_failures += failure.starting
            refusal = restarts.refusal(worker, failure, self.options, now, tries)
            if refusal is None:
                self.replace(worker, failure.describe(), revive)
                worker.restart_times.append(now)
                worker.retries = tag, tries + 1
            return refusal

    def replace(self, worker: Worker, reason: str, revive: Revive | None = None) -> None:
        """Give a worker a new process, and send its `requests` again, without waiting or counting against it."""
        with uninterrupted():
            old = worker.process
            self._host.stop(old, _RESTART_GRACE if worker.failure is not None or not worker.busy else 0.1)
            if revive is not None:
                worker.recipe = revive(worker)
            worker.restarts += 1
            self._spawn(worker, old)
            worker.earlier = (
                worker.earlier[0] + old.status.words[STEPS],
                worker.earlier[1] + old.status.words[BUSY_NS],
            )
            for tag, (kind, payload) in list(worker.requests.items()):
                self.send(worker, tag, payload, kind)
            log.warning("envherd is restarting worker %d (restart %d): %s", worker.index, worker.restarts, reason)

    def note_interrupt(self) -> None:
        """Call when Ctrl-C ends a wait."""
        for worker in self.workers:
            worker.cut_short = worker.last_sent

    def recover(self, revive: Revive) -> None:
        """Give a new process to each worker that stays inside a request whose wait Ctrl-C has ended."""
        self.check_open()
        if any(worker.interrupted for worker in self.workers):
            for worker in self.stragglers():
                if worker.interrupted:
                    self.replace(worker, "it is still inside the call that Ctrl-C interrupted", revive)

    def _raise(self, workers: Sequence[Worker], tag: int, first: Failure | None, remark: str) -> NoReturn:
        """Raise one error for all of `workers` that have failed request `tag`, or are about to."""
        failures: list[Failure] = []
        deadline = None
        while True:
            count, failures = len(failures), list(filter(None, (worker.trouble(tag) for worker in workers)))
            if len(failures) > count or deadline is None:
                deadline = monotonic() + (_ECHO_RUNNING if tag else _ECHO_STARTING)
            open_cases = [worker for worker in workers if worker.busy]
            if not open_cases or not self.wait(open_cases, deadline):
                break
        self._host.refresh()
        failures = list(filter(None, (worker.trouble(tag) for worker in workers)))
        first = next(failure for failure in failures if first is None or failure.is_like(first))
        self._host.flush_output()
        error = first.error([failure for failure in failures if failure.index != first.index], remark)
        if first.starting or not tag:
            words = " ".join(f"{failure.what} {failure.snapshot.output}" for failure in failures)
            out_of_memory = any(failure.out_of_memory for failure in failures)
            if limit := self._host.diagnose(words, out_of_memory, len(self.workers)):
                raise limit from error
        raise error

    def close(self, grace: float = CLOSE_GRACE) -> None:
        """End the workers and all that they started. They get `grace` seconds before any force is used."""
        self._closed_at = self._closed_at or monotonic()
        self._finalizer.detach()
        self._host.close(grace)
