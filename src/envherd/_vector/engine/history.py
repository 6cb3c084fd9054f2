"""What the caller remembers of each env, so that another can take its place. Only this module feeds the replay log.

A worker's answers are passed on in the order of its requests. So the history has steps and calls in the order in which
the env took them, whichever answer the caller happened to wait for.
"""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from envherd._runtime.serialization.pickling import PickledCode
from envherd._vector.engine.listeners import Listeners
from envherd._vector.engine.transports import Transport
from envherd._vector.replay.episodes import START, Appended, EnvState, Episode, Setting, Snapshot, Start
from envherd._vector.replay.log import EpisodeLog, Progress, Sent


class _Packed:
    """A setting's value as it was when it was made. It pickles as that value."""

    def __init__(self, packed: PickledCode) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._packed.for_worker(),)


def _target(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, ...]:
    """A call's keywords, and the text among its arguments but the last, which is the value: `set_task("push")`."""
    texts = [each for each in (*args, *kwargs.values())[:-1] if isinstance(each, str)]
    return *texts, *sorted(kwargs)


def packed_setting(kind: str, name: str, value: Any, packed: PickledCode) -> Setting:
    size = len(packed.data) + sum(each.size for each in packed.sharing.stored)
    return Setting(kind, name, _Packed(packed), size, _target(*value) if kind == "configure" else ())


class History:
    """One vector env's.

    Attributes:
        running: for each env, whether it has been reset.
    """

    def __init__(self, transport: Transport, listeners: Listeners) -> None:
        """The transport is not kept. It refers to this, and a cycle would delay the freeing of its memory."""
        states = self._states = [EnvState() for _ in range(transport.layout.num_envs)]
        self._log: EpisodeLog | None = None
        self.running = np.zeros(transport.layout.num_envs, bool)
        self._lost_calls: list[set[str]] = [set() for _ in self._states]
        transport.listeners[START] = self._started
        listeners.before_reset.append(self._note_seeds)
        listeners.after_reset.append(self._note_running)
        listeners.advanced.append(self._advanced)
        if transport.layout.logged:
            log = self._log = EpisodeLog(transport.current, lambda env: states[env].settings)
            listeners.submitted.append(log.submitted)
            listeners.committed.append(lambda envs, resetting: log.committed(envs, transport.current))
            listeners.cancelled.append(log.cancelled)

    # What it is told

    def _note_seeds(self, envs: Sequence[int], arguments: Sequence[dict[str, Any]]) -> None:
        for env, each in zip(envs, arguments, strict=True):
            if each.get("seed") is not None:
                self._states[env].seed = each["seed"]

    def _note_running(self, envs: Sequence[int]) -> None:
        self.running[list(envs)] = True

    def note_kept(self, env: int, snapshot: Snapshot, appended: Appended) -> None:
        state = self._states[env]
        state.kept = snapshot.kept or state.kept
        for name, (offset, entries) in appended.items():
            state.lists.setdefault(name, [])[offset:] = entries

    def _started(self, starts: dict[int, Start]) -> None:
        for env, start in starts.items():
            self.note_kept(env, start.snapshot, start.appended)
        if self._log is not None:
            self._log.started(starts)

    def _advanced(self, progress: Progress) -> None:
        for env, start in progress.starts.items():
            self.note_kept(env, start.snapshot, start.appended)
        if self._log is not None:
            for env, stretch in zip(progress.envs, progress.stretches, strict=True):
                self._log.extend(env, stretch)

    def called(self, env: int, setting: Setting | None, changes: Snapshot | None) -> None:
        """An env has carried out a call."""
        state = self._states[env]
        if setting is not None:
            state.settings = [*(each for each in state.settings if each.key != setting.key), setting]
            self._lost_calls[env].discard(setting.name)
        if changes is not None:
            self.note_kept(env, changes, {})
        if self._log is not None and (setting is not None or changes is not None):
            self._log.called(env, setting, changes)

    def note_lost_call(self, envs: Sequence[int], name: str) -> None:
        """A call with arguments, which a new env does not get."""
        for env in envs:
            self._lost_calls[env].add(name)

    def forget_episode(self, env: int, reason: str) -> None:
        if self._log is not None:
            self._log.forget(env, reason)

    def replace(self, env: int, state: EnvState) -> None:
        """An env has been given another state. Without an episode in it, the log stays as it is."""
        self._states[env] = dataclasses.replace(state, episode=None, obstacle=None)
        if self._log is not None and state.episode is not None:
            self._log.restore(env, state.episode)

    # What it is asked

    def state(self, env: int, with_episode: bool) -> EnvState:
        """Its episode is still the log's own."""
        found = self._log.episode(env) if with_episode and self._log is not None else None
        episode = found if isinstance(found, Episode) else None
        obstacle = found if isinstance(found, str) else None
        return dataclasses.replace(self._states[env], episode=episode, obstacle=obstacle)

    def pending(self, env: int) -> Sent | None:
        return None if self._log is None else self._log.pending(env)

    def lost_calls(self, envs: Sequence[int]) -> list[str]:
        return sorted(set().union(*(self._lost_calls[env] for env in envs)))

    def forget_lost_calls(self, envs: Sequence[int]) -> None:
        for env in envs:
            self._lost_calls[env].clear()
