"""Loads a light module without its package, whose `__init__` would import something heavy.

Adapters say which modules. If the package is imported later after all, it gets the modules that are already here.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType

# Each lists its library's in `MODULES`. They are imported by name, for they lie above the runtime.
_ADAPTERS = ("envherd._sb3.light_modules",)
MODULES = frozenset(name for adapter in _ADAPTERS for name in importlib.import_module(adapter).MODULES)
on_load: list[Callable[[ModuleType], None]] = []


class _Handover:
    """An import hook that answers the import of one module with the copy that is already loaded."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != self._module.__name__:
            return None
        sys.meta_path.remove(self)
        return importlib.machinery.ModuleSpec(name, self, origin=self._module.__file__)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module  # an import returns whatever it finds here afterwards


@functools.cache
def _load_alone(name: str) -> ModuleType | None:
    package, *path = name.split(".")
    home = None if package in sys.modules else importlib.util.find_spec(package)
    if home is None or home.origin is None:
        return None
    file = os.path.join(os.path.dirname(home.origin), *path) + ".py"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None or not os.path.isfile(file):
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for listener in on_load:
        listener(module)
    if package in sys.modules:  # this release of it does need its package, which has its own copy
        return None
    sys.meta_path.insert(0, _Handover(module))
    return module


def member(module: str, name: str) -> object:
    """A class or function from one of MODULES."""
    return getattr(sys.modules.get(module) or _load_alone(module) or importlib.import_module(module), name, None)
