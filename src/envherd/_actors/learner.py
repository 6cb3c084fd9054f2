"""The learner's side: `Actors`."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from time import monotonic
from typing import TYPE_CHECKING

from envherd._actors.actor import Actor, ActorService
from envherd._actors.codec import ItemEncoder
from envherd._actors.inboxes import ActorInbox, Message, Receiver
from envherd._actors.waiting import Wait
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.diagnostics.messages import describe, read_alike, spans
from envherd._runtime.options import MAX_WORKERS, OptionArgs, Options, check_count
from envherd._runtime.supervision import inheritance
from envherd._runtime.supervision.front_end import FrontEnd
from envherd._runtime.supervision.group import WorkerGroup, log, service_spec
from envherd._runtime.supervision.requests import Request
from envherd._runtime.supervision.stats import Stats
from envherd._runtime.system import openmp
from envherd._runtime.system.interrupts import uninterrupted
from envherd._runtime.worker.randomness.seeding import ProgramSeeds, follow_program, stop_following

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_RING_SIZE = 1 << 21


class Actors(FrontEnd):
    """Runs `act(actor)` in each of `num_actors` workers, and delivers what they send. See docs/actors.md.

    Iterate over it for messages as they come, or call `gather` for one from each actor.

    One thread may call `publish`, `stats` or `close` while another waits for messages. If the learner waits for actors
    that are all waiting for new weights, a warning says so after `warn_after` seconds.

    With `max_restarts`, a restart waits until the learner has taken the old process's items and asks for more, so no
    finished round is played twice. A failure that the learner never reaches is logged at `close()`. `timeout` and
    `warn_after` measure the time from one `send` to the next. Waiting for the learner starts that clock again, and does
    not count as `busy`.

    Args:
        act: the actor's function. It gets an `Actor`.
        num_actors: how many run it; by default, one for each usable core.
        weights: version 0 of the weights.
        capacity: how many unread items each actor may have before its `send` waits.
        seed: what each `actor.seed` is derived from; by default, your program's generators.
        **options: the options that all of envherd's classes share.
    """

    def __init__(
        self,
        act: Callable[[Actor], object],
        num_actors: int | None = None,
        weights: object = None,
        capacity: int = 2,
        *,
        seed: int | None = None,
        **options: Unpack[OptionArgs],
    ) -> None:
        _check_function(act)
        count = None if num_actors is None else check_count("num_actors", num_actors, most=MAX_WORKERS)
        capacity = min(check_count("capacity", capacity), 1 << 62)
        checked = Options.parse(options)
        if seed is None:
            source: int | ProgramSeeds = follow_program(self, checked.inherit, "Pass seed=rank.")
        else:
            source = check_count("seed", seed, least=0)
        self._encoder = ItemEncoder("the weights")
        first = self._encoder.encode(weights, 0)
        # If the weights need torch, it is imported as part of the start, and in time to be seeded.
        code = (act, sys.modules["torch"]) if self._encoder.saw_torch else (act,)
        pickled = inheritance.pack(code, "the actor's function", checked)
        self._version = 0
        self._owner = os.getpid()
        self._raised: Failure | None = None
        # `_lock` guards the group. A thread that waits for items lets go of it for any that holds `_priority`.
        self._lock = threading.RLock()
        self._priority = threading.RLock()
        self._lock_wanted = False
        self._held: dict[int, Message] = {}  # by actor: taken, and not yet returned
        given = weights is not None

        def spec(*_: object) -> bytes:
            return service_spec(ActorService, pickled.for_worker(), source, given)

        self._group = group = WorkerGroup(checked, [pickled], _RING_SIZE, service=ActorService, successor=spec)
        with group.closed_on_error():
            self.num_actors = count or group.cores()
            specs = [spec() for _ in range(self.num_actors)]
            group.start(specs, [f"actor {index}" for index in range(self.num_actors)])
            group.publish(first)
            # Each actor has a request of its own, so that its failure is not raised before its items are taken.
            requests = [
                Request(worker, group.requests.new_id(), b"", restart_on_error=True) for worker in group.workers
            ]
            # The actors that have not ended. They are rotated, so that each gets its turn.
            self._inboxes = deque(ActorInbox(request, capacity) for request in requests)
            for request in requests:
                group.requests.submit(request)
            self._stop_receiver = weakref.finalize(self, Receiver(self._inboxes, self._lock).stop)

    # Weights

    @property
    def weights_version(self) -> int:
        """The version of the newest weights: how often `publish` has been called."""
        return self._version

    def publish(self, weights: object) -> int:
        """Make a copy of `weights` the newest version, and return its number. Never waits for an actor.

        The weights are written to shared memory once, and an actor never sees a mix of two versions. If they do not
        fit, this raises `ResourceLimitError` and the last version stays. They arrive as an item does, but without
        `.grad`.

        On Linux and Windows, all actors map weights of 16 MB or more, and copy only the pages that they write to. Each
        such version that an actor keeps holds one descriptor. Publishing them takes a few times as long as a plain
        copy.
        """
        with self._turn():
            parts = self._encoder.encode(weights, self._version + 1)
            with uninterrupted():
                self._group.publish(parts)
                self._version += 1
            if not openmp.is_held():
                self._group.share_cores()
            return self._version

    # Items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        message = self.recv()
        if message is None:
            raise StopIteration
        return message

    def recv(self, timeout: float | None = None) -> Message | None:
        """The next message, or None once every actor has ended and all is delivered.

        Raises TimeoutError if there is none within `timeout` seconds, which may be 0.

        That error is also a `multiprocessing.TimeoutError`, and uses up no message.
        """
        wait = None if timeout is None else Wait(self._group, timeout)
        if self._held or not self._inboxes:
            self._group.check_open()
        while not self._held and self._inboxes:
            with self._lock:
                self._group.keep_watch()
                late = self._all_late()
                if late and wait is None and not self._lock_wanted:
                    late = self._wait_briefly(late)
                has_come = not late
                if late:
                    wait = wait or Wait(self._group, None)
                    has_come = wait.until_none(self._all_late, self._is_lock_wanted)
                if has_come:
                    if self._inboxes:
                        self._inboxes[-1].advance(self._held)
                    break
            with self._priority:  # waits until the thread that wanted the lock has had its turn
                pass
        # This takes the first message. `pop` would be a call, after which Ctrl-C could strike and lose the message.
        for actor, message in self._held.items():
            del self._held[actor]
            return message
        self._group.check_open()  # another thread may have closed the actors
        return None

    def _wait_briefly(self, late: Collection[ActorInbox]) -> Collection[ActorInbox]:
        """`_all_late` after one turn of waiting. That ends most waits for small items, at half the cost of a `Wait`."""
        workers = []
        for inbox in late:
            if inbox.next_id in inbox.items:  # it came while the others were looked at
                break
            workers.append(inbox.worker)
        else:
            self._group.wait_once(workers, monotonic())
        return self._all_late()

    def gather(self, timeout: float | None = None) -> list[Message]:
        """The next message of each actor, in the order of their indices. Those that have ended are left out.

        Raises TimeoutError after `timeout` seconds. Neither that, Ctrl-C nor an actor's failure uses up any message.
        """
        wait = Wait(self._group, timeout)
        while True:
            with self._lock:
                if wait.until_none(self._late, self._is_lock_wanted):
                    for inbox in self._inboxes:
                        if inbox.worker.index not in self._held:
                            inbox.advance(self._held)
                    break
            with self._priority:  # as in `recv`
                pass
        messages = [self._held[actor] for actor in sorted(self._held)]
        self._held = {}
        return messages

    def _late(self) -> list[ActorInbox]:
        """The inboxes that `gather` still waits for. `_has_item` may drop one, if its actor has ended."""
        owing = [inbox for inbox in self._inboxes if inbox.worker.index not in self._held]
        return [inbox for inbox in owing if not self._has_item(inbox) and inbox in self._inboxes]

    def _all_late(self) -> Collection[ActorInbox]:
        """All inboxes, if none has an item. Otherwise nothing, and they are rotated so that the last has an item."""
        inboxes = self._inboxes
        for _ in range(len(inboxes)):
            inbox = inboxes[0]
            inboxes.rotate(-1)
            if inbox.next_id in inbox.items or self._has_item(inbox):
                return ()
        return inboxes

    def _is_lock_wanted(self) -> bool:
        return self._lock_wanted

    def _has_item(self, inbox: ActorInbox) -> bool:
        """If an actor has no item because it has ended, also drop it, restart it or raise its failure.

        So a restart waits until the learner wants more from that actor. In rounds that keeps the new process
        from playing again the round that the old one had finished.
        """
        worker = inbox.worker
        if inbox.process is not worker.process:
            inbox.begin()
        if inbox.has_item():
            return True
        if inbox.request.id in inbox.items or worker.failure is not None:
            if inbox.request.id not in inbox.items and inbox.process.disconnected:
                inbox.gap = True
                log.warning(
                    "envherd: up to %d messages of actor %d may have been lost with its node",
                    inbox.capacity,
                    worker.index,
                )
            if inbox.taken:
                inbox.request.restarts = 0  # it got somewhere, so `restart_window` may forgive its earlier failures
            try:
                self._group.restart_or_raise(inbox.request)
            except BaseException as error:
                if not isinstance(error, KeyboardInterrupt):
                    self._inboxes.remove(inbox)
                    self._raised = inbox.request.failure
                raise
            if inbox.process is worker.process:
                self._inboxes.remove(inbox)
            else:
                inbox.begin()
        return False

    # Ending

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Have the group to oneself, even while another thread waits for items."""
        with self._priority:
            self._lock_wanted = True
            self._group.wake()
            with self._lock:
                self._lock_wanted = False
                yield

    def stats(self) -> Stats:
        """A row for each actor. Its `steps` are the items that it has sent."""
        with self._turn():
            return self._group.stats()

    def close(self) -> None:
        """Stop the actors. Items that were not taken are dropped.

        An actor that has not ended after 5 seconds is interrupted, and then killed. All are gone within 10 seconds.
        """
        if os.getpid() != self._owner:
            return
        stop_following(self)
        self._stop_receiver()
        with self._turn():
            inboxes = self._inboxes
            self._inboxes = deque()
            try:
                if inboxes:
                    self._group.supervise()
                    self._log_failures(inboxes)
            finally:
                self._group.close()
                for inbox in inboxes:
                    inbox.items.clear()

    def _log_failures(self, inboxes: Iterable[ActorInbox]) -> None:
        """Tell of the failures that the learner did not get as far as."""
        failures = list(filter(None, (inbox.request.failure for inbox in inboxes)))
        failures.sort(key=lambda failure: failure.worker)
        if not failures:
            return
        raised = self._raised
        if raised is not None and all(read_alike(raised, failure) for failure in failures):
            others = spans(failure.worker for failure in failures)
            log.warning("envherd: other actors failed as actor %d did: %s", raised.worker, others)
        else:
            log.warning("envherd: before the actors were closed, %s", describe(failures[0], failures[1:]))


def _check_function(act: object) -> None:
    if not callable(act):
        raise TypeError(f"act must be a function that takes the actor, got {act!r}")
    if inspect.isgeneratorfunction(act) or inspect.iscoroutinefunction(act) or inspect.isasyncgenfunction(act):
        raise TypeError("act must be a plain function that calls actor.send(item), got a generator or async function")
