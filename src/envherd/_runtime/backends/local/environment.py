"""The command line and variables with which a clean interpreter starts."""

from __future__ import annotations

import importlib.machinery
import json
import os
import pkgutil
import signal
import sys
from collections.abc import Mapping
from typing import NamedTuple

from envherd._program import modules
from envherd._runtime.backends.local import boot
from envherd._runtime.system.interface import CALLER_VARIABLE, IMPORTS_VARIABLE
from envherd._runtime.system.omp_runtimes import BINDING_VARIABLES

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
# These libraries follow OMP_NUM_THREADS only while their own variable is unset.
_FOLLOW_OMP = THREAD_VARIABLES[1:4]
# A process that inherits these takes itself for a rank of the caller's MPI job.
_LAUNCHER_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
# With a random one, each group of workers would go through a set of strings in another order.
_HASH_SEED = "0"


class Imports(NamedTuple):
    """Where the caller finds its modules: see `modules.search_path` and `modules.stray_packages`."""

    path: list[str]
    strays: dict[str, str]


def hash_seed() -> str:
    """The workers' PYTHONHASHSEED, unless `env_vars` has one."""
    return ("" if sys.flags.ignore_environment else os.environ.get("PYTHONHASHSEED")) or _HASH_SEED


def _entries(variables: Mapping[str, str]) -> list[str]:
    return [os.path.abspath(entry) for entry in variables.get("PYTHONPATH", "").split(os.pathsep) if entry]


def _place_of_pythonpath(path: list[str]) -> int:
    """Python puts its entries after the script's folder, and before the standard library."""
    library = os.path.dirname(os.path.abspath(os.__file__))
    later = {*_entries(os.environ), library}
    return next((place for place, entry in enumerate(path) if entry in later), 0)


def check_snapshot(chosen: dict[str, str], imports: Imports) -> None:
    """Raise if the `chosen` PYTHONPATH would replace a module that a fork of the caller has already imported."""
    added = _entries(chosen)
    search = [*imports.path[: _place_of_pythonpath(imports.path)], *added]
    for module in pkgutil.iter_modules(added):
        loaded = modules.attribute(sys.modules.get(module.name), "__file__")
        spec = importlib.machinery.PathFinder.find_spec(module.name, search)
        if module.name == "__main__" or not isinstance(loaded, str) or spec is None or spec.origin is None:
            continue
        if os.path.realpath(spec.origin) != os.path.realpath(loaded):
            raise ValueError(
                f"the PYTHONPATH in env_vars leads to {spec.origin}, but the workers are forked from your program, "
                f"which has imported {loaded}. Start them before that import, or pass inherit='none'."
            )


def variables(threads: int, chosen: dict[str, str], imports: Imports) -> dict[str, str]:
    """The caller's present variables, the user's `chosen` ones, and our defaults where neither has one."""
    # Workers are not given the flag -E, for it would also make them ignore their hash seed.
    dropped = (*_LAUNCHER_PREFIXES, "PYTHON") if sys.flags.ignore_environment else _LAUNCHER_PREFIXES
    result = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    result["PYTHONHASHSEED"] = hash_seed()
    for name in BINDING_VARIABLES:  # each worker would bind itself to the same first core
        result.pop(name, None)
    result.update(chosen)
    user_set_omp = "OMP_NUM_THREADS" in result
    for name in THREAD_VARIABLES:
        if not (user_set_omp and name in _FOLLOW_OMP):
            result.setdefault(name, str(threads))
    result[IMPORTS_VARIABLE] = json.dumps([*imports, _place_of_pythonpath(imports.path), _entries(chosen)])
    handled = (int(number) for number in signal.valid_signals() if callable(signal.getsignal(number)))
    result[CALLER_VARIABLE] = " ".join(map(str, (os.getpid(), *handled)))
    return result


def command() -> list[str]:
    """Starts this interpreter, with its flags, in `boot`. Add a module's name and the arguments of its `main`."""
    flags = {
        "-u": True,  # C code's output, too, must not be lost in a buffer when a worker crashes
        "-" + "O" * sys.flags.optimize: sys.flags.optimize,
        "-B": sys.dont_write_bytecode,
        "-s": sys.flags.no_user_site,
        "-Xutf8": sys.flags.utf8_mode,
    }
    return [sys.executable, *(flag for flag, wanted in flags.items() if wanted), os.path.abspath(boot.__file__)]
