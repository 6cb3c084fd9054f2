"""Checks that each name in `keep` stands for something."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from envherd._runtime.supervision.group import WorkerGroup
from envherd._vector.engine.listeners import Listeners
from envherd._vector.service import EnvService


def _found(service: EnvService) -> list[dict[str, bool]]:
    return [recorder.kept.found() for recorder in service.recorders.values()]


def unknown_names(group: WorkerGroup) -> list[str]:
    """Those that no env has. Ask after a reset, which is where many attributes are made."""
    answers = [found for worker in group.call(group.workers, "extend", _found) for found in worker]
    unknown = []
    for name in group.options.keep:
        settable = [found[name] for found in answers if name in found]
        if not settable:
            unknown.append(name)
        elif not all(settable):
            raise ValueError(f"keep names {name!r}, a property with no setter, so its value could not be put back")
    return unknown


class KeptNames:
    """Makes each reset fail, until one has passed the check."""

    def __init__(self, group: WorkerGroup, listeners: Listeners) -> None:
        self._group = group
        self._listeners = weakref.proxy(listeners)
        listeners.after_reset.append(self._check)

    def _check(self, envs: Sequence[int]) -> None:
        if unknown := unknown_names(self._group):
            raise ValueError(
                f"keep names {', '.join(map(repr, unknown))}, which no env and no wrapper has after its first reset. "
                "Check the spelling, and give each such attribute a value in `__init__` or `reset`."
            )
        self._listeners.remove(self)
