"""What a vector env remembers, so that a worker's next process can carry on where the last one was."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envherd._runtime.diagnostics import records
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.options import Options
from envherd._runtime.serialization import pickling
from envherd._runtime.supervision.group import service_spec
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.worker.seeding import derive_seed
from envherd._vector.buffers.layout import InterruptedEpisode
from envherd._vector.engine.placement import Placement
from envherd._vector.engine.transports import Transport
from envherd._vector.replay.episodes import START, Episode, Setting, unplayed
from envherd._vector.replay.log import EpisodeLog
from envherd._vector.service import EnvService, Operation

# Fewer than the failed starts after which the restart policy gives a worker up.
_MAX_FAILED_REPLAYS = 5


class _Packed:
    """A setting's value as it was when it was made. It pickles, and copies, as that value."""

    def __init__(self, packed: pickling.PickledCode) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._packed.for_worker(),)


class Recovery:
    """One vector env's memory.

    Attributes:
        log: each env's episode, if an option needs it.
        seeds, running: each env's last seed, and whether it has been reset.
        totals: each env's return and length so far, if a cut episode's are to be reported.
        handed_over: while a worker is replaced in good order, its envs' generators.
        features: gives what to pass to a successor's `extend`.
        describe_failure: gives the kind and the body of a failure's record.
    """

    def __init__(
        self, options: Options, placement: Placement, transport: Transport, flavour: str, settings: bytes | None
    ) -> None:
        self._options, self._placement, self._transport = options, placement, transport
        self._flavour, self._program_settings = flavour, settings
        count = transport.layout.num_envs
        self.seeds: list[int | None] = [None] * count
        self.running = np.zeros(count, bool)
        self._settings: list[list[Setting]] = [[] for _ in range(count)]
        self._called: list[dict[str, None]] = [{} for _ in range(count)]
        self.log = EpisodeLog(transport.current, self._settings.__getitem__) if transport.layout.logged else None
        if self.log is not None:
            transport.listeners[START] = self.log.note_starts
        reported = options.max_restarts and any(each.statistics_key for each in placement.descriptions)
        self.totals = np.zeros((2, count)) if reported else None
        self._ended = np.zeros(count, bool)
        self._failed_at: dict[int, object] = {}
        self.handed_over: dict[int, dict[str, Any]] | None = None
        self.features: Callable[[WorkerHandle], list[Operation]] = lambda _: []
        self.describe_failure: Callable[[Failure, int], tuple[str, dict[str, Any]]] | None = None

    @property
    def follows_steps(self) -> bool:
        return self.log is not None or self.totals is not None

    def committed(self, envs: Sequence[int] | None, resetting: bool) -> None:
        """After new results have become the current ones."""
        buffer, rows = self._transport.current, slice(None) if envs is None else envs
        if self.log is not None:
            self.log.committed(envs, buffer)
        if self.totals is not None:
            next_step = self._transport.layout.autoreset is AutoresetMode.NEXT_STEP
            ended = (buffer.terminations | buffer.truncations)[rows]
            going_on = ~(ended | (self._ended[rows] & next_step) | resetting)
            self.totals[0, rows] = (self.totals[0, rows] + buffer.rewards[rows]) * going_on
            self.totals[1, rows], self._ended[rows] = (self.totals[1, rows] + 1) * going_on, ended

    def settings(self, env: int) -> list[Setting]:
        return self._settings[env]

    def set(self, env: int, kind: str, name: str, value: pickling.PickledCode) -> None:
        """The list is replaced, and never changed, for episodes refer to it as it was."""
        setting = kind, name, _Packed(value)
        self._settings[env] = [*(each for each in self._settings[env] if each[:2] != (kind, name)), setting]
        self._called[env].pop(name, None)
        if self.log is not None:
            self.log.changed(env, setting)

    def called(self, envs: Sequence[int], name: str) -> None:
        """Note a call with arguments, which a successor does not get."""
        for env in envs:
            self._called[env][name] = None

    def _record(self, env: int, worker: WorkerHandle) -> Episode | str | None:
        if self.log is None or not (self._options.recover == "replay" or self.handed_over is not None):
            return None
        episode, failure = self.log.episode(env), worker.last_failure if self.handed_over is None else None
        if isinstance(episode, str) or failure is None or failure.building:
            return episode
        if failure.starting and worker.start_failures >= _MAX_FAILED_REPLAYS:
            self.log.forget(env, episode := f"its worker's replay has failed {worker.start_failures} times in a row")
        elif failure.place.item == env:
            moment = id(episode), len(episode["actions"]), failure.starting, failure.place.part
            if self._failed_at.get(env) == moment:
                self.log.forget(env, episode := "it has failed twice at the same step")
            self._failed_at[env] = moment
        return episode

    def successor(self, worker: WorkerHandle) -> bytes:
        """The service for a worker's next process."""
        buffer, layout, lost = self._transport.current, self._transport.layout, {}
        self._transport.signal = None
        ended = (buffer.terminations | buffer.truncations) & (layout.autoreset is not AutoresetMode.SAME_STEP)
        for env in worker.envs:
            seed = None if (last := self.seeds[env]) is None else derive_seed(last, env, worker.restarts + 1)
            totals = None if self.totals is None else (float(self.totals[0, env]), int(self.totals[1, env]))
            episode = InterruptedEpisode(
                seed, buffer.observation(env), bool(self.running[env]), bool(ended[env]), totals
            )
            if self.handed_over is not None and ended[env]:
                episode = dataclasses.replace(episode, generators=self.handed_over[env])
            else:
                episode = dataclasses.replace(episode, record=self._record(env, worker))
            lost[env] = episode, self._settings[env]
            self._called[env].clear()
        start = (
            worker.envs.start,
            self._placement.factories(worker.envs),
            self._placement.adapt,
            self._placement.beside_policy,
        )
        return service_spec(EnvService.successor, start, layout, worker.processes, lost, self.features(worker))

    def annotate(self, failure: Failure) -> Failure:
        """Say which calls are undone, and how to see the failure again."""
        envs = next(shard.envs for shard in self._placement.shards if shard.worker.index == failure.worker)
        names = sorted({name for env in envs for name in self._called[env]})
        if names and self._options.max_restarts and failure.place.restart_helps:
            note = f"A new worker does not get your calls of {', '.join(names)}. Use configure() for those."
            failure = dataclasses.replace(failure, note=note)
        env = envs[0] if failure.place.item is None else failure.place.item
        describe = self.describe_failure or self._describe_failure
        return records.annotate(failure, self._options.record, self._program_settings, lambda: describe(failure, env))

    def _describe_failure(self, failure: Failure, env: int) -> tuple[str, dict[str, Any]]:
        assert self.log is not None
        episode, pending = self.log.episode(env), self.log.pending(env)
        if isinstance(episode, str):
            if pending is None or not pending[0]:
                raise ValueError(episode)
            episode, pending = unplayed(pending[1], self._settings[env]), None
        episode = pickle.loads(pickling.dumps(episode))
        if pending is not None:
            episode["resets"].update({len(episode["actions"]): pending[1]} if pending[0] else {})
            episode["actions"].append(None if pending[0] else pending[1])
        mode = self._transport.layout.autoreset.value
        return self._flavour, {
            "env_fn": self._placement.factory(env),
            "env": env,
            "autoreset_mode": mode,
            "episode": episode,
        }
