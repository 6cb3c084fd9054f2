"""The two places where rollouts run: in the workers, or in the caller."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from envherd._collector import worker as remote
from envherd._collector.batch import Batch, Part, assemble
from envherd._collector.infos import InfoJoiner
from envherd._collector.plan import Group, Plan
from envherd._collector.policy import Policy
from envherd._collector.rollout import Rollout, play
from envherd._runtime.ipc.channel import Buffer
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.supervision.requests import Request
from envherd._runtime.system.interrupts import HeldInterrupts, uninterrupted
from envherd._runtime.worker.randomness.generators import GeneratorState, ProgramGenerators
from envherd._vector.buffers.infos import as_dicts
from envherd._vector.buffers.step_buffer import StepBuffer
from envherd._vector.engine.engine import Engine
from envherd._vector.service import Operation


@dataclasses.dataclass(eq=False)
class Pending:
    """A batch that has been started.

    Attributes:
        weights: what the driver's `store` returned for them.
        block, requests: in the workers, the block of its observations, and the request to each.
        rollouts, turns: in the caller, each group's rollout, and those that are unfinished.
    """

    version: int
    weights: Any
    parts: dict[int, Part] = dataclasses.field(default_factory=dict)
    batch: Batch | None = None
    block: int = 0
    requests: list[Request] = dataclasses.field(default_factory=list)
    rollouts: list[Rollout] = dataclasses.field(default_factory=list)
    turns: deque[Rollout] = dataclasses.field(default_factory=deque)


class Driver(Protocol):
    """Fills batches. `queue` is always the batches that have been started and not returned, oldest first."""

    def store(self, weights: Sequence[Buffer], queue: Sequence[Pending]) -> Any:
        """Keep one copy of some encoded weights. Of earlier ones, only those that the queue needs stay."""

    def read(self, weights: Any) -> Any:
        """The bytes for which `store` returned this."""

    def features(self, envs: range) -> list[Operation]:
        """What a new worker needs to go on with these envs."""

    def begin(self) -> None:
        """Make each group's policy anew, from the group's state."""

    def has_reset(self, weights: Any) -> bool:
        """Whether the policy has a `reset`."""

    def start(self, pending: Pending, queue: list[Pending]) -> None:
        """Start a batch, and add it to the queue. Ctrl-C leaves both done, or neither."""

    def finish(self, pending: Pending) -> Batch:
        """After Ctrl-C, call it again."""


def _take_parts(groups: list[Group], pending_parts: dict[int, Part], parts: list[Part]) -> None:
    for part in parts:
        groups[part.group].state = part.state
        pending_parts[part.group] = part


class WorkerDriver:
    """Sends each worker one request for each batch."""

    def __init__(
        self, engine: Engine, plan: Plan, groups: list[Group], joiner: InfoJoiner, code: PickledCode, lag: int
    ) -> None:
        self._engine = engine
        self._groups = groups
        self._joiner = joiner
        self._code = code
        shared = list(filter(None, (engine.share(plan.size) for _ in range(lag + 1) if plan.size)))
        self._plan = dataclasses.replace(plan, blocks=tuple(block for block, _ in shared))
        self._blocks = [plan.observations(memory) for _, memory in shared]
        self._started = 0

    def store(self, weights: Sequence[Buffer], queue: Sequence[Pending]) -> int:
        # A restarted worker needs the weights of every batch that is unfinished.
        return self._engine.publish(weights, [pending.weights for pending in queue if pending.batch is None])

    def read(self, weights: int) -> Any:
        return self._engine.read_published(weights)

    def _install(self, envs: range) -> Operation:
        groups = [group for group in self._groups if group.envs.start in envs]
        return remote.install, self._plan, groups, [self._code.for_worker() for _ in groups]

    def features(self, envs: range) -> list[Operation]:
        return [(remote.select_infos, self._plan.info_keys, False), self._install(envs)]

    def begin(self) -> None:
        self._engine.extend(self._install)

    def has_reset(self, weights: int) -> bool:
        return any(self._engine.extend(lambda envs: (remote.has_reset, weights)))

    def start(self, pending: Pending, queue: list[Pending]) -> None:
        if self._engine.options.max_worker_memory is not None:  # only an idle worker can be replaced
            for earlier in queue:
                self.finish(earlier)
        self._engine.prepare_task()
        with uninterrupted():
            pending.block = self._started % max(1, len(self._blocks))
            task = remote.run, pending.version, pending.weights, pending.block
            pending.requests = self._engine.submit_task(
                task, functools.partial(_take_parts, self._groups, pending.parts)
            )
            self._started += 1
            queue.append(pending)

    def finish(self, pending: Pending) -> Batch:
        if pending.batch is None:
            self._engine.await_task(pending.requests)
            parts = [pending.parts[group.index] for group in self._groups]
            block = self._blocks[pending.block] if self._blocks else None
            pending.batch = assemble(self._plan, parts, block, self._joiner, pending.version)
            pending.requests = []
        return pending.batch


class _EngineEnvs:
    """A rollout's `Envs` in the caller. The other groups use the process's generators between its turns."""

    rollout: Rollout

    def __init__(self, engine: Engine, envs: range, interrupts: HeldInterrupts) -> None:
        self._engine = engine
        self._envs = envs
        self.rows = slice(envs.start, envs.stop)
        self._interrupts = interrupts
        self._generators = GeneratorState()

    def send(self, actions: Any) -> None:
        self._generators.save()
        self._engine.submit(self._envs, actions, lambda each: each)

    def receive(self) -> StepBuffer:
        engine = self._engine
        # This is the one place in a rollout where Ctrl-C gets through, for here nothing is half done.
        self._interrupts.release()
        if engine.num_workers:  # otherwise the envs themselves step inside the wait
            engine.await_envs(self._envs)
        self._interrupts.hold()
        if not engine.num_workers:
            engine.await_envs(self._envs)
        report = engine.collect_envs(self._envs)
        last_infos = dict(as_dicts(report.final_infos))
        for env, holder in sorted(as_dicts(report.final_observations), key=lambda each: each[0]):
            self.rollout.note_end(env, holder["obs"], last_infos.get(env, {}))
        for env, info in as_dicts(report.infos):
            self.rollout.infos.note(env, info)
        self._generators.load()
        return engine.results

    def resume(self) -> None:
        self._generators.load()


class CallerDriver:
    """Runs the policy on one group while the others step."""

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        groups: list[Group],
        joiner: InfoJoiner,
        policy_fn: Callable[[], Any],
        threads: int | None,
    ) -> None:
        """`policy_fn` gives each group's. With `threads`, torch has as many as it would in a worker."""
        self._engine = engine
        self._plan = plan
        self._groups = groups
        self._joiner = joiner
        self._policy_fn = policy_fn
        self._threads = threads
        self._interrupts = HeldInterrupts()
        self._policies: list[Policy] = []

    def store(self, weights: Sequence[Buffer], queue: Sequence[Pending]) -> bytes:
        return b"".join(weights)

    def read(self, weights: bytes) -> Any:
        return bytearray(weights)

    def features(self, envs: range) -> list[Operation]:
        return [(remote.select_infos, self._plan.info_keys, True)]

    def begin(self) -> None:
        memories: dict[int, Any] = {}
        self._policies = [Policy(self._policy_fn(), group, self._plan, memories) for group in self._groups]

    def has_reset(self, weights: bytes) -> bool:
        return Policy(self._policy_fn(), self._groups[0], self._plan).has_reset(lambda: self.read(weights))

    def start(self, pending: Pending, queue: list[Pending]) -> None:
        queue.append(pending)

    @contextlib.contextmanager
    def _as_workers_would(self) -> Iterator[None]:
        torch = sys.modules.get("torch") if self._threads else None
        threads = torch and torch.get_num_threads()
        programs_generators = ProgramGenerators()
        try:
            if torch:
                torch.set_num_threads(self._threads)
            yield
        finally:
            programs_generators.load()
            if torch:
                torch.set_num_threads(threads)

    def _rollout(self, group: Group, pending: Pending) -> Rollout:
        envs = _EngineEnvs(self._engine, group.envs, self._interrupts)
        read_weights = functools.partial(self.read, pending.weights)
        rollout = Rollout(self._plan, group, self._policies[group.index], envs, pending.version, read_weights)
        envs.rollout = weakref.proxy(rollout)  # a cycle would keep the batch, and the engine, alive
        return rollout

    def finish(self, pending: Pending) -> Batch:
        if pending.batch is None:
            with self._interrupts.holding(), self._as_workers_would():
                if not pending.rollouts:
                    pending.rollouts = [self._rollout(group, pending) for group in self._groups]
                    pending.turns = deque(pending.rollouts)
                elif pending.turns:
                    pending.turns[0].envs.resume()
                play(pending.turns)
                parts = [rollout.part for rollout in pending.rollouts if rollout.part is not None]
                pending.batch = assemble(self._plan, parts, None, self._joiner, pending.version)
                pending.rollouts = []
        return pending.batch
