"""A worker's side: picks up its descriptors, and sets up its signals."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import socket
import sys
from collections.abc import Callable

from envherd._runtime.system.interface import WorkerEnds
from envherd._runtime.system.posix import linux
from envherd._runtime.system.posix.memory import MemoryFile

assert sys.platform != "win32"

# Ignored by default, so it is harmless to a worker that has not yet set its handler.
STACK_SIGNAL = signal.SIGURG


def attach(ticket: str) -> WorkerEnds:
    """In a new worker: pick up what the reaper left for it."""
    (offset, size, ring_size), descriptors = json.loads(ticket)
    memory, wakeup, log, stack = descriptors
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    linux.die_with_parent()
    report_stacks(stack)
    return WorkerEnds(MemoryFile(memory), offset, size, ring_size, socket.socket(fileno=wakeup), log)


def report_stacks(descriptor: int) -> None:
    """Write the Python stack on a fatal signal, and on request. Neither needs the GIL."""
    faulthandler.enable(descriptor)
    faulthandler.register(STACK_SIGNAL, descriptor)


def on_interrupt(handler: Callable[[], None]) -> None:
    """In a worker: run `handler` in the main thread when the launcher interrupts it."""
    signal.signal(signal.SIGINT, lambda *_: handler())
