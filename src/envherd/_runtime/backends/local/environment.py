"""The command line and variables with which a clean interpreter starts."""

from __future__ import annotations

import json
import os
import signal
import sys

from envherd._runtime.backends.local import boot
from envherd._runtime.serialization import importable
from envherd._runtime.system.interface import CALLER_VARIABLE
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


def variables(threads: int, chosen: dict[str, str]) -> dict[str, str]:
    """The caller's present variables, the user's `chosen` ones, and thread caps where neither has one."""
    result = {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_PREFIXES)}
    for name in BINDING_VARIABLES:  # each worker would bind itself to the same first core
        result.pop(name, None)
    result.update(chosen)
    user_set_omp = "OMP_NUM_THREADS" in result
    for name in THREAD_VARIABLES:
        if not (user_set_omp and name in _FOLLOW_OMP):
            result.setdefault(name, str(threads))
    result[boot.VARIABLE] = json.dumps([importable.search_path(), importable.stray_packages()])
    handled = (int(number) for number in signal.valid_signals() if callable(signal.getsignal(number)))
    result[CALLER_VARIABLE] = " ".join(map(str, (os.getpid(), *handled)))
    return result


def command() -> list[str]:
    """Starts this interpreter, with its flags, in `boot`. Add a module's name and the arguments of its `main`."""
    flags = {
        "-u": True,  # C code's output, too, must not be lost in a buffer when a worker crashes
        "-" + "O" * sys.flags.optimize: sys.flags.optimize,
        "-B": sys.dont_write_bytecode,
        "-E": sys.flags.ignore_environment,
        "-s": sys.flags.no_user_site,
        "-Xutf8": sys.flags.utf8_mode,
    }
    return [sys.executable, *(flag for flag, wanted in flags.items() if wanted), os.path.abspath(boot.__file__)]
