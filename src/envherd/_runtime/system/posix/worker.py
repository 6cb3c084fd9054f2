"""A worker's side: picks up its descriptors, and sets up its signals."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import json
import mmap
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable

assert sys.platform != "win32"

from envherd._runtime.system import inspection
from envherd._runtime.system.interface import STACK_WAIT, OpenFile, WorkerEnds
from envherd._runtime.system.posix import job_signals, linux
from envherd._runtime.system.posix.memory import MemoryFile

# Ignored by default, so it is harmless to a worker that has not yet set its handler.
STACK_SIGNAL = signal.SIGURG
_TOP_SIGNAL = signal.SIGWINCH  # likewise, for `envherd top`
_TOP_FILE = "envherd-stack"
STACK_THREAD = "envherd-stack"
_STACK_SIZE = 1 << 17
_FEW_PROCESSES = 1024  # under a lower `ulimit -u` there is no stack thread, for it counts as a process
_held = ctypes.create_string_buffer(128)  # a mutex that stays locked: the stack thread sleeps by waiting for it
# On Linux: what the runtime gave this worker, and all else that it had open as it started.
own_files: set[OpenFile] = set()
inherited_files: set[OpenFile] = set()


def attach(ticket: str) -> WorkerEnds:
    """In a new worker: pick up what the reaper left for it."""
    (offset, size, ring_size), descriptors = json.loads(ticket)
    memory, wakeup, log, stack = descriptors
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    linux.die_with_parent()
    report_stacks(stack)
    if (file := inspection.create(_TOP_FILE)) is not None:
        faulthandler.register(_TOP_SIGNAL, file)
    _start_stack_thread()
    if linux.AVAILABLE:
        _note_files([*descriptors, *([] if file is None else [file.fileno()])])
    return WorkerEnds(MemoryFile(memory), offset, size, ring_size, socket.socket(fileno=wakeup), log)


def _note_files(own: list[int]) -> None:
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # that of the listing itself is closed by now
            (own_files if number in own else inherited_files).add(OpenFile.at(number))


def report_stacks(descriptor: int) -> None:
    """Write the Python stack on a fatal signal, and on request. Neither needs the GIL."""
    faulthandler.enable(descriptor)
    faulthandler.register(STACK_SIGNAL, descriptor)


def on_interrupt(handler: Callable[[], None]) -> None:
    """In a worker: run `handler` in the main thread when the launcher interrupts it."""
    signal.signal(signal.SIGINT, lambda *_: handler())


def _start_stack_thread() -> None:
    """A native thread that only takes STACK_SIGNAL, which would end a `poll` or a `sleep` in the main thread early."""
    if not linux.AVAILABLE or 0 <= resource.getrlimit(resource.RLIMIT_NPROC)[0] < _FEW_PROCESSES:
        return
    libc = linux.libc()
    thread = ctypes.c_void_p()
    attributes = ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_SIZE))
    libc.pthread_mutex_trylock(_held)
    # Not `signal.pthread_sigmask`, which makes an enum member of each signal, and so copies 40 of a fork's pages.
    others = ctypes.create_string_buffer(128)
    before = ctypes.create_string_buffer(128)
    libc.sigfillset(others)
    libc.sigdelset(others, STACK_SIGNAL)
    libc.sigdelset(others, _TOP_SIGNAL)
    libc.pthread_sigmask(signal.SIG_SETMASK, others, before)
    if not libc.pthread_create(ctypes.byref(thread), attributes, libc.pthread_mutex_lock, _held):
        libc.pthread_setname_np(thread, STACK_THREAD.encode())
    libc.pthread_sigmask(signal.SIG_SETMASK, before, None)


def ask_for_stack(pid: int, number: int = STACK_SIGNAL) -> None:
    """A main thread that is running is signalled itself, since its frames would change under another's eyes."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(linux.thread_named(pid, STACK_THREAD) or pid, number)


def refresh_stack(pid: int, descriptor: int, number: int = STACK_SIGNAL) -> None:
    """Empty the file to which a process writes its stack, ask for a new one, and wait until that stops growing."""
    os.ftruncate(descriptor, 0)
    os.lseek(descriptor, 0, os.SEEK_SET)  # a fork shares this position
    ask_for_stack(pid, number)
    end = time.monotonic() + STACK_WAIT
    size = 0
    while time.monotonic() < end:
        time.sleep(0.02)
        before = size
        if (size := os.fstat(descriptor).st_size) == before > 0:
            break


def read_stack(pid: int) -> str:
    """From any of this user's processes: a worker's stack, in `faulthandler`'s format."""
    for _, descriptor in inspection.find(_TOP_FILE, pid):
        with contextlib.suppress(OSError), inspection.open_descriptor(pid, descriptor, "r+b") as file:
            refresh_stack(pid, file.fileno(), _TOP_SIGNAL)
            return file.read().decode(errors="replace")
    return ""


def follow_caller(closing: Callable[[], bool]) -> None:
    job_signals.follow_caller(always=closing)


def on_fork(action: Callable[[], None]) -> None:
    """Call `action` in each child that this process forks."""

    def in_child() -> None:
        for number in job_signals.SIGNALS:
            if getattr(signal.getsignal(number), "__module__", None) == job_signals.__name__:
                signal.signal(number, signal.SIG_DFL)
        action()

    os.register_at_fork(after_in_child=in_child)


def make_private(memory: mmap.mmap) -> None:
    """Put blank pages of this process's own in the place of shared ones."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    with contextlib.suppress(MemoryError):  # a forked child must still go on to let go of its channel
        linux.map_privately(range(start, start + len(memory)))
