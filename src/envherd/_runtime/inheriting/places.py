"""A place at which a worker differs from the program, and what can be told of it without another process."""

from __future__ import annotations

import abc
import functools
import os
import sys
from typing import Any

from envherd._program import walk
from envherd._program.code import Uses
from envherd._program.description import (
    CODE,
    DATA,
    GENERATOR,
    HANDLE,
    HOLDER,
    NATIVE,
    ORDER,
    TABLE,
    DescribedObject,
    Describer,
    Difference,
    Path,
)
from envherd._program.modules import is_lazy, is_users
from envherd._program.reach import Global, Reach
from envherd._program.traits import Trait, having, is_opaque
from envherd._runtime import system
from envherd._runtime.inheriting.writers import Writers, last_name, name_in
from envherd._runtime.worker.inherit.scope import Scope

# A smaller number is as likely to be a setting as an address.
LEAST_ADDRESS = 1 << 32


def label(root: Global, path: Path = ()) -> str:
    """The place as a program would write it."""
    return f"{root}{''.join(path)}".removesuffix(".__name__")


def is_nothing(node: DescribedObject | None) -> bool:
    return node is None or node.text == "None"


class Program:
    """The program's side of a comparison: its description, and the code that its workers can reach."""

    def __init__(self, describer: Describer, reach: Reach, scope: Scope) -> None:
        self.describer = describer
        self.description = describer.description
        self.reach = reach
        self.scope = scope

    @functools.cached_property
    def writers(self) -> Writers:
        return Writers(self.reach)

    @functools.cached_property
    def _mapped(self) -> list[range]:
        return system.machine.mapped_addresses()

    def is_address(self, number: int) -> bool:
        """Where the system does not say what is mapped, any number counts that `malloc` could have returned."""
        if number < LEAST_ADDRESS:
            return False
        if self._mapped:
            return any(number in each for each in self._mapped)
        is_round = number % (1 << 24) == 0 or number % 10**6 == 0  # as a program's constants are, and no address
        return number < 1 << 48 and number % 16 == 0 and not is_round


