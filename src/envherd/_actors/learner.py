"""The learner's side: `Actors`."""

from __future__ import annotations

import contextlib
import inspect
import os
import secrets
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from envherd._actors.actor import Actor, ActorService
from envherd._actors.codec import Encoder
from envherd._actors.feeds import Feed, Intake, Message
from envherd._actors.waiting import Wait
from envherd._runtime import pickling
from envherd._runtime.front_end import FrontEnd
from envherd._runtime.group import Group, log, recipe
from envherd._runtime.interrupts import uninterrupted
from envherd._runtime.options import OptionArgs, Options, check_count
from envherd._runtime.reports import Failure, spans
from envherd._runtime.stats import Stats

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_RING_SIZE = 1 << 21


class Actors(FrontEnd):
    """Runs `act(actor)` in each of `num_actors` workers, and delivers what they send. See docs/actors.md.

    Iterate over it for messages as they come, or call `gather` for one from each actor.

    Args:
        act: the actor's function. It gets an `Actor`.
        num_actors: how many run it; by default, one for each usable core.
        weights: version 0 of the weights.
        capacity: how many unread items each actor may have before its `send` waits.
        seed: what each `actor.seed` is derived from; by default, fresh entropy.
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
        count = None if num_actors is None else check_count("num_actors", num_actors)
        capacity = min(check_count("capacity", capacity), 1 << 62)
        seed = secrets.randbits(128) if seed is None else check_count("seed", seed, least=0)
        checked = Options.parse(options)
        self._encoder = Encoder("the weights", classes_change=True)
        first = self._encoder.encode(weights, 0)
        # If the weights need torch, it is imported as part of the start, and in time to be seeded.
        code = (act, sys.modules["torch"]) if self._encoder.saw_torch else (act,)
        parcel = pickling.pack(code, "the actor's function")
        self._version, self._owner = 0, os.getpid()
        self._raised: Failure | None = None
        # `_lock` guards the group. A thread that waits for items lets go of it for any that holds `_door`.
        self._lock, self._door = threading.RLock(), threading.RLock()
        self._group = group = Group(checked, [parcel], _RING_SIZE)
        try:
            self.num_actors = count or group.cores()
            recipes = [recipe(ActorService, parcel.data, seed, weights is not None)] * self.num_actors
            group.start(recipes, [f"actor {index}" for index in range(self.num_actors)])
            group.publish(first)
            # Those yet to end, in turn. Each has its own request, so that no failure is raised ahead of its items.
            self._feeds = deque(Feed(worker, group.new_tag(), capacity) for worker in group.workers)
            for feed in self._feeds:
                group.send(feed.worker, feed.request, b"")
            self._stop_intake = weakref.finalize(self, Intake(self._feeds, self._lock).stop)
        except BaseException:
            group.close()
            raise

    # Weights

    @property
    def weights_version(self) -> int:
        """The version of the newest weights: how often `publish` has been called."""
        return self._version

    def publish(self, weights: object) -> int:
        """Make a copy of `weights` the newest version, and return its number. Never waits for an actor."""
        with self._turn():
            parts = self._encoder.encode(weights, self._version + 1)
            with uninterrupted():
                self._group.publish(parts)
                self._version += 1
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
        """
        wait = None if timeout is None else Wait(self._group, timeout)
        while True:
            with self._lock:
                message = self._take_next()
                if message is not None or not self._feeds:
                    return message
                wait = wait or Wait(self._group, None)
                wait.for_any(self._feeds)
            with self._door:
                pass

    def gather(self, timeout: float | None = None) -> list[Message]:
        """The next message of each actor, in the order of their indices. Those that have ended are left out.

        Raises TimeoutError after `timeout` seconds. Neither that nor an actor's failure uses up any message.
        """
        wait = Wait(self._group, timeout)
        while True:
            with self._lock:
                self._group.check_open()
                self._group.keep_watch()
                late = [feed for feed in list(self._feeds) if not self._has_item(feed) and feed in self._feeds]
                if not late:
                    feeds = sorted(self._feeds, key=lambda feed: feed.worker.index)
                    messages = [feed.peek() for feed in feeds]
                    with uninterrupted():
                        for feed in feeds:
                            feed.advance()
                    return messages
                wait.for_any(late)
            with self._door:
                pass

    def _take_next(self) -> Message | None:
        """A message from the first actor that has one. Each actor that is looked at goes to the back."""
        self._group.check_open()
        self._group.keep_watch()
        feeds = self._feeds
        for _ in range(len(feeds)):
            feed = feeds[0]
            feeds.rotate(-1)
            if feed.next_tag in feed.inbox or self._has_item(feed):
                message = feed.peek()
                feed.advance()
                return message
        return None

    def _has_item(self, feed: Feed) -> bool:
        """If an actor has no item because it has ended, also drop it, restart it or raise its failure.

        So a restart waits until the learner wants more from that actor. In rounds that keeps the new life
        from playing again the round that the old one had finished.
        """
        worker = feed.worker
        if feed.process is not worker.process:
            feed.begin()
        if feed.has_item():
            return True
        if feed.request in feed.inbox or worker.failure is not None:
            if feed.request not in feed.inbox and feed.process.severed:
                feed.gap = True
                log.warning(
                    "envherd: up to %d messages of actor %d may have been lost with its node",
                    feed.capacity,
                    worker.index,
                )
            if feed.taken:
                worker.retries = 0, 0  # it got somewhere, so `restart_window` may forgive its earlier failures
            try:
                self._group.mend(worker, feed.request, lambda worker: worker.recipe, fragile=True)
            except BaseException as error:
                if not isinstance(error, KeyboardInterrupt):
                    self._feeds.remove(feed)
                    self._raised = worker.trouble(feed.request)
                raise
            if feed.process is worker.process:
                self._feeds.remove(feed)
            else:
                feed.begin()
        return False

    # Ending

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Have the group to oneself, even while another thread waits for items."""
        with self._door:
            self._group.wake()
            with self._lock:
                yield

    def stats(self) -> Stats:
        """A row for each actor. Its `steps` are the items that it has sent."""
        with self._turn():
            return self._group.stats()

    def close(self) -> None:
        """Stop the actors, within 10 seconds. Items that were not taken are dropped."""
        if os.getpid() != self._owner:
            return
        self._stop_intake()
        with self._turn():
            feeds, self._feeds = self._feeds, deque()
            try:
                if feeds:
                    self._group.supervise()
                    self._log_failures(feeds)
            finally:
                self._group.close()
                for feed in feeds:
                    feed.inbox.clear()

    def _log_failures(self, feeds: Iterable[Feed]) -> None:
        """Tell of the failures that the learner did not get as far as."""
        failures = list(filter(None, (feed.worker.trouble(feed.request) for feed in feeds)))
        failures.sort(key=lambda failure: failure.index)
        if not failures:
            return
        raised = self._raised
        if raised is not None and all(map(raised.is_like, failures)):
            others = spans(failure.index for failure in failures)
            log.warning("envherd: other actors failed as actor %d did: %s", raised.index, others)
        else:
            log.warning("envherd: before the actors were closed, %s", failures[0].describe(failures[1:]))


def _check_function(act: object) -> None:
    if not callable(act):
        raise TypeError(f"act must be a function that takes the actor, got {act!r}")
    if inspect.isgeneratorfunction(act) or inspect.iscoroutinefunction(act) or inspect.isasyncgenfunction(act):
        raise TypeError("act must be a plain function that calls actor.send(item), got a generator or async function")
