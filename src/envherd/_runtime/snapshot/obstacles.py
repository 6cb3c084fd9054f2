"""What the workers' code may reach that a fork would leave broken, or would share with the program."""

from __future__ import annotations

import contextlib
import queue
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import psutil

from envherd._program import program_thread, walk
from envherd._program.modules import home_of
from envherd._program.reach import Reach
from envherd._runtime import system
from envherd._runtime.serialization.unpicklable import name_within

# The packages whose threads hold no lock that a worker could need, or start afresh in a fork.
_HARMLESS_THREADS = ("envherd.", "multiprocessing.queues", "multiprocessing.resource_sharer", "tqdm._monitor")
# What one thread is handed work through, by another.
_INBOXES = (queue.Queue, queue.SimpleQueue)
# Parts of the names of the drivers that are loaded when a graphics context is made.
_GRAPHICS_DRIVERS = ("_dri.so", "libgallium", "libnvidia-eglcore", "libnvidia-glcore", "libOSMesa", "libvulkan_")
_GRAPHICS_PACKAGES = ("OpenGL", "glfw", "pyglet", "moderngl", "mujoco", "pygame", "pybullet", "sapien", "panda3d")


def other_threads() -> list[threading.Thread]:
    """Those that a fork would miss. A thread is known by the code that it runs, and not by its name."""

    def is_harmless(thread: threading.Thread) -> bool:
        target = getattr(thread, "_target", None)
        code = type(thread) if target is None else getattr(target, "__func__", target)
        return home_of(code).startswith(_HARMLESS_THREADS)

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
    held: list[Any] = [thread]
    frame = sys._current_frames().get(thread.ident or 0)
    while frame is not None:
        held += frame.f_locals.values()
        frame = frame.f_back
    loop = getattr(sys.modules.get("asyncio"), "AbstractEventLoop", ())
    yield from (each for each in Reach(held).objects.values() if walk.is_a(each, (_INBOXES, loop)))


def live_resource(roots: list[Any], reach: Reach) -> str:
    """Names a graphics context, a connection or a running process that the code can reach. Empty if there is none."""
    has_context = any(driver in file for file in system.machine.mapped_files() for driver in _GRAPHICS_DRIVERS)
    if has_context and (used := sorted(reach.packages().intersection(_GRAPHICS_PACKAGES))):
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
