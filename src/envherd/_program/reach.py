"""Finds the code, the objects and the globals that some code can get at. It errs towards finding too much.

A module's globals lead to nearly everything, so only the names that the code mentions are taken from them. The same
holds for the members of an installed class.
"""

from __future__ import annotations

import collections
import functools
import importlib.util
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from envherd._program import code, walk
from envherd._program.installed import is_installed
from envherd._program.modules import home_of, is_users, is_users_function, packages_used
from envherd._program.walk import is_a

# Code that mentions one of these can read a name that it does not spell out.
_READ_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
_READ_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "dir", "__dict__"})
# These lead to the import system, and so to any tool that has hooked into it.
SET_BY_IMPORT = frozenset({"__builtins__", "__loader__", "__spec__"})
_IMPORTERS = frozenset({"import_module", "__import__"})
# The strings of a longer container are data, and no names.
_MAX_NAMES = 1000
LIMIT = 50_000
_NO_ENVS: dict[str, Any] = {}


class Global(NamedTuple):
    """A name in a module."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Reach:
    """What some roots lead to.

    Attributes:
        objects: all that was found, by id.
        functions: those whose code was followed.
        names: the names and short strings in the user's code and data.
        numbers: the integers in the user's data.
        mentioned: `names`, and those in installed code.
        modules: the user's modules that were found, other than the script.
        globals: the names that the code can read from modules.
        spelled_out: those among them that a function names, and not merely some string elsewhere.
        imports: the modules that a process imports to load and run the code.
        imported_late: those among them that a function of the user's imports as it runs, or an entry point names.
        is_dynamic: the user's code may read attributes by names that it computes.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        follows: Callable[[str], bool] = lambda module: False,
        skips: Callable[[str], bool] = lambda module: False,
        limit: float = LIMIT,
        named_envs_only: bool = False,
    ) -> None:
        """The user's code is always followed. `follows` says of which installed modules the code is followed too.

        An object whose class is from a module that it `skips` leads only to the function that it wraps. Code that
        gets at Gymnasium's registry may compute any id, and so leads to every registered env, unless it is to lead to
        `named_envs_only`.
        """
        self._follows = functools.cache(follows)
        self._skips = skips
        self._walk = walk.Walk(limit)
        self.objects = self._walk.objects
        self.functions: list[FunctionType] = []
        self.names: set[str] = set()
        self.numbers: set[int] = set()
        self.mentioned: set[str] = set()
        self.modules: dict[str, ModuleType] = {}
        self.globals: set[Global] = set()
        self.spelled_out: set[Global] = set()
        self.imports: set[str] = set()
        self.imported_late: set[str] = set()
        self.is_dynamic = False
        self._namespaces = {id(walk.namespace(each)) for each in list(sys.modules.values()) if is_a(each, ModuleType)}
        if named_envs_only:
            self._namespaces.add(id(_registry()))
        # The modules whose globals are taken as the user's code names them.
        self._open_modules: list[ModuleType] = []
        # By name: the members of installed classes that no code has mentioned so far.
        self._unmentioned: dict[str, list[Any]] = collections.defaultdict(list)
        self._resolved: set[str] = set()
        self.add(roots)

    @classmethod
    def whole(cls, roots: Iterable[Any]) -> Reach:
        return cls(roots, limit=math.inf)

    @property
    def is_complete(self) -> bool:
        return self._walk.is_complete

    @functools.cached_property
    def lines(self) -> set[tuple[str, int]]:
        """The file and the first line of each function, and of all that is defined inside it."""
        return {(part.co_filename, part.co_firstlineno) for f in self.functions for part in code.nested(f.__code__)}

    def packages(self) -> set[str]:
        """Those that the code uses, either itself or through a module of an installed package that it uses."""
        homes = set(map(home_of, self.objects.values()))
        for home in list(homes):
            if (module := sys.modules.get(home)) is not None and not is_users(module):
                homes |= packages_used(module)
        return {home.partition(".")[0] for home in homes}

    def add(self, roots: Iterable[Any]) -> None:
        found = list(roots)
        self._note_names(found)
        self._note_imports(found)
        known = None
        while known != (size := len(self.objects) + len(self.mentioned) + len(found)):
            known = size
            self._walk.add(found, self._leads_to)
            found = [each for each in self._named() if id(each) not in self.objects and not walk.is_atom(each)]

    def _note_names(self, values: list[Any]) -> None:
        if len(values) <= _MAX_NAMES:
            names = [each for each in values if type(each) is str and len(each) < code.MAX_NAME]
            self.names.update(names)
            self.mentioned.update(names)
            self.numbers.update(each for each in values if type(each) is int)

    def _note_imports(self, values: list[Any]) -> None:
        """Code that goes by its name is imported where it arrives."""
        functions = (each for each in values if type(each) is FunctionType and "<" not in each.__qualname__)
        self.imports.update(map(home_of, (*functions, *(each for each in values if is_a(each, type | ModuleType)))))

    def _named(self) -> Iterator[Any]:
        """What the names so far stand for: members, globals, registered envs and entry points."""
        for name in self.mentioned.intersection(self._unmentioned):
            yield from self._unmentioned.pop(name)
        for module in self._open_modules:
            yield from self._read(module, self.names, is_a_guess=True)
        registry = _registry()
        for name in self.names - self._resolved:
            self._resolved.add(name)
            module_name, _, member = name.rpartition(":" if ":" in name else ".")
            if name in registry:
                yield registry[name]
            elif (home := sys.modules.get(module_name)) is not None:
                if ":" in name and is_users(home):
                    self.imports.add(module_name)
                    self.imported_late.add(module_name)
                yield from (home, *self._read(home, [member]))

    def _read(self, module: Any, names: Iterable[str], is_a_guess: bool = False) -> list[Any]:
        held = walk.namespace(module)
        found = (held.keys() & names) - SET_BY_IMPORT
        read = [Global(home_of(module), name) for name in found]
        self.globals.update(read)
        self.spelled_out.update(() if is_a_guess else read)
        return [held.get(name) for name in found]

    def _is_followed(self, module: str) -> bool:
        return module not in sys.modules or is_users(sys.modules[module]) or self._follows(module)

    def _leads_to(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is FunctionType:
            return self._of_function(value)
        if issubclass(kind, type):
            return self._of_class(value)
        if issubclass(kind, ModuleType):
            self._note_module(value)
            return ()
        # A worker has its own loggers and standard streams, and these would lead to the whole program.
        is_the_processes = issubclass(kind, logging.Logger) or value is sys.stdout or value is sys.stderr
        if kind is FrameType or value is sys.modules or id(value) in self._namespaces or is_the_processes:
            return ()
        if self._skips(home_of(kind)):
            return (walk.namespace(value).get("__wrapped__"),)
        found = walk.referents(value)
        self._note_names([*found, *dict.keys(value)] if kind is dict and len(value) <= _MAX_NAMES else found)
        return *found, kind

    def _note_module(self, module: ModuleType) -> None:
        name = home_of(module)
        if is_users(module) and name != "__main__":
            self.modules[name] = module
        if self._is_followed(name):
            self._open_modules.append(module)

    def _of_class(self, cls: type) -> Iterable[Any]:
        home = home_of(cls)
        bases = walk.mro(cls)[1:]
        if not self._is_followed(home):
            return bases
        module = sys.modules.get(home)
        found = [*bases, type(cls), *self._read(module, _global_name(walk.qualified_name(cls)))]
        members = walk.attributes(cls)
        if module is None or is_users(module):
            self._note_names([each for name, each in members.items() if name != "__module__"])
            return *found, *members.values(), module if home != "__main__" else None
        is_env = walk.in_class(cls, "step") is not walk.MISSING  # a program may call any method of one
        for name, member in members.items():
            if is_env or name in self.mentioned or name[:2] == "__":
                found.append(member)
            else:
                self._unmentioned[name].append(member)
        return found

    def _of_function(self, function: FunctionType) -> Iterable[Any]:
        found = walk.values(function)
        self._note_names(found)
        held = function.__globals__
        home = str(held.get("__name__"))
        is_own = not is_installed(function.__code__.co_filename)
        if not (is_own or self._follows(home)):
            return found
        self.functions.append(function)
        names = set(code.mentioned(function.__code__))
        self.mentioned |= names
        if is_own:
            self.names |= names
            self.is_dynamic |= not names.isdisjoint(_READ_ANY_ATTRIBUTE)
        wanted = names  # an attribute's name may pass for a global's, but there is too much installed code for `uses`
        if is_own:
            wanted = set(code.uses(function.__code__).globals if names.isdisjoint(_READ_ANY_GLOBAL) else held)
        if walk.namespace(module := sys.modules.get(home)) is held:
            found += self._read(module, {*wanted, *_global_name(function.__qualname__)})
            found.append(module if is_own and home != "__main__" else None)
        else:  # it has travelled by value
            found += (held.get(name) for name in wanted - SET_BY_IMPORT)
        found += self._read(sys.modules["builtins"], wanted - held.keys())
        found += self._imported_by(function, names if is_own else set())
        # As in `sim.physics.GRAVITY`. The list grows on the way.
        modules = set()
        for each in found:
            if is_a(each, ModuleType) and id(each) not in modules and each is not module:
                modules.add(id(each))
                reads_any = is_own and not names.isdisjoint(_READ_ANY_ATTRIBUTE) and is_users(each)
                is_script = home_of(each) == "__main__"
                found += self._read(each, list(walk.namespace(each)) if reads_any and not is_script else names)
        if is_own:
            self._note_names(found)
            self._note_imports(found)
        return found

    def _imported_by(self, function: FunctionType, names: set[str]) -> list[Any]:
        """The modules, among those that the program has, that a function imports. `names` are those in its code."""
        wanted = _imports(function, names)
        loaded = _loaded(wanted)
        self.imports.update(name for name in loaded if names or self._is_followed(name))
        self.imported_late.update(loaded if names else ())
        return [*map(sys.modules.get, loaded), *self._for_unseen_code(function, wanted)]

    def _for_unseen_code(self, function: FunctionType, wanted: set[str]) -> Iterator[Any]:
        """A part of another package that the program has not loaded may call any of its functions, as `get_config`."""
        own = str(function.__globals__.get("__name__")).partition(".")[0]
        unseen = {name.partition(".")[0] for name in wanted if _is_unloaded_module(name)}
        for package in unseen - {own}:
            if (module := sys.modules.get(package)) is not None and self._follows(package):
                held = walk.attributes(module)
                self.imports.add(package)
                yield from self._read(module, [name for name in held if type(held[name]) is FunctionType])


def _registry() -> Any:
    return walk.namespace(sys.modules.get("gymnasium")).get("registry", _NO_ENVS)


def _global_name(qualified: str) -> list[str]:
    """The one under which a worker finds a function or a class. One that a function has defined is sent whole."""
    return [] if "<locals>" in qualified else qualified.split(".")[:1]


def may_import(function: FunctionType) -> bool:
    """By a statement or by a call."""
    return code.has_import(function.__code__) or not _IMPORTERS.isdisjoint(code.mentioned(function.__code__))


def _imports(function: FunctionType, names: set[str]) -> set[str]:
    """The names that may be modules which a function imports. It may import any of `names` by a call."""
    imported = set(names) if not names.isdisjoint(_IMPORTERS) else set()
    for each in code.uses(function.__code__).imports if code.has_import(function.__code__) else ():
        try:
            name = importlib.util.resolve_name("." * each.level + each.module, function.__globals__["__package__"])
        except (ImportError, KeyError):
            name = each.module
        imported.update([name, name.partition(".")[0], *(f"{name}.{member}" for member in each.names)])
    return imported


def _loaded(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if sys.modules.get(name) is not None)


def _is_unloaded_module(name: str) -> bool:
    parent, _, last = name.rpartition(".")
    return name not in sys.modules and last not in walk.namespace(sys.modules.get(parent))


def variables(function: FunctionType) -> list[tuple[dict[str, Any], str]]:
    """The globals that one function of the user's can use, in its own module and in others of the user's.

    Each is given as its namespace and its name. It may have no value yet.
    """
    if not is_users_function(function):
        return []
    does = code.uses(function.__code__)
    names = set(code.mentioned(function.__code__))
    own = function.__globals__
    found = [(own, name) for name in (does.globals if names.isdisjoint(_READ_ANY_GLOBAL) else list(own))]
    held = [*(own.get(name) for _, name in found), *(sys.modules[name] for name in _loaded(_imports(function, names)))]
    seen = {id(own)}
    for each in held:  # it grows, as for `sim.physics.GRAVITY`
        if type(each) is ModuleType and is_users(each) and id(members := vars(each)) not in seen:
            seen.add(id(members))
            used = sorted(does.attributes | (members.keys() & names))
            found += ((members, name) for name in used)
            held += map(members.get, used)
    return [(namespace, name) for namespace, name in found if name[:2] != "__"]


def functions_in(module: ModuleType) -> Iterator[tuple[FunctionType, type | None]]:
    """The functions that a module defines, each with its class if it is a method."""
    queue: list[tuple[Any, type | None]] = [(value, None) for value in list(vars(module).values())]
    seen = set()
    for value, cls in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is FunctionType and value.__globals__ is vars(module):
            yield value, cls
        elif is_a(value, type) and home_of(value) == module.__name__:
            queue += ((member, value) for member in walk.values(value))
        elif is_a(value, walk.FUNCTIONS):
            queue += ((part, cls) for part in walk.values(value))
