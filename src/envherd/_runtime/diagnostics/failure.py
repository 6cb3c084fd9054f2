"""A failure as a value. Code decides from these fields; `messages` alone puts them into words."""

from __future__ import annotations

import dataclasses
import enum

from envherd._runtime.serialization.exceptions import Place, Raised
from envherd._runtime.system.interface import StackDump
from envherd.errors import WorkerCrashed


class WrongEnvError(TypeError):
    """A factory has returned what its front end cannot take. The text says what to do."""


class Kind(enum.Enum):
    RAISED = "raised"
    CRASHED = "crashed"
    TIMED_OUT = "hung"
    SLOW = "slow"  # no failure yet, but reported like one
    CLOSING = "closing"  # likewise


@dataclasses.dataclass(frozen=True)
class Death:
    """How a process ended.

    Attributes:
        code: its exit code, or minus the signal; None if it has none, and `problem` says why.
        cause: what the back end knows of the reason.
        node: the Ray node that it ran on, if that is another machine.
        final: no worker of its group can be started any more.
    """

    code: int | None = None
    problem: str = ""
    cause: str = ""
    dump: StackDump = dataclasses.field(default_factory=StackDump)
    out_of_memory: bool = False
    node: str = ""
    final: bool = False


@dataclasses.dataclass(frozen=True)
class Failure:
    """One thing that went wrong with one worker.

    Attributes:
        label: what the worker holds, which stands in where `place` has no item.
        starting: it happened before the worker was ready.
        raised: the exception, if it is one. The worker lives on, unless it was starting.
        limit, warn_after: the time limits that applied, if it was slow or timed out.
        note: what a front end adds to the report.
    """

    kind: Kind
    worker: int
    pid: int | None
    label: str
    place: Place
    starting: bool
    raised: Raised | None = None
    death: Death = dataclasses.field(default_factory=Death)
    limit: float | None = None
    warn_after: float | None = None
    note: str = ""

    @property
    def is_wrong_env(self) -> bool:
        return self.raised is not None and WrongEnvError.__qualname__ in self.raised.types

    @property
    def lost_a_process(self) -> bool:
        """Whether it raised because a process of its own has crashed, as an `ExternalEnv` does. Its env is lost too."""
        return self.raised is not None and WorkerCrashed.__qualname__ in self.raised.types

    @property
    def building(self) -> bool:
        """Whether it happened in the start proper, and not in a step that the new worker was replaying."""
        return self.starting and not self.place.part
