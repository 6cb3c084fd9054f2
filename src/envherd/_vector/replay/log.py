"""Keeps each env's present episode in the caller, so that it outlives the env's worker."""

from __future__ import annotations

import copy
import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from envherd._vector.buffers.step_buffer import Array, StepBuffer
from envherd._vector.replay.episodes import Episode, Result, Setting, Snapshot, Start, check
from envherd._vector.worker.sampling import Sample

# An episode that passes either limit is forgotten, and cannot be replayed. The second is for all envs together.
MAX_STEPS = 200_000
MAX_BYTES = 1 << 30
# Observations of up to so many bytes are copied, and their checksums made only if they are needed.
_SMALL_ROW = 1024
_STEP_BYTES = 200


def _observation_check(buffer: StepBuffer, row: int) -> int:
    return check([*(array[row : row + 1].data for array in buffer.observed), buffer.pickles[row] or b""])


def result_of(buffer: StepBuffer, row: int) -> Result:
    return Result(
        float(buffer.rewards[row]),
        bool(buffer.terminations[row]),
        bool(buffer.truncations[row]),
        _observation_check(buffer, row),
    )


def own_copy(actions: Any) -> Any:
    """The user, or the env, may change the original."""
    return actions.copy() if type(actions) is ndarray and not actions.dtype.hasobject else copy.deepcopy(actions)


class Steps:
    """Steps of many envs. Each is kept whole, by a few copies, and taken apart by env only when that is wanted.

    Attributes:
        end: how many have been added, which is the position of the next.
        step_bytes: roughly what one takes.
    """

    def __init__(self, buffer: StepBuffer) -> None:
        self._count = len(buffer.rewards)
        row_bytes = sum(array.nbytes for array in buffer.observed) // self._count
        self._copies_observations = row_bytes <= _SMALL_ROW and not buffer.has_pickles
        self.step_bytes = self._count * (16 + (row_bytes if self._copies_observations else 0))
        # For each step its actions, and the buffer's arrays. A list of checksums may stand for the observations.
        self._steps: list[tuple[Any, list[Any]]] = []
        self.end = 0

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, actions: Any, buffer: StepBuffer) -> None:
        if self._copies_observations:
            arrays: list[Any] = [array.copy() for array in buffer.arrays]
        else:
            arrays = [array.copy() for array in buffer.arrays[:3]]
            arrays.append([_observation_check(buffer, row) for row in range(self._count)])
        self._steps.append((actions, arrays))
        self.end += 1

    def of_row(self, row: int, since: int) -> tuple[list[Any], list[Result]]:
        """One env's actions and results, from position `since` on."""
        actions = []
        results = []
        for batch, (rewards, terminations, truncations, *observed) in self._steps[since - self.end + len(self) :]:
            if self._copies_observations:
                seen = check(array[row : row + 1].data for array in observed)
            else:
                seen = observed[0][row]
            actions.append(copy.copy(batch[row]))  # a view would keep the whole batch alive
            results.append(Result(rewards[row], terminations[row], truncations[row], seen))
        return actions, results

    def drop_before(self, position: int) -> None:
        del self._steps[: position - self.end + len(self)]


class Stretch(NamedTuple):
    """Consecutive steps of one env. With a `start`, the first check is that of its reset, which has no action."""

    start: Start | None
    actions: list[Any]
    checks: list[int]

    @classmethod
    def of(cls, start: Start | None, actions: list[Any], results: Sequence[Result]) -> Stretch:
        """With a `start`, the first action and result are those of the step or the reset that reported it."""
        checks = [result.check(first=start is not None and not at) for at, result in enumerate(results)]
        return cls(start, actions if start is None else actions[1:], checks)


class Progress(NamedTuple):
    """Many steps that a worker took with some of its envs, without the caller.

    Attributes:
        arrays, pickles: the rows of a `StepBuffer` after the last of them.
        ended: for each env, whether one of its episodes has ended.
        starts: by env, the last start.
        stretches: for each env, its steps since that start, or else all; empty unless episodes are kept.
        sample: the worker's measurement of its first steps, once.
    """

    envs: range
    arrays: list[Array]
    pickles: list[bytes | None]
    ended: Array
    starts: dict[int, Start]
    stretches: list[Stretch]
    sample: Sample | None = None


class Sent(NamedTuple):
    """What an env is at work on: a reset's keyword arguments, or an action."""

    resetting: bool
    value: Any


@dataclasses.dataclass(slots=True)
class _Running:
    """An episode up to `position` in the steps of all envs. While it has its `start`, that step began it.

    Attributes:
        settings: the env's when it began.
        extra_bytes: of the settings and snapshots that only it keeps alive.
    """

    position: int
    start: Start | None
    settings: list[Setting]
    episode: Episode | None = None
    extra_bytes: int = 0


