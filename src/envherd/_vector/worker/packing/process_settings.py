"""The settings that libraries keep for a whole process, and that each packed env must have to itself."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from envherd._program import code, walk
from envherd._program.modules import attribute, is_loaded

_CALLBACKS = ("act_bias", "act_dyn", "act_gain", "contactfilter", "control", "passive", "sensor", "time")
# By library, the name of each setter with that of its getter. A getter's dict holds the setter's keywords.
SETTERS = {
    "numpy": {
        "seterr": "geterr",
        "seterrcall": "geterrcall",
        "set_printoptions": "get_printoptions",
        "setbufsize": "getbufsize",
    },
    "mujoco": {f"set_{name}": f"get_{name}" for name in (*(f"mjcb_{each}" for each in _CALLBACKS), "mju_user_warning")},
    "torch": {"set_default_dtype": "get_default_dtype"},
}
SETTER_NAMES = frozenset(name for setters in SETTERS.values() for name in setters)

# By library and setter.
Settings = dict[tuple[str, str], Any]


def read(just_run: object = None) -> Settings:
    """Those of the libraries that have been imported, as the module that has `just_run` nearly has.

    Halfway through its import, torch has its getters, but they fail.
    """
    found = {}
    for library, setters in SETTERS.items():
        is_ready = is_loaded(library) or (just_run is not None and sys.modules.get(library) is just_run)
        for setter, getter in setters.items() if is_ready else ():
            if callable(get := attribute(sys.modules[library], getter)):
                found[library, setter] = get()
    return found


def changed(before: Settings, just_run: object = None) -> Settings:
    """Those that are no longer as `read` gave them. `before` gains the libraries that have been imported since."""
    return {key: value for key, value in read(just_run).items() if before.setdefault(key, value) != value}


def are_alike(several: list[Settings]) -> bool:
    """A callback counts only if it can read nothing but its arguments, as `lambda _: None`. Its code then tells all."""
    if any(callable(value) and not _is_self_contained(value) for each in several for value in each.values()):
        return False
    forms = [{key: getattr(value, "__code__", value) for key, value in each.items()} for each in several]
    return all(each == forms[0] for each in forms)


def _is_self_contained(callback: Any) -> bool:
    return type(callback) is FunctionType and not walk.values(callback) and not any(code.mentioned(callback.__code__))


def apply(settings: Mapping[tuple[str, str], Any]) -> None:
    for (library, name), value in settings.items():
        setter = getattr(sys.modules[library], name)
        if isinstance(value, dict):
            setter(**value)
        else:
            setter(value)
