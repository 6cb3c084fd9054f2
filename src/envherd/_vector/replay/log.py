"""In the caller: keeps each env's present episode, so that it outlives the env's worker."""

from __future__ import annotations

import copy
import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from envherd._vector.buffers.step_buffer import StepBuffer
from envherd._vector.replay.episodes import Episode, Setting, check, check_row

# An episode that passes either limit is forgotten, and cannot be replayed. The second is for all envs together.
MAX_STEPS, MAX_BYTES = 200_000, 1 << 30
# Observations of up to so many bytes are copied, and their checksums made only if they are needed.
_SMALL_ROW = 1024
_STEP_BYTES = 200
_TOO_LONG = f"its episode has passed {MAX_STEPS:,} steps, or the record {MAX_BYTES >> 20} MB"


@dataclasses.dataclass(slots=True)
class _Running:
    """`episode` holds what came before step `position` of the log. Without one, that step is its reset."""

    position: int
    start: tuple[bytes, dict[str, Any], list[Setting]] | None
    episode: Episode | None = None


def observation_check(buffer: StepBuffer, row: int) -> int:
    return check([*(array[row : row + 1].data for array in buffer.observed), buffer.pickles[row] or b""])


class EpisodeLog:
    """A step of all envs is logged whole, by a few copies. It is taken apart by env only when an episode is wanted."""

    def __init__(self, buffer: StepBuffer, settings: Callable[[int], list[Setting]]) -> None:
        self._count, self._settings = len(buffer.rewards), settings
        size = sum(array.nbytes for array in buffer.observed) // self._count
        self._copies = size <= _SMALL_ROW and not buffer.has_pickles
        self._max_logged = max(1, min(4096, (32 << 20) // (self._count * (16 + size * self._copies))))
        self._steps: list[tuple[Any, list[Any]]] = []
        self._first = 0
        self._running: list[_Running | str] = ["it has not been reset"] * self._count
        self._starts: dict[int, Any] = {}
        self.note_starts = self._starts.update
        self._lockstep: Any = None
        self._sent: dict[int, tuple[bool, Any]] = {}

    def submitted(self, envs: Sequence[int] | None, values: Any, resetting: bool = False) -> None:
        values = values.copy() if type(values) is ndarray else copy.deepcopy(values) if not resetting else values
        if envs is None:
            self._lockstep = values
        else:
            self._sent.update((env, (resetting, value)) for env, value in zip(envs, values, strict=True))

    def pending(self, env: int) -> tuple[bool, Any] | None:
        """Whether what the env is at work on is a reset, and its arguments or the action."""
        return self._sent.get(env) if self._lockstep is None else (False, self._lockstep[env])

    def cancelled(self, envs: Sequence[int]) -> None:
        self._lockstep = None
        for env in envs:
            self._sent.pop(env, None)
            self._starts.pop(env, None)
            self._running[env] = "the results of one of its steps were dropped, after an error or Ctrl-C"

    def committed(self, envs: Sequence[int] | None, buffer: StepBuffer) -> None:
        if self._lockstep is None:
            for env in range(self._count) if envs is None else envs:
                resetting, value = self._sent.pop(env)
                row = [
                    buffer.rewards[env],
                    buffer.terminations[env],
                    buffer.truncations[env],
                    observation_check(buffer, env),
                ]
                self.add(env, self._starts.pop(env, None), [value], [row], resetting)
            return
        if self._copies:
            results: list[Any] = [array.copy() for array in buffer.arrays]
        else:
            results = [
                *(array.copy() for array in buffer.arrays[:3]),
                [observation_check(buffer, env) for env in range(self._count)],
            ]
        position = self._first + len(self._steps)
        self._steps.append((self._lockstep, results))
        self._lockstep = None
        while self._starts:
            env, start = self._starts.popitem()
            self._running[env] = _Running(position, (start[0], start[1], self._settings(env)))
        if len(self._steps) >= self._max_logged:
            self._shorten()

    def add(
        self, env: int, start: Any, actions: Sequence[Any], rows: Sequence[list[Any]], resetting: bool = False
    ) -> None:
        """Log steps of one env. With a `start`, the first of them is its reset."""
        position = self._first + len(self._steps)
        if start is not None:
            self._running[env] = _Running(position, None, _begin((start[0], start[1], self._settings(env)), rows[0]))
            actions, rows = actions[1:], rows[1:]
        if isinstance(episode := self.episode(env), str):
            return
        if resetting and len(actions):
            episode["resets"][len(episode["actions"])], actions = actions[0], [None]
        episode["actions"].extend(actions)
        episode["checks"] += [check_row(row, first=False) for row in rows]

    def restore(self, env: int, episode: Episode) -> None:
        self._running[env] = _Running(self._first + len(self._steps), None, copy.deepcopy(episode))

    def forget(self, env: int, reason: str) -> None:
        self._running[env] = reason

    def changed(self, env: int, setting: Setting) -> None:
        if not isinstance(episode := self.episode(env), str):
            episode["changes"].append((len(episode["actions"]), setting))

    def episode(self, env: int) -> Episode | str:
        """The env's episode so far, which is still the log's own; or why there is none."""
        running = self._running[env]
        if isinstance(running, str):
            return running
        for actions, results in self._steps[running.position - self._first :]:
            observed = check(array[env : env + 1].data for array in results[3:]) if self._copies else results[3][env]
            row = [results[0][env], results[1][env], results[2][env], observed]
            if running.episode is None:
                running.episode = _begin(running.start, row)
            else:
                running.episode["actions"].append(copy.copy(actions[env]))
                running.episode["checks"].append(check_row(row, first=False))
        running.position = self._first + len(self._steps)
        assert running.episode is not None
        steps = len(running.episode["actions"])
        size = _STEP_BYTES + getattr(running.episode["actions"][-1], "nbytes", 0) if steps else 0
        if steps > MAX_STEPS or steps * size * self._count > MAX_BYTES:
            self._running[env] = _TOO_LONG
            return _TOO_LONG
        return running.episode

    def _shorten(self) -> None:
        """Drop the older half of the steps, of which only long episodes still need any."""
        keep = self._first + (len(self._steps) + 1) // 2
        for env, running in enumerate(self._running):
            if not isinstance(running, str) and running.position < keep:
                self.episode(env)
        del self._steps[: keep - self._first]
        self._first = keep


def _begin(start: Any, row: list[Any]) -> Episode:
    arguments, generators, settings = start
    given = pickle.loads(arguments) if arguments else {}
    return Episode(
        arguments=given,
        generators=generators,
        settings=settings,
        actions=[],
        checks=[check_row(row, first=True)],
        changes=[],
        resets={},
    )
