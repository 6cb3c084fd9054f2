"""In a fork: keeps some of its code from changing files by name, and from reaching other processes.

It sees what goes through Python. It does not see C code that opens a file or a socket for itself.
"""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections.abc import Callable
from typing import Any

assert sys.platform == "linux"

from envherd._runtime.system.forks.holdings import MAX_COPIED, private_file

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_PRIVATE = "/proc/self/fd/"
# Python's audit events, each with what the code is doing and the place of the argument that says to what.
_EVENTS = {
    "open": ("writes to", 0),
    **dict.fromkeys(("os.remove", "os.rmdir", "os.rename", "os.truncate", "os.mkdir"), ("changes", 0)),
    **dict.fromkeys(("os.link", "os.symlink"), ("makes the link", 1)),
    **dict.fromkeys(("socket.connect", "socket.sendto"), ("makes a connection to", 1)),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn"), ("starts the child process", 0)),
    "sqlite3.connect": ("opens the database", 0),
    "os.kill": ("signals the process", 0),
}


def _is_harmless(event: str, arguments: tuple[Any, ...]) -> bool:
    subject = arguments[0]
    if isinstance(subject, int) and event in ("open", "os.truncate"):  # a descriptor, which is private already
        return True
    if event == "open":
        return not arguments[2] & _WRITING or os.fsdecode(subject).startswith((_PRIVATE, os.devnull))
    if event == "os.mkdir":
        return os.path.isdir(subject)
    if event == "os.kill":
        return bool(subject == os.getpid() or arguments[1] == 0)
    return event == "sqlite3.connect" and subject == ":memory:"


def guard(applies: Callable[[], bool], refuse: Callable[[str], None]) -> None:
    """While `applies()`, `open` gives a private copy of a file to write to. Other changes first call `refuse`."""
    real_open = builtins.open
    private: dict[str, int] = {}

    def open_privately(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_writing = not set(mode).isdisjoint("wax+")
        if (is_writing or private) and not isinstance(file, int) and "opener" not in kwargs:
            path = os.path.realpath(os.fsdecode(file))
            if is_writing and path not in private and applies():
                if not os.path.exists(path) and "r" not in mode:
                    private[path] = private_file()
                    mode = mode.replace("x", "w")
                elif os.path.isfile(path) and ("w" in mode or os.path.getsize(path) <= MAX_COPIED):
                    private[path] = private_file(None if "w" in mode else path)
            file = f"{_PRIVATE}{private[path]}" if path in private else file
        return real_open(file, mode, *args, **kwargs)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and not _is_harmless(event, arguments) and applies():
            doing, place = _EVENTS[event]
            refuse(f"{doing} {arguments[place]!r:.200}")

    builtins.open = io.open = open_privately
    sys.addaudithook(audit)
