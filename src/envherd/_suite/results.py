"""Takes each episode as it ends, stores it, and makes the report."""

from __future__ import annotations

import difflib
import logging
import reprlib
import statistics
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from envherd._runtime.serialization import pickling
from envherd._runtime.worker import output
from envherd._suite.backlog import PlannedEpisode
from envherd._suite.folder import Folder
from envherd._suite.outcome import EpisodeOutcome, as_success, decode, encode
from envherd._suite.plan import SuiteSpec
from envherd._suite.report import Report, task_report
from envherd._suite.service import Ending

log = logging.getLogger("envherd")

_MAX_KEYS_SHOWN = 20
# So many seeds must all give one first observation before we say that an env ignores its seed. With fewer, an env
# that has only a few different starts would be accused too often.
_TELLING_STARTS = 3


class _Starts:
    """Notices a task whose envs ignore their seeds: each new env then goes through the same starts, in one order."""

    def __init__(self) -> None:
        self._by_place: list[tuple[int, int]] = []  # the seed and the first observation's checksum
        self._repeated: set[int] = set()
        self._differ = False
        self._seeds: set[int] = set()

    def note(self, place: int, seed: int, observation: object) -> None:
        """`place` is the number of resets that the env had before this one."""
        if self._differ:
            return
        self._seeds.add(seed)
        checksum = zlib.crc32(pickling.dumps(observation))
        if place == len(self._by_place):
            self._by_place.append((seed, checksum))
        elif self._by_place[place][1] != checksum:
            self._differ = True
        elif self._by_place[place][0] != seed:
            self._repeated.add(checksum)

    @property
    def are_all_alike(self) -> bool:
        checksums = {checksum for _, checksum in self._by_place}
        return not self._differ and len(checksums) == 1 and len(self._seeds) >= _TELLING_STARTS

    @property
    def ignore_seeds(self) -> bool:
        return not self._differ and len(self._repeated) >= _TELLING_STARTS


