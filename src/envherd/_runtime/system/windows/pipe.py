"""A pipe from a worker that can be waited on together with its process, as an anonymous one cannot."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import uuid
from ctypes import byref
from ctypes.wintypes import DWORD

from envherd._runtime.system.windows import api

assert sys.platform == "win32"

_SIZE = 1 << 16
_INBOUND = 0x1
_FIRST_INSTANCE = 0x80000
_OVERLAPPED = 0x40000000
_LOCAL_ONLY = 0x8
_WRITE = 0x40000000
_READ_ATTRIBUTES = 0x80
_OPEN_EXISTING = 3
_INCOMPLETE = 996
_PENDING = 997


class Pipe:
    """A read is always under way. For one thread at a time.

    Attributes:
        writer: the handle for the worker, which the owner must close.
        event: signalled when `read` has something.
    """

    def __init__(self) -> None:
        name = rf"\\.\pipe\envherd-{uuid.uuid4().hex}"  # with room for one client, who is us
        mode = _INBOUND | _FIRST_INSTANCE | _OVERLAPPED
        with contextlib.ExitStack() as undo:
            self._reader: int = api.CreateNamedPipe(name, mode, _LOCAL_ONLY, 1, 0, _SIZE, 0, None)
            undo.callback(api.CloseHandle, self._reader)
            self.event: int = api.CreateEvent(None, True, False, None)
            undo.callback(api.CloseHandle, self.event)
            self.writer: int = api.CreateFile(name, _WRITE | _READ_ATTRIBUTES, 0, None, _OPEN_EXISTING, 0, None)
            self._handles = undo.pop_all()
        self._request = api.Overlapped(event=self.event)
        self._buffer = ctypes.create_string_buffer(_SIZE)
        # Windows writes into both for as long as the read lasts, even while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self._reading = False
        self._ask()

    def _ask(self) -> None:
        done = api.ReadFile(self._reader, self._buffer, _SIZE, None, byref(self._request))
        self._reading = bool(done) or ctypes.get_last_error() == _PENDING
        if not self._reading:
            api.ResetEvent(self.event)

    def _finish(self, force: bool) -> bytes | None:
        """What the present read brought; None if it goes on."""
        if force:
            api.CancelIo(self._reader, byref(self._request))
        count = DWORD()
        done = api.GetOverlappedResult(self._reader, byref(self._request), byref(count), force)
        if not done and ctypes.get_last_error() == _INCOMPLETE:
            return None
        return ctypes.string_at(self._buffer, count.value)

    def read(self, everything: bool = False) -> bytes:
        """What has arrived; with `everything`, all that was written before this call. Never waits for the writer."""
        pieces: list[bytes] = []
        while self._reading and len(pieces) < 3 and (piece := self._finish(everything)) is not None:
            pieces.append(piece)
            self._ask()
        return b"".join(pieces)

    def close(self) -> None:
        if self._reading:
            self._finish(force=True)
            self._reading = False
        self._handles.close()
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))
