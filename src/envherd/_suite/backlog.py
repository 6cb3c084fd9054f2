"""The episodes that no slot has taken yet."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, deque
from collections.abc import Iterable


@dataclasses.dataclass
class PlannedEpisode:
    """One episode to be played.

    Attributes:
        failures: how many attempts at it were lost.
        film_failed: a worker was lost while it filmed this episode, so it is played without a film.
    """

    task: str
    seed: int
    failures: int = 0
    film_failed: bool = False


class Backlog:
    """Hands episodes out task by task, so that most of the time all slots are on one task, and batches are full."""

    def __init__(self, episodes: Iterable[PlannedEpisode]) -> None:
        self._waiting: OrderedDict[str, deque[PlannedEpisode]] = OrderedDict()  # has no empty queue
        self._barred: set[str] = set()
        for episode in episodes:
            self._waiting.setdefault(episode.task, deque()).append(episode)

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    def has(self, task: str | None) -> bool:
        return task in self._waiting

    def take(self, held: str | None) -> PlannedEpisode | None:
        """The next episode for a slot. It is of the task that the slot has `held` so far, if that has one left."""
        task = (
            held if held in self._waiting else next((each for each in self._waiting if each not in self._barred), None)
        )
        if task is None:
            return None
        episode = self._waiting[task].popleft()
        if not self._waiting[task]:
            del self._waiting[task]
        return episode

    def put_back(self, episode: PlannedEpisode) -> None:
        self._waiting.setdefault(episode.task, deque()).appendleft(episode)

    def bar(self, task: str) -> None:
        """From now on, only slots that hold this task get its episodes."""
        self._barred.add(task)

    def remove(self, task: str) -> Iterable[PlannedEpisode]:
        return self._waiting.pop(task, ())
