"""The two ways to fill a batch: the workers run the policy, or the caller does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envherd._collector import worker as remote
from envherd._collector.batch import Batch, Part, assemble
from envherd._collector.policy import Policy
from envherd._collector.rollout import Rollout
from envherd._collector.worker import GroupStart, Plan
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import Request
from envherd._runtime.system.interrupts import uninterrupted
from envherd._runtime.worker.seeding import generator_states, set_generator_states
from envherd._vector.buffers.infos import as_dicts
from envherd._vector.buffers.leaves import nest
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine.engine import Engine
from envherd._vector.replay.episodes import check


@dataclasses.dataclass(eq=False)
class Pending:
    """A batch that has been started."""

    version: int
    weights: bytes
    block: int = 0
    requests: list[Request] = dataclasses.field(default_factory=list)
    parts: dict[int, Part] = dataclasses.field(default_factory=dict)
    rollouts: list[Rollout] = dataclasses.field(default_factory=list)
    batch: Batch | None = None


def _assemble(plan: Plan, pending: Pending, observations: list[Array] | None) -> Batch:
    parts = [pending.parts[group] for group in sorted(pending.parts)]
    if observations is None:
        observations = [
            np.concatenate(each, axis=1) for each in zip(*(part.observations for part in parts), strict=True)
        ]
    return assemble(parts, observations, plan.observed, plan.acted, pending.version)


class WorkerDriver:
    """Sends each worker one request for each batch. As answers come, it brings the engine's memory up to date."""

    def __init__(self, engine: Engine, plan: Plan, groups: list[GroupStart], code: PickledCode, lag: int) -> None:
        self._engine, self._groups, self._code, self._started = engine, groups, code, 0
        shared = [engine.group.share(plan.size) for _ in range(lag + 1) if engine.group.shares_memory]
        self._plan = dataclasses.replace(plan, blocks=tuple(block for block, _ in shared))
        self._blocks = [plan.observations(memory) for _, memory in shared]
        self._ended = np.zeros(plan.num_envs, bool)
        self._weak = weakref.proxy(self)
        engine.recovery.features = functools.partial(WorkerDriver._features, self._weak)

    def _groups_of(self, worker: WorkerHandle) -> list[GroupStart]:
        return [group for group in self._groups if group.envs.start in worker.envs]

    def _features(self, worker: WorkerHandle) -> list[Any]:
        starts = [dataclasses.replace(group, policy_fn=self._code.for_worker()) for group in self._groups_of(worker)]
        return [(remote.install, self._plan, starts)]

    def begin(self) -> None:
        """After the envs have been reset or restored."""
        workers = self._engine.workers
        self._engine.group.wait(
            self._engine.group.submit_calls(workers, "extend", [self._features(each)[0] for each in workers])
        )

    def start(self, pending: Pending, earlier: list[Pending]) -> None:
        engine, group = self._engine, self._engine.group
        if group.memory_limit is not None:
            for each in earlier:
                self.finish(each)
            engine.replace_large_workers(self._ended)
            self._ended[:] = False
        with uninterrupted():
            pending.block, self._started = self._started % max(1, len(self._blocks)), self._started + 1
            # A restarted worker needs the weights of every batch that is unfinished.
            published = group.publish([pickle.dumps({each.version: each.weights for each in (*earlier, pending)})])
            arguments = [(remote.run, pending.version, published, pending.block)] * len(engine.workers)
            pending.requests = group.submit_calls(engine.workers, "extend", arguments)
            for request in pending.requests:
                request.restart_on_error = True
                request.on_answer = functools.partial(WorkerDriver._take, self._weak, pending, request.worker)

    def _take(self, pending: Pending, worker: WorkerHandle, answer: Payload) -> None:
        buffer = self._engine.transport.current
        for group, part in zip(self._groups_of(worker), pickle.loads(answer), strict=True):
            rows = slice(group.envs.start, group.envs.stop)
            observations = part.observations or [each[:, rows] for each in self._blocks[pending.block]]
            group.state, group.observations = part.state, [each[-1].copy() for each in observations]
            for array, last in zip(buffer.observed, group.observations, strict=True):
                array[rows] = last
            self._ended[rows] |= (part.terminations | part.truncations).any(axis=0)
            pending.parts[group.index] = part
            self._log(part, observations)

    def _log(self, part: Part, observations: list[Array]) -> None:
        log = self._engine.recovery.log
        for row, env in enumerate(part.envs) if log is not None else ():
            first, start = part.starts.get(env, (0, None))
            steps = range(first, len(part.rewards))
            actions = [nest(self._plan.acted, (each[step, row].copy() for each in part.actions)) for step in steps]
            columns = (each[first:, row].tolist() for each in (part.rewards, part.terminations, part.truncations))
            seen = [check(each[step + 1, row : row + 1].data for each in observations) for step in steps]
            assert log is not None
            log.add(env, start, actions, list(map(list, zip(*columns, seen, strict=True))))

    def finish(self, pending: Pending) -> Batch:
        if pending.batch is None:
            self._engine.group.share_cores()
            self._engine.group.wait(pending.requests)
            copies = [each.copy() for each in self._blocks[pending.block]] if self._blocks else None
            pending.batch, pending.requests = _assemble(self._plan, pending, copies), []
        return pending.batch


