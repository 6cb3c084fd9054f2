"""A worker's `__main__`, which resolves the names of the caller's script without running it."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from envherd._program import walk
from envherd._program.reach import Reach
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import Sharing
from envherd._runtime.worker.inherit import nodes

_MAX_SIZE = 1 << 18
# Each name's pickle, or the reason that it has none.
Names = dict[str, bytes | str]


def capture(reach: Reach, local: bool, packed: list[pickling.PickledCode]) -> Names:
    """The script's code and small data, and whatever else workers' code may ask `__main__` for. Adds to `packed`."""
    names: Names = {}
    for name, value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).items()):
        asked = "__main__" in reach.names and name in reach.names
        is_code = callable(value) and (nodes.kind_of(value) == nodes.CODE or hasattr(type(value), "cache_info"))
        if name[:2] == "__" or not (asked or is_code or (name[0] != "_" and name != "In" and walk.is_plain(value))):
            continue
        rules = Sharing(local, max_size=None if asked else _MAX_SIZE)
        each = pickling.pack(value, name, rules)
        names[name] = str(each.problem or "it is shared") if each.problem or rules.connected else each.data
        if rules.stored and not each.problem:
            packed.append(each)
    return names


def install(names: Names) -> None:
    main = ModuleType("__main__")

    def find(name: str) -> Any:
        found = names.get(name, "the script has no such class, function or plain value")
        if isinstance(found, str):
            raise AttributeError(f"__main__.{name} is not in this worker: {found}. On Linux, pass inherit='all'.")
        return vars(main).setdefault(name, pickling.loads_outdated(found))

    vars(main).update(__getattr__=find, __dir__=lambda: list(names), __started_as__=sys.modules["__main__"])
    sys.modules["__main__"] = main
