"""The learner's end of each actor, and the thread that takes in items while the learner is busy."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

from envherd._actors.actor import NO_VERSION
from envherd._actors.codec import decode
from envherd._runtime.supervision.requests import Request
from envherd.errors import RemoteError

_SHORTEST_PAUSE = 0.001
_MAX_PAUSE = 0.05


@dataclasses.dataclass(slots=True)
class Message:
    """One item from an actor.

    Attributes:
        actor: the sender's index.
        data: the item, which is the learner's to keep and to change.
        weights_version: the version that the sender had last read; None if it had read none.
        gap: items just before this one may have been lost with the sender's node. Never so on one machine.
    """

    actor: int
    data: Any
    weights_version: int | None
    gap: bool = False


class ActorInbox:
    """The items of one actor's present process. They lie in its worker's inbox under the ids -1, -2 and so on.

    Attributes:
        request: the request that runs the actor's function.
        next_id: the id of the item that is due.
        gap: what that item's `Message.gap` is to be.
    """

    def __init__(self, request: Request, capacity: int) -> None:
        self.worker = request.worker
        self.request = request
        self.capacity = capacity
        self.gap = False
        self.begin()

    def begin(self) -> None:
        """Follow the worker's new process. All items of the last one must have been taken."""
        self.worker.process.send_credit(self.capacity)
        self.process = self.worker.process
        self.items = self.worker.inbox
        self.next_id = -1

    @property
    def taken(self) -> int:
        return -1 - self.next_id

    def has_item(self) -> bool:
        if self.next_id in self.items:
            return True
        self.process.drain()
        return self.next_id in self.items

    def peek(self) -> Message:
        """The item that is due. One that cannot be loaded is dropped, with an error."""
        try:
            data, version = decode(self.items[self.next_id][1])
        except MemoryError:
            raise
        except Exception as error:
            gap = self.gap
            self.advance()
            self.gap = gap
            raise RemoteError(
                f"an item from actor {self.worker.index} cannot be unpickled in the learner "
                f"({type(error).__name__}: {error}). Send plain data, or classes that the learner can import."
            ) from error
        return Message(self.worker.index, data, None if version == NO_VERSION else version, self.gap)

    def advance(self, held: dict[int, Message] | None = None) -> None:
        """Move the item that is due into `held`, or drop it, and let the actor send one more.

        Ctrl-C must neither lose nor repeat an item. Python raises it only at a call, so the calls come first, and each
        is safe to make twice. The assignments after them then happen all together or not at all.
        """
        item_id = self.next_id
        message = None if held is None else self.peek()
        self.process.send_credit(self.capacity - item_id)
        if held is not None and message is not None:
            held[message.actor] = message
        del self.items[item_id]
        self.next_id = item_id - 1
        self.gap = False


class Receiver:
    """Empties the actors' rings whenever `lock` is free.

    A ring may be smaller than `capacity` items, or than one. Without this, an actor with capacity to spare
    would stay blocked in `send` until the learner next asked for an item.
    """

    def __init__(self, inboxes: Sequence[ActorInbox], lock: threading.RLock) -> None:
        self._inboxes = list(inboxes)
        self._lock = lock
        self._stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name="envherd-receiver", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        pause = _SHORTEST_PAUSE
        while not self._stopping.wait(pause):
            pause = min(2 * pause, _MAX_PAUSE)
            if self._lock.acquire(blocking=False):
                # Whatever goes wrong here, such as a lack of memory, does so again when the learner drains.
                with contextlib.suppress(Exception):
                    for inbox in self._inboxes:
                        if not self._stopping.is_set() and inbox.process.drain():
                            pause = _SHORTEST_PAUSE
                self._lock.release()

    def stop(self) -> None:
        """Once this returns, no ring is touched again."""
        self._stopping.set()
        if self.thread is not threading.current_thread():
            self.thread.join()
