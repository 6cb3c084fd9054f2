"""Rollouts in the caller, with one policy for whichever envs are ready.

Each env fills a `Recording` of its own, and a full one joins a queue. A batch takes the first so many of that queue,
or the first of each env. All else stays for the next batch: the rest of the queue, the recordings that are not yet
full, and the steps that are under way. So each step is in exactly one recording, and each recording in one batch.

With a thread, that thread alone uses the engine and the recordings until `pause` has returned.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

import numpy as np

from envherd import _pacing
from envherd._collector.batch import Batch, Choice, assemble
from envherd._collector.drivers.caller import CallerDriver, note_report
from envherd._collector.drivers.interface import Pending
from envherd._collector.drivers.thread import CollectingThread, Job, Stopped
from envherd._collector.plan import GroupState, Plan
from envherd._collector.policy.acting import Policy
from envherd._collector.policy.weights import Encoded
from envherd._collector.policy.written_tensors import WrittenTensors
from envherd._collector.recording import Recording
from envherd._runtime.system.interrupts import HeldInterrupts, uninterrupted
from envherd._runtime.worker.randomness.generators import global_states, set_global_states
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine.engine import Engine

# The seconds after which a wait ends, so that the thread sees whether it is to stop.
_LONGEST_WAIT = 0.1


class _EnvRows:
    """The envs, as the `Rows` of the loop in `_pacing.py`.

    Attributes:
        open: by env, the recording that it is filling. An env gets one with its first action.
        full: the queue.
        positions: for each env, where its last full recording ended.
        wanted: how many recordings the batch in hand needs; None for one of each env.
        block: where the batch's observations are, if its recordings are to write straight into it.
    """

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        policy: Policy,
        state: GroupState,
        interrupts: HeldInterrupts,
        thread: CollectingThread | None,
    ) -> None:
        self._engine = engine
        self._plan = plan
        self._policy = policy
        self._interrupts = interrupts
        self._thread = thread
        self.open: dict[int, Recording] = {}
        self.full: list[Recording] = []
        self.positions = [state.of_row(env) for env in range(plan.num_envs)]
        self.wanted: int | None = None
        self.block: list[Array | None] | None = None
        self._full_counts: collections.Counter[int] = collections.Counter()
        # The envs that wait for an action, longest first.
        self._idle = dict.fromkeys(range(plan.num_envs))
        # For each of the others: when its step was sent, and its worker's busy seconds then.
        self._stepping: dict[int, tuple[float, float]] = {}
        self._step_seconds: dict[int, float] = {}

    # The queue

    def add(self, recording: Recording) -> None:
        env = recording.envs.start
        if recording.is_full:
            self.full.append(recording)
            self._full_counts[env] += 1
        else:
            self.open[env] = recording

    def put_back(self, recordings: list[Recording]) -> None:
        self.full[:0] = recordings
        self._full_counts.update(recording.envs.start for recording in recordings)

    def _has_enough(self) -> bool:
        return len(self._full_counts) == self._plan.num_envs if self.wanted is None else len(self.full) >= self.wanted

    def take(self) -> list[Recording]:
        """The columns of the batch in hand."""
        if self.wanted is None:
            firsts = {recording.envs.start: recording for recording in reversed(self.full)}
            taken = [firsts[env] for env in range(self._plan.num_envs)]
            self.full = [recording for recording in self.full if recording is not firsts[recording.envs.start]]
        else:
            taken = self.full[: self.wanted]
            del self.full[: self.wanted]
        self._full_counts = collections.Counter(recording.envs.start for recording in self.full)
        return taken

    # Steps

    def _receive(self) -> None:
        """Record the steps that have ended.

        Even a second Ctrl-C is held back, for it could lose an answer. With `num_workers=0` it is not, because the envs
        then step in here, and may hang.
        """
        engine = self._engine
        with uninterrupted() if engine.num_workers else contextlib.nullcontext():
            envs, report = engine.collect_first_ready(0, None)
            note_report(report, self.open.__getitem__)
            for env in envs:
                self._record(env)

    def _record(self, env: int) -> None:
        recording = self.open[env]
        recording.take(self._engine.results, slice(env, env + 1))
        self._step_seconds[env] = self._engine.busy_seconds(env) - self._stepping.pop(env)[1]
        self._idle[env] = None
        if recording.is_full:
            self.positions[env] = recording.part.state
            self.add(self.open.pop(env))

    def finish_steps(self) -> None:
        """Wait for the steps that are under way, and record them."""
        self._receive()
        while self._stepping:
            self.wait(None)
            self._receive()

    def look(self) -> Iterable[_pacing.Candidates[int]] | None:
        if self._thread is not None and self._thread.stopping:
            raise Stopped
        self._interrupts.release()  # a policy that is the limit leaves no wait in which Ctrl-C could get through
        self._interrupts.hold()
        self._receive()
        if self._has_enough():
            return None
        if self.wanted is None:  # the batch ends with its slowest env, so those that are behind go first
            ready = sorted((env for env in self._idle if env not in self._full_counts), key=self._steps_taken)
        else:
            ready = list(self._idle)
        # An env's own last step is no guide to its next, for it may have held a reset.
        seconds = [self._step_seconds[env] for env in (*ready, *self._stepping) if env in self._step_seconds]
        usual = statistics.median(seconds) if seconds else 0.0
        return [_pacing.Candidates(ready, [sent + usual for sent, _ in self._stepping.values()], seconds)]

    def _steps_taken(self, env: int) -> int:
        return self.open[env].step if env in self.open else 0

    def wait(self, deadline: float | None) -> None:
        latest = monotonic() + _LONGEST_WAIT
        self._interrupts.release()
        self._engine.await_first_ready(latest if deadline is None else min(deadline, latest))
        self._interrupts.hold()

    def act(self, rows: list[int]) -> Choice:
        rows.sort()
        for env in rows:
            if env not in self.open:
                self.open[env] = Recording(self._plan, range(env, env + 1), self.positions[env], self.block)
        return self._policy.choose([self.open[env] for env in rows])

    def send(self, rows: list[int], actions: Choice) -> None:
        engine = self._engine
        busy = [engine.busy_seconds(env) for env in rows]
        with uninterrupted():
            engine.submit(rows, self._policy.for_envs(actions), lambda each: each)
            now = monotonic()
            for place, env in enumerate(rows):
                self.open[env].note_choice(actions, slice(place, place + 1))
                self._stepping[env] = now, busy[place]
                del self._idle[env]


@dataclasses.dataclass
class _Work:
    """How far a batch has come.

    Attributes:
        job: with a thread, the one that gets its `recordings`.
        block: its observations, if they were written straight into one array for each leaf.
    """

    job: Job | None = None
    block: list[Array | None] | None = None
    recordings: list[Recording] = dataclasses.field(default_factory=list)


def _stop(thread: CollectingThread, engine: Engine) -> None:
    """Also closes the engine, for a collector that was dropped without `close`.

    An unfinished job and its batch refer to each other, and that cycle would keep the engine and its workers alive.
    """
    if thread.stop():
        engine.close()


class FirstReadyDriver(CallerDriver):
    """Calls one policy on whichever envs are ready, so all envs are one group. A batch's `work` is a `_Work`."""

    def __init__(self, *given: Any, policy_fn: Callable[[Any], Any], lag: int) -> None:
        # With no workers there is nothing to overlap, and the envs would take the learner's generators from it.
        self._thread = CollectingThread() if lag and given[0].num_workers else None
        self._written = WrittenTensors()
        watched = policy_fn if self._thread is None else self._written.watching(policy_fn)
        super().__init__(*given, policy_fn=lambda: watched)
        self._times = _pacing.PolicyTimes()

    def store(self, weights: Encoded, queue: Sequence[Pending]) -> Encoded:
        self._written.check(weights)
        return super().store(weights, queue)

    def begin(self, recordings: Sequence[Recording] = ()) -> None:
        super().begin()
        state = self._groups[0].state
        self._rows = _EnvRows(self._engine, self._plan, self._policies[0], state, self._interrupts, self._thread)
        for recording in recordings:
            self._rows.add(recording)

    def start(self, pending: Pending, queue: list[Pending]) -> None:
        pending.work = _Work()
        with uninterrupted():
            if self._thread is not None:
                pending.work.job = Job(functools.partial(self._fill, pending))
                self._thread.submit(pending.work.job)
            queue.append(pending)

    def _fill(self, pending: Pending) -> None:
        """Call the policy until the batch has its recordings. After Ctrl-C, call it again."""
        rows = self._rows
        work: _Work = pending.work
        group = self._groups[0]
        (policy,) = self._policies
        if pending.rollouts is None and not rows.open and not rows.full:
            work.block = self._memory.empty(self._plan.num_envs)
        rows.wanted = pending.rollouts
        rows.block = work.block
        try:
            with self._clock.collecting(self._policies), self._written.collecting():
                policy.load(pending.version, functools.partial(self.read, pending.weights))
                _pacing.serve(rows, self._times)
                group.state = dataclasses.replace(group.state, policy=policy.state())
        except Exception as error:
            policy.name_in(error)
            raise
        finally:
            rows.block = None
        with uninterrupted():
            work.recordings = rows.take()

    def _await(self, pending: Pending) -> None:
        if self._thread is not None:
            self._engine.check_owner()
            pending.work.job.wait()
        elif not pending.work.recordings:
            group = self._groups[0]
            with self._interrupts.holding(), self._as_workers_would():
                set_global_states(group.state.generators)
                try:
                    self._fill(pending)
                finally:
                    group.state = dataclasses.replace(group.state, generators=global_states())

    def finish(self, pending: Pending) -> Batch:
        if pending.batch is None:
            self._await(pending)
            parts = [recording.part for recording in pending.work.recordings]
            block = pending.work.block or self._memory.side_by_side([part.observations for part in parts], len(parts))
            pending.batch = assemble(self._plan, parts, block, self._joiner)
        return pending.batch

    def take_back(self, queue: list[Pending]) -> None:
        """Empty the queue, for batches of another shape. Its recordings are the first that those get."""
        for pending in queue:
            self._await(pending)
        with uninterrupted():
            self._rows.put_back([recording for pending in queue for recording in pending.work.recordings])
            queue.clear()

    def pause(self, queue: Sequence[Pending]) -> None:
        for pending in queue:
            self._await(pending)
        with self._interrupts.holding():
            self._rows.finish_steps()
        positions = self._rows.positions
        group = self._groups[0]
        # Until an env has given a reward, its return is one number.
        returns = np.array(np.broadcast_arrays(*(position.returns[0] for position in positions)))
        lengths = np.concatenate([position.lengths for position in positions])
        group.state = dataclasses.replace(group.state, returns=returns, lengths=lengths)

    def save(self, queue: Sequence[Pending]) -> tuple[list[Batch], list[Recording]]:
        taken = [recording for pending in queue for recording in pending.work.recordings]
        return [], [*taken, *self._rows.full, *(each for each in self._rows.open.values() if each.step)]

    def is_at_work_on(self, pending: Pending) -> bool:
        return self._thread is not None and not pending.work.job.ended.is_set()

    def stopper(self) -> Callable[[], None]:
        return super().stopper() if self._thread is None else functools.partial(_stop, self._thread, self._engine)
