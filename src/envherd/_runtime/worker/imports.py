"""Lets a worker act around the import of each module, whenever that happens."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Each is entered before a module's code runs, and left afterwards.
listeners: list[Callable[[ModuleType], contextlib.AbstractContextManager[object]]] = []
_waiting: dict[str, list[Callable[[], object]]] = {}


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        module.__loader__ = spec.loader = self._loader
        with contextlib.ExitStack() as stack:
            for listener in listeners:
                stack.enter_context(listener(module))
            spec.loader.exec_module(module)  # a listener may have chosen another
            for action in _waiting.pop(spec.name, ()):
                action()


class _Finder:
    def __init__(self, only: str | None = None) -> None:
        self._only = only

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if self._only not in (None, name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, found), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)
        return spec  # type: ignore[no-any-return]


_finder = _Finder()


def install() -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


@functools.cache
def install_for(name: str) -> None:
    """Watch the import of one module only. This is for the caller, whose other imports are left alone."""
    if name not in sys.modules and _finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder(name))


def around_whole_imports(wrapper: Callable[[str, Callable[[], ModuleType]], ModuleType]) -> None:
    """Have `wrapper(name, load)` make each import. When `load` returns, the module is wholly imported and unlocked.

    No public hook reaches that far, so this replaces the function that `import` calls for a module that it lacks.
    """
    machinery: Any = sys.modules["_frozen_importlib"]
    find_and_load = machinery._find_and_load

    def load(name: str, import_: Callable[[str], ModuleType]) -> Any:
        package = name.rpartition(".")[0]
        if package and package not in sys.modules and name not in sys.modules:
            import_(package)  # as it would be inside, but now it is an import of its own
        if name in sys.modules:
            return find_and_load(name, import_)
        return wrapper(name, functools.partial(find_and_load, name, import_))

    machinery._find_and_load = load


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Call `action` now if the module is loaded, and otherwise as soon as it is."""
    if name in sys.modules:
        action()
    elif action not in _waiting.get(name, ()):
        _waiting.setdefault(name, []).append(action)
