"""The owner's end of a command that starts a `monitor`: its process, its pipes, and memory that it may share."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

from envherd._runtime import system
from envherd._runtime.system.interface import OpenFile

_READ_BYTES = 1 << 16
_open: weakref.WeakSet[Command] = weakref.WeakSet()


class PolledPipe:
    """Reads a pipe with a time limit.

    Attributes:
        data: what has been read, for the owner to take.
        ended: nothing more will come.
    """

    def __init__(self, descriptor: int) -> None:
        self.data = bytearray()
        self.ended = False
        self._arguments = (descriptor,), (_READ_BYTES,)
        poll = cast(Any, select).poll()
        poll.register(descriptor, cast(Any, select).POLLIN)
        self._poll = poll.poll

    def read(self, seconds: float) -> bool:
        """Add to `data`, or find the end. False if neither comes in time."""
        if not self._poll(seconds * 1000):
            return False
        size = len(self.data)
        any(map(self.data.extend, map(os.read, *self._arguments)))  # one call, so that Ctrl-C cannot lose what was read
        self.ended = len(self.data) == size
        return True


class ThreadedPipe:
    """As `PolledPipe`, where a pipe cannot be polled."""

    def __init__(self, descriptor: int) -> None:
        self.data = bytearray()
        self.ended = False
        self._arrived: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._run, args=(os.dup(descriptor),), name="envherd-replies", daemon=True).start()

    def _run(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            for chunk in iter(functools.partial(os.read, descriptor, _READ_BYTES), b""):
                self._arrived.put(chunk)
        os.close(descriptor)
        self._arrived.put(b"")

    def read(self, seconds: float) -> bool:
        size = len(self.data)
        try:
            any(map(self.data.extend, map(self._arrived.get, [True], [seconds])))
        except queue.Empty:
            return False
        self.ended = len(self.data) == size
        return True


class Command:
    """A running command.

    Attributes:
        inherited: the descriptors that it was given, each with its device and inode. Some commands pass them on.
        requests: our end of the pipe among those, which leads straight to the server.
        memory_name: by which Windows knows the memory.
        on_fork: is called in each child that this process forks, which has let go of the command by then.
    """

    def __init__(self, arguments: list[str], variables: dict[str, str], is_python: bool) -> None:
        self.memory = system.MemoryFile.create()
        self.memory_name: str = getattr(self.memory, "name", "")
        self.inherited: dict[str, tuple[int, ...]] = {}
        self.on_fork: Callable[[], None] = lambda: None
        theirs, ours = os.pipe()
        self.requests = io.FileIO(ours, "w")
        options: dict[str, Any]
        if sys.platform == "win32":
            options = {"creationflags": subprocess.CREATE_NO_WINDOW}  # which keeps the console's Ctrl-C away
        else:
            passed = {"requests": theirs, "memory": self.memory.descriptor}
            self.inherited = {name: dataclasses.astuple(OpenFile.at(number)) for name, number in passed.items()}
            # The terminal's Ctrl-C must not reach it. A monitor sees to that itself, and `ssh` does not.
            options = {"pass_fds": list(passed.values()), "start_new_session": not is_python}
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(arguments, 0, None, pipe, pipe, pipe, env=variables, **options)
        except BaseException:
            self.requests.close()
            self.memory.close()
            raise
        finally:
            os.close(theirs)
        self.pid = self._process.pid
        self.stdin = cast(io.FileIO, self._process.stdin)
        self.stderr = cast(io.FileIO, self._process.stderr)
        self._stdout = cast(io.FileIO, self._process.stdout)
        self.stdout = (PolledPipe if hasattr(select, "poll") else ThreadedPipe)(self._stdout.fileno())
        _open.add(self)

    def exit_code(self, seconds: float = 0) -> int | None:
        """None if it still runs after so long."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def hang_up(self) -> None:
        self.requests.close()
        self.stdin.close()

    def kill(self) -> None:
        if self._process.poll() is None:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
            self._process.kill()

    def release(self) -> None:
        """Close all but `stderr`, which its reader closes."""
        if self in _open:
            _open.discard(self)
            self.hang_up()
            self._stdout.close()
            self.memory.close()

    def _disown(self) -> None:
        self.release()
        self.stderr.close()
        self._process.returncode = 0  # it is not this process's child
        self.on_fork()


def _disown_all() -> None:
    """A fork that held a command's stdin would keep it alive after its owner."""
    for command in list(_open):
        command._disown()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)


def interpreters_in(folder: str) -> list[str]:
    """Where a venv or a conda environment may have its Python."""
    places = ["python.exe", r"Scripts\python.exe"] if sys.platform == "win32" else ["bin/python", "bin/python3"]
    return [os.path.join(folder, place) for place in places]


def program_folders(interpreter: str) -> list[str]:
    """What the activation of its environment would put on the PATH."""
    folder = os.path.dirname(interpreter)
    others = [r"Library\bin", "Scripts"] if sys.platform == "win32" else []
    return [folder, *filter(os.path.isdir, (os.path.join(folder, other) for other in others))]
