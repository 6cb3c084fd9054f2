"""The channel between the caller and one worker: a ring of shared memory each way, and a bell.

While both ends are awake a message costs no system call. An end that means to block says so in shared
memory, and the other then rings the bell, a socket. A message is published by one store after its last
byte, so one that was sent survives its sender, and one that was half written is never seen.

Ctrl-C may strike anywhere. CPython runs signal handlers only at calls and jumps, so each change of state
below is either a run of plain stores or can be repeated safely.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import platform
import socket
import struct
import threading
from collections import deque

from envherd._runtime import status

Payload = bytes | bytearray

# What a message is. Requests:
SETUP = 0  # how to become a worker, and which service to build
RAW = 1  # bytes for the service's `handle`
CALL = 2  # a pickled method name and arguments
# Answers, with the request's tag:
REPLY = 3
ERROR = 4
# Notices for the runtime, which never enter the inbox:
READY = 5
START_FAILED = 6
WARNING = 7
DIED = 8  # never sent: the host adds it

_FRAME = struct.Struct("<qqB")  # payload size, tag, kind
_FRAME_SIZE = _FRAME.size
_COUNTERS = 576
_RINGS = 1024
# Each direction's counters, as indices of 8-byte words a cache line apart.
_HEAD, _TAIL, _READER_ASLEEP, _WRITER_STUCK = 0, 8, 16, 24
_CLOSED = 64

# x86 keeps stores in order, and loads too. Other processors need a barrier around each counter.
_WEAK_ORDER = platform.machine().lower() not in ("x86_64", "amd64") or "ENVHERD_PORTABLE" in os.environ


def memory_size(ring_size: int) -> int:
    """The shared memory that a channel needs."""
    return _RINGS + 2 * ring_size


class Channel:
    """One end. One thread at a time may send, and one may drain.

    Attributes:
        inbox: the messages drained so far, in order, as tag -> (kind, payload). Take them by `pop`.
        backlog: what `send` could not yet fit into the ring. `flush` moves it on.
        status: the worker's progress.
    """

    def __init__(
        self,
        memory: mmap.mmap,
        ring_size: int,
        bell: socket.socket,
        notices: deque[tuple[Channel, int, Payload]] | None,
    ) -> None:
        """`notices` receives the worker's notices at the caller's end, and is None at the worker's."""
        outward = int(notices is None)
        view = memoryview(memory)
        self._memory = memory
        self._words = words = view[:_COUNTERS].cast("q")
        self._out = words[32 * outward :]
        self._in = words[32 * (1 - outward) :]
        self._out_base = _RINGS + ring_size * outward
        self._in_base = _RINGS + ring_size * (1 - outward)
        self._size = ring_size
        self._lock = threading.Lock()
        self._notices = deque() if notices is None else notices
        self._partial: tuple[int, int, int, bytearray] | None = None
        self.bell = bell
        self.inbox: dict[int, tuple[int, Payload]] = {}
        self.backlog: deque[tuple[int, Payload]] = deque()
        self.status = status.Status(view[_RINGS - status.SIZE : _RINGS])
        bell.setblocking(False)

    def _fence(self) -> None:
        """A full memory barrier: the release of a lock, then the taking of it."""
        with self._lock:
            pass
        with self._lock:
            pass

    def send(self, kind: int, tag: int, payload: Payload) -> None:
        """Send without blocking. What does not fit waits in `backlog`."""
        out = self._out
        head = out[_HEAD]
        at = head % self._size
        size = _FRAME_SIZE + len(payload)
        header = _FRAME.pack(size - _FRAME_SIZE, tag, kind)
        if self.backlog or _WEAK_ORDER or at + size > self._size or head + size - out[_TAIL] > self._size:
            if self.backlog:
                head = self.backlog[-1][0] + len(self.backlog[-1][1])
            self.backlog += ((head, header), (head + _FRAME_SIZE, payload))
            self.flush()
            return
        at += self._out_base
        self._memory[at : at + size] = header + payload
        out[_HEAD] = head + size
        with self._lock:  # on x86 one locked instruction keeps the store above before the load below
            pass
        if out[_READER_ASLEEP]:
            self._ring()

    def flush(self) -> bool:
        """Move the backlog into the ring as far as it fits, and wake the reader. True if any moved."""
        out, backlog = self._out, self.backlog
        first = head = out[_HEAD]
        out[_WRITER_STUCK] = bool(backlog)
        self._fence()
        while backlog:
            start, data = backlog[0]
            left = start + len(data) - head
            if left <= 0:
                backlog.popleft()
                continue
            room = self._size - (head - out[_TAIL])
            if room < _FRAME_SIZE:  # a header is never published in part
                break
            at = head % self._size
            piece = memoryview(data)[head - start :][: min(left, room)]
            before_wrap = min(len(piece), self._size - at)
            self._fence()
            self._memory[self._out_base + at : self._out_base + at + before_wrap] = piece[:before_wrap]
            self._memory[self._out_base : self._out_base + len(piece) - before_wrap] = piece[before_wrap:]
            self._fence()
            out[_HEAD] = head = head + len(piece)
        out[_WRITER_STUCK] = bool(backlog)
        self._fence()
        if (backlog and head != first) or (out[_READER_ASLEEP] and head != out[_TAIL]):
            self._ring()
        return head != first

    def drain(self) -> bool:
        """Move what has arrived into `inbox`, without blocking. True if anything had arrived."""
        counters = self._in
        tail, head = counters[_TAIL], counters[_HEAD]
        if tail == head:
            return False
        while tail != head:
            at = tail % self._size
            if self._partial is None and not _WEAK_ORDER and at + _FRAME_SIZE <= self._size:
                start = self._in_base + at + _FRAME_SIZE
                size, tag, kind = _FRAME.unpack_from(self._memory, start - _FRAME_SIZE)
                end = tail + _FRAME_SIZE + size
                if kind < READY and end <= head and at + end - tail <= self._size:
                    self.inbox[tag] = kind, self._memory[start : start + size]
                    counters[_TAIL] = tail = end
                    continue
            tail = self._drain_piece(tail, head)
        with self._lock:
            pass
        if counters[_WRITER_STUCK]:
            self._ring()
        return True

    def _drain_piece(self, tail: int, head: int) -> int:
        """Read on in a message that wraps round the ring or is still being written. Returns the new tail."""
        self._fence()
        if self._partial is None:
            header = bytearray(_FRAME_SIZE)
            self._copy_out(tail, memoryview(header))
            size, tag, kind = _FRAME.unpack(header)
            self._partial = tail + _FRAME_SIZE, tag, kind, bytearray(size)
        start, tag, kind, data = self._partial
        tail, end = max(tail, start), min(head, start + len(data))
        self._copy_out(tail, memoryview(data)[tail - start : end - start])
        self._fence()
        if end < start + len(data):
            self._in[_TAIL] = end
        elif kind < READY:
            self.inbox[tag] = kind, data
            self._partial, self._in[_TAIL] = None, end
        else:
            self._notices += ((self, kind, data),)
            self._partial, self._in[_TAIL] = None, end
        self._fence()
        return end

    def _copy_out(self, position: int, into: memoryview) -> None:
        at = position % self._size
        ring = memoryview(self._memory)[self._in_base : self._in_base + self._size]
        before_wrap = min(len(into), self._size - at)
        into[:before_wrap] = ring[at : at + before_wrap]
        into[before_wrap:] = ring[: len(into) - before_wrap]

    def move(self) -> bool:
        """Drain, and flush any backlog. True if either made progress."""
        return self.drain() | (self.flush() if self.backlog else False)

    @property
    def traffic(self) -> int:
        """Grows whenever the other end reads or writes."""
        return self._in[_HEAD] + self._out[_TAIL]

    def ask_for_bell(self, wanted: bool) -> None:
        """Say that this end is about to block, or has woken. Drain once more before blocking."""
        self._in[_READER_ASLEEP] = wanted
        if wanted:
            self._fence()

    def _ring(self) -> None:
        try:  # noqa: SIM105 - contextlib.suppress costs as much as the call
            self.bell.send(b"!")
        except OSError:  # it is ringing already, or the other end is gone
            pass

    def silence_bell(self) -> bool:
        """Take the rings off the bell. False once the other end has hung up."""
        try:
            return bool(self.bell.recv(4096))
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
            self.bell.shutdown(socket.SHUT_RDWR)  # also for copies that forked children hold
        self.bell.close()

    def detach(self) -> None:
        """Stop touching the shared memory, which may now go to another channel. What is sent goes nowhere."""
        self._words = self._in = memoryview(bytearray(_COUNTERS)).cast("q")
        self._out = memoryview(bytearray(_COUNTERS)).cast("q")
        self._words[_CLOSED] = 1
        self._out[_HEAD] = self._size  # a ring that stays full
        del self._memory
