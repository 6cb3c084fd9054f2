"""The platform, behind one small interface. Nothing else in envherd asks which system it runs on.

`machine` has the cores and limits, and `worker` what a worker does as it starts. `ENVHERD_PORTABLE=1` makes Linux
take the path that macOS takes.
"""

import sys

from envherd._runtime.system import inspection, keyboard, memfd
from envherd._runtime.system.interface import Forks

if sys.platform == "win32":
    from envherd._runtime.system.windows import machine, worker
    from envherd._runtime.system.windows.exits import describe_exit
    from envherd._runtime.system.windows.launcher import JobLauncher as launch
    from envherd._runtime.system.windows.launcher import socket_pair
    from envherd._runtime.system.windows.memory import MemoryFile, SharedFile
else:
    from socket import socketpair as socket_pair

    from envherd._runtime.system.posix import machine, worker
    from envherd._runtime.system.posix.launching.reaper_client import ReaperClient as launch
    from envherd._runtime.system.posix.machine import describe_exit
    from envherd._runtime.system.posix.memory import MemoryFile, SharedFile


def open_forks() -> Forks | None:
    """In a worker. None where it is not safe to fork."""
    if sys.platform == "linux" and machine.CAN_SNAPSHOT and memfd.available():
        from envherd._runtime.system.forks.processes import LinuxForks

        return LinuxForks()
    return None


__all__ = [
    "MemoryFile",
    "SharedFile",
    "describe_exit",
    "inspection",
    "keyboard",
    "launch",
    "machine",
    "open_forks",
    "socket_pair",
    "worker",
]
