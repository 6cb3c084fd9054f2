"""Finds the differences that come from the order of a set or from objects' ids, which are each process's own."""

from __future__ import annotations

import sys
from typing import Any

from envherd._program import walk
from envherd._program.description import ORDER, Description, Path
from envherd._program.reach import Global
from envherd._runtime.inheriting.places import DifferingPlace, Program

# How far into an item is looked, to know it again at another position.
_DEPTH = 3


class IncidentalDifferences:
    """`control` has another hash seed than `worker`, unless the user has fixed one."""

    def __init__(self, program: Program, worker: Description, control: Description) -> None:
        self._program = program
        self._worker = worker
        self._control = control
        self._found: dict[tuple[Global, Path], bool] = {}

    def explain(self, place: DifferingPlace) -> bool:
        if not place.path:
            return self._is_left_by_a_loop(place)
        return any(self._is_incidental(place.root, place.path[:end]) for end in range(len(place.path)))

    def _is_left_by_a_loop(self, place: DifferingPlace) -> bool:
        """A module's loop over a set leaves the last string in a global, as one of pydantic's does."""
        if type(place.value) is not str or place.root in self._program.reach.spelled_out:
            return False
        held = walk.attributes(sys.modules[place.root.module]).values()
        return any(list(each)[-1] is place.value for each in held if type(each) in walk.SETS and each)

    def _is_incidental(self, root: Global, path: Path) -> bool:
        if (root, path) not in self._found:
            number = self._program.description.number_at(root, path)
            value: Any = None if number is None else self._program.describer.objects[number]
            judge = self._is_keyed_by_ids if type(value) is dict else self._is_from_a_set
            self._found[root, path] = judge(value, root, path)
        return self._found[root, path]

    def _is_keyed_by_ids(self, value: dict[Any, Any], root: Global, path: Path) -> bool:
        are_ids = all(type(key) is int and self._program.is_address(key) for key in list(value))
        return are_ids and _items(self._program.description, root, path) == _items(self._worker, root, path)

    def _is_from_a_set(self, value: Any, root: Global, path: Path) -> bool:
        if type(value) not in (list, tuple):
            return False
        ours = _items(self._program.description, root, path)
        theirs = _items(self._worker, root, path)
        if ours == theirs or sorted(ours) != sorted(theirs):
            return False
        # Two hash seeds often give a few strings the same order, so the control alone cannot tell for those.
        is_in_hash_order = all(type(each) is str for each in value) and list(set(value)) == list(value)
        return is_in_hash_order or _items(self._control, root, path) != theirs


def _items(description: Description, root: Global, path: Path) -> list[str]:
    def outline(number: int, depth: int) -> str:
        node = description.nodes[number]
        parts = (node.parts or {}).values() if depth else ()
        return f"{node.text}({', '.join(outline(part, depth - 1) for part in parts)})"

    holder = description.at(root, path)
    parts = {} if holder is None else holder.parts or {}
    return [outline(number, _DEPTH) for step, number in parts.items() if step != ORDER]
