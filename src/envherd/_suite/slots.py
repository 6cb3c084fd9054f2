"""Keeps each slot at work on an episode, and decides what a failure costs.

    free --(another task)--> building --> resetting --> ready <--> stepping --(the episode ends)--> free
      `--------------------(the same task)----^

The scheduler's jobs are episodes here. A process builds one task only, because a factory may change anything in it.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from time import monotonic
from typing import Any

from envherd._jobs.scheduler import Scheduler, Slot
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.serialization.probing import load_spaces
from envherd._runtime.supervision.group import WorkerGroup, log
from envherd._runtime.supervision.requests import Request
from envherd._suite.backlog import Backlog, PlannedEpisode
from envherd._suite.results import Results
from envherd._suite.service import Spaces, Turn, step_request
from envherd._suite.video import FILMING

# A factory that raises this often in a row, each time in a new process, is not tried again whatever `max_restarts` is.
_MAX_BUILD_ERRORS = 3


class State(enum.Enum):
    FREE = "has begun no episode"
    BUILDING = "builds the env for its episode"
    RESETTING = "resets the env"
    READY = "waits for the policy"
    STEPPING = "plays what the policy gave"


@dataclasses.dataclass(eq=False)
class EpisodeSlot(Slot[PlannedEpisode]):
    """One worker. It has no episode while it is free, or if another slot has taken that over during its build.

    Attributes:
        task: the task that it holds. It keeps that through a restart, although the env is then gone.
        spaces: those of the last env that it built.
        resets: how many its env has had.
        turn: the last thing that its env gave.
        since: when it entered its state, by `monotonic`.
        seconds: for resetting and stepping, how long its env last took.
        build_failures: how many builds of its task have failed in a row.
    """

    state: State = State.FREE
    task: str | None = None
    spaces: Spaces | None = None
    resets: int = 0
    turn: Turn | None = None
    since: float = 0.0
    seconds: dict[State, float] = dataclasses.field(default_factory=dict)
    build_failures: int = 0

    def enter(self, state: State) -> None:
        self.state = state
        self.since = monotonic()


class EpisodeScheduler(Scheduler[PlannedEpisode, EpisodeSlot]):
    """All slots of one evaluation.

    Attributes:
        build_error: the error of the first task that could not be built.
    """

    def __init__(
        self,
        group: WorkerGroup,
        factories: Mapping[str, PickledCode],
        filmed: frozenset[int],
        backlog: Backlog,
        results: Results,
    ) -> None:
        super().__init__(group, map(EpisodeSlot, group.workers))
        self._factories = factories
        self._filmed = filmed
        self._backlog = backlog
        self._results = results
        self._unbuildable: dict[str, str] = {}
        self.build_error: BaseException | None = None

    def advance(self) -> bool:
        """Act on every answer and failure that has come, and give each free slot an episode. Never blocks.

        Returns whether anything is left to do.
        """
        for worker in self.awaited():
            worker.process.drain()  # answers that came while the policy ran
        self.collect()
        self.hand_out()
        self._fail_unbuildable()
        return any(slot.jobs or slot.state is not State.FREE for slot in self.slots) or bool(self._backlog)

    def step(self, batch: list[EpisodeSlot], rows: list[list[Any]], sound: bool) -> None:
        """Have each slot play its row of actions."""
        # All are pickled first: a worker that is woken takes this core, and leaves its caches cold.
        payloads = [step_request(row, sound) for row in rows]
        requests = self.group.requests
        for slot, payload in zip(batch, payloads, strict=True):
            requests.submit(Request(slot.worker, requests.new_id(), payload))
            slot.enter(State.STEPPING)

    # The scheduler

    def next_job(self, slot: EpisodeSlot) -> PlannedEpisode | None:
        """Before a slot gives up its env, it takes over the episodes that wait for a build, which may yet fail."""
        if slot.begun and not self._backlog.has(slot.task):
            for other in self.slots:
                if other.task == slot.task and other.jobs and (other.is_reserved or other.state is State.BUILDING):
                    return other.jobs.pop()
        return self._backlog.take(slot.task)

    def put_back(self, job: PlannedEpisode) -> None:
        self._backlog.put_back(job)

    def needs_fresh_process(self, slot: EpisodeSlot, job: PlannedEpisode) -> bool:
        return job.task != slot.task

    def give(self, slot: EpisodeSlot, job: PlannedEpisode, renew: bool) -> None:
        if slot.task != job.task:
            slot.task = job.task
            slot.seconds.clear()
            slot.build_failures = 0
            slot.worker.label = f"task {job.task!r}"
            self.group.describe(slot.worker)
        super().give(slot, job, renew)

    def begin(self, slot: EpisodeSlot, job: PlannedEpisode) -> None:
        if slot.begun > 1:
            self._reset(slot, job)
            return
        request = self._call(slot, "build", job.task, self._factories[job.task].for_worker())
        slot.worker.start_request = request.id  # so that start_timeout applies
        slot.enter(State.BUILDING)

    def _call(self, slot: EpisodeSlot, method: str, *arguments: object) -> Request:
        return self.group.submit_calls([slot.worker], method, [arguments])[0]

    def _reset(self, slot: EpisodeSlot, episode: PlannedEpisode) -> None:
        filmed = episode.seed in self._filmed and not episode.film_failed
        self._call(slot, "begin", episode.seed, filmed)
        slot.enter(State.RESETTING)

    def _built(self, slot: EpisodeSlot, answer: Payload) -> None:
        assert slot.task is not None
        make_env: Any = self._factories[slot.task].loaded
        slot.spaces = load_spaces(answer, make_env)
        slot.resets = 0
        slot.build_failures = 0
        if slot.jobs:
            self._reset(slot, slot.jobs[0])
        else:
            slot.enter(State.FREE)

    def answered(self, slot: EpisodeSlot, answer: Payload) -> None:
        if slot.state is State.BUILDING:
            self._built(slot, answer)
            return
        episode = slot.jobs[0]
        slot.turn = turn = Turn.load(answer)
        slot.seconds[slot.state] = turn.seconds
        if slot.state is State.RESETTING:
            self._results.begin(episode, slot.resets, turn.observation)
            slot.resets += 1
        if turn.ending is None:
            slot.enter(State.READY)
        else:
            self._results.finish(episode, turn.steps, turn.info, turn.ending)
            slot.enter(State.FREE)
            self.finish(slot)

    def lost(self, slot: EpisodeSlot, job: PlannedEpisode | None, failure: Failure) -> None:
        """The slot's episode cannot go on: it is played again from its start, or given up."""
        if slot.state is State.FREE:  # it was idle or starting, for which no task is to blame
            if self._backlog:  # or else it is not needed, and need not end the evaluation
                self._restart(slot, failure)
            return
        if not failure.place.restart_helps:
            raise messages.as_error(failure)
        if job is None or slot.state is State.BUILDING:
            self._build_failed(slot, job, failure)
        elif failure.place.stage.startswith(FILMING):
            self._film_failed(slot, job, failure)
        else:
            self._restart(slot, failure)
            self._episode_failed(job, failure)
        slot.enter(State.FREE)

    # Failures

    def _film_failed(self, slot: EpisodeSlot, episode: PlannedEpisode, failure: Failure) -> None:
        """The renderer crashed or hung. The episode is played again without it, whatever `max_restarts` is."""
        self._results.lose_film(episode, messages.describe(failure))
        episode.film_failed = True
        self.put_back(episode)
        self.group.renew(slot.worker)

    def _restart(self, slot: EpisodeSlot, failure: Failure) -> None:
        # `max_restarts` counts for each episode here. Were it for each worker, one bad task would end all others.
        refusal = self.group.restart(slot.worker, failure, counted=False)
        if refusal is not None:
            raise messages.as_error(failure, remark=refusal or self._advice())

    def _advice(self) -> str:
        if self.group.options.max_restarts:
            return ""
        return "With max_restarts=, such an episode is played again, or reported as failed while the others go on."

    def _episode_failed(self, episode: PlannedEpisode, failure: Failure) -> None:
        episode.failures += 1
        if episode.failures <= self.group.options.max_restarts:
            self.put_back(episode)
            return
        text = "envherd: seed %d of task %r has failed %d times, and is reported as failed."
        log.warning(text, episode.seed, episode.task, episode.failures)
        self._results.fail(episode, messages.describe(failure))

    def _build_failed(self, slot: EpisodeSlot, episode: PlannedEpisode | None, failure: Failure) -> None:
        task = slot.task
        assert task is not None
        if episode is not None:
            self.put_back(episode)
        allowed = self.group.options.max_restarts
        if allowed:
            self._restart(slot, failure)
        else:
            self.group.renew(slot.worker)  # a half-built env may hold what another slot needs, such as a licence
        if failure.raised is not None:
            allowed = min(allowed, _MAX_BUILD_ERRORS - 1)
        slot.build_failures += 1
        if slot.build_failures > allowed:
            slot.task = None
            self._backlog.bar(task)
            if task not in self._unbuildable:
                text = "envherd: task %r is not built again. What no other slot can play is reported as failed: %s"
                log.warning(text, task, messages.describe(failure))
            self._unbuildable[task] = messages.describe(failure)
            self.build_error = self.build_error or messages.as_error(failure)

    def _fail_unbuildable(self) -> None:
        """A task is given up only once no slot holds it: a simulator may have a licence for one env, but not two."""
        for task in [task for task in self._unbuildable if all(slot.task != task for slot in self.slots)]:
            error = self._unbuildable.pop(task)
            for episode in self._backlog.remove(task):
                self._results.fail(episode, error)
