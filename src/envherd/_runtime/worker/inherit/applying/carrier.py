"""Decides when a worker makes each setting: between imports, in the order in which the caller made them.

The worker imports what it needs by itself. Each time that an import has wholly ended, the module is compared with
the caller's, and each difference that is due is made. While the import of another module is still under way, a
difference is due only if the caller had made it before that import, and if making it imports nothing that the
caller did not have by then. So nothing here ever meets a module that is half done.
"""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from envherd._program import rules, walk
from envherd._program.modules import is_loaded, is_users
from envherd._program.rules import ANY, Path, Rule
from envherd._runtime.serialization import pickling, standalone
from envherd._runtime.worker import imports
from envherd._runtime.worker.inherit import inspection, libraries, script
from envherd._runtime.worker.inherit.applying.changes import Change, ChangeFinder
from envherd._runtime.worker.inherit.applying.repeats import Repeat
from envherd._runtime.worker.inherit.applying.slots import Contents, Hidden, Order
from envherd._runtime.worker.inherit.settings import OnCarry, Settings, Step, variable_hash


class _Importing(threading.local):
    def __init__(self) -> None:
        self.repeats: list[Repeat] = []


class Carrier:
    """One worker's use of the caller's `Settings`."""

    def __init__(self, settings: Settings, on_carry: OnCarry) -> None:
        self._settings = settings
        self._on_carry = on_carry
        self._finder = ChangeFinder()
        self._importing = _Importing()
        # A module is awaited until it is compared with the caller's. It has arrived once its import has ended.
        self._awaited = dict.fromkeys([*settings.steps, *settings.modules])
        self._arrived: dict[str, Any] = {}
        self._compared: dict[str, Any] = {}
        self._steps: list[Step] = []
        # An ordered set. Taking a change out of it is atomic, so two threads cannot both make it.
        self._pending: dict[Change, bool] = {}
        self._made: list[Change] = []
        self._left: list[Change] = []
        self._threads = threading.active_count()

    def install(self) -> None:
        script.install(self._settings.script)
        libraries.is_repeating = lambda: bool(self._importing.repeats)
        imports.around_whole_imports(self._import)
        standalone.on_load.append(lambda module: self._settle(module.__name__, module))
        self._settle()

    # Imports

    def _import(self, name: str, load: Callable[[], ModuleType]) -> ModuleType:
        """Run one import, and then make the settings that are due.

        A module that the caller lacks does not count as under way. So each module that it imports has its settings
        by the time that import returns.
        """
        if name not in self._settings.order:
            return load()
        repeat = Repeat(name)
        self._hold_back(repeat, self._compared)
        self._importing.repeats.append(repeat)
        try:
            module = load()
        finally:
            self._importing.repeats.pop()
            repeat.restore([*self._pending, *self._left])
        self._settle(name, module)
        return module

    def _hold_back(self, repeat: Repeat, modules: Iterable[str]) -> None:
        """Show a module that is about to run what it saw in the caller."""
        self._save_written(repeat, modules)
        # If a new thread runs, it may be using the settings. Then only those that this module writes are withdrawn.
        alone = threading.active_count() <= self._threads
        made = (each for each in self._made if type(each.slot) is not Hidden)
        early = [each for each in made if repeat.name in each.rule.writers or (alone and self._is_later(each, repeat))]
        repeat.withdraw(early)
        if repeat.name in self._settings.users:  # it may add to a list in a way that its code does not show
            for change in self._made:
                if type(change.slot) is Contents and type(change.slot.holder) is list:
                    repeat.save(change.slot)

    def _save_written(self, repeat: Repeat, modules: Iterable[str]) -> None:
        for module, path in self._settings.written.get(repeat.name, ()):
            if module in modules:
                with contextlib.suppress(Exception):  # the worker has something else there
                    repeat.save_place(self._compared[module], path)

    def _is_later(self, change: Change, repeat: Repeat) -> bool:
        """Whether the caller made a change after this import. What a module of the user's makes of it is carried."""
        return repeat.name not in self._settings.users and self._settings.order[repeat.name] <= change.rule.after

    def _is_due(self, change: Change) -> bool:
        if any(each.name in change.rule.writers or self._is_later(change, each) for each in self._importing.repeats):
            return False
        if type(change.slot) is Order:
            return not any(each is not change and each.slot.holder is change.slot.holder for each in self._pending)
        return self._may_import(self._needs(change), change.rule.after)

    def _needs(self, change: Change) -> list[str]:
        return [name for payload in self._finder.payloads(change) if payload for name in payload.needs]

    def _may_import(self, needs: Iterable[str], after: int) -> bool:
        """`after` is the place of the last module that the caller is known to have had when it used these."""
        order = self._settings.order
        under_way = [each.name for each in self._importing.repeats]
        came_first = all(after < order[name] for name in under_way)
        for name in needs if under_way else ():
            if any(_is_within(name, other) for other in under_way):
                return False
            if name not in sys.modules and not (came_first and order.get(name, after + 1) <= after):
                return False
        return True

    def _import_all(self, needs: Iterable[str]) -> None:
        order = self._settings.order
        for name in sorted(set(needs) - sys.modules.keys(), key=lambda name: order.get(name, len(order))):
            with contextlib.suppress(Exception):  # loading the value says why
                importlib.import_module(name)

    # Settling

    def _settle(self, name: str = "", module: Any = None) -> None:
        """Do all that is due, now that an import has ended."""
        under_way = [each.name for each in self._importing.repeats]
        if name in self._awaited:
            self._arrived[name] = module
        if not under_way:  # the fork server's modules, and those that other code has put there
            self._arrived.update((each, sys.modules[each]) for each in list(self._awaited) if is_loaded(each))
        for each in list(self._arrived):
            # What comes in with its package can have been set only after the package's import.
            if not any(_is_within(each, other) for other in under_way):
                self._take_on(each)
        for step in list(self._steps):
            if step in self._steps and self._may_import(step.payload.needs, -1):
                self._steps.remove(step)
                self._run(step)
        self._make_due()

    def _take_on(self, name: str) -> None:
        module = self._arrived.pop(name, None)
        # Each value in `_awaited` is None, so only the one thread that takes the name out goes on.
        if self._awaited.pop(name, name) is not None:
            return
        self._steps += self._settings.steps.get(name, ())
        if name not in self._settings.modules:
            return
        theirs, own_rules = self._settings.description(name, module)
        default = rules.CARRY if name in self._settings.carried_whole and is_users(module) else rules.LEAVE
        self._sort(list(self._finder.in_module(name, module, theirs)), own_rules, default)
        self._compared[name] = module
        for repeat in self._importing.repeats:
            self._save_written(repeat, [name])

    def _sort(self, changes: list[Change], own_rules: dict[Path, Rule], default: Rule) -> None:
        """Sort one module's differences into those to be made, and those to be left."""
        unmade: set[object] = set()
        for change in changes:
            rule = change.rule = _rule_of(change, own_rules, default)
            has_other_variables = any(
                variable_hash(name) != self._settings.variables.get(name) for name in rule.variables
            )
            if has_other_variables or change.in_doubt:
                self._left.append(change)
            elif not rule.carry or None in self._finder.payloads(change):
                unmade |= rule.guards
                self._left.append(change)
            else:
                self._pending[change] = True
        for change in changes:
            # A flag that says "this has been made" would keep the worker from making the part that it lacks.
            is_flag = change.node is not None and type(change.node.signature) is bool
            if is_flag and change.rule.guards & unmade and self._pending.pop(change, False):
                self._left.append(change)

    def _make_due(self) -> None:
        # Additions to containers come last, when the imports that the other values need have added what they will.
        while due := sorted(filter(self._is_due, list(self._pending)), key=lambda each: each.fresh is walk.MISSING):
            self._on_carry([each.label for each in due if type(each.slot) is not Order])
            for change in due:
                if change in self._pending:
                    self._import_all(self._needs(change))
                if self._pending.pop(change, False):
                    self._make(change)

    def _make(self, change: Change) -> None:
        try:
            for each in self._finder.still_to_make(change):
                if not each.in_doubt and None not in self._finder.payloads(each):
                    each.rule = change.rule
                    self._finder.make(each)
                    self._made.append(each)
        except Exception:
            self._left.append(change)

    def _run(self, step: Step) -> None:
        self._on_carry([step.label] if step.label else [])
        if step.variable and variable_hash(step.variable) != self._settings.variables.get(step.variable):
            return
        try:
            self._import_all(step.payload.needs)
            function, *arguments = pickling.loads_outdated(step.payload.data)
            function(*arguments)
        except Exception as error:
            inspection.warn(f"envherd: {step.label or 'a setting'} could not be set in the workers ({error!r}).")


def _is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(package + ".")


def _rule_of(change: Change, own_rules: dict[Path, Rule], default: Rule) -> Rule:
    if type(change.slot) in (Contents, Order):
        inner = own_rules.get((*change.path, ANY))
        if inner is not None and not inner.carry and not own_rules.get(change.path, rules.LEAVE).chosen:
            return inner
    return rules.rule_for_whole(own_rules, change.path, default)
