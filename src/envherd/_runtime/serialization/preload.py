"""Chooses the modules to import once, before workers are forked."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType

from envherd._program.installed import is_installed
from envherd._program.modules import home_of
from envherd._program.reach import Reach
from envherd._program.traits import Trait, having
from envherd._runtime.serialization import standalone
from envherd._runtime.serialization.pickling import PickledCode

_SHAREABLE = having(Trait.PRELOADED)
_ENV_ID = re.compile(r"[\w./-]+-v\d+")


def mentioned_envs(pickled: PickledCode) -> list[str]:
    """The registered Gymnasium ids that appear in a pickled, or in the functions that it names."""
    if "gymnasium" not in sys.modules:
        return []
    constants = [item.__code__.co_consts for item in pickled.code if isinstance(item, FunctionType)]
    text = repr(constants) + pickled.data[: 1 << 16].decode("latin-1")
    if "-v" not in text:
        return []
    # In a pickle the bytes around a string may be letters too, so look for ids inside each word.
    words = " ".join(_ENV_ID.findall(re.sub(r"[\w./-]{200,}", " ", text, flags=re.ASCII)))
    return [name for name in list(sys.modules["gymnasium"].registry) if name in words]


def _needs(item: object) -> Iterable[str]:
    """The modules that a worker imports for one thing in a pickle."""
    home = home_of(item)
    if issubclass(type(item), type | FunctionType):
        if home in standalone.MODULES and home in sys.modules:
            return [each for each in map(home_of, vars(sys.modules[home]).values()) if each != home]
        if "<locals>" in getattr(item, "__qualname__", "") and home.partition(".")[0] in _SHAREABLE:
            return []  # it goes by value, and all that it uses is in the pickle too
    return [home]


def modules_for(pickles: Iterable[PickledCode], reach: Reach) -> list[str]:
    """The shareable modules that loading and calling `pickles` is likely to import."""
    queue: list[str] = []
    for pickled in pickles:
        queue += (name for item in pickled.code for name in _needs(item))
        for name in mentioned_envs(pickled):
            entry = sys.modules["gymnasium"].registry[name].entry_point
            queue.append(entry.partition(":")[0] if isinstance(entry, str) else home_of(entry))
    # Also what is imported late, as by `import torch` in a constructor. Not if the code uses `os.environ`, for it may
    # set a variable that the import has to see.
    if "environ" not in reach.names:
        queue += (name for name in sorted(reach.imported_late) if name.partition(".")[0] in _SHAREABLE)
    seen = {"__main__"}
    chosen = []
    for name in queue:  # grows as the user's own modules lead to the packages that they use
        if name in seen:
            continue
        seen.add(name)
        package = name.partition(".")[0]
        if package in _SHAREABLE:
            chosen.append(name)
        elif package not in sys.stdlib_module_names and type(sys.modules.get(name)) is ModuleType:
            members = vars(sys.modules[name])
            installed = is_installed(str(members.get("__file__")))
            homes = map(home_of, list(members.values()))
            queue += (home for home in homes if not installed or home.partition(".")[0] in (package, *_SHAREABLE))
    return chosen
