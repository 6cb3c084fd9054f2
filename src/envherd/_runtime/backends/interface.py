"""The line between supervision, which is the same everywhere, and the place where workers run."""

# ruff: noqa: B027 - the empty methods of `Backend` are its defaults

from __future__ import annotations

import abc
import mmap
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from envherd._runtime.diagnostics.failure import Death
from envherd._runtime.ipc.broadcast import Contents
from envherd._runtime.ipc.channel import Buffer, Payload
from envherd._runtime.ipc.lockstep import LockstepSignal
from envherd._runtime.ipc.memory import Block
from envherd._runtime.ipc.status import Status
from envherd._runtime.system.interface import StackDump
from envherd.errors import ResourceLimitError

# The seconds that workers have to close by themselves.
CLOSE_GRACE = 60.0
# After so many seconds, a worker that has not begun to close is interrupted, and one that has is named on stderr.
CLOSE_PATIENCE = 5.0


class Process(Protocol):
    """One process of one worker."""

    pid: int | None
    status: Status
    inbox: dict[int, tuple[int, Payload]]
    fed: int
    """Grows while a long message to the worker is still on its way, which is no stall of the worker."""
    last_sent: int
    """The id of the newest request that it was sent."""
    disconnected: bool
    """It was lost with its machine, so the last things that it sent may never have arrived."""

    def send(self, kind: int, request_id: int, payload: Payload) -> None:
        """Queue a message. Never blocks. It leaves at the next wait at the latest, and soon without one."""

    def send_credit(self, number: int) -> None:
        """Set the number that the worker reads as `Session.credit`. It is 0 in a new process."""

    def drain(self) -> bool:
        """Move what has arrived into `inbox`. Never blocks."""


class Backend(abc.ABC):
    """Runs the processes of one group."""

    events: deque[tuple[Process, int, Payload | Death]]
    """Workers' notices, by their channel kind, and deaths. A death comes after all that the worker sent."""

    shares_memory: bool
    """Whether `share` and `lockstep` work."""

    while_asleep: AbstractContextManager[object] = nullcontext()
    """Where memory is shared, `block` enters this for as long as it sleeps and touches no process."""

    @abc.abstractmethod
    def cores(self) -> int:
        """How many workers can compute at once."""

    @abc.abstractmethod
    def spawn(self, index: int, after: Process | None, pause: float) -> Process:
        """Begin to start worker `index`, once `after` is gone and `pause` seconds have passed."""

    @abc.abstractmethod
    def block(self, processes: Sequence[Process], timeout: float, polled: bool) -> None:
        """Wait until one of `processes` moves, there are events, or `wake` is called. May return early."""

    @abc.abstractmethod
    def refresh(self) -> None:
        """Bring every inbox and `events` up to date. Never blocks."""

    @abc.abstractmethod
    def lockstep(self, processes: Sequence[Process], /) -> LockstepSignal:
        """The signal for these workers. Only where memory is shared."""

    @abc.abstractmethod
    def share(self, size: int, /) -> tuple[Block, mmap.mmap]:
        """A zeroed block of memory that every worker can open, and the caller's map of it."""

    @abc.abstractmethod
    def publish(self, parts: Sequence[Buffer], keep: Collection[int]) -> int:
        """Add a version to the broadcast, and drop the others that are not in `keep`. Never waits for a worker."""

    @abc.abstractmethod
    def read_published(self, version: int) -> Contents:
        """The bytes of a version that is still kept."""

    @abc.abstractmethod
    def stop(self, process: Process, grace: float) -> None:
        """Tell a worker to close, and kill it after `grace` seconds. Never blocks."""

    @abc.abstractmethod
    def close(self, grace: float) -> None:
        """End every worker. Returns when nothing is left. May be called twice."""

    # These have nothing to do where workers have no processes of their own.

    def admit(self, count: int, like: Process | None) -> None:
        """Raise ResourceLimitError unless `count` more workers fit, each as large as `like`."""

    def diagnose(self, words: str, out_of_memory: bool, count: int) -> ResourceLimitError | None:
        """The limit behind a failed start, if there is one."""
        return None

    def wake(self) -> None:
        """From any thread: end the present or next `block`."""

    def stack_dumps(self, processes: Sequence[Process]) -> list[StackDump]:
        """Where live workers are."""
        return [StackDump() for _ in processes]

    def memory(self, process: Process, descendants: bool = False) -> int | None:
        """A worker's resident bytes, with or without those of what it has started."""
        return None

    def describe(self, process: Process, facts: dict[str, object]) -> None:
        """Let `envherd top` show these facts of a worker."""

    def flush_output(self) -> None:
        """Let what workers have printed and logged so far reach the caller."""

    # These are only for processes on the caller's own cores. Ray reserves a number of CPUs and not which ones, so
    # other jobs may be on any of them, and its steps are too slow for the caller's idle threads to matter.

    def pin(self, process: Process, place: int, count: int) -> None:
        """Give worker `place` of `count` a core of its own, where that is wise."""

    def share_cores(self, wanted: bool = True) -> None:
        """Keep the caller's idle threads off the workers' cores, until these rest: see `openmp.is_held`."""

    def is_computing(self, process: Process) -> bool:
        """Whether a worker is known to want one of the caller's cores just now, as one does that is being made."""
        return False