class EpisodeLog:
    """`History` tells it of each step, reset and call, in the order in which the envs took them."""

    def __init__(self, buffer: StepBuffer, settings: Callable[[int], list[Setting]]) -> None:
        self._count = len(buffer.rewards)
        self._settings = settings
        self._steps = Steps(buffer)
        self._max_steps = max(1, min(4096, (32 << 20) // self._steps.step_bytes))
        # For each env its episode, or why there is none.
        self._running: list[_Running | str] = ["it has not been reset"] * self._count
        # What has been sent and not yet committed: a step of all, or something for each of some envs.
        self._lockstep: Any = None
        self._sent: dict[int, Sent] = {}
        self._starts: dict[int, Start] = {}

    def submitted(self, envs: Sequence[int] | None, values: Any, resetting: bool) -> None:
        values = values if resetting else own_copy(values)
        if envs is None:
            self._lockstep = values
        else:
            self._sent.update((env, Sent(resetting, value)) for env, value in zip(envs, values, strict=True))

    def pending(self, env: int) -> Sent | None:
        return self._sent.get(env) if self._lockstep is None else Sent(False, self._lockstep[env])

    def cancelled(self, envs: Sequence[int]) -> None:
        self._lockstep = None
        for env in envs:
            self._sent.pop(env, None)
            self._starts.pop(env, None)
            self._running[env] = "the results of one of its steps were dropped, after an error or Ctrl-C"

    def started(self, starts: dict[int, Start]) -> None:
        """The results that are about to be committed begin these episodes."""
        self._starts.update(starts)

    def committed(self, envs: Sequence[int] | None, buffer: StepBuffer) -> None:
        if self._lockstep is None:
            for env in range(self._count) if envs is None else envs:
                self._commit_one(env, buffer)
            return
        while self._starts:
            env, start = self._starts.popitem()
            self._running[env] = _Running(self._steps.end, start, self._settings(env))
        self._steps.add(self._lockstep, buffer)
        self._lockstep = None
        if len(self._steps) >= self._max_steps:
            self._shorten()

    def _commit_one(self, env: int, buffer: StepBuffer) -> None:
        sent = self._sent.pop(env)
        start = self._starts.pop(env, None)
        action = None if sent.resetting else sent.value
        if sent.resetting and start is None and isinstance(episode := self.episode(env), Episode):
            episode.resets[len(episode.actions)] = sent.value  # after a lost life
        self.extend(env, Stretch.of(start, [action], [result_of(buffer, env)]))

    def extend(self, env: int, stretch: Stretch) -> None:
        if stretch.start is not None:
            self._running[env] = _Running(self._steps.end, None, [], _begun(stretch.start, self._settings(env)))
        if isinstance(episode := self.episode(env), Episode):
            episode.actions += stretch.actions
            episode.checks += stretch.checks

    def called(self, env: int, setting: Setting | None, snapshot: Snapshot | None) -> None:
        """A call has made a setting, or changed the env, or both."""
        episode = self.episode(env)
        running = self._running[env]
        if isinstance(episode, str) or isinstance(running, str):
            return
        if setting is not None:
            episode.changes.append((len(episode.actions), setting))
            running.extra_bytes += _STEP_BYTES + setting.size
        if snapshot is not None:
            episode.add_snapshot(snapshot)
            running.extra_bytes += _STEP_BYTES + snapshot.size
        self.episode(env)  # it may have become too large

    def restore(self, env: int, episode: Episode) -> None:
        extra_bytes = sum(setting.size for _, setting in episode.changes)
        extra_bytes += sum(snapshot.size for snapshot in episode.snapshots.values())
        self._running[env] = _Running(self._steps.end, None, [], episode, extra_bytes)

    def forget(self, env: int, reason: str) -> None:
        self._running[env] = reason

    def episode(self, env: int) -> Episode | str:
        """The env's episode so far, which is still the log's own; or why there is none."""
        running = self._running[env]
        if isinstance(running, str):
            return running
        if running.episode is None:
            assert running.start is not None
            running.episode = _begun(running.start, running.settings)
        episode = running.episode
        if running.position < self._steps.end:
            stretch = Stretch.of(running.start, *self._steps.of_row(env, running.position))
            episode.actions += stretch.actions
            episode.checks += stretch.checks
            running.start = None
            running.position = self._steps.end
        steps = len(episode.actions)
        step_bytes = _STEP_BYTES + getattr(episode.actions[-1], "nbytes", 0) if steps else 0
        if steps > MAX_STEPS or (steps * step_bytes + running.extra_bytes) * self._count > MAX_BYTES:
            reason = (
                f"its episode has passed {MAX_STEPS:,} steps, or its share of the {MAX_BYTES >> 20} MB for all envs"
            )
            self.forget(env, reason)
            return reason
        return episode

    def _shorten(self) -> None:
        """Drop the older half of the steps, of which only long episodes still need any."""
        first_kept = self._steps.end - len(self._steps) // 2
        for env, running in enumerate(self._running):
            if not isinstance(running, str) and running.position < first_kept:
                self.episode(env)
        self._steps.drop_before(first_kept)


def _begun(start: Start, settings: list[Setting]) -> Episode:
    return Episode(pickle.loads(start.arguments) if start.arguments else {}, start.snapshot, settings)
