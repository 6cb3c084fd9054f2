"""A worker's side: picks up its handles, and stands in for the signals that Windows lacks.

The launcher sets an event where POSIX would send a signal. A wait thread of the system then calls a C
function, so neither request needs the GIL, and the worker has no Python thread of ours.
"""

from __future__ import annotations

import ctypes
import faulthandler
import json
import msvcrt
import os
import signal
import socket
import sys
from collections.abc import Callable
from ctypes.wintypes import HANDLE
from typing import Any

from envherd._runtime.system.interface import WorkerEnds
from envherd._runtime.system.windows import api, memory

assert sys.platform == "win32"

_NO_ERROR_DIALOGS = 0x1 | 0x2 | 0x8000
_IN_WAIT_THREAD = 0x4
_UNREADABLE_ADDRESS = 1

_interrupt_event = 0


def _call_when_set(event: int, function: Any, argument: int) -> None:
    pointer = ctypes.cast(function, ctypes.c_void_p)
    api.RegisterWait(ctypes.byref(HANDLE()), event, pointer, argument, api.INFINITE, _IN_WAIT_THREAD)


def attach(ticket: str) -> WorkerEnds:
    """In a new worker: pick up what the launcher left for it."""
    global _interrupt_event
    api.SetErrorMode(_NO_ERROR_DIALOGS)  # a crashed worker would wait for someone to click
    (offset, size, ring_size), name, handles = json.loads(ticket)
    for handle in handles:
        os.set_handle_inheritable(handle, False)
    log, stack = (msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT) for handle in handles[:2])
    _interrupt_event, stack_wanted = handles[2:]
    faulthandler.enable(stack)
    # There is no `faulthandler.register` here, but faulthandler writes the stacks on every access violation,
    # even one that is then handled. IsBadCodePtr causes one and handles it.
    _call_when_set(stack_wanted, api.kernel32.IsBadCodePtr, _UNREADABLE_ADDRESS)
    with open(0, closefd=False, encoding="ascii") as stdin:
        wakeup = socket.fromshare(bytes.fromhex(stdin.read()))
    wakeup.set_inheritable(False)
    wakeup.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return WorkerEnds(memory.MemoryFile(name), offset, size, ring_size, wakeup, log)


def on_interrupt(handler: Callable[[], None]) -> None:
    """In a worker: run `handler` in the main thread when the launcher interrupts it."""
    signal.signal(signal.SIGINT, lambda *_: handler())
    _call_when_set(_interrupt_event, ctypes.CDLL("ucrtbase")["raise"], signal.SIGINT)


def follow_caller(closing: Callable[[], bool]) -> None:
    """Nothing signals a whole job here."""


def on_fork(action: Callable[[], None]) -> None:
    """Nothing forks here."""


def make_private(memory: object) -> None:
    """Only a fork needs this."""


def read_stack(pid: int) -> str:
    """`envherd top` does not run here."""
    return ""
