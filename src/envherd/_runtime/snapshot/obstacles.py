"""What the workers' code may reach that a fork would leave broken, or would share with the program."""

from __future__ import annotations

import contextlib
import queue
import socket
import sys
import threading
from collections import deque
from collections.abc import Iterator
from types import CellType, SimpleNamespace
from typing import Any

import numpy as np
import psutil

from envherd._program import code, program_thread, walk
from envherd._program.modules import home_of, is_users
from envherd._program.reach import Reach
from envherd._program.traits import Trait, having
from envherd._runtime import system
from envherd._runtime.serialization.unpicklable import name_within

# The packages whose threads hold no lock that a worker could need, or start afresh in a fork.
_HARMLESS_THREADS = ("envherd.", "multiprocessing.queues", "multiprocessing.resource_sharer", "tqdm._monitor")
# What one thread is handed work through, by another.
_INBOXES = (queue.Queue, queue.SimpleQueue)
_CHANGEABLE = (list, dict, set, deque, bytearray, np.ndarray, SimpleNamespace, CellType, threading.Event)
# Parts of the names of the drivers that are loaded when a graphics context is made.
_GRAPHICS_DRIVERS = ("_dri.so", "libgallium", "libnvidia-eglcore", "libnvidia-glcore", "libOSMesa", "libvulkan_")


def other_threads() -> list[threading.Thread]:
    """Those that a fork would miss. A thread is known by the code that it runs, and not by its name."""

    def is_harmless(thread: threading.Thread) -> bool:
        target = getattr(thread, "_target", None)
        run = type(thread) if target is None else getattr(target, "__func__", target)
        return home_of(run).startswith(_HARMLESS_THREADS)

    ours = threading.current_thread(), program_thread.call(threading.current_thread)
    return [each for each in threading.enumerate() if each not in ours and not is_harmless(each)]


def served_by_a_thread(roots: list[Any], reach: Reach) -> str:
    """Names an object in `reach` that holds a thread of the program's, or hands work to one. Empty if there is none."""
    for thread in other_threads():
        if thread is not threading.main_thread():
            for each in _served_by(thread):
                if id(each) in reach.objects:
                    return f"{name_within(roots, reach, each)} is served by the thread {thread.name!r}"
    return ""


def _served_by(thread: threading.Thread) -> Iterator[Any]:
    yield thread
    loop = getattr(sys.modules.get("asyncio"), "AbstractEventLoop", ())
    yield from (each for each in _reach_of(thread).objects.values() if walk.is_a(each, (_INBOXES, loop)))


def _reach_of(thread: threading.Thread) -> Reach:
    held: list[Any] = [thread]
    frame = sys._current_frames().get(thread.ident or 0)
    while frame is not None:
        held += frame.f_locals.values()
        frame = frame.f_back
    return Reach(held)


def shared_with_a_thread(roots: list[Any], reach: Reach) -> str:
    """As `served_by_a_thread`, and also names anything in `reach` that a thread can change. Empty if there is none."""
    if served := served_by_a_thread(roots, reach):
        return served
    for thread in other_threads():
        theirs = _reach_of(thread)
        names = [name_within(roots, reach, each) for each in _changeable(theirs) if id(each) in reach.objects]
        assigned = {name for function in theirs.functions for name in code.uses(function.__code__).assigned}
        if shared := [*names, *sorted(assigned & reach.names)]:
            return f"{shared[0]} can be changed by the thread {thread.name!r}"
    return ""


def _changeable(reach: Reach) -> Iterator[Any]:
    for each in reach.objects.values():
        module = sys.modules.get(home_of(type(each)))
        is_instance = not walk.is_a(each, type) and (module is None or is_users(module))
        if is_instance or walk.is_a(each, _CHANGEABLE):
            yield each


def has_graphics_driver() -> bool:
    return any(driver in file for file in system.machine.mapped_files() for driver in _GRAPHICS_DRIVERS)


def live_resource(roots: list[Any], reach: Reach) -> str:
    """Names a graphics context, a connection or a running process that the code can reach. Empty if there is none."""
    if has_graphics_driver() and (used := sorted(reach.packages() & having(Trait.GRAPHICS))):
        return f"your program has a graphics context, and the workers' code uses {used[0]}"
    popen = getattr(sys.modules.get("subprocess"), "Popen", ())
    for each in reach.objects.values():
        if walk.is_a(each, socket.socket):
            with contextlib.suppress(OSError):
                socket.socket.getpeername(each)
                return f"{name_within(roots, reach, each)} is a live connection"
        elif walk.is_a(each, popen) and each.returncode is None and psutil.pid_exists(each.pid):
            return f"{name_within(roots, reach, each)} is a running process"
    return ""
