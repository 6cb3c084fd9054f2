"""What a `Collector` asks of its driver."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from envherd._collector.batch import Batch, BatchMemory, BatchPart
from envherd._collector.infos import InfoJoiner
from envherd._collector.plan import Group, Plan
from envherd._collector.policy.weights import Encoded
from envherd._collector.recording import Recording
from envherd._collector.timing import Clock
from envherd._vector.engine.engine import Engine


@dataclasses.dataclass(eq=False)
class Pending:
    """A batch that has been started.

    Attributes:
        weights: what the driver's `store` returned for them.
        rollouts: how many it is to have, from whichever envs; None for one of each env.
        parts: those that are finished, by their place in the batch.
        work: the driver's own record of how far it has come.
    """

    version: int
    weights: Any
    rollouts: int | None = None
    parts: dict[int, BatchPart] = dataclasses.field(default_factory=dict)
    batch: Batch | None = None
    work: Any = None


class Driver(abc.ABC):
    """Fills batches. `queue` is always the batches that have been started and not returned, oldest first."""

    def __init__(self, engine: Engine, plan: Plan, groups: list[Group], joiner: InfoJoiner, clock: Clock) -> None:
        self._engine = engine
        self._plan = plan
        self._groups = groups
        self._joiner = joiner
        self._clock = clock
        self._memory = BatchMemory(plan)

    @abc.abstractmethod
    def store(self, weights: Encoded, queue: Sequence[Pending]) -> Any:
        """Keep one copy of some weights. Of earlier ones, only those that the queue needs stay."""

    @abc.abstractmethod
    def read(self, weights: Any) -> Any:
        """The weights for which `store` returned this."""

    @abc.abstractmethod
    def begin(self, recordings: Sequence[Recording] = ()) -> None:
        """Make each group's policy anew, from the group's state. `recordings` are what an earlier `save` gave."""

    @abc.abstractmethod
    def has_reset(self, weights: Any) -> bool:
        """Whether the policy has a `reset`."""

    @abc.abstractmethod
    def start(self, pending: Pending, queue: list[Pending]) -> None:
        """Start a batch, and add it to the queue. Ctrl-C leaves both done, or neither."""

    @abc.abstractmethod
    def finish(self, pending: Pending) -> Batch:
        """After Ctrl-C, call it again."""

    def pause(self, queue: Sequence[Pending]) -> None:
        """Finish what has been started, so that the envs are idle and the groups' states are up to date."""
        for pending in queue:
            self.finish(pending)

    def save(self, queue: Sequence[Pending]) -> tuple[list[Batch], list[Recording]]:
        """After `pause`: the steps that have been taken, and not yet returned."""
        return [pending.batch for pending in queue if pending.batch is not None], []

    def is_at_work_on(self, pending: Pending) -> bool:
        """Whether a batch may be going on while the program does something else."""
        return False

    def stopper(self) -> Callable[[], None]:
        """What to call before the engine is closed. It must not keep the driver alive."""
        return lambda: None
