"""Compares the values that the workers' code can read with the program's, whatever the reader has made of them.

A worker that has built its env is described first. Most differences are then plainly no settings. For the others
there is a control: a new interpreter, with the program's environment variables, that has only imported the modules.

    the control has what the program has    an import has made the value, or one of the workers' variables has
    the control has what the worker has     the program has set it, or has made it on demand
    the control has something else          it is each process's own, or the worker has changed it
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import ModuleType
from typing import Any

from envherd._program import walk
from envherd._program.description import (
    GENERATOR,
    TABLE,
    UNKNOWN,
    DescribedObject,
    Description,
    Difference,
    agree,
    differences,
)
from envherd._program.modules import has_run, home_of, is_users, packages_used
from envherd._program.reach import Global, Reach
from envherd._program.traits import is_opaque
from envherd._runtime.inheriting.incidental import IncidentalDifferences
from envherd._runtime.inheriting.places import DifferingPlace, Program, is_nothing
from envherd._runtime.inheriting.writers import Writers
from envherd._runtime.serialization import standalone
from envherd._runtime.serialization.pickling import goes_by_value
from envherd._runtime.worker.inherit import inspection
from envherd._runtime.worker.inherit.inspection import ProcessContents, Watched
from envherd._runtime.worker.inherit.libraries import own_objects
from envherd._runtime.worker.inherit.scope import Scope
from envherd._runtime.worker.randomness.seeding import LARGEST_SEED, seed_sequence

# Has a process import some modules and describe some globals. None if it has failed.
Ask = Callable[[list[str], list[Global], Scope], ProcessContents | None]

# What a place holds before it is filled on demand.
_UNFILLED = ("None", "{}", "0", "-1", "''", "False")
_MAX_INDIRECT_PLACES = 2000


@dataclasses.dataclass
class Findings:
    """What has not arrived. Each place has a sentence for the user.

    Attributes:
        settings: the workers cannot come by these, and the program would be wrong without them.
        unsure: the same, where the value is a handle, lies in an indirect package or could not be compared.
        on_demand: the workers' code can make these, but may make something else.
        description: the program's, of the places in `on_demand`.
        handle: a place at which the program has made a handle on demand. A snapshot would share it.
        from_variables: a place that a worker computes from `env_vars`, as one from a snapshot would not.
        unseeded: the program's generators that each worker has unseeded.
    """

    settings: list[Watched] = dataclasses.field(default_factory=list)
    unsure: list[Watched] = dataclasses.field(default_factory=list)
    on_demand: list[Watched] = dataclasses.field(default_factory=list)
    description: Description | None = None
    handle: str = ""
    from_variables: str = ""
    unseeded: list[Any] = dataclasses.field(default_factory=list)


class Comparison:
    """One look at what a group's workers have."""

    def __init__(
        self, reach: Reach, scope: Scope, initializer: Any, accepted: Collection[str], edited: Collection[str]
    ) -> None:
        """`accepted` is `per_process`. In an `edited` module a difference may be the edit."""
        self._reach = reach
        self._initializer = None if initializer is None else Writers(scope.reach([initializer]))
        self._scope = scope
        self._accepted = accepted
        self._edited = edited
        self._findings = Findings()

    def run(self, worker: Ask, control: Ask, needed_imports: Callable[[], Collection[str]]) -> Findings:
        """An import that fails in the worker counts only if it is among `needed_imports`."""
        findings = self._findings
        imports = [name for name in list(sys.modules) if self._is_imported_by_workers(name)]
        # `__name__` shows which module `sys.modules` has under a name.
        names = [*(Global(name, "__name__") for name in imports), *self._compared_globals()]
        if (theirs := worker(imports, names, self._scope)) is None:
            return findings
        if theirs.failed:
            needed = needed_imports()
            self._note_failed_imports({name: error for name, error in theirs.failed.items() if name in needed})
        loaded = set(theirs.modules)
        names = [each for each in names if each.module in loaded]
        program = Program(inspection.describe(names, self._scope), self._reach, self._scope)
        found = self._within_limit(differences(program.description, theirs.description, names))
        places = (DifferingPlace(each, program) for each in found)
        if suspects := [place for place in places if not self._settle_without_control(place)]:
            fresh = control(
                self._imports_of_control(loaded, suspects), list({each.root for each in suspects}), self._scope
            )
            imported = (fresh or theirs).description
            incidental = IncidentalDifferences(program, theirs.description, imported)
            for place in suspects:
                if not incidental.explain(place):
                    self._settle(place, imported.at(place.root, place.path))
        findings.description = inspection.describe({each.root for each in findings.on_demand}, self._scope).description
        return findings

    # What is compared

    def _may_import(self, name: str) -> bool:
        """Whether to import a module only to compare it. A library with an adapter is too large to be worth it."""
        is_known = is_opaque(name) and name.partition(".")[0] not in sys.stdlib_module_names
        return (
            not is_known
            and name not in standalone.MODULES
            and name not in ("__main__", "__mp_main__")
            and name not in self._edited
        )

    def _is_imported_by_workers(self, name: str) -> bool:
        """A module that goes by value, as one that was loaded from a path does, is imported only if code asks."""
        if name not in self._reach.imports or not self._may_import(name):
            return False
        module: Any = sys.modules.get(name)
        return name in self._reach.imported_late or not (type(module) is ModuleType and goes_by_value(module))

    def _compared_globals(self) -> list[Global]:
        carried_otherwise = set(map(id, own_objects()))

        @functools.cache
        def is_compared(name: str) -> bool:
            module = sys.modules.get(name)
            if name in self._edited or name.partition(".")[0] in ("sys", "envherd") or home_of(module) != name:
                return False
            return module is not None and has_run(module) and not goes_by_value(module)

        # An import hook may add names that no program could write, as pytest's does.
        named = (each for each in self._reach.globals if each.name.isidentifier() and each.name[:2] != "__")
        found = (each for each in named if is_compared(each.module))
        return sorted(
            each for each in found if id(walk.attribute(sys.modules[each.module], each.name)) not in carried_otherwise
        )

    def _within_limit(self, found: Iterable[Difference]) -> Iterator[Difference]:
        """The differences, but only so many for each indirect package.

        Each takes a millisecond to judge, and a compiler that has run differs in a hundred thousand places.
        """
        counts: collections.Counter[str] = collections.Counter()
        for each in found:
            root: Global = each.root
            package = root.module.partition(".")[0]
            counts[package] += self._scope.is_indirect(package)
            if counts[package] <= _MAX_INDIRECT_PLACES:
                yield each
            elif counts[package] == _MAX_INDIRECT_PLACES + 1 and not self._is_accepted(package):
                sentence = f"{package} differs in too many places to be compared."
                self._findings.unsure.insert(0, Watched(root, (), sentence, must_change=True))

    def _imports_of_control(self, loaded: set[str], suspects: list[DifferingPlace]) -> list[str]:
        """The worker's modules, and the program's installed ones that may have added to a place as they loaded."""
        hosts = {each.root.module.partition(".")[0] for each in suspects if not each.is_writable}
        hosts = {each for each in hosts if not is_opaque(each) and not is_users(sys.modules.get(each))}

        def is_wanted(name: str, module: Any) -> bool:
            if name in loaded or not hosts or is_users(module):
                return name in loaded
            return name.partition(".")[0] in hosts or not hosts.isdisjoint(packages_used(module))

        modules = [(name, module) for name, module in list(sys.modules.items()) if self._may_import(name)]
        return [
            *(name for name, module in modules if is_wanted(name, module)),
            *(each.root.module for each in suspects),
        ]

    # What a difference means

    def _is_accepted(self, name: str) -> bool:
        return any(name == each or name.startswith((f"{each}.", f"{each}[", f"{each}(")) for each in self._accepted)

    def _note_failed_imports(self, failed: dict[str, str]) -> None:
        for name, error in failed.items():
            if not self._is_accepted(name) and name.rpartition(".")[0] not in failed:
                sentence = f"Your program has imported {name}, and its workers cannot: {error}."
                self._note_missing(Watched(Global(name, "__name__"), (), sentence, must_change=True))

    def _note_missing(self, place: Watched, is_handle: bool = False) -> None:
        is_unsure = is_handle or self._scope.is_indirect(place.root.module)
        (self._findings.unsure if is_unsure else self._findings.settings).append(place)

    def _settle_without_control(self, place: DifferingPlace) -> bool:
        """Note a difference whose meaning is plain, or pass over it. False if only the control can tell."""
        if self._is_accepted(place.label) or place.is_bookkeeping or place.is_another_packages_patch:
            return True
        if not place.can_be_read or (self._initializer is not None and place.writers(among=self._initializer)):
            return True
        if place.ours is not None and place.ours.kind == GENERATOR and _entropy(place.value) >= LARGEST_SEED:
            self._findings.unseeded.append(place.value)
            return True
        if is_nothing(place.ours):  # the worker has made it on demand, unless the program has taken it away
            return place.is_writable
        if is_nothing(place.theirs) and place.is_writable:
            self._note_on_demand(place, must_change=False)
            return True
        return False

    def _settle(self, place: DifferingPlace, fresh: DescribedObject | None) -> None:
        """`fresh` is what the control has there."""
        findings = self._findings
        if any(each is not None and each.kind == UNKNOWN for each in (place.ours, place.theirs)):
            sentence = f"{place.label} could not be compared, for it is too large or keeps its state in C."
            findings.unsure.append(Watched(place.root, place.path, sentence, must_change=True))
        elif agree(fresh, place.ours):
            findings.from_variables = findings.from_variables or ("" if place.is_writable else place.label)
        elif agree(fresh, place.theirs):
            self._note_difference(place)
        elif is_nothing(fresh) or (fresh is not None and fresh.text == "{}"):
            # Both have made it on demand, and have made something else.
            if not place.is_in_a_handle and place.lies_in_something_writable:
                self._note_on_demand(place, must_change=False)
        elif place.ours is not None and place.ours.kind == GENERATOR:
            if _entropy(place.value) < LARGEST_SEED:  # the program has seeded what each process has unseeded
                self._note_on_demand(place, must_change=True)
            else:
                findings.unseeded.append(place.value)

    def _note_difference(self, place: DifferingPlace) -> None:
        """For a place at which the worker has what a fresh import gives."""
        if not place.is_writable:
            is_handle = place.is_in_a_handle or place.holds_a_handle
            self._note_missing(Watched(place.root, place.path, place.sentence, must_change=True), is_handle)
            return
        if not place.is_a_done_flag and not place.is_in_a_handle:
            theirs = place.theirs
            is_filled = theirs is not None and theirs.kind != TABLE and theirs.text not in _UNFILLED
            self._note_on_demand(place, must_change=is_filled or not place.is_tested_by_its_writer)

    def _note_on_demand(self, place: DifferingPlace, must_change: bool) -> None:
        findings = self._findings
        findings.unseeded += (each for each in place.generators if _entropy(each) >= LARGEST_SEED)
        if place.holds_a_handle:
            findings.handle = findings.handle or place.label
        elif place.holds_data or must_change:
            made = f"{place.label} was made on demand, and the workers do not have what your program has made."
            sentence = place.sentence if must_change else made
            file = inspection.file_behind(place.value)
            findings.on_demand.append(Watched(place.root, place.path, sentence, must_change, file))


def _entropy(generator: Any) -> float:
    """Of a NumPy generator. Any other does not show whether it was seeded, and gives NaN."""
    bits = getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", generator)
    entropy = getattr(seed_sequence(bits), "entropy", None)
    return entropy if isinstance(entropy, int) else float("nan")