class Results:
    """The outcomes so far, including those of earlier calls with the same folder.

    Attributes:
        played: how many episodes have been played to their end.
        loaded: how many of those were in the folder.
        failed: how many have been given up.
    """

    def __init__(self, plan: SuiteSpec, folder: Folder | None) -> None:
        self._plan = plan
        self._folder = folder
        self._outcomes: dict[str, dict[int, EpisodeOutcome]] = {name: {} for name in plan.tasks}
        self._starts = {name: _Starts() for name in plan.tasks}
        self._return_shapes: dict[str, tuple[int, ...]] = {}
        self._with_stateful_wrappers: set[str] = set()
        self._warned_of: set[str] = set()
        self._successes = 0
        self.played = 0
        self.failed = 0
        self.total = len(plan.tasks) * len(plan.seeds)
        stored = folder.finished if folder else []
        self.loaded = len(stored)
        for outcome in stored:
            self._check_shape(outcome)
            self._count(outcome)
        if unfilmed := sum(each.seed in plan.filmed and each.video is None for each in stored):
            log.warning("envherd: %d episodes in out= have no video, and are not played again for one.", unfilmed)

    @property
    def done(self) -> int:
        return self.played + self.failed

    def missing(self) -> Iterator[PlannedEpisode]:
        for task, outcomes in self._outcomes.items():
            yield from (PlannedEpisode(task, seed) for seed in self._plan.seeds if seed not in outcomes)

    def begin(self, episode: PlannedEpisode, earlier_resets: int, observation: object) -> None:
        self._starts[episode.task].note(earlier_resets, episode.seed, observation)

    def finish(self, episode: PlannedEpisode, length: int, info: dict[str, Any], ending: Ending) -> None:
        success = ending.success
        if callable(self._plan.success):
            verdict = self._plan.success(info)
            success = as_success(verdict)
            if success is None:
                raise ValueError(
                    f"for seed {episode.seed} of task {episode.task!r}, the success function returned "
                    f"{reprlib.repr(verdict)}, which is neither true nor false. Have it return a bool."
                )
        if ending.wrappers_changed:
            self._with_stateful_wrappers.add(episode.task)
        video = self._store_film(episode, ending.video)
        plain_info = decode(encode(info))
        self._add(EpisodeOutcome(episode.task, episode.seed, ending.total, length, success, plain_info, video))

    def _store_film(self, episode: PlannedEpisode, film: bytes | str | None) -> str | None:
        if isinstance(film, str):
            self.lose_film(episode, film)
        elif film is not None and self._folder is not None:
            try:
                return self._folder.add_video(episode.task, episode.seed, film)
            except OSError as error:
                self.lose_film(episode, str(error))
        return None

    def lose_film(self, episode: PlannedEpisode, reason: str) -> None:
        log.warning("envherd: seed %d of task %r counts, but has no video: %s", episode.seed, episode.task, reason)

    def fail(self, episode: PlannedEpisode, error: str) -> None:
        self._add(EpisodeOutcome(episode.task, episode.seed, error=error))

    def _check_shape(self, outcome: EpisodeOutcome) -> None:
        """A task's returns make one array."""
        shape = np.shape(outcome.total)
        if outcome.error is None and shape != (first := self._return_shapes.setdefault(outcome.task, shape)):
            advice = " If the env has changed since out= was begun, pass another folder." if self.loaded else ""
            raise ValueError(
                f"the return of seed {outcome.seed} of task {outcome.task!r} has the shape {shape}, and an earlier one "
                f"has {first}. A task's rewards must all have one shape.{advice}"
            )

    def _add(self, outcome: EpisodeOutcome) -> None:
        self._check_shape(outcome)
        if self._folder is not None:
            self._folder.add(outcome)
        self._count(outcome)
        # A mistake is named as soon as one task shows it, which may be hours before the end.
        task_is_done = len(self._outcomes[outcome.task]) == len(self._plan.seeds)
        if task_is_done and self.done < self.total and not self._warned_of:
            self._warn_of_missing_key([outcome.task])
        if task_is_done:
            self._warn_of_repeats(outcome.task)

    def _warn_of_repeats(self, task: str) -> None:
        starts = self._starts.pop(task)
        results = {(repr(each.total), each.length) for each in self._outcomes[task].values()}
        if task in self._with_stateful_wrappers and starts.are_all_alike and len(results) == 1:
            text = (
                "envherd: all episodes of task %r had the same start, return and length. Each begins with the wrappers "
                "as they were built, so a wrapper that goes through goals or levels must choose by the seed of `reset`."
            )
            log.warning(text, task)
        if starts.ignore_seeds:
            output.warn(
                f"envherd: the env of task {task!r} seems to ignore the seed that `reset` is given. Each "
                "slot's env went through the same starts in the same order, so some episodes count several times, and "
                "the report depends on num_envs. Wrap the env so that `reset` chooses the start from its seed."
            )

    def _count(self, outcome: EpisodeOutcome) -> None:
        self._outcomes[outcome.task][outcome.seed] = outcome
        self._successes += bool(outcome.success)
        if outcome.error is None:
            self.played += 1
        else:
            self.failed += 1

    def summary(self) -> str:
        """For the progress bar."""
        words = "episodes"
        if self.played and self._plan.success is not None:
            words += f", {self._successes / self.played:.1%} success"
        if self.failed:
            words += f", {self.failed:,} failed"
        return words

    def report(self) -> Report:
        """Raises ValueError if no episode of any task had the success key."""
        judged = self._plan.success is not None
        folder = self._folder.path if self._folder else None
        tasks = {
            name: task_report([outcomes[seed] for seed in self._plan.seeds], judged, folder)
            for name, outcomes in self._outcomes.items()
        }
        report = Report(tasks, statistics.fmean(task.success_rate for task in tasks.values()))
        played = [name for name, task in tasks.items() if not task.failed.all()]
        if played and all(map(self._lacks_key, played)):
            error = ValueError(f"{self._missing_key(played)} The returns and lengths are in this error's `report`.")
            vars(error)["report"] = report
            raise error
        self._warn_of_missing_key([name for name in played if name not in self._warned_of])
        return report

    def _lacks_key(self, task: str) -> bool:
        played = [each for each in self._outcomes[task].values() if each.error is None]
        return self._plan.success_key is not None and bool(played) and all(each.success is None for each in played)

    def _warn_of_missing_key(self, tasks: list[str]) -> None:
        """Only a warning, for some envs add the key just when they succeed."""
        if lacking := [task for task in tasks if self._lacks_key(task)]:
            self._warned_of.update(lacking)
            output.warn(f"envherd: {self._missing_key(lacking)} As it is, those episodes count as misses.")

    def _missing_key(self, tasks: list[str]) -> str:
        key = str(self._plan.success_key)
        keys = sorted({str(name) for task in tasks for each in self._outcomes[task].values() for name in each.info})
        others = f" or of {len(tasks) - 1} more" if len(tasks) > 1 else ""
        seen = f"The last infos have the keys {keys[:_MAX_KEYS_SHOWN]}." if keys else "The last infos are empty."
        close = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(key, keys, n=1))
        return (
            f"the key {key!r} never appeared in the info of any step of task {tasks[0]!r}{others}. {seen}{close} "
            "Pass the right key as success=, or a function of the last info, or None if there is no success to count."
        )
