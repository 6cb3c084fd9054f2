"""The channel between the caller and one worker: a ring of shared memory each way, and a wakeup socket.

While both ends are awake a message costs no system call. An end that means to block says so in shared
memory, and the other then writes to the socket. A message is published by one store after its last
byte, so one that was sent survives its sender, and one that was half written is never seen.

Ctrl-C may strike anywhere. CPython runs signal handlers only at calls and jumps, so each change of state
below is either a run of plain stores or can be repeated safely.

Two invariants hold without a lock:

- Each counter has one writer. HEAD and TAIL count bytes and only grow, and TAIL <= HEAD <= TAIL + the ring's size.
  The sender raises HEAD after it has written the bytes, and the reader raises TAIL after it has copied them out.
- No wakeup is lost. A sender stores HEAD and then loads READER_ASLEEP. A reader stores READER_ASLEEP and then loads
  HEAD. With a barrier between each store and its load, at least one of them sees the other's store. TAIL and
  WRITER_STUCK pair up in the same way.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
import struct
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from envherd._runtime import system
from envherd._runtime.ipc import status
from envherd._runtime.ipc.buffer_pool import BufferPool
from envherd._runtime.system.interface import NO_SIGPIPE

Payload = bytes | bytearray
Buffer = Payload | memoryview  # a view must be flat, and of bytes

# What a message is. Requests:
SETUP = 0  # how to become a worker, and which service to build
RAW = 1  # bytes for the service's `handle`
CALL = 2  # a pickled method name and arguments
# Answers, with the request's id:
REPLY = 3
ERROR = 4
PUSH = 5  # sent unasked, with a negative id
# Notices for the runtime, which never enter the inbox:
READY = 6
START_FAILED = 7
WARNING = 8
DEBUG = 9
CARRIED = 10
DIED = 11  # never sent: the back end adds it

_FRAME = struct.Struct("<qqB")  # payload size, id, kind
_FRAME_SIZE = _FRAME.size
_COUNTERS = 576
_RINGS = 2048
STATUS = slice(640, 640 + status.SIZE)
SMALL = 1 << 15  # up to here, a copy costs less than the calls that would avoid it
# Each direction's counters, as indices of 8-byte words a cache line apart.
HEAD = 0
TAIL = 8
READER_ASLEEP = 16
WRITER_STUCK = 24
LOCKSTEP = 1  # towards the worker only: see `lockstep`
CREDIT = 2  # likewise: see `send_credit`
OFFERED = 3  # likewise: see `group_wakeup`
_CLOSED = 64

# x86 keeps stores in order, and loads too. Other processors need a barrier around each counter.
WEAK_ORDER = not system.machine.IS_X86_64 or "ENVHERD_PORTABLE" in os.environ


def fence() -> None:
    """A full memory barrier on any processor: the release of a lock, then the taking of it."""
    with (lock := threading.Lock()):
        pass
    with lock:
        pass


def memory_size(ring_size: int) -> int:
    """The shared memory that a channel needs."""
    return _RINGS + 2 * ring_size


class _Unsent(NamedTuple):
    """A part of a message. `start` is the value that HEAD has when its first byte is next."""

    start: int
    data: Buffer


class _Partial(NamedTuple):
    """A message that has been read in part. `start` is the value that TAIL has when its payload is next."""

    start: int
    request_id: int
    kind: int
    data: bytearray


class Channel:
    """One end. One thread at a time may send, and one may drain.

    Attributes:
        inbox: the messages drained so far, in order, as id -> (kind, payload). Take them by `pop`.
        backlog: what `send` could not yet fit into the ring. `flush` moves it on.
        status: the worker's progress.
        mapping: the shared memory, until `detach`.
        outward, inward: the counters of each direction.
    """

    def __init__(
        self,
        memory: mmap.mmap,
        ring_size: int,
        wakeup: socket.socket,
        notices: deque[tuple[Channel, int, Payload]] | None,
    ) -> None:
        """`notices` receives the worker's notices at the caller's end, and is None at the worker's."""
        outward = int(notices is None)
        view = memoryview(memory)
        self.mapping = memory
        self._words = words = view[:_COUNTERS].cast("q")
        self.outward = words[32 * outward :]
        self.inward = words[32 * (1 - outward) :]
        self._out_base = _RINGS + ring_size * outward
        self._in_base = _RINGS + ring_size * (1 - outward)
        self._size = ring_size
        self._lock = threading.Lock()
        self._notices = deque() if notices is None else notices
        self._partial: _Partial | None = None
        self._buffer_pool = BufferPool()
        self.wakeup = wakeup
        self.inbox: dict[int, tuple[int, Payload]] = {}
        self.backlog: deque[_Unsent] = deque()
        self.status = status.Status(view[STATUS])
        wakeup.setblocking(False)

    def send(self, kind: int, request_id: int, payload: Payload) -> None:
        """Send without blocking. What does not fit waits in `backlog`."""
        out = self.outward
        head = out[HEAD]
        at = head % self._size
        size = _FRAME_SIZE + len(payload)
        if self.backlog or WEAK_ORDER or at + size > self._size or head + size - out[TAIL] > self._size:
            self.send_parts(kind, request_id, (payload,))
            return
        at += self._out_base
        self.mapping[at : at + size] = _FRAME.pack(size - _FRAME_SIZE, request_id, kind) + payload
        out[HEAD] = head + size
        with self._lock:  # on x86 one locked instruction keeps the store above before the load below
            pass
        if out[READER_ASLEEP]:
            self.wake()

    def send_parts(self, kind: int, request_id: int, parts: Sequence[Buffer]) -> None:
        """Send the concatenation of `parts` without making it. They must not change while in `backlog`."""
        at = self.backlog[-1].start + len(self.backlog[-1].data) if self.backlog else self.outward[HEAD]
        entries = []
        for part in (_FRAME.pack(sum(map(len, parts)), request_id, kind), *parts):
            entries.append(_Unsent(at, part))
            at += len(part)
        self.backlog += entries  # in one step, so that Ctrl-C leaves the message whole or absent
        self.flush()

    def send_credit(self, number: int) -> None:
        """In the caller: set the one number that the worker can wait on, such as how much it may push."""
        self.outward[CREDIT] = number
        self.wake_if_asleep()

    def wake_if_asleep(self) -> None:
        """Wake the other end if it is blocked, after a change in shared memory that it may be waiting for."""
        if WEAK_ORDER:
            fence()
        else:
            with self._lock:  # as in `send`
                pass
        if self.outward[READER_ASLEEP]:
            self.wake()

    def flush(self) -> bool:
        """Move the backlog into the ring as far as it fits, and wake the reader. True if any moved."""
        out = self.outward
        backlog = self.backlog
        first = head = out[HEAD]
        out[WRITER_STUCK] = bool(backlog)
        fence()
        while backlog:
            start, data = backlog[0]
            left = start + len(data) - head
            if left <= 0:
                backlog.popleft()
                continue
            room = self._size - (head - out[TAIL])
            if room < _FRAME_SIZE:  # a header is never published in part
                break
            at = head % self._size
            piece = memoryview(data)[head - start :][: min(left, room)]
            before_wrap = min(len(piece), self._size - at)
            fence()
            self.mapping[self._out_base + at : self._out_base + at + before_wrap] = piece[:before_wrap]
            self.mapping[self._out_base : self._out_base + len(piece) - before_wrap] = piece[before_wrap:]
            fence()
            out[HEAD] = head = head + len(piece)
        out[WRITER_STUCK] = bool(backlog)
        fence()
        if (backlog and head != first) or (out[READER_ASLEEP] and (head != out[TAIL] or self._signal_unanswered())):
            self.wake()
        return head != first

    def _signal_unanswered(self) -> bool:
        return self.outward[LOCKSTEP] >> 8 > self.status.words[status.DONE]

    def drain(self) -> bool:
        """Move what has arrived into `inbox`, without blocking. True if anything had arrived."""
        counters = self.inward
        tail = counters[TAIL]
        head = counters[HEAD]
        if tail == head:
            return False
        while tail != head:
            at = tail % self._size
            if self._partial is None and not WEAK_ORDER and at + _FRAME_SIZE <= self._size:
                start = self._in_base + at + _FRAME_SIZE
                size, request_id, kind = _FRAME.unpack_from(self.mapping, start - _FRAME_SIZE)
                end = tail + _FRAME_SIZE + size
                # A large push is to be a bytearray, of which arrays can be writable views.
                if kind < (READY if size < SMALL else PUSH) and end <= head and at + end - tail <= self._size:
                    self.inbox[request_id] = kind, self.mapping[start : start + size]
                    counters[TAIL] = tail = end
                    continue
            tail = self._drain_piece(tail, head)
        with self._lock:  # the barrier between TAIL and WRITER_STUCK
            pass
        if counters[WRITER_STUCK]:
            self.wake()
        return True

    def _drain_piece(self, tail: int, head: int) -> int:
        """Read on in a message that wraps round the ring or is still being written. Returns the new tail."""
        fence()
        if self._partial is None:
            header = bytearray(_FRAME_SIZE)
            self._copy_out(tail, memoryview(header))
            size, request_id, kind = _FRAME.unpack(header)
            self._partial = _Partial(tail + _FRAME_SIZE, request_id, kind, self._buffer_pool.take(size))
        start, request_id, kind, data = self._partial
        tail = max(tail, start)
        end = min(head, start + len(data))
        self._copy_out(tail, memoryview(data)[tail - start : end - start])
        fence()
        # No call or jump lies between handing a message over and raising TAIL, so Ctrl-C cannot make it come twice.
        if end < start + len(data):
            self.inward[TAIL] = end
        elif kind < READY:
            self.inbox[request_id] = kind, data
            self._partial = None
            self.inward[TAIL] = end
        else:
            self._notices += ((self, kind, data),)
            self._partial = None
            self.inward[TAIL] = end
        fence()
        return end

    def _copy_out(self, position: int, into: memoryview) -> None:
        at = position % self._size
        ring = memoryview(self.mapping)[self._in_base : self._in_base + self._size]
        before_wrap = min(len(into), self._size - at)
        into[:before_wrap] = ring[at : at + before_wrap]
        into[before_wrap:] = ring[: len(into) - before_wrap]

    def move(self) -> bool:
        """Drain, and flush any backlog. True if either made progress."""
        return self.drain() | (self.flush() if self.backlog else False)

    def ask_for_wakeup(self, wanted: bool) -> None:
        """Say that this end is about to block, or has woken. Drain once more before blocking."""
        self.inward[READER_ASLEEP] = wanted
        if wanted:
            fence()

    def wake(self) -> None:
        try:  # noqa: SIM105 - contextlib.suppress costs as much as the call
            self.wakeup.send(b"!", NO_SIGPIPE)
        except OSError:  # a wakeup is pending already, or the other end is gone
            pass

    def clear_wakeup(self) -> bool:
        """Take the pending wakeups. False once the other end has hung up."""
        try:
            return bool(self.wakeup.recv(4096))
        except BlockingIOError:
            return True
        except OSError:
            return False

    @property
    def closed(self) -> bool:
        """Whether the caller has hung up."""
        return bool(self._words[_CLOSED])

    def hang_up(self) -> None:
        """Tell the worker to stop. What it has sent can still be drained."""
        self._words[_CLOSED] = 1
        with contextlib.suppress(OSError):
            self.wakeup.shutdown(socket.SHUT_RDWR)  # also for copies that forked children hold
        self.wakeup.close()

    def detach(self) -> None:
        """Stop touching the shared memory, which may now go to another channel. What is sent goes nowhere."""
        views = self._words, self.inward, self.outward, self.status.words, self.status.recent
        self.status = self.status.frozen()
        self._words = self.inward = memoryview(bytearray(_COUNTERS)).cast("q")
        self.outward = memoryview(bytearray(_COUNTERS)).cast("q")
        self._words[_CLOSED] = 1
        self.outward[HEAD] = self._size  # a ring that stays full
        self.backlog.clear()
        self._buffer_pool = BufferPool()
        self._partial = None
        for view in views:
            view.release()
        del self.mapping


def ask_all_for_wakeup(channels: Iterable[Channel], wanted: bool) -> None:
    """`Channel.ask_for_wakeup` for many, behind one barrier."""
    for each in channels:
        each.inward[READER_ASLEEP] = wanted
    if wanted:
        fence()
