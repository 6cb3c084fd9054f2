"""The worker's side: what an actor's function is given, and the service that calls it."""

from __future__ import annotations

import os
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import Any

from envherd._actors.codec import ItemEncoder, decode
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import BUSY_NS, STEPS, WAITING
from envherd._runtime.serialization import pickling
from envherd._runtime.worker.identity import worker_info
from envherd._runtime.worker.randomness.seeding import ProgramSeeds, derive_seed, seed_each
from envherd._runtime.worker.serving import ChannelClosed, current_session

NO_VERSION = -1
ACTING = "its actor function"
_ACTORS = 5  # the first number of the keys for `ProgramSeeds.derive`


class Actor:
    """What the function passed to `Actors` is called with, in its worker.

    Only the thread that runs the function may call `send` and `weights`.

    Attributes:
        index: this actor's number, from 0.
        seed: differs for each actor and each restart. `random`, NumPy and torch are already seeded.
    """

    def __init__(self, index: int, seed: int, first_weights: bool) -> None:
        self.index = index
        self.seed = seed
        self._session = current_session()
        self._channel = self._session.channel
        self._words = self._channel.status.words
        self._encode = ItemEncoder("the item", with_grads=True).encode
        self._owner = os.getpid(), get_ident()
        self._sent = 0
        self._weights: Any = None
        self._version = NO_VERSION
        self._least_awaited = 0 if first_weights else 1
        self._working_since = perf_counter_ns()

    @property
    def stopping(self) -> bool:
        """Whether the learner has closed the actors, so that the function should return."""
        return self._channel.closed

    def send(self, item: object) -> None:
        """Send a copy of `item`, first waiting if `capacity` items are unread. Once this returns, it will arrive.

        When the actors are stopping this does not return: it unwinds the function, as `sys.exit` would.

        Arrays and tensors of any dtype or layout arrive equal and writable, and hold no file descriptor. Views of one
        array become separate arrays. A tensor on a GPU arrives on the CPU, and one inside a graph is detached. A leaf
        tensor that needs grad, or a `Parameter`, stays so and has its `.grad`.

        What cannot be pickled raises a `PicklingError` that names the part at fault. If the learner cannot unpickle an
        item, it gets a `RemoteError` in its place, and later items still come. Items pass through 4 MB of shared memory
        for each actor, in pieces if need be, so only ordinary memory limits their size.
        """
        if self._owner != (os.getpid(), get_ident()):
            raise _wrong_thread("send")
        session = self._session
        parts = self._encode(item, self._version)
        if session.credit <= self._sent:
            self._wait(lambda: session.credit > self._sent)
        self._words[BUSY_NS] += perf_counter_ns() - self._working_since
        session.push(parts)
        # Looked at after the push: a learner that hangs up and then drains has every item whose `send` returned.
        if self._channel.closed:
            raise ChannelClosed
        self._words[STEPS] = self._sent = self._sent + 1
        now = perf_counter_ns()
        self._channel.status.note_step(now - self._working_since, now)
        self._working_since = now

    def weights(self, wait: bool = False) -> Any:
        """The newest weights: this actor's own copy, and the same object until there is a newer version.

        With `wait`, first wait for a version that this actor has not read. That wait ends as `send` does when
        the actors are stopping.

        If the learner gave no first weights, `wait` waits for its first `publish`.
        """
        if self._owner != (os.getpid(), get_ident()):
            raise _wrong_thread("weights")
        broadcast = self._session.broadcast  # it counts from 1, and the weights from 0
        if wait and broadcast.version <= (least := max(self._least_awaited, self._version + 1)):
            self._channel.status.stage = "a wait for new weights"
            self._words[WAITING] = 1
            self._wait(lambda: broadcast.version > least)
            self._channel.status.stage = ACTING
            self._words[WAITING] = 0
        if broadcast.version > self._version + 1:
            self._weights, self._version = decode(broadcast.read()[1])
        return self._weights

    def _wait(self, ready: Callable[[], bool]) -> None:
        self._words[BUSY_NS] += perf_counter_ns() - self._working_since
        self._session.wait_until(ready)
        self._working_since = perf_counter_ns()


def _wrong_thread(method: str) -> RuntimeError:
    return RuntimeError(
        f"actor.{method}() must be called by the thread that runs the actor's function. "
        "Have other threads and processes hand their results to that one."
    )


class ActorService:
    """Its one request is to run the actor's function, and the answer says that the function has ended."""

    def __init__(self, code: bytes, seed: int | ProgramSeeds, first_weights: bool) -> None:
        self._act: Callable[[Actor], object] = pickling.loads(code)[0]
        self._seed = seed
        self._first_weights = first_weights

    def handle(self, request: Payload) -> Payload:
        began = perf_counter_ns()
        me = worker_info()
        status = current_session().channel.status
        assert me is not None
        status.stage = ACTING
        # The actor's own seed has 31 bits, which every simulator takes.
        if isinstance(self._seed, ProgramSeeds):
            python, numpy, torch = self._seed.derive(_ACTORS, me.index, me.restarts)
            seed = numpy % 2**31
        else:
            python = torch = seed = derive_seed(self._seed, spawn_key=(me.index, me.restarts)) >> 1
        seed_each(python, seed, torch)
        actor = Actor(me.index, seed, self._first_weights)
        try:
            self._act(actor)
        except StopIteration as error:  # raised in the learner, it would pass for the end of its loop
            raise RuntimeError("the actor's function raised StopIteration") from error
        # The runtime is about to add the whole request to the time at work, waits and all.
        status.words[BUSY_NS] -= actor._working_since - began
        return b""

    def closers(self) -> list[Callable[[], object]]:
        return []
