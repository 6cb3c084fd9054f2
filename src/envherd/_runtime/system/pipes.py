"""The keeper's reading of workers' output: it never lets a worker block on a full pipe."""

from __future__ import annotations

import functools
import os
import selectors

from envherd._runtime.system.interface import LOG, STACK, STDERR, STDOUT
from envherd._runtime.system.link import Link

_TAIL = 4096
_LONGEST_STACK = 1 << 18
_MOST_UNSENT = 64 << 20


class Pipes:
    """The four streams of one process.

    Attributes:
        writers: the process's ends, in the order stdout, stderr, log, stack.
        stack: what `faulthandler` has written.
        tail: the end of stderr.
    """

    def __init__(self, serial: int, selector: selectors.BaseSelector, relay: Link) -> None:
        self._serial, self._selector, self._relay = serial, selector, relay
        self._readers: dict[int, int] = {}
        self._dropped = 0
        self.writers: list[int] = []
        self.stack = b""
        self.tail = b""

    def open(self) -> None:
        for stream in (STDOUT, STDERR, LOG, STACK):
            reader, writer = os.pipe()
            os.set_blocking(reader, False)
            self._readers[stream] = reader
            self.writers.append(writer)
            self._selector.register(reader, selectors.EVENT_READ, functools.partial(self._read, stream))

    def close_writers(self) -> None:
        while self.writers:
            os.close(self.writers.pop())

    def _read(self, stream: int) -> None:
        try:
            data = os.read(self._readers[stream], 1 << 20)
        except (BlockingIOError, KeyError):
            return
        if not data:
            self._close(stream)
        elif stream == STACK:
            self.stack = (self.stack + data)[-_LONGEST_STACK:]
        else:
            if stream == STDERR:
                self.tail = (self.tail + data)[-_TAIL:]
            if len(self._relay.unsent) > _MOST_UNSENT:
                self._dropped += len(data)
            else:
                self._own_up()
                self._relay.post((self._serial, stream, data))

    def _own_up(self) -> None:
        if self._dropped:
            notice = f"\nenvherd: dropped {self._dropped:,} bytes of output that the console could not keep up with\n"
            self._relay.post((self._serial, STDERR, notice.encode()))
            self._dropped = 0

    def _close(self, stream: int) -> None:
        reader = self._readers.pop(stream)
        self._selector.unregister(reader)
        os.close(reader)
        if stream != STACK:
            self._own_up()
            self._relay.post((self._serial, stream, b""))

    def read_all(self) -> None:
        """Take in all that the process has written so far."""
        for stream in list(self._readers):
            self._read(stream)

    def close(self) -> None:
        self.close_writers()
        self.read_all()
        for stream in list(self._readers):
            self._close(stream)

    def texts(self) -> tuple[str, str]:
        """The stack, and the end of stderr."""
        return self.stack.decode(errors="replace"), self.tail.decode(errors="replace")
