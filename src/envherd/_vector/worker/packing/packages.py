"""The packages whose code envherd knows, and so does not look into.

To leave one out costs only speed: its envs get a process each. tests/vector/test_known_packages.py tests each entry.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from envherd._program.modules import home_of
from envherd._program.traits import Trait, having
from envherd._program.walk import ATOMS
from envherd._vector.worker.packing.process_settings import SETTERS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PACKABLE_ENVS = having(Trait.PACKABLE_ENVS)
NEVER_DRAW = having(Trait.NEVER_DRAWS)
WRAPPERS = having(Trait.PACKABLE_WRAPPERS)
STATELESS = having(Trait.PACKABLE_WRAPPERS | Trait.STATELESS)
# Packages that are stateless but for these names, each of which sets something for the whole process.
STATELESS_EXCEPT = {"numpy": _names("set_numeric_ops set_string_function seterrobj").union(SETTERS["numpy"])}
# Packages of which only these names are so, and the constants. OpenCV, for one, has a generator that cannot be saved.
STATELESS_ONLY = {
    "cv2": _names("GaussianBlur blur copyMakeBorder cvtColor flip medianBlur resize rotate threshold"),
    "logging": _names("debug error getLogger info warning"),
    "reprlib": _names("__repr__ recursive_repr"),  # from Python 3.13 on, it wraps each dataclass's `__repr__`
    "time": _names("monotonic perf_counter time"),
    "warnings": _names("warn"),
    "_warnings": _names("warn"),
}
KNOWN = STATELESS.union(STATELESS_EXCEPT, STATELESS_ONLY)
_UNNAMED = "a native function"


def module_of(value: Any) -> str:
    """The module that defines a function, a class, a module, or an object's class."""
    if type(value) is FunctionType:  # `functools.wraps` changes `__module__`, and so would hide a patch
        return str(value.__globals__.get("__name__"))
    if type(value) is not BuiltinFunctionType:
        return home_of(value)
    if value.__module__ or value.__self__ is not None:
        return str(value.__module__ or home_of(value.__self__))
    # OpenCV's functions do not say where they are from.
    return "cv2" if getattr(sys.modules.get("cv2"), value.__name__, None) is value else _UNNAMED


def package_of(value: Any) -> str:
    """The top-level package of `module_of`."""
    return module_of(value).partition(".")[0]


def comes_from(value: Any, modules: frozenset[str]) -> bool:
    """Whether it is defined in one of these modules, or below one."""
    parts = module_of(value).split(".")
    return any(".".join(parts[: count + 1]) in modules for count in range(len(parts)))


def stateful_use(value: Any, attributes: Sequence[str] = ()) -> str | None:
    """For something from a `KNOWN` package: its name, if it may reach state of the whole process.

    Of a module, only the chain of `attributes` is used. If there is none, all of the module may be.
    """
    package = package_of(value)
    if package in STATELESS:
        return None
    if not isinstance(value, ModuleType):
        name = value.__name__
    elif not attributes:
        return package
    elif attributes[0] in vars(value) and type(vars(value)[attributes[0]]) in ATOMS:
        return None
    else:
        name = attributes[0]
    if package in STATELESS_EXCEPT:
        stateful = STATELESS_EXCEPT[package].intersection([name, *attributes])
        return f"{package}.{min(stateful)}" if stateful else None
    return None if name in STATELESS_ONLY[package] else f"{package}.{name}"
