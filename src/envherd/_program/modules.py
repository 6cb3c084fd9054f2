"""Whose a module is, where a thing was defined, and which modules a worker would find by itself."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys
from types import FunctionType, ModuleType

from envherd._program import walk
from envherd._program.installed import is_installed

_module_of_class = vars(type)["__module__"].__get__


def attribute(module: object, name: str) -> object:
    """Read a module's attribute without waking a lazy module."""
    return walk.namespace(module).get(name)


def is_loaded(name: str) -> bool:
    """Whether a module is there, and no thread is still running it."""
    module = sys.modules.get(name)
    return module is not None and not getattr(attribute(module, "__spec__"), "_initializing", False)


def has_run(module: object) -> bool:
    """False for a module that stands in `sys.modules` but is run only on first use, as by `importlib`'s LazyLoader."""
    return module is not None and type(walk.in_class(type(module), "__getattribute__")) is not FunctionType


def is_lazy(module: object) -> bool:
    """Whether a module may set a name of its own when that is first asked for."""
    return "__getattr__" in walk.namespace(module) or walk.in_class(type(module), "__getattr__") is not walk.MISSING


def home_of(item: object) -> str:
    """The name of a module, or of the module that defines a function, a class or an object's class."""
    kind = type(item)
    if kind is FunctionType:
        return str(item.__module__)
    if issubclass(kind, ModuleType):
        return str(attribute(item, "__name__"))
    try:
        return str(_module_of_class(item if issubclass(kind, type) else kind))
    except AttributeError:  # C code has made the class, and has not said
        return ""


def is_at_home(cls: type) -> bool:
    """Whether a class is in its module under its name."""
    found: object = sys.modules.get(home_of(cls))
    for name in walk.qualified_name(cls).split("."):
        found = attribute(found, name)
    return found is cls


def packages_used(module: object) -> set[str]:
    """Those that a module has imported from, as its globals show."""
    return {home.partition(".")[0] for home in set(map(home_of, walk.attributes(module).values()))}


@functools.lru_cache(maxsize=4096)
def _found_at(name: str, file: str, search: tuple[str, ...]) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(name, list(search))
    return spec is not None and os.path.realpath(spec.origin or "") == os.path.realpath(file)


def search_path() -> list[str]:
    """`sys.path` with no entry that depends on the working folder."""
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def stray_packages() -> dict[str, str]:
    """The imported packages and extensions that `sys.path` no longer leads to, with their files.

    Neither can go by value, so workers are told where they are.
    """
    search = tuple(search_path())
    strays = {}
    for name, module in list(sys.modules.items()):
        file = attribute(module, "__file__")
        if "." in name or not isinstance(file, str) or attribute(module, "__name__") != name:
            continue
        pinned = attribute(module, "__path__") or file.endswith((".so", ".pyd"))
        if pinned and os.path.isfile(file) and not _found_at(name, file, search):
            strays[name] = os.path.abspath(file)
    return strays


def is_importable(module: ModuleType) -> bool:
    """Whether importing the module's name in a worker gives the same code."""
    name = module.__name__
    file = attribute(module, "__file__")
    if name in ("__main__", "__mp_main__"):
        return False
    package = name.rpartition(".")[0]
    if name.partition(".")[0] in sys.stdlib_module_names and not isinstance(file, str):
        return True
    if package and package not in sys.modules:
        return False
    if not isinstance(file, str):  # part of a package or an extension, or else made at run time
        return is_importable(sys.modules[package]) if package else attribute(module, "__spec__") is not None
    if not file.endswith(".py") or attribute(module, "__path__"):
        return True
    if package:
        return is_importable(sys.modules[package])
    return _found_at(name, file, tuple(search_path()))


def is_users(module: object) -> bool:
    """Whether a module is the user's own code."""
    file = attribute(module, "__file__")
    return not is_installed(file) if isinstance(file, str) else attribute(module, "__name__") == "__main__"


def is_users_function(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    is_generated = file == "<string>"  # as the methods of a library's dataclass are
    return function.__globals__.get("__name__") == "__main__" or not (is_generated or is_installed(file))


def is_users_class(cls: type) -> bool:
    """One that has travelled by value may have no module here."""
    home = home_of(cls)
    if home in sys.modules:
        return home == "__main__" or is_users(sys.modules[home])
    return any(type(each) is FunctionType and is_users_function(each) for each in walk.attributes(cls).values())
