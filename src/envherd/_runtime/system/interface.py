"""What every platform provides, and the plain data that crosses that line."""

from __future__ import annotations

import dataclasses
import mmap
import os
import socket
from collections.abc import Callable
from typing import Protocol

STDOUT, STDERR, LOG, STACK = range(4)

# Its `main` takes the ticket that `attach` reads.
WORKER_MODULE = "envherd._runtime.worker.serving"
# Holds the caller's pid, and the numbers of the signals that it handled when it started the group.
CALLER_VARIABLE = "ENVHERD_CALLER"
# Holds a JSON list: the caller's `sys.path`, its stray packages, and where in that path to insert which entries.
IMPORTS_VARIABLE = "ENVHERD_IMPORT_PATH"
# For `send`: a program may have set SIGPIPE back to its default, which would end it when a worker dies.
NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)
# The most seconds to wait for workers to write their stacks.
STACK_WAIT = 0.5

# Takes a process's id, one of STDOUT, STDERR and LOG, and bytes. Empty bytes end a stream.
OutputSink = Callable[[int, int, bytes], None]


@dataclasses.dataclass(frozen=True)
class Started:
    """A worker's process exists."""

    process_id: int
    pid: int


@dataclasses.dataclass(frozen=True)
class Ended:
    """A worker's process is gone, or could not be made.

    Attributes:
        code: its exit code, or minus the signal; None if there is none, and `problem` says why.
        stack: what `faulthandler` wrote as it died.
        output: the end of its stderr.
        final: no other worker of its group can be started either.
    """

    process_id: int
    code: int | None
    stack: str = ""
    output: str = ""
    problem: str = ""
    final: bool = False


@dataclasses.dataclass(frozen=True)
class StackDump:
    """A worker's stack in `faulthandler`'s format, the end of its stderr, and whether it is suspended."""

    stack: str = ""
    output: str = ""
    stopped: bool = False


@dataclasses.dataclass(frozen=True)
class OpenFile:
    """A descriptor, with what it led to when it was seen."""

    number: int
    device: int
    inode: int

    @classmethod
    def at(cls, number: int) -> OpenFile:
        facts = os.fstat(number)
        return cls(number, facts.st_dev, facts.st_ino)


@dataclasses.dataclass(eq=False)
class ProgramSnapshot:
    """A copy of the caller that serves as a group's fork server. It is taken once, by the group's first launcher.

    Attributes:
        prepare: what the copy calls before it forks any worker.
        unused: the program's descriptors that it lets go of.
        check_sent: takes a value for running workers, and what to call it. Raises if it cannot work in a fork.
        lifeline: once it is taken, a socket to it, over which a later launcher finds it.
    """

    prepare: Callable[[], None]
    unused: list[OpenFile]
    check_sent: Callable[[object, str], None]
    lifeline: socket.socket | None = None

    def close(self) -> None:
        """Let it end, if it has outlived its launcher."""
        if self.lifeline is not None:
            self.lifeline.close()


@dataclasses.dataclass(frozen=True)
class Startup:
    """How a group's workers come to be.

    Attributes:
        preload: the modules that a fork server imports; None for a new interpreter each. "module:argument" also
            calls that module's `prepare(argument)`.
        snapshot: if it is given, the fork server is a copy of the caller.
    """

    preload: list[str] | None
    ring_size: int
    snapshot: ProgramSnapshot | None = None
    folder: str = dataclasses.field(default_factory=os.getcwd)


@dataclasses.dataclass(frozen=True)
class Outside:
    """Something that a worker has, and of which a fork can have no copy.

    Attributes:
        kind: "child process", "native thread", "connection", "GPU" or "device".
        number: its pid, its thread's id or its descriptor.
        is_inherited: the worker had this descriptor from the start, so it may be only the program's.
    """

    kind: str
    name: str
    number: int
    is_inherited: bool = False


@dataclasses.dataclass(frozen=True)
class ForkEnded:
    """`answer` is what its work returned. If that is empty, `code` and `dump` say what became of it."""

    pid: int
    code: int
    answer: bytes
    dump: StackDump


class Forks(Protocol):
    """Short-lived forks of this worker. Each has its open files and its shared memory to itself."""

    outside: list[Outside]

    def cores(self) -> int:
        """How many they may use."""

    def start(self, work: Callable[[], bytes]) -> int:
        """Call `work` in a new fork. Returns its pid."""

    def guard(self, applies: Callable[[], bool], refuse: Callable[[str], None]) -> None:
        """In a fork: while `applies()`, code changes no file and reaches no process. `refuse` is told what it tried."""

    def wait(self, seconds: float) -> list[ForkEnded]:
        """Those that have ended. It may return early, with none."""

    def stack_dump(self, pid: int) -> StackDump:
        """Where a running fork is."""

    def close(self) -> None:
        """Kill those that still run, and wait until they are gone."""


class Mappable(Protocol):
    """A group's shared memory, as a worker has it."""

    def map(self, offset: int, size: int) -> mmap.mmap: ...


@dataclasses.dataclass(frozen=True)
class WorkerEnds:
    """What a new worker finds waiting for it."""

    memory: Mappable
    offset: int
    size: int
    ring_size: int
    wakeup: socket.socket
    log_descriptor: int


@dataclasses.dataclass(frozen=True)
class Limit:
    """A ceiling on "processes" (threads count), "descriptors", "memory", "address space" or "file size"."""

    resource: str
    name: str
    value: int
    used: int
    remedy: str

    @property
    def room(self) -> int:
        return self.value - self.used


def closing_times(grace: float) -> tuple[list[float], float]:
    """The seconds after which closing workers are interrupted, and after which they are terminated.

    Each interrupt moves a worker on from a stuck step or `close` to its next env's `close`.
    """
    return [grace * (1 + turn / 10) for turn in range(5) if grace], grace * 1.5


class Launcher(Protocol):
    """Makes and ends the worker processes of one group, and all their descendants."""

    signal: socket.socket
    """Readable when `events` has something."""

    @property
    def alive(self) -> bool:
        """False once it has been lost, and its workers with it."""

    def start(
        self,
        process_id: int,
        channel: tuple[int, int, int],
        variables: dict[str, str] | None,
        after: int | None,
        pause: float,
    ) -> socket.socket:
        """Begin to start a worker, and return the caller's end of its wakeup socket.

        `channel` is the offset, size and ring size of its channel. `variables` replace the group's.
        With `after`, the start waits until that process and its descendants are gone. It waits `pause` seconds too.
        """

    def events(self) -> list[Started | Ended]:
        """What has happened since the last call. Never blocks."""

    def stop(self, process_id: int, grace: float) -> None:
        """Kill a worker unless it ends within `grace` seconds. Never blocks."""

    def interrupt(self, process_id: int) -> None:
        """Unstick a worker whose channel is closed, unless it is in native code."""

    def stack_dumps(self, process_ids: list[int]) -> list[StackDump]:
        """Ask workers where they are, even if they hold the GIL. Takes under a second."""

    def flush_output(self) -> None:
        """Wait briefly until what workers have written so far has gone to the sink."""

    def close(self, grace: float) -> None:
        """Give workers `grace` seconds, then interrupt, terminate and kill. Returns when nothing is left."""

    def disown(self) -> None:
        """In a forked child of the caller: let go, and end nothing."""