class CallerDriver:
    """Runs the policy on one group while the others step. After Ctrl-C a batch goes on where it was."""

    def __init__(
        self, engine: Engine, plan: Plan, groups: list[GroupStart], policy_fn: Callable[[], Any], threads: int | None
    ) -> None:
        """`policy_fn` gives each group's. With `threads`, torch has as many as it would in a worker."""
        self._engine, self._plan, self._groups, self._threads = engine, plan, groups, threads
        self._policy_fn = policy_fn

    def begin(self) -> None:
        self._policies = [Policy(self._policy_fn(), each.index, each.envs, self._plan.acted) for each in self._groups]

    def start(self, pending: Pending, earlier: list[Pending]) -> None:
        pass

    @contextlib.contextmanager
    def _as_workers_would(self) -> Iterator[None]:
        torch, generators = sys.modules.get("torch") if self._threads else None, generator_states()
        threads = torch and torch.get_num_threads()
        try:
            if torch:
                torch.set_num_threads(self._threads)
            yield
        finally:
            set_generator_states(generators)
            if torch:
                torch.set_num_threads(threads)

    def finish(self, pending: Pending) -> Batch:
        plan = self._plan
        if pending.batch is None:
            both, pairs = (plan.observed, plan.acted), list(zip(self._groups, self._policies, strict=True))
            pending.rollouts = pending.rollouts or [
                Rollout(policy, group.envs, plan.steps, group.state, both, group.observations)
                for group, policy in pairs
            ]
            with self._as_workers_would():
                while len(pending.parts) < len(pairs):
                    for (group, policy), rollout in zip(pairs, pending.rollouts, strict=True):
                        if group.index not in pending.parts:
                            with policy.named():
                                self._advance(pending, group, policy, rollout)
            pending.batch, pending.rollouts = _assemble(plan, pending, None), []
        return pending.batch

    def _advance(self, pending: Pending, group: GroupStart, policy: Policy, rollout: Rollout) -> None:
        """Take a group's results, and send its next actions."""
        engine, rows, done = self._engine, slice(group.envs.start, group.envs.stop), None
        if group.envs.start in engine.out:
            engine.await_envs(group.envs)
            with uninterrupted():
                report = engine.collect_envs(group.envs)
                cut = {env for env, info in as_dicts(report.final_infos) if "worker_restarted" in info}
                for env, holder in sorted(as_dicts(report.final_observations), key=lambda each: each[0]):
                    rollout.note_end(env, holder["obs"], env in cut)
                done = rollout.take(engine.transport.current, rows)
        group.enter()
        policy.load(pending.version, lambda: bytearray(pending.weights))
        if done is not None:
            policy.reset(done)
        if rollout.step == self._plan.steps:
            with uninterrupted():
                part = pending.parts[group.index] = rollout.finish(generator_states())
                group.state, group.observations = part.state, [each[-1].copy() for each in part.observations]
            return
        actions = rollout.choose()
        group.state.generators = generator_states()
        engine.submit(group.envs, actions, lambda each: each)
