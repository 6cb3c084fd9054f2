"""Reads the command's stderr: passes on what the env prints, and keeps what a report of its failure needs."""

from __future__ import annotations

import base64
import binascii
import contextlib
import io
import threading

from envherd._runtime.system import monitor
from envherd._runtime.system.interface import STACK, STDERR, STDOUT
from envherd._runtime.system.streams import Tails
from envherd._runtime.worker.output import Relay

_MAX_LINE = 1 << 16


class Events:
    """What a thread has read so far.

    Attributes:
        tails: the server's stacks, and the end of what it and the command have printed.
        pid: the server's, on its own machine.
        ending: its exit code or the name of its signal, once the monitor has said so.
    """

    def __init__(self, stream: io.FileIO, token: bytes) -> None:
        self.tails = Tails()
        self.pid: int | None = None
        self.ending: str | None = None
        self._token = token
        self._relay = Relay()
        self.thread = threading.Thread(target=self._read, args=(stream,), name="envherd-external", daemon=True)
        self.thread.start()

    def _read(self, stream: io.FileIO) -> None:
        # It has no buffered reader, whose lock a fork would inherit while it is held.
        rest = b""
        with stream:
            while data := stream.read(_MAX_LINE):
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    self._take(line)
                if len(rest) > _MAX_LINE:
                    self.print(STDERR, rest)
                    rest = b""
        self.print(STDERR, rest)

    def _take(self, line: bytes) -> None:
        text, found, event = line.partition(self._token)
        self.print(STDERR, text if found else text + b"\n")
        kind = event[:1]
        with contextlib.suppress(binascii.Error, ValueError):
            data = base64.b64decode(event[1:])
            if kind in (monitor.STDOUT, monitor.STDERR):
                self.print(STDOUT if kind == monitor.STDOUT else STDERR, data)
            elif kind == monitor.STACK:
                self.tails.note(STACK, data)
            elif kind == monitor.STARTED:
                self.pid = int(data)
            elif kind == monitor.ENDED:
                self.ending = data[:20].decode()

    def print(self, stream: int, data: bytes) -> None:
        if data:
            self.tails.note(STDERR, data)  # simulators say their last words on either stream
            self._relay(0, stream, data)
