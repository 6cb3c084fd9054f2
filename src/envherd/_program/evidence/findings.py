"""Keeps what was found in a module from one group of workers to the next. Reading a large program takes seconds."""

from __future__ import annotations

import dataclasses
from types import ModuleType

from envherd._program.evidence.stores import FunctionKey, Occasion, Origins, StoreTarget


@dataclasses.dataclass
class ModuleFindings:
    """What reading one module, or the script, has shown. `Reader` and `CallReader` explain the last three."""

    occasions: list[Occasion] = dataclasses.field(default_factory=list)
    packages: set[str] = dataclasses.field(default_factory=set)
    imported_by_user: set[str] = dataclasses.field(default_factory=set)
    dependence: dict[StoreTarget, Origins] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Kept:
    """`guarded` has the functions whose guards the findings rest on."""

    fingerprint: tuple[int, ...]
    findings: ModuleFindings
    guarded: set[FunctionKey]


# By a module's name, or by an installed function.
_kept: dict[object, _Kept] = {}


def fingerprint(module: ModuleType, place: int) -> tuple[int, ...]:
    """It changes with the module's `place` in the order of imports, and when a global is bound anew, as by a reload."""
    return place, id(module), *map(id, list(vars(module).values()))


def recall(key: object, fingerprint: tuple[int, ...], running: set[FunctionKey]) -> ModuleFindings | None:
    """A guard does not count in a function that is running, so findings that rest on one are not given."""
    kept = _kept.get(key)
    if kept is None or kept.fingerprint != fingerprint or not kept.guarded.isdisjoint(running):
        return None
    return kept.findings


def keep(key: object, fingerprint: tuple[int, ...], findings: ModuleFindings) -> None:
    guarded = [each for each in findings.occasions if each.store.guard]
    # What it means that a top level calls a guarded function depends on the workers' code, which is each group's own.
    if not any(each.root for each in guarded):
        functions = {each.store.guard.function for each in guarded if each.store.guard}
        _kept[key] = _Kept(fingerprint, findings, functions)
