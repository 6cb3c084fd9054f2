"""Which installed packages a comparison looks into."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Iterable
from typing import Any

from envherd._program import program_thread, walk
from envherd._program.installed import is_installed
from envherd._program.modules import attribute, home_of, is_users, packages_used
from envherd._program.reach import Reach
from envherd._runtime.worker.inherit.libraries import is_opaque

# Numba or PyOpenGL take seconds to go through. A package of so few modules takes no time.
_SMALL_PACKAGE = 25


def _package(module: str) -> str:
    return module.partition(".")[0]


def _launchers(modules: dict[str, Any]) -> set[str]:
    """The installed packages that have called the user's code, as pytest and IPython do. They are full of their run."""
    outer = itertools.dropwhile(is_installed, (code.co_filename for code in program_thread.running_code()))
    files = set(filter(is_installed, outer))
    return {_package(name) for name, module in modules.items() if str(attribute(module, "__file__")) in files}


class Scope:
    """The packages of the envs, those that the user's code names, and all small ones, but not the launchers.

    Of any other, only the functions and plain values are compared that followed code reads from it.
    """

    def __init__(self, reach: Reach, classes: Iterable[Any]) -> None:
        """`reach` is that of the workers' code, and `classes` are those of what a worker has built."""
        modules = dict(sys.modules)
        packages = {_package(name) for name in reach.imports}
        named = {name for module in filter(is_users, modules.values()) for name in packages_used(module)}
        sizes = collections.Counter(map(_package, modules))
        small = {name for name, size in sizes.items() if size <= _SMALL_PACKAGE}
        packages |= named | small
        packages -= _launchers(modules)
        packages.update(_package(home_of(each)) for each in classes if walk.in_class(each, "step") is not walk.MISSING)
        self._followed = {name for name in packages if not is_opaque(name)}
        # The program may have set these, and a worker can import them at little cost in order to compare them.
        self._cheap_imports = named & small & self._followed
        self._skipped = {name for name in sizes if name not in packages and not is_opaque(name)}
        for name in [name for name in self._skipped if is_users(modules.get(name))]:
            self._skipped.remove(name)
            self._followed.add(name)

    def follows(self, module: str) -> bool:
        """Whether a module's code is followed, and its values are compared in depth."""
        return _package(module) in self._followed

    def skips(self, module: str) -> bool:
        """Whether even the objects of a module's classes go unopened."""
        return _package(module) in self._skipped

    def reach(self, roots: Iterable[Any], named_envs_only: bool = False) -> Reach:
        return Reach(
            roots, self.follows, self.skips, named_envs_only=named_envs_only, cheap_imports=self._cheap_imports
        )
