"""Turns what the program's code writes into rules. docs/inheriting.md states them for users."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

from envherd._program import accessors, description, walk
from envherd._program.evidence import syntax
from envherd._program.evidence.program import SCRIPT, ProgramWrites
from envherd._program.evidence.reader import is_among
from envherd._program.evidence.stores import Given, Occasion, Origin, Variable
from envherd._program.installed import is_installed
from envherd._program.modules import attribute, home_of, is_users, packages_used
from envherd._program.reach import SET_BY_IMPORT, Reach
from envherd._program.rules import ANY, LEAVE, ObjectKey, Path, Rule
from envherd._program.traits import is_opaque
from envherd._program.walk import ATOMS, MISSING

# How far below a module's attribute places are looked for, and in how many objects.
_MAX_DEPTH = 6
_MAX_INSTALLED_DEPTH = 3
_MAX_OBJECTS = 5000
_MAX_INSTALLED_OBJECTS = 200
_METHODS = frozenset(map(id, walk.FUNCTIONS[1:]))
# A class statement calls these, without naming them.
_CLASS_HOOKS = ("__init_subclass__", "__new__")
# These hold nothing that a program could set.
_INERT = ATOMS | {ModuleType, type(len), type(str.join), type(str.__add__), type(vars(type)["__name__"])}


def is_users_code(value: Any) -> bool:
    """Whether a value is a function or a class that the user wrote."""
    kind = type(value)
    if kind is FunctionType:
        file = value.__code__.co_filename
        made_by_a_library = file.startswith("<") and not is_users(sys.modules.get(value.__module__))
        return not is_installed(file) and not made_by_a_library
    if kind in walk.FUNCTIONS:
        return any(type(part) is FunctionType and is_users_code(part) for part in walk.values(value))
    return issubclass(kind, type) and is_users(sys.modules.get(home_of(value)))


class Evidence:
    """Gives the rules for one module after another."""

    def __init__(self, reach: Reach, modules: dict[str, ModuleType], order: dict[str, int]) -> None:
        self._modules = modules
        self._program = ProgramWrites(reach, modules, order)
        self._reader = self._program.reader
        self._packages = frozenset(self._program.packages)
        self._searched = self._packages & _packages_of_workers(reach, modules)
        self._users = {name for name, module in modules.items() if is_users(module)} | {SCRIPT}
        self._installed = {
            name: module for name, module in modules.items() if name not in self._users and not is_opaque(name)
        }
        self._order = order
        self._plugins = self._find_plugins()
        self._unseen = {name for name in self._program.by_name if self.is_written_unseen(name)}
        for name in self._plugins:
            self._program.read_module(name)
        self._written = set(self._program.by_holder)
        # The ids of installed objects in which a look has found nothing.
        self._barren: set[int] = set()
        self._containers_read: set[int] = set()
        # A cache of a method would make a cycle, which holds all that was read until the next full collection.
        self._importers = functools.cache(functools.partial(_importers, modules))
        self._later_users = functools.cache(functools.partial(_later_users, self._installed))

    def _find_plugins(self) -> set[str]:
        """The installed modules that the program may have imported for what they add to another module.

        They are those that it names, and those that build on another package which it uses.
        """
        # Nearly everything builds on Gymnasium, and what is added to its registry is copied as a whole.
        hosts = {each for each in self._packages - self._users - {"gymnasium"} if not is_opaque(each)}

        def builds_on_a_host(name: str) -> bool:
            others = hosts - {name.partition(".")[0]}
            return bool(others) and not others.isdisjoint(_packages_used(self._modules[name]))

        return {name for name in self._installed if name in self._program.imported_by_user or builds_on_a_host(name)}

    def names_written(self, holder: Any) -> list[Any]:
        """The attributes or keys of an object that the user's code writes or deletes by name."""
        places = self._program.by_holder.get(id(holder), {})
        return [name for name, found in places.items() if any(each.store.by_user for each in found)]

    def is_set_by_program(self, holder: Any, name: str) -> bool:
        """Whether code that has run sets an attribute, and not under a guard."""
        found = self._program.by_holder.get(id(holder), {}).get(name, ())
        return self.is_written_unseen(name) or any(each.root and not each.store.guard for each in found)

    def is_written_unseen(self, name: str) -> bool:
        """Whether the program writes an attribute of this name, of an object that its code does not show."""
        return any(each.root for each in self._program.by_name.get(name, ()))

    def rules_of(self, name: str) -> dict[Path, Rule]:
        """The places in a module about which the code says something."""
        self._module = name
        self._by_user = is_users(self._modules[name])
        self._deep = self._by_user or name.partition(".")[0] in self._searched
        self._rules: dict[Path, Rule] = {}
        module = self._modules[name]
        if self._deep or self._may_hold_the_programs(module):
            self._visit(module, (), set())
        return self._rules

    def _may_hold_the_programs(self, module: ModuleType) -> bool:
        """A quick look, since a program may have loaded thousands of modules that it has never touched."""
        values = list(vars(module).values())
        for cls in [each for each in values if issubclass(type(each), type)]:
            members = vars(cls)
            home = members.get("__module__")
            if type(home) is str and home in self._users:
                return True
            if home == self._module:
                values += members.values()
        if id(module) in self._written or not self._written.isdisjoint(map(id, values)):
            return True
        values += [
            each.fget if type(each) is property else each.__func__ for each in values if id(type(each)) in _METHODS
        ]
        files = {each.__code__.co_filename for each in values if type(each) is FunctionType}
        return not all(map(is_installed, files - {"<string>"}))

    def _visit(self, holder: Any, path: Path, seen: set[int]) -> None:
        """Find the rules for an object and for all that it holds. For speed, the commonest values are tested first."""
        is_namespace = walk.is_a(holder, ModuleType | type)
        parts = self._parts(holder)
        rules_before = len(self._rules)
        written = self._program.by_holder
        if self._by_user or id(holder) in written or (self._deep and not self._unseen.isdisjoint(parts)):
            self._judge_places(holder, parts, path)
        for name, value in parts.items():
            kind = type(value)
            if kind in _INERT or (not path and name in SET_BY_IMPORT):
                continue
            if kind is FunctionType and id(value) not in written and is_installed(value.__code__.co_filename):
                if not (self._deep and "registry" in vars(value)):  # of `singledispatch`
                    continue
            elif issubclass(kind, type) and value.__name__ == name and home_of(value) == self._module:
                if len(path) < 3:
                    self._visit(value, (*path, name), seen)
                continue
            elif not self._by_user and self._is_the_users(value):
                rule = Rule(carry=True, named=is_namespace and kind in walk.FUNCTIONS)
                self._rules.setdefault((*path, _step(name)), rule)
                continue
            if self._is_worth_a_visit(value, path, 0 if is_namespace else len(seen)):
                # Each attribute has its own allowance, and an object that two of them hold has rules under both.
                within = set() if is_namespace else seen
                if id(value) not in within:
                    within.add(id(value))
                    self._visit(value, (*path, _step(name)), within)
        if self._by_user or is_namespace:
            return
        if walk.is_a(holder, dict) and any(type(key) is not str and is_users_code(key) for key in parts):
            self._rules.setdefault((*path, ANY), Rule(carry=True))
        if len(self._rules) == rules_before and len(path) == 1:
            self._barren.add(id(holder))

    def _is_the_users(self, value: Any) -> bool:
        """Whether it is the user's function or class; or, in a package that the program uses, an instance of one."""
        kind = type(value)
        if kind in walk.FUNCTIONS:
            return is_users_code(value)
        if issubclass(kind, type):
            return home_of(value) in self._users
        return self._deep and home_of(kind) in self._users

    def _is_worth_a_visit(self, value: Any, path: Path, visited: int) -> bool:
        kind = type(value)
        if id(value) not in self._program.by_holder:
            if not self._deep or id(value) in self._barren or (kind is not FunctionType and kind in walk.FUNCTIONS):
                return False
            if not self._by_user and (len(path) >= _MAX_INSTALLED_DEPTH or visited >= _MAX_INSTALLED_OBJECTS):
                return False
        if len(path) >= _MAX_DEPTH or visited >= _MAX_OBJECTS or issubclass(kind, ModuleType | type):
            return False
        return not description.is_ignored(value)

    def _parts(self, holder: Any) -> dict[Any, Any]:
        """What an object holds, by attribute, key or position."""
        if walk.is_a(holder, ModuleType | type):
            return dict(vars(holder))
        if self._by_user and accessors.is_filled_getter(holder):
            return {accessors.BEHIND: holder()}
        if type(holder) in walk.COLLECTIONS:
            return dict(enumerate(itertools.islice(holder, _MAX_OBJECTS)))
        if type(holder) is FunctionType:
            table = vars(holder).get("registry")
            return {**vars(holder), "registry": dict(table) if type(table) is MappingProxyType else table}
        parts = walk.attributes(holder)
        if walk.is_a(holder, dict):
            parts.update(itertools.islice(dict.items(holder), _MAX_OBJECTS))
        return parts

    def _judge_places(self, holder: Any, parts: dict[Any, Any], path: Path) -> None:
        is_object = not walk.is_a(holder, ModuleType | type)
        if is_object and description.holds_resource(holder):
            # What such an object keeps, a number included, is its own until the code shows otherwise.
            self._rules[(*path, ANY)] = LEAVE
        names = set(self._program.by_holder.get(id(holder), ()))
        if self._deep:
            names.update(self._unseen.intersection(parts))
        for cls in type(holder).__mro__ if is_object else ():
            names.update(self._program.by_holder.get(id(self._reader.instances.get(id(cls))), ()))
            for name in vars(cls).keys() & parts.keys():
                if type(vars(cls)[name]) is functools.cached_property:
                    self._rules[(*path, name)] = LEAVE
        if ANY in names and not self._by_user:  # any of its attributes may be one that the package makes on demand
            for name in parts if not is_object else ():
                self._read_package(holder, path, name)
            names.update(self._program.by_holder.get(id(holder), ()))
        for name in names:
            value = holder if name is ANY else parts.get(name, MISSING)
            if not self._by_user and any(self._is_evidence(each, value) for each in self._occasions(holder, name)):
                self._read_package(holder, path, name)
            if rule := self._judge(list(self._occasions(holder, name)), name, value):
                self._rules[(*path, name)] = rule

    def _occasions(self, holder: Any, name: Any) -> Iterator[Occasion]:
        by_holder = self._program.by_holder
        yield from by_holder.get(id(holder), {}).get(name, ())
        if self._deep:
            yield from (each for each in self._program.by_name.get(name, ()) if each.root)
        # What a class's methods do to any instance shows how this one keeps its state, but not who has set it.
        for cls in type(holder).__mro__:
            for each in by_holder.get(id(self._reader.instances.get(id(cls))), {}).get(name, ()):
                if each.store.guard is not None or Origin.HANDLE in each.store.origins:
                    yield each._replace(root="")

    def _read_package(self, holder: Any, path: Path, name: Any) -> None:
        """Read as much of an installed package as may make this place on demand, or add to it as it is imported."""
        if is_opaque(self._module):
            return
        word = next((each for each in reversed((*path, name)) if type(each) is str), "")
        for each in {word, *path[:1]}:
            self._program.read_functions_that_use(each, self._importers(self._module))
        if walk.is_a(holder, dict | list | set):
            self._read_later_imports(holder, {word})

    def _read_later_imports(self, holder: Any, words: set[str]) -> None:
        """Read the installed modules, imported after the package, whose text has the container or what fills it."""
        if id(holder) in self._containers_read:
            return
        self._containers_read.add(id(holder))
        words.update(self._program.functions_that_use(words, self._modules[self._module]))
        for found in self._program.by_holder.get(id(holder), {}).values():
            words.update(word for each in found for word in each.store.through)
        for name, text in self._later_users(self._module.partition(".")[0]):
            if any(word in text for word in words) or not words.isdisjoint(_CLASS_HOOKS):
                self._program.read_module(name)

    def _judge(self, occasions: list[Occasion], name: Any, value: Any) -> Rule | None:
        """The rule for one place, or None if the code says nothing of it. `value` is what it holds now."""
        # A statement that writes another constant has not made this value.
        possible = [each for each in occasions if each.store.constant is MISSING or _is(each.store.constant, value)]
        own_import = [each for each in possible if each.root == self._module and not each.store.guard]
        later = [each for each in possible if each not in own_import]
        guarded = [each for each in later if each.store.guard is not None]
        guarded_sites = {each.store.site for each in guarded}
        outright = [each for each in later if each.store.site not in guarded_sites and self._is_evidence(each, value)]
        if guarded:  # only a setter, or code that is known to have run, outweighs a guard
            outright = [each for each in outright if each.root or Origin.MADE not in each.store.origins]
            outright = [each for each in outright if self._is_direct(each) or not _may_be_a_handle(each, value)]
        if any(Origin.HANDLE in each.store.origins for each in possible) and type(value) in (
            int,
            dict,
            *walk.COLLECTIONS,
        ):
            named = any(each.root and each.root != self._module for each in outright)
            if not any(each.root and Origin.HANDLE not in each.store.origins for each in outright):
                guards = frozenset(each.store.guard.function for each in guarded if each.store.guard)
                return Rule(carry=False, named=named, guards=guards)
        if outright:
            has_run = any(each.root for each in outright)
            if has_run or not any(_variables([each]) or _is_process(each) for each in own_import):
                return self._set_outright(outright, occasions)
        if guarded:
            return self._made_on_demand([each for each in later if each.store.site in guarded_sites], guarded, value)
        if any(map(_is_process, own_import)):
            return LEAVE
        if self._by_user and (variables := _variables(own_import)):
            return Rule(carry=True, variables=variables)
        return None

    def _is_the_programs(self, occasion: Occasion) -> bool:
        """Whether the user's code leads to a store. The root "" is that of an installed function, read by itself."""
        return occasion.root in (None, SCRIPT) or is_users(sys.modules.get(occasion.root or ""))

    def _is_evidence(self, occasion: Occasion, value: Any) -> bool:
        """Whether a store is the program's, or a plugin's. A worker that does not import the plugin would lack it."""
        if self._is_the_programs(occasion):
            return True
        if occasion.root not in self._plugins or occasion.root == self._module or occasion.store.guard:
            return False
        came_with_the_package = self._order[occasion.root] <= self._order.get(self._module.partition(".")[0], -1)
        return not (came_with_the_package or _is_process(occasion) or _may_be_a_handle(occasion, value))

    def _is_direct(self, occasion: Occasion) -> bool:
        """Whether the user's code writes the place itself, from outside the module."""
        return occasion.store.by_user and occasion.store.module != self._module

    def _set_outright(self, outright: list[Occasion], every: list[Occasion]) -> Rule:
        run = [each for each in outright if each.root]
        shown = [each for each in run if each.store.holder is not None]
        by_script = [each for each in run if each.root == SCRIPT]
        given = any(type(origin) is Given for each in shown for origin in each.store.origins)
        direct = any(map(self._is_direct, shown))
        return Rule(
            carry=True,
            named=given or direct or (self._by_user and bool(shown)),
            chosen=given or direct,
            assigned=any(map(self._is_direct, by_script)),
            after=min((each.after for each in run), default=-1),
            writers=frozenset(each.root for each in every if each.root and each.root not in (SCRIPT, self._module)),
            variables=frozenset() if by_script else _variables(run),
        )

    def _made_on_demand(self, occasions: list[Occasion], guarded: list[Occasion], value: Any) -> Rule:
        """A worker makes it for itself, unless it would lack the program's arguments, or would never be asked to."""
        run = [each for each in occasions if each.root != self._module and each.root and self._is_the_programs(each)]
        given = [origin for each in run for origin in each.store.origins if type(origin) is Given]
        unasked = any(Origin.UNASKED in each.store.origins for each in run)
        guards = frozenset(each.store.guard.function for each in guarded if each.store.guard)
        if not unasked and all(each.function in self._reader.passed_by_workers for each in given):
            return Rule(carry=False, chosen=bool(given), guards=guards)
        is_flag = any(
            each.store.guard.has_effects and Origin.MADE not in each.store.origins
            for each in guarded
            if each.store.guard and is_among(each.store.place, each.store.guard.tested) and each.store.name is not ANY
        )
        if is_flag or any(_may_be_a_handle(each, value) for each in guarded):
            return Rule(carry=False, named=True, chosen=bool(given), guards=guards)
        return self._set_outright(run, occasions)._replace(named=True, assigned=False, guards=guards)


