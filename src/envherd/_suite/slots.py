"""Keeps each slot at work on an episode, and decides what a failure costs.

    free --(another task)--> building --> resetting --> ready <--> stepping --(the episode ends)--> free
      `--------------------(the same task)----^

Each slot is one worker of the group, which does all starting, waiting and restarting. A process builds one task
only, because a factory may change anything in it.
"""

from __future__ import annotations

import dataclasses
import enum
import logging
from collections.abc import Mapping
from time import monotonic
from typing import Any

from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.serialization.probing import load_spaces
from envherd._runtime.supervision.group import WorkerGroup
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import Request
from envherd._suite.backlog import Backlog, Episode
from envherd._suite.results import Results
from envherd._suite.service import Spaces, Turn, step_request
from envherd._suite.video import FILMING

log = logging.getLogger("envherd")

# A factory that raises this often in a row, each time in a new process, is not tried again whatever `max_restarts` is.
_MAX_BUILD_ERRORS = 3


class State(enum.Enum):
    FREE = "has no episode"
    BUILDING = "builds the env for its episode"
    RESETTING = "resets the env"
    READY = "waits for the policy"
    STEPPING = "plays what the policy gave"


@dataclasses.dataclass(eq=False)
class Slot:
    """One worker, and the episode that it is at.

    Attributes:
        task: the task that it holds. It keeps that through a restart, although the env is then gone.
        used: the last of its processes in which a task was built.
        spaces: those of its env; None while it has none.
        resets: how many its env has had.
        episode: None while it is free, or if another slot has taken the episode over during its build.
        turn: the last thing that its env gave.
        since: when it entered its state, by `monotonic`.
        seconds: for resetting and stepping, how long its env last took.
        build_failures: how many builds of its task have failed in a row.
    """

    worker: WorkerHandle
    state: State = State.FREE
    task: str | None = None
    used: object = None
    spaces: Spaces | None = None
    resets: int = 0
    episode: Episode | None = None
    turn: Turn | None = None
    request: Request | None = None
    since: float = 0.0
    seconds: dict[State, float] = dataclasses.field(default_factory=dict)
    build_failures: int = 0

    def enter(self, state: State, request: Request | None = None) -> None:
        self.state = state
        self.request = request
        self.since = monotonic()


