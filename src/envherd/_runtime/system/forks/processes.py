"""Starts the forks, and learns how each has ended. None outlives `close`, or this process."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

assert sys.platform == "linux"

from envherd._runtime.system import memfd
from envherd._runtime.system.forks.guard import guard
from envherd._runtime.system.forks.holdings import Holdings
from envherd._runtime.system.interface import ForkEnded, StackDump
from envherd._runtime.system.posix import descendants, linux, machine, worker
from envherd._runtime.system.posix.launching import descriptors

_TAIL = 4096
_STDERR = 2


@dataclasses.dataclass
class _Fork:
    """`answer` and `stack` are files in memory. `stderr` is a pipe, whose end also shows that the fork has ended."""

    pid: int
    answer: int
    stack: int
    stderr: int
    output: bytes = b""

    def relay(self) -> bool:
        """Pass on what it has written to stderr. False at the end of that."""
        try:
            data = os.read(self.stderr, 1 << 16)
        except BlockingIOError:
            return True
        self.output = (self.output + data)[-_TAIL:]
        with open(_STDERR, "wb", closefd=False) as ours:
            ours.write(data)
        return bool(data)

    def dump(self) -> StackDump:
        return StackDump(_contents(self.stack).decode(errors="replace"), self.output.decode(errors="replace"))

    def kill(self) -> None:
        """With whatever it has started."""
        descendants.signal_group(self.pid, signal.SIGKILL)

    def close(self) -> None:
        for descriptor in (self.answer, self.stack, self.stderr):
            os.close(descriptor)


def _contents(descriptor: int) -> bytes:
    with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as file:  # with a position of its own
        return file.readall()


class LinuxForks:
    """See `interface.Forks`."""

    guard = staticmethod(guard)

    def __init__(self) -> None:
        self._holdings = Holdings()
        self.outside = self._holdings.outside
        self._running: dict[int, _Fork] = {}
        # A worker may be pinned to one core, and its forks would be too. Its parent never is.
        self._own_cores = sorted(os.sched_getaffinity(0))
        linux.set_affinity(0, sorted(os.sched_getaffinity(os.getppid())))
        descriptors.flush_c_streams()  # or each fork might print it again

    def cores(self) -> int:
        return machine.usable_cores()

    def start(self, work: Callable[[], bytes]) -> int:
        answer = memfd.create("envherd-answer")
        stack = memfd.create("envherd-fork-stack")
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        fork = _Fork(os.getpid(), answer, stack, reader)
        try:
            pid = os.fork()
        except OSError:
            fork.close()
            os.close(writer)
            raise
        if not pid:
            self._be_fork(fork, writer, work)
        fork.pid = pid
        self._running[pid] = fork
        os.close(writer)
        with contextlib.suppress(OSError):  # here too, so that its group exists before anyone kills that
            os.setpgid(pid, pid)
        return pid

    def _be_fork(self, fork: _Fork, stderr: int, work: Callable[[], bytes]) -> NoReturn:
        """In the new fork. Here `fork.pid` still holds the pid of the worker that forked it."""
        code = 1
        try:
            os.setpgid(0, 0)
            linux.die_with_parent()
            if os.getppid() == fork.pid:  # otherwise the worker has died before the line above
                os.dup2(stderr, _STDERR)
                worker.report_stacks(fork.stack)
                self._holdings.make_private()
                pid = os.getpid()
                answer = work()
                if os.getpid() == pid:  # and not a child of its own, that has returned from `work` too
                    with open(fork.answer, "wb") as file:
                        file.write(answer)
                code = 0
        except BaseException:
            os.write(_STDERR, traceback.format_exc().encode())
        finally:
            os._exit(code)

    def wait(self, seconds: float) -> list[ForkEnded]:
        poll = select.poll()
        for fork in self._running.values():
            poll.register(fork.stderr, select.POLLIN)
        poll.poll(1000 * seconds)
        ended = [self._reap(fork, block=not fork.relay()) for fork in list(self._running.values())]
        return [each for each in ended if each is not None]

    def _reap(self, fork: _Fork, block: bool) -> ForkEnded | None:
        """A fork may have ended with its pipe still open, in a process that it has started."""
        status = 0
        with contextlib.suppress(ChildProcessError):  # the env has SIGCHLD ignored
            if os.waitid(os.P_PID, fork.pid, os.WEXITED | os.WNOWAIT | (0 if block else os.WNOHANG)) is None:
                return None
            fork.kill()  # while its number is still taken
            _, status = os.waitpid(fork.pid, 0)
        del self._running[fork.pid]
        with contextlib.closing(fork):
            code = os.waitstatus_to_exitcode(status)
            fork.relay()
            answer = b"" if code else _contents(fork.answer)
            return ForkEnded(fork.pid, code, answer, StackDump() if answer else fork.dump())

    def stack_dump(self, pid: int) -> StackDump:
        fork = self._running[pid]
        worker.refresh_stack(pid, fork.stack)
        fork.relay()
        return fork.dump()

    def close(self) -> None:
        for fork in self._running.values():
            fork.kill()
        for fork in list(self._running.values()):
            self._reap(fork, block=True)
        linux.set_affinity(0, self._own_cores)