def _importers(modules: dict[str, ModuleType], name: str) -> list[ModuleType]:
    """A module, and those of its package that have imported it."""
    home = modules[name]
    package = name.partition(".")[0]
    relatives = (each for key, each in modules.items() if key.partition(".")[0] == package)
    return [home, *(each for each in relatives if id(home) in set(map(id, list(vars(each).values()))))]


def _later_users(installed: dict[str, ModuleType], package: str) -> list[tuple[str, str]]:
    """The name and the text of each module that was imported after a package, and is part of it or uses it."""
    later = list(itertools.dropwhile(lambda name: name != package, installed))[1:]
    users = (name for name in later if name.startswith(package + ".") or package in _packages_used(installed[name]))
    return [(name, syntax.text_of(str(attribute(installed[name], "__file__")))) for name in users]


def _packages_of_workers(reach: Reach, modules: dict[str, ModuleType]) -> set[str]:
    """Those that the workers are seen to import. Only these are worth searching for objects that the program has set.

    Should they import another, the comparison finds what they lack.
    """
    by_package = collections.defaultdict(list)
    for name, module in modules.items():
        by_package[name.partition(".")[0]].append(module)
    named = (*reach.imports, *reach.names, *map(home_of, reach.objects.values()))
    queue = list({name.partition(":")[0].partition(".")[0] for name in named})
    found = set()
    for package in queue:
        if package in by_package and package not in found and not is_opaque(package):
            found.add(package)
            queue += {each for module in by_package[package] for each in _packages_used(module)}
    return found


def _step(key: Any) -> Any:
    return key if walk.is_plain(key) else ObjectKey(id(key))


def _is(constant: Any, value: Any) -> bool:
    return type(constant) is type(value) and bool(constant == value)


def _may_be_a_handle(occasion: Occasion, value: Any) -> bool:
    """A number that a call has returned may stand for something that only this process has."""
    return type(value) is int and Origin.MADE in occasion.store.origins


def _is_process(occasion: Occasion) -> bool:
    return Origin.PROCESS in occasion.store.origins


def _variables(occasions: Iterable[Occasion]) -> frozenset[str]:
    return frozenset(origin.name for each in occasions for origin in each.store.origins if type(origin) is Variable)


@functools.lru_cache(maxsize=8192)
def _packages_used(module: ModuleType) -> frozenset[str]:
    return frozenset(packages_used(module))