class Slots:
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
        self._group = group
        self._factories = factories
        self._filmed = filmed
        self._backlog = backlog
        self._results = results
        self._unbuildable: dict[str, str] = {}
        self.all = [Slot(worker) for worker in group.workers]
        self.build_error: BaseException | None = None

    def awaited(self) -> list[WorkerHandle] | None:
        """For `wait_until`: the workers that owe an answer, or None if there is something for `advance` to do."""
        for slot in self.all:
            if slot.request is not None and slot.request.id in slot.worker.inbox:
                return None
            if slot.worker.failure is not None and slot.state is not State.FREE:
                return None
        return [slot.worker for slot in self.all if slot.request is not None]

    def advance(self) -> None:
        """Act on every answer and failure that has come, and give each free slot an episode. Never blocks."""
        for slot in self.all:
            request = slot.request
            if request is not None and self._group.requests.take_answer(request):
                self._answered(slot, request.answer or b"")
            elif slot.state is not State.FREE:
                failure = slot.worker.failure if request is None else request.failure
                if failure is not None:
                    self._lost(slot, failure)
        building = [slot for slot in self.all if slot.state is State.BUILDING]
        for slot in self.all:
            if slot.state is State.FREE:
                self._assign(slot, building)
        self._fail_unbuildable()

    def step(self, batch: list[Slot], rows: list[list[Any]], sound: bool) -> None:
        """Have each slot play its row of actions."""
        # All are pickled first: a worker that is woken takes this core, and leaves its caches cold.
        requests = [
            Request(slot.worker, self._group.requests.new_id(), step_request(row, sound))
            for slot, row in zip(batch, rows, strict=True)
        ]
        for slot, request in zip(batch, requests, strict=True):
            slot.enter(State.STEPPING, self._group.requests.submit(request))

    def _next_episode(self, slot: Slot, building: list[Slot]) -> Episode | None:
        """Before a slot gives up its env, it takes over the episodes that wait for a build, which may yet fail."""
        if slot.spaces is not None and not self._backlog.has(slot.task):
            for other in building:
                if other.task == slot.task and (episode := other.episode) is not None:
                    other.episode = None
                    return episode
        return self._backlog.take(slot.task)

    def _is_too_large(self, slot: Slot) -> bool:
        """A new env plays an episode whatever its size, or it could be replaced for ever."""
        limit = self._group.memory_limit
        return limit is not None and slot.spaces is not None and slot.resets > 0 and limit.is_passed(slot.worker)

    def _assign(self, slot: Slot, building: list[Slot]) -> None:
        slot.episode = self._next_episode(slot, building)
        if slot.episode is None:
            return
        worker = slot.worker
        if worker.failure is not None:  # while it had no episode
            self._restart(slot, worker.failure)
        elif self._is_too_large(slot):
            self._group.replace_large(worker)
            slot.spaces = None
        if slot.task != slot.episode.task:
            slot.task = slot.episode.task
            slot.spaces = None
            slot.seconds.clear()
            slot.build_failures = 0
            worker.label = f"task {slot.task!r}"
            self._group.describe(worker)
        if slot.spaces is None:
            if slot.used is worker.process:
                self._group.renew(worker)
            slot.used = worker.process
            request = self._call(slot, "build", slot.task, self._factories[slot.episode.task].for_worker())
            worker.start_request = request.id  # so that start_timeout applies
            slot.enter(State.BUILDING, request)
        else:
            self._begin(slot)

    def _call(self, slot: Slot, method: str, *arguments: object) -> Request:
        return self._group.submit_calls([slot.worker], method, [arguments])[0]

    def _begin(self, slot: Slot) -> None:
        assert slot.episode is not None
        seed = slot.episode.seed
        filmed = seed in self._filmed and not slot.episode.film_failed
        slot.enter(State.RESETTING, self._call(slot, "begin", seed, filmed))

    def _built(self, slot: Slot, answer: Payload) -> None:
        assert slot.task is not None
        make_env: Any = self._factories[slot.task].loaded
        slot.spaces = load_spaces(answer, make_env)
        slot.resets = 0
        slot.build_failures = 0
        if slot.episode is None:
            slot.enter(State.FREE)
        else:
            self._begin(slot)

    def _answered(self, slot: Slot, answer: Payload) -> None:
        if slot.state is State.BUILDING:
            self._built(slot, answer)
            return
        assert slot.episode is not None
        slot.turn = turn = Turn.load(answer)
        slot.seconds[slot.state] = turn.seconds
        if slot.state is State.RESETTING:
            self._results.begin(slot.episode, slot.resets, turn.observation)
            slot.resets += 1
        if turn.ending is None:
            slot.enter(State.READY)
        else:
            self._results.finish(slot.episode, turn.steps, turn.info, turn.ending)
            slot.enter(State.FREE)

    # Failures

    def _lost(self, slot: Slot, failure: Failure) -> None:
        """The slot's episode cannot go on: it is played again from its start, or given up."""
        assert slot.task is not None
        if not failure.place.restart_helps:
            raise messages.as_error(failure)
        if slot.request is not None:
            self._group.requests.cancel([slot.request])
        if not slot.worker.ready:  # the worker itself did not start, for which no task is to blame
            self._restart(slot, failure)
            self._put_back(slot)
        elif slot.state is State.BUILDING:
            self._put_back(slot)
            self._build_failed(slot, slot.task, failure)
        elif failure.place.stage.startswith(FILMING):
            self._film_failed(slot, failure)
        else:
            assert slot.episode is not None
            self._restart(slot, failure)
            self._episode_failed(slot.episode, failure)
        slot.enter(State.FREE)

    def _film_failed(self, slot: Slot, failure: Failure) -> None:
        """The renderer crashed or hung. The episode is played again without it, whatever `max_restarts` is."""
        assert slot.episode is not None
        self._results.lose_film(slot.episode, messages.describe(failure))
        slot.episode.film_failed = True
        self._put_back(slot)
        self._group.renew(slot.worker)
        slot.spaces = None

    def _put_back(self, slot: Slot) -> None:
        if slot.episode is not None:
            self._backlog.put_back(slot.episode)

    def _restart(self, slot: Slot, failure: Failure) -> None:
        # `max_restarts` counts for each episode here. Were it for each worker, one bad task would end all others.
        refusal = self._group.restart(slot.worker, failure, counted=False)
        if refusal is not None:
            raise messages.as_error(failure, remark=refusal or self._advice())
        slot.spaces = None

    def _advice(self) -> str:
        if self._group.options.max_restarts:
            return ""
        return "With max_restarts=, such an episode is played again, or reported as failed while the others go on."

    def _episode_failed(self, episode: Episode, failure: Failure) -> None:
        episode.failures += 1
        if episode.failures <= self._group.options.max_restarts:
            self._backlog.put_back(episode)
            return
        text = "envherd: seed %d of task %r has failed %d times, and is reported as failed."
        log.warning(text, episode.seed, episode.task, episode.failures)
        self._results.fail(episode, messages.describe(failure))

    def _build_failed(self, slot: Slot, task: str, failure: Failure) -> None:
        allowed = self._group.options.max_restarts
        if allowed:
            self._restart(slot, failure)
        else:
            self._group.renew(slot.worker)  # half of this task may hold what another slot needs, such as a licence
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
        for task in [task for task in self._unbuildable if all(slot.task != task for slot in self.all)]:
            error = self._unbuildable.pop(task)
            for episode in self._backlog.remove(task):
                self._results.fail(episode, error)
