"""The reaper's reading of workers' output: it never lets a worker block on a full pipe."""

from __future__ import annotations

import functools
import os
import selectors
import sys

assert sys.platform != "win32"

from envherd._runtime.system.interface import LOG, STACK, STDERR, STDOUT
from envherd._runtime.system.posix.launching.link import Link
from envherd._runtime.system.streams import Overflow, Tails


class Pipes:
    """The four streams of one process.

    Attributes:
        writers: the process's ends, in the order stdout, stderr, log, stack.
    """

    def __init__(self, process_id: int, selector: selectors.BaseSelector, relay: Link) -> None:
        self._process_id = process_id
        self._selector = selector
        self._relay = relay
        self._readers: dict[int, int] = {}
        self._overflow = Overflow()
        self.writers: list[int] = []
        self.tails = Tails()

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
        else:
            self.tails.note(stream, data)
            self._pass_on(stream, data)

    def _pass_on(self, stream: int, data: bytes) -> None:
        if stream != STACK:
            for piece in self._overflow.admit(stream, data, len(self._relay.unsent)):
                self._relay.send_soon((self._process_id, *piece))

    def _close(self, stream: int) -> None:
        reader = self._readers.pop(stream)
        self._selector.unregister(reader)
        os.close(reader)
        self._pass_on(stream, b"")

    def read_all(self) -> None:
        """Take in all that the process has written so far."""
        for stream in list(self._readers):
            self._read(stream)

    def close(self) -> None:
        self.close_writers()
        self.read_all()
        for stream in list(self._readers):
            self._close(stream)
