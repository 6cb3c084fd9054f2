"""A reaper whose fork server is a copy of the caller, for what workers can only inherit. Linux only.

The caller forks once. The child becomes a subreaper, forks the snapshot, and then execs the reaper. So the snapshot
is supervised as any fork server is, and restarts start from the same state as the first workers did.

That state exists nowhere else, so the snapshot outlives a reaper that is killed. It then waits on its *lifeline*, a
socket to the caller. Asked there, it does what the caller's child did: it forks the next snapshot, and execs the next
reaper. It ends when the lifeline closes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

assert sys.platform != "win32"

from envherd._runtime.system.interface import CALLER_VARIABLE, WORKER_MODULE, OpenFile, ProgramSnapshot
from envherd._runtime.system.posix import descendants, linux, machine
from envherd._runtime.system.posix.launching import descriptors, fork_server
from envherd._runtime.system.posix.launching.link import Link

# Only a parent learns how a process ended. A reaper that ends with workers open has been killed.
_UNKNOWN_EXIT = -signal.SIGKILL
_WAKE_WAIT = 10.0


@dataclasses.dataclass(frozen=True)
class ReaperPlan:
    """What a reaper is started with. `control`, `relay` and `memory` are descriptors."""

    command: list[str]
    variables: dict[str, str]
    control: int
    relay: int
    memory: int
    marker: str
    caller: int
    cores: list[int]

    @property
    def passed(self) -> tuple[int, ...]:
        return self.control, self.relay, self.memory

    def command_line(self, snapshot: object, preload: list[str] | None = None) -> list[str]:
        """`snapshot` is None if there is to be none, its pid and link, or an empty list if it has been lost."""
        settings = {
            "descriptors": self.passed,
            "command": self.command,
            "marker": self.marker,
            "caller": self.caller,
            "cores": self.cores,
            "preload": preload,
            "snapshot": snapshot,
        }
        return [*self.command, "envherd._runtime.system.posix.launching.reaper", json.dumps(settings)]


class ForkedReaper:
    """As much of a `subprocess.Popen` as the reaper's client needs."""

    def __init__(self, pid: int, stderr: int, is_child: bool) -> None:
        self.pid = pid
        self.stderr = open(stderr, "rb")  # noqa: SIM115
        self.returncode: int | None = None
        self._is_child = is_child

    def _poll(self) -> int | None:
        if not self._is_child:
            return None if descendants.is_running(self.pid) else _UNKNOWN_EXIT
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # the program ignores SIGCHLD
            return 0
        return os.waitstatus_to_exitcode(status) if pid else None

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while self.returncode is None:
            self.returncode = self._poll()
            if self.returncode is None:
                if timeout is not None and time.monotonic() - began > timeout:
                    raise subprocess.TimeoutExpired("the reaper", timeout)
                time.sleep(0.002)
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


def start_reaper(plan: ReaperPlan, snapshot: ProgramSnapshot, in_child: Callable[[], None]) -> ForkedReaper | None:
    """Take the snapshot, or have the one that there is start a new reaper. None if it has been lost."""
    reader, writer = os.pipe()
    try:
        is_first = snapshot.lifeline is None
        pid = _fork(plan, snapshot, writer, in_child) if is_first else _wake(plan, snapshot, writer)
    except BaseException:
        os.close(reader)
        raise
    finally:
        os.close(writer)
    if pid is None:
        os.close(reader)
        return None
    return ForkedReaper(pid, reader, is_first)


def _fork(plan: ReaperPlan, snapshot: ProgramSnapshot, stderr: int, in_child: Callable[[], None]) -> int:
    descriptors.flush_c_streams()
    positions = descriptors.read_positions()
    snapshot.lifeline, theirs = socket.socketpair()
    with theirs:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about threads, of which our caller has warned
            pid = os.fork()
        if pid:
            return pid
        # Neither this process nor any that it forks may return into the caller's program.
        try:
            snapshot.close()
            in_child()
            descriptors.let_go(snapshot.unused)
            _become_reaper(plan, stderr, snapshot, Link(theirs), positions)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        finally:
            os._exit(1)


def _wake(plan: ReaperPlan, snapshot: ProgramSnapshot, stderr: int) -> int | None:
    """The pid of the snapshot, which is about to be the reaper."""
    assert snapshot.lifeline is not None
    deadline = time.monotonic() + _WAKE_WAIT
    with contextlib.suppress(OSError):
        lifeline = Link(snapshot.lifeline)
        lifeline.send(plan, (plan.control, plan.relay, stderr))
        for pid in _next_messages(lifeline, lambda: time.monotonic() < deadline):
            assert isinstance(pid, int)
            return pid
    snapshot.close()  # so that one which wakes too late ends
    return None


def _next_messages(link: Link, worth_waiting: Callable[[], bool]) -> list[object]:
    while not (messages := link.receive()) and link.open and worth_waiting():
        link.wait(1.0)
    return messages


def _become_reaper(
    plan: ReaperPlan, stderr: int, snapshot: ProgramSnapshot, lifeline: Link, positions: dict[OpenFile, int]
) -> NoReturn:
    """The process that enters a turn of the loop leaves it as the reaper. Its child may enter the next."""
    _leave_program(plan)
    is_first = True
    while True:
        os.setpgid(0, 0)
        os.dup2(stderr, 2)
        os.close(stderr)
        linux.adopt_orphans()
        ours, theirs = socket.socketpair()
        if pid := os.fork():
            _exec_reaper(plan, pid, ours.fileno())
        for descriptor in (ours.detach(), plan.control, plan.relay):
            os.close(descriptor)
        if is_first:
            snapshot.prepare()
            is_first = False
        ticket = fork_server.run(Link(theirs), plan.memory, plan.marker)
        if ticket is not None:
            lifeline.socket.close()
            descriptors.reopen(positions)
            sys.modules[WORKER_MODULE].main(ticket)
        theirs.close()
        descendants.kill_children()  # no one watches these workers any more
        plan, stderr = _await_caller(lifeline, plan.caller)


def _leave_program(plan: ReaperPlan) -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    os.environ[CALLER_VARIABLE] = plan.variables[CALLER_VARIABLE]
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    os.close(nowhere)
    linux.set_affinity(0, plan.cores)
    machine.raise_descriptor_limit()


def _exec_reaper(plan: ReaperPlan, snapshot_pid: int, link: int) -> NoReturn:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            os.set_inheritable(descriptor, descriptor in (0, 1, 2, link, *plan.passed))
    os.execve(plan.command[0], plan.command_line([snapshot_pid, link]), plan.variables)


def _await_caller(lifeline: Link, caller: int) -> tuple[ReaperPlan, int]:
    """In a snapshot without a reaper: the next one's plan and stderr."""
    # The lifeline closes with the caller, unless a child that C code forked still holds it.
    for plan in _next_messages(lifeline, lambda: descendants.is_running(caller)):
        assert isinstance(plan, ReaperPlan)
        control, relay, stderr = (lifeline.descriptors.popleft() for _ in range(3))
        lifeline.send(os.getpid())
        return dataclasses.replace(plan, control=control, relay=relay), stderr
    os._exit(0)
