"""Rollouts in the caller, one group after another."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from envherd._collector.batch import Batch, assemble
from envherd._collector.drivers.interface import Driver, Pending
from envherd._collector.plan import Group
from envherd._collector.policy.acting import Policy
from envherd._collector.policy.weights import Encoded
from envherd._collector.recording import Recording
from envherd._collector.rollout import Rollout, play
from envherd._runtime.system.interrupts import HeldInterrupts
from envherd._runtime.worker.randomness.generators import GeneratorState, ProgramGenerators
from envherd._vector.buffers.infos import StepInfos, as_dicts
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine.engine import Engine


def note_report(report: StepInfos, recording_of: Callable[[int], Recording]) -> None:
    """Pass on the infos and the episodes' ends of some envs' steps."""
    last_infos = dict(as_dicts(report.final_infos))
    for env, holder in as_dicts(report.final_observations):
        recording_of(env).note_end(env, holder["obs"], last_infos.get(env, {}))
    for env, info in as_dicts(report.infos):
        recording_of(env).infos.note(env, info)


class _EngineEnvs:
    """A rollout's `Envs` in the caller. The other groups use the process's generators between its turns."""

    def __init__(self, engine: Engine, envs: range, interrupts: HeldInterrupts) -> None:
        self._engine = engine
        self._envs = envs
        self._rows = slice(envs.start, envs.stop)
        self._interrupts = interrupts
        self._generators = GeneratorState()

    def send(self, actions: Any) -> None:
        self._generators.save()
        self._engine.submit(self._envs, actions, lambda each: each)

    def receive(self, recording: Recording) -> Array | None:
        engine = self._engine
        # This is the one place in a rollout where Ctrl-C gets through, for here nothing is half done.
        self._interrupts.release()
        if engine.num_workers:  # otherwise the envs themselves step inside the wait
            engine.await_envs(self._envs)
        self._interrupts.hold()
        if not engine.num_workers:
            engine.await_envs(self._envs)
        note_report(engine.collect_envs(self._envs), lambda env: recording)
        self._generators.load()
        return recording.take(engine.results, self._rows)

    def resume(self) -> None:
        """After Ctrl-C, give the process the generators that it had at the last `send`."""
        self._generators.load()


class CallerDriver(Driver):
    """Runs the policy on one group while the others step.

    A batch's `work` is its observations, each group's rollout, and the queue of those that are unfinished.
    """

    def __init__(self, *given: Any, policy_fn: Callable[[], Any], threads: int | None = None) -> None:
        """`policy_fn` gives each group's. With `threads`, torch has as many as it would in a worker."""
        super().__init__(*given)
        self._policy_fn = policy_fn
        self._threads = threads
        self._interrupts = HeldInterrupts()
        self._policies: list[Policy] = []

    def store(self, weights: Encoded, queue: Sequence[Pending]) -> Encoded:
        return weights.copy()

    def read(self, weights: Encoded) -> Any:
        return weights.decode(shared=len(self._groups) > 1)

    def begin(self, recordings: Sequence[Recording] = ()) -> None:
        memories: dict[int, Any] = {}
        self._policies = [Policy(self._policy_fn(), group, self._plan, memories) for group in self._groups]

    def has_reset(self, weights: Encoded) -> bool:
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

    def _rollout(self, group: Group, pending: Pending, into: Sequence[Any]) -> Rollout:
        envs = _EngineEnvs(self._engine, group.envs, self._interrupts)
        read_weights = functools.partial(self.read, pending.weights)
        return Rollout(self._plan, group, self._policies[group.index], envs, pending.version, read_weights, into)

    def finish(self, pending: Pending) -> Batch:
        if pending.batch is None:
            with self._interrupts.holding(), self._as_workers_would(), self._clock.collecting(self._policies):
                if pending.work is None:
                    block = self._memory.empty(self._plan.num_envs)
                    rollouts = [self._rollout(group, pending, block) for group in self._groups]
                    pending.work = block, rollouts, deque(rollouts)
                elif turns := pending.work[2]:
                    turns[0].envs.resume()
                block, rollouts, turns = pending.work
                play(turns)
                pending.batch = assemble(self._plan, [rollout.part for rollout in rollouts], block, self._joiner)
                pending.work = None
        return pending.batch