class DifferingPlace:
    """`ours` is what the program has there, and `theirs` what the worker has."""

    def __init__(self, difference: Difference, program: Program) -> None:
        self.root: Global = difference.root
        self.path = difference.path
        self.ours = difference.ours
        self.theirs = difference.theirs
        self.label = label(self.root, self.path)
        self._program = program
        self._is_shallow = not program.scope.follows(self.root.module)

    def _object(self, path: Path) -> Any:
        number = self._program.description.number_at(self.root, path)
        return None if number is None else self._program.describer.objects[number]

    @property
    def value(self) -> Any:
        """The program's object."""
        return self._object(self.path)

    @property
    def sentence(self) -> str:
        ours, theirs = ("not set" if each is None else each.text for each in (self.ours, self.theirs))
        return f"{self.label} is {ours} in your program, but {theirs} in its workers."

    @functools.cached_property
    def above(self) -> list[DescribedObject]:
        """The program's objects that hold it, outermost first."""
        nodes = (self._program.description.at(self.root, self.path[:end]) for end in range(len(self.path)))
        return list(filter(None, nodes))

    @functools.cached_property
    def within(self) -> list[DescribedObject]:
        """The program's value, and all that it holds."""
        return [] if self.ours is None else self._program.description.below(self.ours)

    def _objects_within(self, kind: int) -> list[Any]:
        nodes = self._program.description.nodes
        numbers = [self._program.description.number_at(self.root, self.path)]
        numbers += (number for each in self.within for number in (each.parts or {}).values())
        return [self._program.describer.objects[n] for n in numbers if n is not None and nodes[n].kind == kind]

    @property
    def generators(self) -> list[Any]:
        """The program's random generators that lie here."""
        return self._objects_within(GENERATOR)

    # Whose it is

    @property
    def is_in_a_handle(self) -> bool:
        return any(each.kind == HANDLE for each in self.above)

    @property
    def holds_a_handle(self) -> bool:
        """Whether the program's value holds anything that belongs to its process: a resource, an address or the pid."""
        if self.ours is not None and self.ours.kind == NATIVE:
            return True
        numbers = [int(each.text) for each in self.within if each.kind == DATA and each.text.isdecimal()]
        sets = (each for each in self._objects_within(TABLE) if walk.is_a(each, walk.SETS))
        numbers += (member for each in sets for member in walk.members(each)[:1] if type(member) is int)
        return (
            any(map(self._program.is_address, numbers))
            or os.getpid() in numbers
            or any(each.kind == HANDLE for each in self.within)
        )

    @property
    def holds_data(self) -> bool:
        return any(each.kind in (DATA, TABLE, CODE) for each in self.within)

    @property
    def is_another_packages_patch(self) -> bool:
        ours = self.ours
        if ours is None or is_users(sys.modules[self.root.module]) or walk.is_a(self.value, type(sys)):
            return False
        package = ours.home.partition(".")[0]
        is_foreign = package != self.root.module.partition(".")[0] and package not in sys.stdlib_module_names
        is_installed = ours.home in sys.modules and not is_users(sys.modules[ours.home])
        return is_foreign and is_installed and (ours.kind == CODE or (self._is_shallow and ours.kind != DATA))

    @property
    def is_bookkeeping(self) -> bool:
        """Whether Python, envherd or a library with an adapter has made the difference."""
        ours = self.ours
        theirs = self.theirs
        if ORDER in self.path:  # a dict that was filled from a set has another order in each process
            return True
        if theirs is not None and theirs.home.startswith("envherd."):  # as `warnings.showwarning` is
            return True
        if any(each.home.partition(".")[0] in having(Trait.ADAPTED_WHOLLY) for each in self.above):
            return True
        if not (is_nothing(ours) or is_nothing(theirs)):
            return self._is_shallow and not {each.kind for each in (ours, theirs) if each} & {CODE, DATA}
        if any(each is not None and each.text == f"the module {self.root}" for each in (ours, theirs)):
            return True  # an import has put a module into its package
        is_not_asked_for = is_lazy(sys.modules[self.root.module]) and not self.path and None in (ours, theirs)
        # A library's object fills its caches in code that has not been followed.
        is_a_cache = any(each.kind == HOLDER and _is_a_librarys(each) for each in self.above)
        return is_not_asked_for or is_a_cache or self.is_in_a_handle

    # What the workers' code can do with it

    @property
    def can_be_read(self) -> bool:
        """False for a member of a class, and for an attribute that one side lacks, if no code names it."""
        reach = self._program.reach
        if reach.is_dynamic or not reach.is_complete:
            return True
        steps = list(self.path[:1] if type(self._object(())) in (type, abc.ABCMeta) else ())
        steps += self.path[-1:] if is_nothing(self.ours) or is_nothing(self.theirs) else ()
        names = (name_in(step) for step in steps if not step.startswith((".<", ".__")))
        return all(name is None or name in reach.mentioned for name in names)

    def writers(self, among: Writers | None = None, depth: int | None = None) -> list[Uses]:
        """What each function does that can assign it, or the place that lies `depth` steps below its root."""
        path = self.path[:depth]
        value = self._object(path)
        is_container = depth is None and any(each and each.kind == TABLE for each in (self.ours, self.theirs))
        is_array = walk.in_class(type(value), "__setitem__") is not walk.MISSING and depth is None
        is_item = is_container or is_array or (bool(path) and name_in(path[-1]) is None)
        named = max((end for end, step in enumerate(path) if name_in(step)), default=None)
        holder = None if named is None else self._object(path[:named])
        in_instance = holder is not None and not walk.is_a(holder, type) and not path[named or 0].startswith(".<")
        return (among or self._program.writers).of(self.root, path, is_item, in_instance, walk.is_atom(value))

    def _is_writable(self, depth: int | None) -> bool:
        """A cache fills itself, and so does a `cached_property`. To draw from a generator changes it."""
        path = self.path[:depth]
        if path and path[-1].startswith("("):
            return True
        member = walk.in_class(type(self._object(path[:-1])), name_in(path[-1]) or "") if path else None
        return type(member) is functools.cached_property or bool(self.writers(depth=depth))

    @functools.cached_property
    def is_writable(self) -> bool:
        return (self.ours is not None and self.ours.kind == GENERATOR) or self._is_writable(None)

    @property
    def lies_in_something_writable(self) -> bool:
        return self.is_writable or any(map(self._is_writable, range(len(self.path))))

    @property
    def is_tested_by_its_writer(self) -> bool:
        """As in `if not started: ...; started = True`."""
        return any(last_name(self.root, self.path) in each.read for each in self.writers())

    @property
    def is_a_done_flag(self) -> bool:
        """It says "this has been done here". A switch that a context manager saves and sets again is none."""
        name = last_name(self.root, self.path)
        is_item = bool(self.path) and name_in(self.path[-1]) is None
        setters = (each for each in self.writers() if is_item or name in each.constants)
        return type(self.value) is bool and any(name in each.read for each in setters)


def _is_a_librarys(node: DescribedObject) -> bool:
    return is_opaque(node.home) and node.home.partition(".")[0] not in having(Trait.PLAIN_OBJECTS)
