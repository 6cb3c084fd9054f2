"""Lists the caller's own code, which a node with another disk lacks. `bootstrap` is the other end."""

from __future__ import annotations

import logging
import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from envherd._program import modules
from envherd._runtime.backends.local import environment

_log = logging.getLogger("envherd")
_MAX_DATA = 50 << 20
_CODE = (".py", ".so", ".pyd")

# A file's size and time of change, by its path.
Listing = dict[str, tuple[int, int]]


def _is_installed(path: str) -> bool:
    """Whether a path belongs to Python or its installed packages, of which each node has its own."""
    library = os.path.dirname(os.__file__)
    homes = (library, *site.getsitepackages(), site.getusersitepackages())
    parts = Path(path).parts
    return "site-packages" in parts or "dist-packages" in parts or any(map(Path(path).is_relative_to, homes))


def _walk(folder: str) -> Iterator[str]:
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if os.path.realpath(parent) in seen or "pyvenv.cfg" in names:
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (os.path.join(parent, name) for name in names if not name.startswith("."))


def _importable_from(entry: str) -> Iterator[str]:
    """The modules and packages in one entry of `sys.path`. A folder with no `__init__.py` counts once imported."""
    if os.path.isfile(entry):
        yield entry
    try:
        names = os.listdir(entry)
    except OSError:
        return
    for name in names:
        path = os.path.join(entry, name)
        if name.endswith(_CODE):
            yield path
        elif name.isidentifier() and name != "envherd" and os.path.isfile(os.path.join(path, "__init__.py")):
            yield from _walk(path)
        elif name in sys.modules and os.path.isdir(path) and path in getattr(sys.modules[name], "__path__", ()):
            yield from (file for file in _walk(path) if file.endswith(_CODE) and name != "envherd")


def _listing(files: Iterator[str]) -> Listing:
    listing = {}
    for file in files:
        if os.path.isfile(file) and os.access(file, os.R_OK):
            found = os.stat(file)
            listing[file] = found.st_size, found.st_mtime_ns
    return listing


def _set_by_program() -> dict[str, str]:
    """The variables that the program has set itself. The rest describe this machine."""
    try:
        inherited = psutil.Process().environ()
    except psutil.Error:
        return {}
    changed = {name: value for name, value in os.environ.items() if inherited.get(name) != value}
    about_here = ("RAY_", "CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "QT_")
    return {name: value for name, value in changed.items() if inherited and not name.startswith(about_here)}


def describe(here: bool) -> dict[str, Any]:
    """The caller's surroundings, in plain types, for a node that is this machine or another."""
    path = modules.search_path()
    packages = {name: file for name, file in modules.stray_packages().items() if not _is_installed(file)}
    packages["envherd"] = str(Path(__file__).absolute().parents[3] / "__init__.py")
    roots = {entry: _listing(_importable_from(entry)) for entry in path if not _is_installed(entry)}
    for file in packages.values():
        is_package = os.path.basename(file).startswith("__init__.")
        roots[file] = _listing(_walk(os.path.dirname(file)) if is_package else iter([file]))
    ours = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return {
        "path": path,
        "packages": packages,
        "roots": roots,
        "prefix": sys.prefix,
        "folder": os.getcwd(),
        "variables": {**(ours if here else _set_by_program()), "PYTHONHASHSEED": environment.hash_seed()},
    }


def read(roots: dict[str, Listing], wanted: list[str]) -> dict[str, bytes]:
    """The files of the `wanted` roots: all the code, and the smallest data files up to a limit."""
    sizes = {file: size for root in wanted for file, (size, _) in roots[root].items()}
    files = {}
    data = 0
    left = []
    for file in sorted(sizes, key=sizes.__getitem__):
        data += 0 if file.endswith(_CODE) or file in roots else sizes[file]
        if data <= _MAX_DATA or file.endswith(_CODE) or file in roots:
            files[file] = Path(file).read_bytes()
        else:
            left.append(file)
    if left:
        _log.warning(
            "envherd sends at most %d MB of packages' data files to Ray nodes, and left out %d, the largest %s. "
            "If workers need them, put them on the nodes or in ray_options['runtime_env'].",
            *(_MAX_DATA >> 20, len(left), left[-1]),
        )
    return files
