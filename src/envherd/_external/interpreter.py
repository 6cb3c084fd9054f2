"""Turns `python=` and `env_vars=` into a command line and its variables."""

from __future__ import annotations

import dataclasses
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence

from envherd._runtime.backends.local.environment import THREAD_VARIABLES, hash_seed
from envherd._runtime.system import command

Python = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# Each other variable that begins with PYTHON is for the caller's interpreter and its packages.
_PASSED_ON = ("PYTHONHASHSEED", "PYTHONDONTWRITEBYTECODE", "PYTHONIOENCODING", "PYTHONUTF8", "PYTHONNOUSERSITE")
_OF_THE_CALLER = ("VIRTUAL_ENV", "CONDA_PREFIX", "__PYVENV_LAUNCHER__")


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """The other Python.

    Attributes:
        arguments: start it.
        is_local: they are the interpreter itself, and no command that starts one.
    """

    arguments: list[str]
    is_local: bool

    @classmethod
    def find(cls, python: Python) -> Interpreter:
        if isinstance(python, str | os.PathLike) and os.fspath(python):
            return cls([_local_interpreter(os.path.expanduser(python))], is_local=True)
        words = list(python) if isinstance(python, Sequence) else []
        if not words or not all(isinstance(word, str | os.PathLike) for word in words):
            raise TypeError(
                "python must be an interpreter, the folder of a venv or a conda environment, or a command as a list "
                f"of strings, got {python!r}"
            )
        program, *rest = (os.fspath(word) for word in words)
        return cls([_program(os.path.expanduser(program)), *rest], is_local=False)

    def __str__(self) -> str:
        return self.arguments[0] if self.is_local else shlex.join(self.arguments)

    def variables(self, chosen: Mapping[str, str]) -> dict[str, str]:
        """Those of the command. The monitor gives `chosen` to the server, wherever that runs."""
        variables = {
            name: value
            for name, value in os.environ.items()
            if name in _PASSED_ON or not (name.startswith("PYTHON") or name in _OF_THE_CALLER)
        }
        if not self.is_local:
            return variables
        folders = command.program_folders(self.arguments[0])
        for prefix in (folders[0], os.path.dirname(folders[0])):
            for name, sign in ("VIRTUAL_ENV", "pyvenv.cfg"), ("CONDA_PREFIX", "conda-meta"):
                if os.path.exists(os.path.join(prefix, sign)):
                    variables[name] = prefix
                    variables["PATH"] = os.pathsep.join([*folders, *os.get_exec_path()])
        return {**variables, **chosen}


def default_variables() -> dict[str, str]:
    """What a worker has, for a server that inherits no variables from here."""
    threads = {name: os.environ[name] for name in THREAD_VARIABLES if name in os.environ}
    return {"PYTHONHASHSEED": hash_seed(), **threads}


def _local_interpreter(path: str) -> str:
    if not os.path.isdir(path):
        return _program(path)
    places = command.interpreters_in(os.path.abspath(path))
    for place in places:
        if os.path.isfile(place):
            return place
    raise FileNotFoundError(
        f"python={path!r} is a folder with no Python in it: there is no {' and no '.join(places)}. "
        "Give the folder of a venv or a conda environment, or the interpreter itself."
    )


def _program(path: str) -> str:
    """Links are not followed, for a venv's interpreter is one."""
    if found := shutil.which(path):
        return os.path.abspath(found)
    if os.path.isfile(path):
        raise PermissionError(f"python= names {os.path.abspath(path)}, which is not executable")
    searched = "" if os.path.dirname(path) else f", and it is not on the PATH, {os.pathsep.join(os.get_exec_path())}"
    hint = f" To give a command, make it a list: python={path.split()!r}." if " " in path else ""
    raise FileNotFoundError(f"python= names {path!r}, but there is no {os.path.abspath(path)}{searched}.{hint}")
