"""Which installed packages a comparison looks into."""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterable
from typing import Any

from envherd._program import program_thread, walk
from envherd._program.installed import launchers
from envherd._program.modules import attribute, home_of, is_users, packages_used
from envherd._program.reach import Reach
from envherd._program.traits import Trait, having, is_opaque

# A package of more modules has caches that are filled in ways that its code does not show.
_SMALL_PACKAGE = 25


def _package(module: str) -> str:
    return module.partition(".")[0]


def _launchers(modules: dict[str, Any]) -> set[str]:
    """The installed packages that have called the user's code, as pytest and IPython do.

    Their globals hold the state of their own run, which no worker has.
    """
    files = {code.co_filename for code in launchers(program_thread.running_code())}
    return {_package(name) for name, module in modules.items() if str(attribute(module, "__file__")) in files}


class Scope:
    """Every package but the opaque ones, the launchers, those that generate code, and numerical ones that go unnamed.

    Of those, only the functions and plain values are compared that followed code reads from them.
    """

    def __init__(self, reach: Reach, classes: Iterable[Any]) -> None:
        """`reach` is that of the workers' code, and `classes` are those of what a worker has built."""
        modules = dict(sys.modules)
        sizes = collections.Counter(map(_package, modules))
        own = {name for name in sizes if is_users(modules.get(name))}
        own.update(_package(home_of(each)) for each in classes if walk.in_class(each, "step") is not walk.MISSING)
        named = {name for module in filter(is_users, modules.values()) for name in packages_used(module)}
        named.update(map(_package, reach.imports))
        readable = {name for name in sizes if not is_opaque(name)}
        passed_over = _launchers(modules) | having(Trait.GENERATES_CODE) | (having(Trait.NUMERICAL) - named)
        self._skipped = (readable & passed_over) - own
        self._followed = readable - self._skipped
        self._indirect = {name for name in self._followed - own - named if sizes[name] > _SMALL_PACKAGE}

    def follows(self, module: str) -> bool:
        """Whether a module's code is followed, and its values are compared in depth."""
        return _package(module) in self._followed

    def skips(self, module: str) -> bool:
        """Whether even the objects of a module's classes go unopened."""
        return _package(module) in self._skipped

    def is_indirect(self, module: str) -> bool:
        """Whether it is of a large package that only other packages use. What differs there is seldom a setting."""
        return _package(module) in self._indirect

    def reach(self, roots: Iterable[Any], named_envs_only: bool = False) -> Reach:
        return Reach(roots, self.follows, self.skips, named_envs_only=named_envs_only)
