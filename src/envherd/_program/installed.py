"""Tells installed code from the user's own, by what the interpreter and the packages' metadata declare."""

from __future__ import annotations

import csv
import functools
import itertools
import os
import site
import sys
from pathlib import Path
from types import CodeType


@functools.lru_cache(maxsize=16384)
def is_installed(path: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to envherd, and so is not the user's own code.

    An editable install lists only its link to the project, so the project's files stay the user's.
    """
    if path.startswith("<"):
        return path.startswith("<frozen")
    path = os.path.abspath(path)
    return path.startswith(homes()) or _is_the_debuggers(path) or _is_listed(Path(path))


def launchers(stack: list[CodeType]) -> set[CodeType]:
    """The installed code on a stack that has called the user's, as pytest does. The stack is innermost first."""
    outer = itertools.dropwhile(lambda code: is_installed(code.co_filename), stack)
    return {code for code in outer if is_installed(code.co_filename)}


@functools.cache
def homes() -> tuple[str, ...]:
    """The folders that hold nothing but installed code. Knowing them saves reading their packages' lists."""
    ours = str(Path(__file__).absolute().parents[1])
    # On Windows `getsitepackages` also gives the prefix itself, which may be a project's folder.
    sites = [folder for folder in site.getsitepackages() if folder not in site.PREFIXES]
    # Windows keeps the standard library's extension modules here, outside its folder.
    extensions = os.path.join(sys.base_exec_prefix, "DLLs")
    folders = (os.path.dirname(os.__file__), extensions, ours, *sites, site.getusersitepackages())
    return tuple(os.path.join(home, "") for home in folders)


def _is_the_debuggers(path: str) -> bool:
    """PyCharm and VS Code bring pydevd along in a folder of their own, which may have no metadata."""
    file = getattr(sys.modules.get("pydevd"), "__file__", None)
    return isinstance(file, str) and path.startswith(os.path.join(os.path.dirname(file), ""))


def _is_listed(file: Path) -> bool:
    """Whether a distribution in a folder above lists the file or its package, as after `pip install --target`."""
    for folder in file.parents:
        try:
            listed = _listed_in(str(folder), folder.stat().st_mtime_ns)
        except OSError:
            continue
        if not listed:
            continue
        relative = file.relative_to(folder)
        if relative.as_posix() in listed or relative.with_name("__init__.py").as_posix() in listed:
            return True
    return False


@functools.lru_cache(maxsize=1024)
def _listed_in(folder: str, changed: int) -> frozenset[str]:
    """The modules that the distributions in a folder have put there. `changed` makes a new install count."""
    listed: set[str] = set()
    for record in Path(folder).glob("*.dist-info/RECORD"):
        with record.open(encoding="utf-8", errors="replace", newline="") as lines:
            listed.update(row[0] for row in csv.reader(lines) if row and row[0].endswith((".py", ".so", ".pyd")))
    return frozenset(listed)
