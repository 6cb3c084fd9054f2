"""Tells a worker's next process where the last one was, and adds what the engine knows to the report of a failure."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

from gymnasium.vector import AutoresetMode

from envherd._runtime.diagnostics import records
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.options import Options
from envherd._runtime.supervision.group import service_spec
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.worker.randomness.seeding import derive_env_seed
from envherd._vector.buffers.layout import InterruptedEpisode
from envherd._vector.buffers.step_buffer import Array
from envherd._vector.engine.history import History
from envherd._vector.engine.placement import Placement
from envherd._vector.engine.transports import Transport
from envherd._vector.replay import formats
from envherd._vector.replay.episodes import EnvState, Episode, Snapshot
from envherd._vector.service import EnvService, Operation, Takeover
from envherd._vector.worker.totals import read_totals

# Fewer than the failed starts after which the restart policy gives a worker up.
_MAX_FAILED_REPLAYS = 5


class Companion(Protocol):
    """A front end that runs code of its own in the workers, beside the envs."""

    def features(self, envs: range) -> list[Operation]:
        """What the new worker of these envs is to pass to its `extend`."""

    def obstacle(self, env: int) -> str | None:
        """Why an env's episode cannot go on in a new worker, even if the env would replay."""

    def record_of(self, env: int) -> tuple[str, dict[str, Any]] | None:
        """The kind and the body of the record of a failure; None for the engine's own."""


class Recovery:
    """One vector env's."""

    def __init__(
        self,
        options: Options,
        placement: Placement,
        transport: Transport,
        history: History,
        companion: Companion | None,
        flavour: str,
        program_settings: bytes | None,
    ) -> None:
        self._options = options
        self._placement = placement
        self._transport = transport
        self._history = history
        self._companion = companion
        self._flavour = flavour
        self._program_settings = program_settings
        self._failed_at: dict[int | None, object] = {}
        # A moment has its episode's id, which a later episode could get once that one is freed.
        self._failed_episodes: dict[int, object] = {}

    def awaiting_reset(self) -> Array:
        """For each env, whether its episode has ended and no new one has begun."""
        buffer = self._transport.current
        same_step = self._transport.layout.autoreset is AutoresetMode.SAME_STEP
        awaiting: Array = (buffer.terminations | buffer.truncations) & (not same_step)
        return awaiting

    # The service for a worker's next process

    def after_failure(self, worker: WorkerHandle) -> bytes:
        replaying = self._options.recover == "replay"
        if replaying and worker.last_failure is not None and not worker.last_failure.building:
            self._give_up_failing_replays(worker, worker.last_failure)
        return self._spec(worker, {env: self._state(env, replaying) for env in worker.envs}, {})

    def after_handover(self, worker: WorkerHandle, handovers: Mapping[int, Snapshot]) -> bytes:
        """The envs that have no snapshot are in mid-episode, and are replayed whatever `recover` says."""
        return self._spec(worker, {env: self._state(env, env not in handovers) for env in worker.envs}, handovers)

    def as_built(self, worker: WorkerHandle) -> bytes:
        """With envs as their factories make them."""
        return self._spec(worker, {env: EnvState() for env in worker.envs}, {})

    def _give_up_failing_replays(self, worker: WorkerHandle, failure: Failure) -> None:
        for env in worker.envs:
            episode = self._history.state(env, with_episode=True).episode
            if episode is None:
                continue
            if failure.starting and worker.start_failures >= _MAX_FAILED_REPLAYS:
                reason = f"its worker's replay has failed {worker.start_failures} times in a row"
                self._history.forget_episode(env, reason)
            elif failure.place.item == env:
                moment = self._moment(failure)
                if self.repeats(failure):
                    self._history.forget_episode(env, "it has failed twice at the same step")
                self._failed_at[env] = moment
                self._failed_episodes[env] = episode

    def _moment(self, failure: Failure) -> object:
        """Where in its env's episode a failure came; None if no episode is kept."""
        env = failure.place.item
        episode = None if env is None else self._history.state(env, with_episode=True).episode
        return None if episode is None else (id(episode), len(episode.actions), failure.starting, failure.place.part)

    def repeats(self, failure: Failure) -> bool:
        """Whether a replay has only led its env into the same failure again."""
        moment = self._moment(failure)
        return moment is not None and self._failed_at.get(failure.place.item) == moment

    def _state(self, env: int, replaying: bool) -> EnvState:
        if replaying and self._companion is not None and (obstacle := self._companion.obstacle(env)) is not None:
            self._history.forget_episode(env, obstacle)
        return self._history.state(env, with_episode=replaying)

    def _spec(self, worker: WorkerHandle, states: dict[int, EnvState], handovers: Mapping[int, Snapshot]) -> bytes:
        self._transport.signal = None
        self._history.forget_lost_calls(worker.envs)
        awaiting_reset = self.awaiting_reset()
        takeovers = {}
        for env, state in states.items():
            interrupted = InterruptedEpisode(
                seed=None if state.seed is None else derive_env_seed(state.seed, env, worker.restarts + 1),
                observation=self._transport.current.observation(env),
                running=bool(self._history.running[env]),
                done=bool(awaiting_reset[env]),
                totals=None if awaiting_reset[env] else read_totals(self._transport.current, env),
            )
            takeovers[env] = Takeover(state, interrupted, handovers.get(env))
        return service_spec(
            EnvService.successor,
            self._placement.factories(worker.envs),
            self._placement.adapt,
            self._placement.beside_policy,
            self._transport.layout,
            worker.processes,
            takeovers,
            [] if self._companion is None else self._companion.features(worker.envs),
        )

    # The report

    def annotate(self, failure: Failure) -> Failure:
        """Say which calls are undone, and how to see the failure again."""
        envs = next(worker.envs for worker in self._placement.workers if worker.index == failure.worker)
        names = self._history.lost_calls(envs)
        if names and self._options.max_restarts and failure.place.restart_helps:
            note = f"A new worker does not get your calls of {', '.join(names)}. Use configure() for those."
            failure = dataclasses.replace(failure, note=note)
        env = envs[0] if failure.place.item is None else failure.place.item
        return records.annotate(failure, self._options.record, self._program_settings, lambda: self._record_of(env))

    def _record_of(self, env: int) -> tuple[str, dict[str, Any]]:
        if self._companion is not None and (record := self._companion.record_of(env)) is not None:
            return record
        state = self._history.state(env, with_episode=True)
        pending = self._history.pending(env)
        if state.episode is not None:
            episode = state.episode.copy()
            if pending is not None and pending.resetting:
                episode.resets[len(episode.actions)] = pending.value
            if pending is not None:
                episode.actions.append(None if pending.resetting else pending.value)
        elif pending is not None and pending.resetting:
            episode = Episode(pending.value, Snapshot(kept=state.kept), state.settings)
        else:
            raise ValueError(state.obstacle)
        return self._flavour, {
            "env_fn": self._placement.factory(env),
            "env": env,
            "autoreset_mode": self._transport.layout.autoreset.value,
            "episode": formats.dump_episode(episode),
        }
