"""An evaluator's `policy_fn`, pickled anew for each generation."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from envherd._episodes.saved_state import reachable
from envherd._program import description, reach, walk
from envherd._program.modules import home_of, is_at_home, is_users
from envherd._runtime.options import Options
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.serialization.sharing import Call
from envherd._runtime.serialization.unpicklable import ADVICE
from envherd._runtime.supervision import inheritance


def _after_setting(values: list[tuple[Any, str, Any]], policy_fn: Any) -> Any:
    for holder, name, value in values:
        setattr(holder, name, value)
    return policy_fn


def _is_imported(name: Any) -> bool:
    """Whether it is a module of the user's that workers import."""
    module = sys.modules.get(name)
    return module is not None and is_users(module) and not pickling.goes_by_value(module)


def _variables(policy_fn: object) -> Iterator[tuple[Any, str]]:
    """The globals and class attributes of such modules that it refers to, each as its module or class and its name."""
    for value in reachable(policy_fn, with_globals=True).values():
        for namespace, name in reach.variables(value) if type(value) is FunctionType else ():
            home = namespace.get("__name__")
            if name in namespace and _is_imported(home) and vars(module := sys.modules[str(home)]) is namespace:
                yield module, name
        if isinstance(value, type) and is_at_home(value) and _is_imported(home_of(value)):
            data = (name for name, each in vars(value).items() if not walk.is_a(each, description.CODE_TYPES))
            yield from ((value, name) for name in data if not name.startswith(("__", "_abc_")))


class PolicyCode:
    """A script's function brings its globals along in its pickle, but a module's goes by name. So each variable of the
    user's modules that `policy_fn` refers to is sent with it, once the program has changed that variable. The others
    are left alone, because an initializer may have set them in the worker.

    Attributes:
        first: what the workers start with. Later pickles refer to what was inherited through it.
        latest: what `update` last made.
    """

    def __init__(self, policy_fn: object, options: Options) -> None:
        self._policy_fn = policy_fn
        self._options = options
        self.first = self.latest = self._pack(policy_fn)
        self._is_inherited = self.first.problem is not None
        self._unchanged = {} if options.in_process else self._pack_variables()

    def _pack(self, value: object) -> PickledCode:
        code = inheritance.pack(value, "policy_fn", self._options)
        code.always_copied = not self._options.in_process
        return code

    def _pack_variables(self) -> dict[tuple[Any, str], PickledCode]:
        """Without those that workers can only inherit, such as a lock."""
        packed = {place: self._pack(vars(place[0])[place[1]]) for place in _variables(self._policy_fn)}
        return {place: code.check() for place, code in packed.items() if code.problem is None}

    def update(self) -> None:
        if self._options.in_process:  # the service has the very object
            return
        now = self._pack_variables()
        same = [place for place, code in self._unchanged.items() if place in now and now[place].data == code.data]
        self._unchanged = {place: now.pop(place) for place in same}
        changed = [(holder, name, code.loaded) for (holder, name), code in now.items()]
        code = self._pack(Call(_after_setting, changed, self._policy_fn) if changed else self._policy_fn)
        if self._is_inherited and code.problem is not None:
            code.inherit()
        else:
            code.check(f"{ADVICE} Workers can inherit such an object only as they start, so make a new Evaluator.")
        self.latest = code
