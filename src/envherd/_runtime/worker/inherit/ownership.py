"""Tells a module's settings from the state that it keeps for its own process, by reading what its code assigns."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import re
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType

from envherd._runtime.worker.inherit.changes import Change
from envherd._runtime.worker.inherit.instructions import instructions
from envherd._runtime.worker.inherit.reach import nested, parts_of

MUTATORS = frozenset({"append", "add", "update", "setdefault", "extend", "insert", "pop", "clear", "remove", "popleft"})
_LIFECYCLE = re.compile(r"start|init|running|connect|open|launch|ready|active|alive|boot|patched|set_?up|install", re.I)


@dataclasses.dataclass(frozen=True)
class Effects:
    """What one function does with names: globals, attributes and constant keys alike.

    Attributes:
        passed: what it assigns straight from an argument.
        raised: what it sets to True, or to another constant.
        mutates: it changes some container in place.
    """

    name: str
    reads: frozenset[str]
    stores: frozenset[str]
    passed: frozenset[str]
    raised: frozenset[str]
    mutates: bool
    calls: bool


@functools.lru_cache(maxsize=1024)
def effects(code: CodeType) -> Effects:
    steps = instructions(code)
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    found: dict[str, set[str]] = {"reads": set(), "stores": set(), "passed": set(), "raised": set()}
    for at, step in enumerate(steps):
        name, source = step.argval, at - {"STORE_GLOBAL": 1, "STORE_ATTR": 2, "STORE_SUBSCR": 3}.get(step.opname, 0)
        if step.opname == "STORE_SUBSCR":
            name = steps[at - 1].argval if steps[at - 1].opname == "LOAD_CONST" else None
        if not isinstance(name, str):
            continue
        if source == at:
            found["reads"].add(name)
            continue
        found["stores"].add(name)
        if steps[source].opname == "LOAD_FAST" and steps[source].argval in arguments:
            found["passed"].add(name)
        elif steps[source].opname == "LOAD_CONST" and steps[source].argval:
            found["raised"].add(name)
    mutates = not MUTATORS.isdisjoint(code.co_names) or any(step.opname == "STORE_SUBSCR" for step in steps)
    calls = any(step.opname.startswith("CALL") for step in steps)
    return Effects(code.co_name, mutates=mutates, calls=calls, **{key: frozenset(each) for key, each in found.items()})


def _functions(module: ModuleType) -> Iterator[FunctionType]:
    queue, seen = list(vars(module).values()), set()
    for value in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) is FunctionType and value.__globals__ is vars(module):
            yield value
        elif issubclass(type(value), type) and getattr(value, "__module__", None) == module.__name__:
            queue += vars(value).values()
        elif issubclass(type(value), FunctionType | classmethod | staticmethod | property):
            queue += parts_of(value)


class Ownership:
    """What the functions of one module do to the names in `changes`."""

    def __init__(self, module: ModuleType, changes: Sequence[Change]) -> None:
        self._changes = changes
        names = {name for change in changes for name in change.names if isinstance(name, str)}
        codes = (code for function in _functions(module) for code in nested(function.__code__))
        texts = ((code, [each for each in code.co_consts if type(each) is str]) for code in codes)
        self._effects = [effects(code) for code, words in texts if not names.isdisjoint((*code.co_names, *words))]

    def writers(self, change: Change) -> list[Effects]:
        """The functions that may have made a change. A constructor assigns every attribute, and so shows nothing."""
        names = {name for name in change.names if isinstance(name, str)}
        candidates = (each for each in self._effects if each.name != "__init__" or change.container is not None)
        return [each for each in candidates if names & each.stores or (each.mutates and change.names[0] in each.reads)]

    def is_passed(self, change: Change) -> bool:
        """Whether it is what some function was given, and so the program's choice."""
        return any(_last_name(change) in each.passed for each in self.writers(change))

    def process_state(self, assigned: Collection[str]) -> list[Change]:
        """The changes that stand for something started in the caller: an engine, and all that was set with it."""
        own = [each for each in self._changes if _last_name(each) not in assigned and not self.is_passed(each)]
        starters = {
            writer
            for change in own
            for writer in self.writers(change)
            if None in change.payloads() or self._is_started_flag(change, writer)
        }
        stored = {name for writer in starters for name in writer.stores}
        return [
            change
            for change in own
            if _last_name(change) in stored or (None in change.payloads() and self.writers(change))
        ]

    def _is_started_flag(self, change: Change, writer: Effects) -> bool:
        name = _last_name(change)
        if name not in writer.raised or not writer.calls or not any(change.fresh is each for each in (False, None, 0)):
            return False
        guards = any(name in each.reads and (each is writer or writer.name in each.reads) for each in self._effects)
        others = [each for each in self._changes if each is not change and writer in self.writers(each)]
        return bool(_LIFECYCLE.search(name)) or (guards and not others)


def _last_name(change: Change) -> str:
    return next((name for name in reversed(change.names) if isinstance(name, str)), "")


def process_dependent(module: ModuleType, sources: Collection[str]) -> set[str]:
    """The names that a module's top level computes from `sources`, which are variables or other names."""
    try:
        statements = ast.parse(inspect.getsource(module)).body
    except (OSError, TypeError, SyntaxError):
        return set()
    found: set[str] = set()
    for statement in statements:
        for each in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            parts = list(ast.walk(each))
            words = {getattr(part, field, None) for part in parts for field in ("id", "attr", "name")}
            words.update(part.value for part in parts if isinstance(part, ast.Constant))
            if words.isdisjoint(sources) and words.isdisjoint(found):
                continue
            if isinstance(each, ast.FunctionDef):
                found.add(each.name)
            elif isinstance(each, ast.ImportFrom):
                found.update(alias.asname or alias.name for alias in each.names if alias.name in sources)
            else:
                found.update(
                    part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
                )
    return found
