"""Tells which of some functions can assign a place. If the workers' code can, a worker may yet make the value."""

from __future__ import annotations

import collections
import re
from types import FunctionType

from envherd._program import code
from envherd._program.description import Path
from envherd._program.reach import Global, Reach

_NAMED_STEP = re.compile(r"\.(?:<(?:variable|default) )?(\w+)>?")
_CONSTRUCTORS = ("__init__", "__post_init__", "__setstate__")


def name_in(step: str) -> str | None:
    """The attribute or variable that a step names. None for an item, or for a cache's result."""
    found = _NAMED_STEP.fullmatch(step)
    return found and found[1]


def last_name(root: Global, path: Path) -> str:
    return next(filter(None, map(name_in, reversed(path))), root.name)


def _only_indexes(does: code.Uses, name: str) -> bool:
    assigns = name in does.assigned or name in does.attributes or name in does.rebound
    return name in does.read and name not in does.handled and not assigns and not does.dynamic


class Writers:
    """It goes by names alone, so it finds too many and not too few."""

    def __init__(self, reach: Reach) -> None:
        self._by_name: dict[str, list[FunctionType]] = collections.defaultdict(list)
        self._found: dict[object, list[code.Uses]] = {}
        for function in reach.functions:
            own = function.__code__
            for name in {*own.co_freevars, *own.co_varnames, *code.mentioned(own)}:
                self._by_name[name].append(function)

    def of(self, root: Global, path: Path, is_item: bool, in_instance: bool, is_atom: bool) -> list[code.Uses]:
        """What each function does that can assign the place, or change it in place if it `is_item`.

        A constructor fills a new object, and so does not write to a place that is `in_instance`.
        """
        name = last_name(root, path)
        # Only a function of that module can assign a global by its bare name.
        module = None if any(map(name_in, path)) else root.module
        key = name, module, is_item, in_instance
        if key not in self._found:
            self._found[key] = self._find(*key)
        # To take an item does not replace it.
        is_own_item = bool(path) and name_in(path[-1]) is None and (len(path) == 1 or bool(name_in(path[-2])))
        if is_own_item and is_atom:
            return [does for does in self._found[key] if not _only_indexes(does, name)]
        return self._found[key]

    def _find(self, name: str, module: str | None, is_item: bool, in_instance: bool) -> list[code.Uses]:
        found = []
        for function in self._by_name.get(name, ()):
            if in_instance and function.__code__.co_name in _CONSTRUCTORS:
                continue
            does = code.uses(function.__code__)
            assigns_global = function.__globals__.get("__name__") == module and name in does.assigned
            assigns = assigns_global or name in does.attributes or name in does.rebound
            # `setattr(holder, "name", value)` mentions the name only as a string.
            if assigns or (does.changes_items if is_item else does.dynamic and name not in does.read):
                found.append(does)
        return found
