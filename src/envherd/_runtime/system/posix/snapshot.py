"""A reaper whose fork server is a copy of the caller, for what workers can only inherit. Linux only.

The caller forks once. The child becomes a subreaper, forks the snapshot, and then execs the reaper. So the snapshot
is supervised as any fork server is, and restarts start from the same state as the first workers did.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

assert sys.platform != "win32"

from envherd._runtime.system.interface import CALLER_VARIABLE, WORKER_MODULE
from envherd._runtime.system.posix import fork_server, linux, machine
from envherd._runtime.system.posix.link import Link


class ForkedReaper:
    """Starts it, and is as much of a `subprocess.Popen` as its client needs."""

    def __init__(
        self,
        command: list[str],
        variables: dict[str, str],
        passed: Sequence[int],
        marker: str,
        prepare: Callable[[], None],
    ) -> None:
        """`passed` are the reaper's descriptors, of which the last is the group's memory."""
        self.returncode: int | None = None
        reader, writer = os.pipe()
        self.stderr = open(reader, "rb")  # noqa: SIM115
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about threads, of which our caller has warned
                self.pid = os.fork()
            if not self.pid:
                _become_reaper(command, variables, passed, writer, marker, prepare)
        except OSError:
            self.stderr.close()
            raise
        finally:
            os.close(writer)

    def wait(self, timeout: float | None = None) -> int:
        end = time.monotonic() + (timeout or 0)
        while self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, 0 if timeout is None else os.WNOHANG)
            except ChildProcessError:  # the program ignores SIGCHLD
                pid, status = self.pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
            elif time.monotonic() > end:
                raise subprocess.TimeoutExpired("the reaper", timeout or 0)
            else:
                time.sleep(0.005)
        return self.returncode

    def kill(self) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.stderr.close()
        self.wait()


def _become_reaper(
    command: list[str],
    variables: dict[str, str],
    passed: Sequence[int],
    stderr: int,
    marker: str,
    prepare: Callable[[], None],
) -> NoReturn:
    """Neither this process nor any that it forks may return into the caller's program."""
    try:
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        os.environ[CALLER_VARIABLE] = variables[CALLER_VARIABLE]
        nowhere = os.open(os.devnull, os.O_RDWR)
        for source, target in (nowhere, 0), (nowhere, 1), (stderr, 2):
            os.dup2(source, target)
        linux.adopt_orphans()
        machine.raise_descriptor_limit()
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            linux.die_with_parent()
            for descriptor in (ours.detach(), *passed[:-1]):
                os.close(descriptor)
            prepare()
            sys.modules[WORKER_MODULE].main(fork_server.run(Link(theirs), passed[-1], marker))
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, descriptor in (0, 1, 2, ours.fileno(), *passed))
        os.execve(command[0], [*command, json.dumps([pid, ours.fileno()])], variables)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(1)
