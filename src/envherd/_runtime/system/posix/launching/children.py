"""Waiting for child processes from a select loop, for the reaper and the fork server."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys

assert sys.platform != "win32"


class Signals:
    """Makes `socket` readable when a child ends, or another handled signal comes."""

    def __init__(self) -> None:
        self.socket, self._writer = socket.socketpair()
        self.socket.setblocking(False)
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def reap(self) -> list[tuple[int, int]]:
        """The pid and exit code of each child that has ended."""
        with contextlib.suppress(BlockingIOError):
            self.socket.recv(4096)
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                ended.append((result[0], os.waitstatus_to_exitcode(result[1])))
        return ended

    def close(self) -> None:
        """In a forked child: go back to the defaults."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.socket.close()
        self._writer.close()


def any_left() -> bool:
    """Reap what has ended, and say whether this process still has a child."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
