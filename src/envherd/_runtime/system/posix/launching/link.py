"""Small pickled messages, and descriptors, over a Unix socket: how caller, reaper and fork server talk."""

from __future__ import annotations

import array
import os
import pickle
import selectors
import socket
import struct
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from envherd._runtime.system.interface import NO_SIGPIPE

assert sys.platform != "win32"

_SIZE = struct.Struct("<I")


class Link:
    """One end.

    Attributes:
        descriptors: those received so far. Each arrives no later than its message.
        unsent: what `send_soon` could not yet write.
        open: false once the other end has closed.
    """

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.descriptors: deque[int] = deque()
        self.unsent = bytearray()
        self.open = True
        self._received = bytearray()
        sock.setblocking(False)

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send now. Raises OSError if the other end is gone, or does not read for seconds."""
        data = _frame(message)
        self.socket.settimeout(10)
        try:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
            sent = self.socket.sendmsg([data], rights, NO_SIGPIPE) if descriptors else 0
            if sent < len(data):
                self.socket.sendall(data[sent:], NO_SIGPIPE)
        finally:
            self.socket.setblocking(False)

    def send_soon(self, message: object) -> None:
        """Send without ever blocking. Call `flush` while anything is `unsent`."""
        self.unsent += _frame(message)
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent, NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()

    def wait(self, seconds: float | None) -> bool:
        """Block until `receive` has something to read, or the other end closes. False if neither comes in time."""
        with selectors.PollSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(seconds))

    def receive(self) -> list[Any]:
        """The whole messages that have arrived. Never blocks."""
        while self.open and len(self._received) < 1 << 20:
            try:
                data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 16)
            except BlockingIOError:
                break
            except OSError:
                data = b""
                descriptors = []
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            self.descriptors += descriptors
            self._received += data
            self.open = bool(data)
        messages = []
        while len(self._received) >= _SIZE.size:
            end = _SIZE.size + _SIZE.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            messages.append(pickle.loads(self._received[_SIZE.size : end]))
            del self._received[:end]
        return messages


def _frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return _SIZE.pack(len(data)) + data
