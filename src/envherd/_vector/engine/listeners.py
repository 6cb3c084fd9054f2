"""The points at which a feature can listen to the engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from envherd._vector.replay.log import Progress

Envs = Sequence[int] | None  # None stands for a lockstep step, or a reset, of all


class Listeners:
    """For each point, the functions to call there, in order. A point at which nothing listens costs an empty loop.

    A function must not refer to the engine: an engine that is dropped is to be collected at once, and close.

    Attributes:
        before_step: before a step or a task is sent. No round is open.
        before_reset: likewise before a reset. It is given the envs, and each one's keyword arguments.
        submitted: as a step or a reset is sent. It is given the envs, their actions or arguments, and if it is a reset.
        committed: once its results are the current ones. It is given the envs, and whether it was a reset.
        after_reset: once a reset is finished. It is given the envs, and may make calls.
        cancelled: when the results of some envs will never be committed.
        advanced: once the results of steps that a task took in a worker are the current ones.
    """

    def __init__(self) -> None:
        self.before_step: list[Callable[[], object]] = []
        self.before_reset: list[Callable[[Sequence[int], Sequence[dict[str, Any]]], object]] = []
        self.submitted: list[Callable[[Envs, Any, bool], object]] = []
        self.committed: list[Callable[[Envs, bool], object]] = []
        self.after_reset: list[Callable[[Sequence[int]], object]] = []
        self.cancelled: list[Callable[[Sequence[int]], object]] = []
        self.advanced: list[Callable[[Progress], object]] = []

    def remove(self, feature: object) -> None:
        """Take a feature's methods off every point. The lists are replaced, so a listener may call this."""
        for point, functions in vars(self).items():
            setattr(self, point, [each for each in functions if getattr(each, "__self__", None) is not feature])
