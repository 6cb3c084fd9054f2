"""Finds the lists and tuples that an import has filled from a set, whose order is each process's own."""

from __future__ import annotations

import functools
from typing import Any

from envherd._program.description import Description, Path
from envherd._program.reach import Global
from envherd._runtime.inheriting.places import DifferingPlace, Program

# How far into an item is looked, to know it again at another position.
_DEPTH = 3


class SetOrders:
    """`control` has another hash seed than `worker`, unless the user has fixed one."""

    def __init__(self, program: Program, worker: Description, control: Description) -> None:
        self._program = program
        self._worker = worker
        self._control = control
        self._is_from_a_set = functools.cache(self._find)

    def explain(self, place: DifferingPlace) -> bool:
        return any(self._is_from_a_set(place.root, place.path[:end]) for end in range(len(place.path)))

    def _find(self, root: Global, path: Path) -> bool:
        number = self._program.description.number_at(root, path)
        value: Any = None if number is None else self._program.describer.objects[number]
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
    return [] if holder is None else [outline(number, _DEPTH) for number in (holder.parts or {}).values()]
