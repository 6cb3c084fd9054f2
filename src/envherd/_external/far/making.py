"""Makes the env, from an id or an entry point."""

from __future__ import annotations

import difflib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from typing import Any

from envherd._external.far.spaces import LIBRARIES

PYTHON = f"{sys.executable} (Python {sys.version.split()[0]})"


def takes(function: Any, name: str) -> bool | None:
    """Whether it has a parameter of that name. None if it takes any name, or does not say."""
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return None
    if name in parameters:
        return True
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else False


def _run_file(file: str) -> Any:
    """Under a name other than `__main__`, with its neighbours importable as they are for a script."""
    path = os.path.abspath(os.path.expanduser(file))
    if not os.path.isfile(path):
        raise FileNotFoundError(f"there is no file {path} where {PYTHON} runs. Give its path from cwd=.")
    sys.path.insert(0, os.path.dirname(path))
    name = os.path.basename(path)[:-3]
    spec = importlib.util.spec_from_file_location(f"_{name}" if name in sys.modules else name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load(source: str) -> Any:
    return _run_file(source) if source.endswith(".py") else importlib.import_module(source)


def _suggestion(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def _member(module: Any, name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        where = getattr(module, "__file__", None) or module.__name__
        raise AttributeError(f"{where} has no {name}.{_suggestion(name, dir(module))}") from None


def _specs(library: Any) -> dict[str, Any]:
    registry = library.envs.registry
    return {spec.id: spec for spec in (registry.values() if isinstance(registry, dict) else registry.all())}


def _library_with(name: str) -> Any:
    """The one that the env's module has imported comes first."""
    installed = [each for each in LIBRARIES if each in sys.modules or importlib.util.find_spec(each)]
    if not installed:
        raise ModuleNotFoundError(f"Neither gymnasium nor gym is installed, so there is no id {name}", name="gymnasium")
    known: list[str] = []
    for library in map(importlib.import_module, sorted(installed, key=lambda each: each not in sys.modules)):
        known += _specs(library)
        if any(name in (each, re.sub(r"-v\d+$", "", each)) for each in known):
            return library
    hint = _suggestion(name, known) or f" If a module registers it, write module:{name}."
    raise LookupError(f"no env is registered as {name} in the {' or '.join(installed)} of {PYTHON}.{hint}")


def _predates_render_mode(library: Any) -> bool:
    """Whether it is a `gym` before 0.26, which took `seed` away. Its envs need not take a mode when they are made."""
    return hasattr(getattr(library, "Env", None), "seed")


def _creator(library: Any, name: str) -> Any:
    entry_point = getattr(_specs(library).get(name), "entry_point", None)
    return library.envs.registration.load(entry_point) if isinstance(entry_point, str) else entry_point


def make_env(source: str, name: str, is_id: bool, kwargs: dict[str, Any]) -> Any:
    """`source` is a module or a file to load first."""
    module = _load(source) if source else None
    if is_id:
        library = _library_with(name)
        factory = functools.partial(library.make, name)
        is_old = _predates_render_mode(library)
        wants_mode = takes(_creator(library, name), "render_mode") if is_old and "render_mode" in kwargs else True
    else:
        factory = _member(module, name)
        is_old = "gymnasium" not in sys.modules and _predates_render_mode(sys.modules.get("gym"))
        wants_mode = takes(factory, "render_mode")
    if wants_mode is False or (wants_mode is None and is_old):  # it is told the mode at each `render`
        kwargs = {key: value for key, value in kwargs.items() if key != "render_mode"}
    env = factory(**kwargs)
    if inspect.isclass(env) or not is_env(env):
        raise TypeError(f"{name} must return an env, which has `reset` and `step`, got {env!r:.200}")
    return env


def is_env(value: Any) -> bool:
    return callable(getattr(value, "reset", None)) and callable(getattr(value, "step", None))


def layers_of(env: Any) -> list[Any]:
    """Its wrappers, outermost first, and then the env itself."""
    found = [env]
    while is_env(inner := inspect.getattr_static(found[-1], "env", None)) and not any(inner is each for each in found):
        found.append(inner)
    return found
