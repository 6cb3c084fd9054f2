"""Turns the ENV argument into an env factory. Whatever imports the user's code runs in a worker."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from envherd._env.kinds import require_gymnasium
from envherd._external.env import ExternalEnv
from envherd._external.interpreter import Interpreter

Env = gymnasium.Env[Any, Any]

_FORMS = "ENV is a Gymnasium id, module:factory or file.py:factory."
# Packages that register their envs when imported: the module, its ids, and what to give pip.
_PLUGINS = (
    ("ale_py", r"ALE/|.*(NoFrameskip|Deterministic)-v", "ale-py"),
    ("minigrid", r"MiniGrid-|BabyAI-", "minigrid"),
    ("vizdoom.gymnasium_wrapper", r"Vizdoom", "vizdoom"),
    ("gymnasium_robotics", r"Fetch|Hand(Reach|Manip)|Adroit|(Ant|Point)Maze|FrankaKitchen", "gymnasium-robotics"),
    ("highway_env", r"(highway|merge|roundabout|parking|intersection|racetrack)-", "highway-env"),
)
# Modules that pip knows under another name.
_DISTRIBUTIONS = {
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "yaml": "pyyaml",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "pygame": "pygame-ce",
}


class TargetError(Exception):
    """ENV leads to no env. The message says what to do."""


def _suggest(name: str, known: Iterable[str]) -> str:
    """A question that offers the nearest of `known`, or nothing."""

    def stem(text: str) -> str:
        return re.sub(r"^.*/|[-_]?v\d+$", "", text.lower())

    by_spelling = {each.lower(): each for each in known}
    same = [each for each in by_spelling if stem(each) == stem(name)]
    close = difflib.get_close_matches(name.lower(), same or by_spelling, n=3, cutoff=0 if same else 0.7)
    if same:
        close.sort(key=lambda each: ("/" in each) != ("/" in name))
    return f" Did you mean {' or '.join(by_spelling[each] for each in close[: 2 if same else 1])}?" if close else ""


@contextlib.contextmanager
def _needing_packages(who: str) -> Iterator[None]:
    try:
        yield
    except gymnasium.error.DependencyNotInstalled as error:
        raise TargetError(f"{who} needs a package that is not installed: {error}") from None
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if not package or package in sys.modules:
            raise
        raise TargetError(
            f"{who} imports {package}, which this Python does not have. If it is your own module, add its folder "
            f"to PYTHONPATH. Otherwise:\n    pip install {_DISTRIBUTIONS.get(package, package.replace('_', '-'))}"
        ) from None


def _is_registered(name: str) -> bool:
    return any(name in (each, re.sub(r"-v\d+$", "", each)) for each in gymnasium.registry)


def _find_plugin(name: str) -> str:
    """Import the package that registers the id `name`, and return its name; nothing if Gymnasium has the id."""
    if _is_registered(name):
        return ""
    for module, ids, distribution in sorted(_PLUGINS, key=lambda plugin: not re.match(plugin[1], name)):
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            if re.match(ids, name):
                raise TargetError(f"{name} comes from a package that is not installed:\n    pip install {distribution}")
            continue
        with contextlib.suppress(*(() if re.match(ids, name) else (Exception,))):
            importlib.import_module(module)
        if _is_registered(name):
            return module
    hint = _suggest(name, gymnasium.registry) or f" If a module of yours registers it, write module:{name}. {_FORMS}"
    raise TargetError(f"no env is registered as {name}.{hint}")


@dataclasses.dataclass(frozen=True)
class Target:
    """An env, by name. Calling it makes one.

    Attributes:
        text: ENV as the user wrote it.
        source: the module or file to load first; may be empty.
        name: a factory in `source`, or a Gymnasium id.
        is_id: which of the two `name` is. `resolved` settles it, and finds the `source` of an id.
    """

    text: str
    source: str
    name: str
    is_id: bool = False

    @classmethod
    def parse(cls, text: str) -> Target:
        """Check what can be checked without running any of the user's code."""
        source, _, name = text.strip().rpartition(":")
        if name.endswith(".py") or (source.endswith(".py") and not name):
            file = text.strip().rstrip(":")
            raise TargetError(f"name the function or class in {file} that makes the env, as in {file}:make_env")
        if source.endswith(".py"):
            path = Path(os.path.expanduser(source))
            if not os.path.isfile(path):
                others = (os.path.join(os.path.dirname(source), each.name) for each in path.parent.glob("*.py"))
                hint = _suggest(source, others) or f" Give its path from the working folder, {os.getcwd()}."
                raise TargetError(f"there is no file {source}.{hint}")
            source = str(path)
        elif not name or (source and not all(map(str.isidentifier, source.split(".")))):
            raise TargetError(f"{text!r} names no env. {_FORMS}")
        return cls(text, source, name)

    def _import(self) -> ModuleType:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        try:
            return importlib.import_module(self.source)
        except ModuleNotFoundError as error:
            if not f"{self.source}.".startswith(f"{error.name}."):
                raise
            raise TargetError(
                f"there is no module {error.name}. Install its package, run this in the folder that holds it, "
                f"or give its file, as in path/to/{self.source.replace('.', '/')}.py:{self.name}"
            ) from None

    def _run_file(self) -> ModuleType:
        """Load a file under a name other than `__main__`, with its neighbours importable as they are for a script."""
        path = Path(self.source).resolve()
        taken = path.stem in sys.modules or not path.stem.isidentifier()
        names = [path.stem, "_" + re.sub(r"\W", "_", path.stem)]
        for name in names:
            if getattr(sys.modules.get(name), "__file__", None) == str(path):
                return sys.modules[name]
        sys.path[:0] = dict.fromkeys([str(path.parent), os.getcwd()])
        sys.argv[:] = [self.source]
        spec = importlib.util.spec_from_file_location(names[taken], path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def _load(self) -> ModuleType:
        with _needing_packages(self.source):
            return self._run_file() if self.source.endswith(".py") else self._import()

    def _member(self, module: ModuleType) -> Any:
        return functools.reduce(getattr, self.name.split("."), module)

    def resolved(self) -> Target:
        """In a worker: this target with nothing left open. Raises TargetError unless it names a factory or an id."""
        if not self.source:
            return dataclasses.replace(self, source=_find_plugin(self.name), is_id=True)
        module = self._load()
        try:
            factory = self._member(module)
        except AttributeError:
            if _is_registered(self.name):
                return dataclasses.replace(self, is_id=True)
            own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
            defined = [key for key in own if getattr(vars(module)[key], "__module__", "") == module.__name__]
            hint = _suggest(self.name, [*own, *gymnasium.registry]) or (
                f" It defines {', '.join(defined[:12])}." if defined else " Add a function that returns the env."
            )
            raise TargetError(f"{self.source} has no {self.name}.{hint}") from None
        if isinstance(factory, gymnasium.Env) or not callable(factory):
            raise TargetError(
                f"{self.name} is of type {type(factory).__name__}. Name a function or class that makes a new env."
            )
        try:
            with contextlib.suppress(ValueError):  # it has no signature
                inspect.signature(factory).bind()
        except TypeError as error:
            raise TargetError(
                f"{self.name} cannot be called without arguments ({error}). Write a function that passes them, "
                f"and name that:\n    def make_env():\n        return {self.name}(...)"
            ) from None
        return self

    def factory(self) -> Callable[[], Env]:
        """In a worker, once resolved: what the user's own program would pass to a vector env."""
        module = self._load() if self.source else gymnasium
        if self.is_id:
            # A spec needs no registry, which Gymnasium's own workers lack where they are spawned.
            return functools.partial(gymnasium.make, gymnasium.registry.get(self.name, self.name))
        factory: Callable[[], Env] = self._member(module)
        return factory

    def __call__(self) -> Env:
        factory = self.factory()
        with _needing_packages(self.text):
            env: Env = require_gymnasium(factory())
        return env

    def code(self, num_envs: int, num_workers: int | None) -> str:
        """Once resolved: the lines of Python that make a vector env of this target."""
        module = Path(self.source).stem if self.source.endswith(".py") else self.source
        line = f"import {module}" if self.is_id else f"from {module} import {self.name.partition('.')[0]}"
        if module and not all(map(str.isidentifier, module.split("."))):
            line = f"# Write this in {module}.py, or give that file a name that can be imported."
        imports = ["import envherd", *([line] if module else [])]
        env = f'"{self.name}"' if self.is_id else self.name
        workers = "" if num_workers is None else f", num_workers={num_workers}"
        return "\n".join([*imports, f"envs = envherd.make_vec({env}, num_envs={num_envs}{workers})"])


@dataclasses.dataclass(frozen=True)
class ExternalTarget(Target):
    """An env in another Python, which alone can say whether the name leads to one."""

    python: str | tuple[str, ...] = ""

    def _arguments(self) -> dict[str, Any]:
        python = self.python if isinstance(self.python, str) else list(self.python)
        return {"id" if self.is_id else "entry_point": self.text.strip(), "python": python}

    def resolved(self) -> Target:
        return self

    def factory(self) -> Callable[[], Env]:
        return functools.partial(ExternalEnv, **self._arguments())

    def __call__(self) -> Env:
        try:
            return self.factory()()
        except (ModuleNotFoundError, FileNotFoundError) as error:
            raise TargetError(str(error)) from None

    def code(self, num_envs: int, num_workers: int | None) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items()).removeprefix("id=")
        workers = "" if num_workers is None else f", num_workers={num_workers}"
        make = f"lambda: envherd.ExternalEnv({arguments})"
        return f"import envherd\nenvs = envherd.make_vec({make}, num_envs={num_envs}{workers})"


def parse_target(text: str, python: str | None) -> Target:
    """`python` is the option `--python`: a path, or else a command line."""
    if python is None:
        return Target.parse(text)
    source, _, name = text.strip().rpartition(":")
    if not name or name.endswith(".py"):
        raise TargetError(f"{text!r} names no env. {_FORMS}")
    try:
        is_path = " " not in python or os.path.exists(os.path.expanduser(python))
        command = python if is_path else tuple(shlex.split(python))
        Interpreter.find(command)
    except (OSError, TypeError, ValueError) as error:
        raise TargetError(f"--python {python!r} cannot be run: {error}") from None
    is_factory = bool(source) and all(map(str.isidentifier, name.split(".")))
    return ExternalTarget(text, source, name, not is_factory, command)
