"""Finds the variable that keeps a value from being pickled."""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType

_MAX_TRIES = 2000
ADVICE = "Such an object cannot leave its process: make it where it is used, or leave it out."


@functools.lru_cache(maxsize=4096)
def globals_read(code: CodeType) -> tuple[str, ...]:
    """The global names that some code uses, that of its inner functions included."""
    names = [each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "LOAD_NAME"))]
    return *names, *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in globals_read(inner))


def _parts(value: object) -> Iterator[tuple[str, object]]:
    """Each thing that is pickled along with `value`, and what a user would call it."""
    if isinstance(value, FunctionType):
        code = value.__code__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                yield f"the variable {name!r}", cell.cell_contents
        for name in globals_read(code):
            if name in value.__globals__:
                yield f"the global {name!r}", value.__globals__[name]
        defaults = zip(code.co_varnames[: code.co_argcount][::-1], (value.__defaults__ or ())[::-1], strict=False)
        for name, default in (*defaults, *(value.__kwdefaults__ or {}).items()):
            yield f"the default of {name!r}", default
    elif isinstance(value, functools.partial):
        yield "the function", value.func
        yield from ((f"argument {index}", item) for index, item in enumerate(value.args))
        yield from ((f"the argument {name!r}", item) for name, item in value.keywords.items())
    elif isinstance(value, MethodType):
        yield "self", value.__self__
    elif isinstance(value, dict):
        yield from ((f"the key {key!r}", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"item {index}", item) for index, item in enumerate(value))
    else:
        # Not by `getattr`: a `__getattr__` may raise anything, or add the name to a config.
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            attributes = {}
        for name, item in attributes.items():
            if name not in ("__dict__", "__weakref__", "__builtins__", "_abc_impl"):
                yield f"the attribute {name!r}", item
        if isinstance(value, type):
            yield from ((f"the base {base.__name__}", base) for base in value.__bases__)
        yield f"the class {type(value).__name__}", type(value)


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
