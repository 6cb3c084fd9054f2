"""Names the part of a value that keeps it from being sent, by the variables that lead there."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from envherd._program import walk
from envherd._program.code import uses
from envherd._program.modules import home_of, is_users
from envherd._program.reach import Reach
from envherd._program.walk import Form

_MAX_TRIES = 2000
ADVICE = "Such an object cannot leave its process: make it where it is used, or leave it out."
_WORDS = {
    Form.ATTRIBUTE: "the attribute {!r}",
    Form.KEY: "the key {!r}",
    Form.POSITION: "item {}",
    Form.VARIABLE: "the variable {!r}",
    Form.DEFAULT: "the default of {!r}",
    Form.ARGUMENT: "the argument {!r}",
    Form.RESULT: "the result for {!r}",
}
# Python's own attributes of a class are not pickled.
_NOT_PICKLED = ("__dict__", "__weakref__", "__builtins__", "_abc_impl")


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    """Each thing that is pickled along with `value`, and what a user would call it."""
    for form, key, part in walk.parts(value):
        if form is Form.ARGUMENT and type(key) is int:
            yield f"argument {key}", part
        elif form is not Form.ATTRIBUTE or key not in _NOT_PICKLED:
            yield _WORDS[form].format(key), part
    if type(value) is FunctionType:
        names = (name for name in uses(value.__code__).globals if name in value.__globals__)
        yield from ((f"the global {name!r}", value.__globals__[name]) for name in names)
    else:
        yield from (
            (f"the base {base.__name__}", base) for base in (walk.mro(value)[1:] if walk.is_a(value, type) else ())
        )
        yield f"the class {type(value).__name__}", type(value)


def name_within(roots: list[Any], reach: Reach, target: object) -> str:
    """What the user calls the outermost object of a library in which `target` lies. `reach` is that of `roots`."""
    of_modules = (each for each in reach.globals if each.module != "__main__")
    named = [(str(each), walk.attribute(sys.modules.get(each.module), each.name)) for each in of_modules]
    queue = collections.deque(("", name, value) for name, value in (*(("an argument", root) for root in roots), *named))
    seen = set()
    while queue:
        outer, name, value = queue.popleft()
        if id(value) in seen or id(value) not in reach.objects:
            continue
        seen.add(id(value))
        home = home_of(type(value))
        if not outer and (
            value is target
            or not (home in ("builtins", "functools") or home.startswith("envherd.") or is_users(sys.modules.get(home)))
        ):
            outer = f"{name}, a {type(value).__qualname__},"
        if value is target:
            return outer
        queue += ((outer, name, part) for name, part in _parts(value))
    return f"a {type(target).__qualname__}"


def without_frames(error: Exception) -> Exception:
    """For an error that is kept. A traceback leads to every caller, so a front end would outlive its last use."""
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error


def find_unpicklable(
    value: object, what: str, error: Exception, dump: Callable[[object], object], advice: str = ADVICE
) -> str:
    """The message for a `value` on which `dump` raised `error`."""
    seen = {id(value)}

    def trail(parent: object) -> tuple[list[str], object]:
        for name, part in _parts(parent):
            if id(part) in seen or len(seen) > _MAX_TRIES:
                continue
            seen.add(id(part))
            if type(parent).__module__.startswith("multiprocessing."):  # a queue is at fault, and not its insides
                break
            try:
                dump(part)
            except Exception:
                names, culprit = trail(part)
                return [name, *names], culprit
        return [], parent

    names, culprit = ([], value) if isinstance(error.__cause__ or error, RecursionError) else trail(value)
    where = f"{' -> '.join(names)} is" if names else "it is"
    return f"{what} cannot be pickled: {where} a {type(culprit).__qualname__} ({error}). {advice}"
