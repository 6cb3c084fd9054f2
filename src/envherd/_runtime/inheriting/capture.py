"""In the caller: describes its modules' attributes, for workers to compare with their own.

Of the user's modules all is described. Of an installed one, only the places for which there is a rule.
"""

from __future__ import annotations

import enum
import pickle
import sys
import threading
import warnings
from collections.abc import Collection
from contextvars import ContextVar
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from envherd._program import accessors, description, rules, walk
from envherd._program.evidence.verdicts import Evidence, is_users_code
from envherd._program.modules import attribute, home_of, is_users
from envherd._program.reach import Reach
from envherd._program.rules import ANY, Path, Rule
from envherd._program.traits import Trait, having
from envherd._program.walk import ATOMS
from envherd._runtime.inheriting.describing import SettingsDescriber, Subject
from envherd._runtime.worker.inherit import libraries, nodes, script
from envherd._runtime.worker.inherit.nodes import Node
from envherd._runtime.worker.inherit.settings import Settings, variable_hashes

_SCRIPTS = ("__main__", "__mp_main__")
_CARRIED_OTHERWISE = having(Trait.RUNTIME | Trait.ADAPTED_WHOLLY)


class Capture:
    """One look at every loaded module.

    Attributes:
        describer: has what the settings refer to, and the first of them that only a snapshot can give.
        lost: a sentence for each setting of a library that could not be read or pickled.
    """

    def __init__(self, reach: Reach, local: bool, edited: Collection[str]) -> None:
        """In an `edited` module a difference may be the edit, so only what the program is seen to set is carried."""
        self._reach = reach
        self.describer = SettingsDescriber(local)
        loaded = dict(sys.modules)
        order = {name: place for place, name in enumerate(loaded)}
        modules = {name: each for name, each in loaded.items() if _is_plain_module(name, each)}
        users = {name for name, each in modules.items() if is_users(each)}
        steps, self.lost = libraries.steps()
        self.settings = Settings({}, steps, {}, order, users, users - set(edited), {}, variable_hashes())
        with warnings.catch_warnings(), walk.without_collection():
            warnings.simplefilter("ignore")  # looking at a deprecated thing is no use of it
            self._evidence = Evidence(reach, modules, order)
            self._look_at(modules)
            self.settings.script = script.capture(reach, local, self.describer.packed)

    def _look_at(self, modules: dict[str, ModuleType]) -> None:
        # By id: the objects that are carried in another way or not at all, and those that installed modules hold.
        self._foreign = set(map(id, libraries.own_objects()))
        self._installed: set[int] = set()
        for name, module in modules.items():
            if name not in self.settings.users:
                held = list(vars(module).values())
                if name.partition(".")[0] in _CARRIED_OTHERWISE:
                    self._foreign.update(map(id, filter(_can_change, held)))
                else:
                    self._module(name, module)
                    self._installed.update(map(id, held))
                    self._installed -= {id(vars(module).get(path[0])) for path in self._rules if len(path) == 1}
        for name, module in modules.items():
            if name in self.settings.users:
                self._module(name, module)

    def _module(self, name: str, module: ModuleType) -> None:
        self._name = name
        self._whole = name in self.settings.carried_whole
        self._rules: dict[Path, Rule] = self._evidence.rules_of(name)
        if not self._rules and not self._whole:
            return
        telling = [path for path, rule in self._rules.items() if rule.carry or rule.named or rule.chosen]
        self._with_rules = {path[:end] for path in telling for end in range(1, len(path) + 1)}
        found = self._namespace(module, ()) if self._whole or telling else {}
        if not found:
            return
        self.settings.modules[name] = pickle.dumps((found, self._rules), 5)
        for path, rule in self._rules.items():
            for writer in rule.writers if rule.carry and not rule.variables and path[0] in found else ():
                self.settings.written.setdefault(writer, []).append((name, path))

    def _namespace(self, holder: Any, path: Path) -> dict[str, Node]:
        """The attributes of a module or class, without the code that is where its file put it."""
        members = dict(vars(holder))
        written = self._evidence.names_written(holder)
        found = {name: Node(nodes.DELETED, None) for name in written if type(name) is str and name not in members}
        if "__bases__" in found:
            found["__bases__"] = self._describe(holder.__bases__, (*path, "__bases__"))
        for name, value in members.items():
            here = (*path, name)
            has_rule = here in self._with_rules
            if not (has_rule or self._whole or (*path, ANY) in self._with_rules) or not isinstance(name, str):
                continue
            if id(value) in self._foreign or nodes.is_ignored(value):
                continue
            if issubclass(type(value), type) and home_of(value) == self._name and value.__name__ == name:
                if len(path) < 3:
                    found[name] = Node(nodes.CODE, nodes.code_signature(value), self._namespace(value, here))
            elif has_rule or not self._came_with_the_file(holder, name, value):
                # The package's object, under a name of the user's.
                if self._whole and id(value) in self._installed and _can_change(value):
                    self._rules.setdefault((*here, ANY), rules.LEAVE)
                found[name] = self._describe(value, here)
                if self._whole and self._is_used(name):
                    is_written = (*here, accessors.BEHIND) in self._with_rules
                    behind = accessors.read(value, self._evidence.is_set_by_program, is_written)
                    if behind is not walk.MISSING:
                        found[name + accessors.BEHIND] = self._describe(behind, here)
        return found

    def _came_with_the_file(self, holder: Any, name: str, value: Any) -> bool:
        if issubclass(type(holder), enum.EnumMeta):  # its tables are the standard library's business
            return True
        if is_users_code(value):
            return self._is_bare_definition(holder, name, value)
        if name[:2] == "__" == name[-2:]:
            return True
        if type(value) in (classmethod, staticmethod, property):
            value = walk.values(value)[0]
        if issubclass(type(value), ModuleType):
            return True
        is_code = issubclass(type(value), FunctionType | BuiltinFunctionType | type) or hasattr(type(value), "__get__")
        return is_code and not self._whole

    def _is_bare_definition(self, holder: Any, name: str, value: Any) -> bool:
        """Whether it is a function where its `def` put it, with nothing on it that a program could have changed."""
        if type(value) is not FunctionType or value.__closure__ or value.__defaults__ or value.__kwdefaults__:
            return False
        is_at_home = value.__globals__ is vars(sys.modules[self._name]) and value.__code__.co_name == name
        owner = holder.__qualname__ if issubclass(type(holder), type) else ""
        if not is_at_home or value.__qualname__.rpartition(".")[0] != owner:
            return False
        return not self._evidence.names_written(value) and not any(map(self._evidence.is_written_unseen, vars(value)))

    def _is_used(self, name: str) -> bool:
        """Whether the workers' code names an attribute of this module."""
        return name in self._reach.names and self._name in self._reach.modules

    def _describe(self, value: Any, path: Path) -> Node:
        default = rules.CARRY if self._whole else rules.LEAVE
        # What the program sets in such a variable travels by itself, and is no reason to send the variable.
        is_read_behind = self._whole and walk.is_a(value, (ContextVar, threading.local))
        find_rule = rules.rule_for if is_read_behind else rules.rule_for_whole
        subject = Subject(
            label=".".join((self._name, *path)),
            rule=find_rule(self._rules, path, default),
            by_user=self._name in self.settings.users,
            used=self._is_used(path[-1]),
        )
        return self.describer.describe(value, subject, self._evidence)


def _is_plain_module(name: str, module: object) -> bool:
    """Not the script, an alias, or an object that stands in for a module and may wake when it is looked at."""
    return type(module) is ModuleType and attribute(module, "__name__") == name and name not in _SCRIPTS


def _can_change(value: Any) -> bool:
    kind = type(value)
    return kind not in ATOMS and kind not in (tuple, frozenset) and not issubclass(kind, description.CODE_TYPES)
