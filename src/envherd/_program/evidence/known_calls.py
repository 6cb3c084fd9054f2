"""What the functions of Python itself do, for those whose source cannot be read."""

from __future__ import annotations

import ctypes
import logging
import multiprocessing
import os
import tempfile
import warnings
from types import FunctionType
from typing import Any

from envherd._program.evidence.stores import Method, Origin

# The methods by which the generators of `random`, NumPy and torch are given a state. Any other only draws.
SEEDERS = frozenset({"seed", "manual_seed", "setstate", "set_state"})
_ORIGINS = {
    **dict.fromkeys(map(id, (os.open, os.dup, os.pipe, tempfile.mkstemp, id, ctypes.addressof)), Origin.HANDLE),
    **dict.fromkeys(map(id, (os.getpid, os.getppid, multiprocessing.current_process)), Origin.PROCESS),
}
_NATIVE_FUNCTION: Any = ctypes.CFUNCTYPE(None).__base__


def origin_of_result(function: Any) -> Origin | None:
    if (
        type(function) is FunctionType
        and function.__qualname__ == "worker_info"
        and function.__module__.startswith("envherd")
    ):
        return Origin.PROCESS
    return Origin.HANDLE if issubclass(type(function), _NATIVE_FUNCTION) else _ORIGINS.get(id(function))


def only_converts(function: Any) -> bool:
    """Whether its result is its argument in another form."""
    return any(function is each for each in (int, float, bool, str, tuple, len, min, max, abs, round))


def only_reports(function: Any) -> bool:
    """Whether it changes nothing that a worker could miss."""
    if type(function) is Method:
        return issubclass(type(function.receiver), logging.Logger)
    return any(function is each for each in (print, warnings.warn, logging.debug, logging.info, logging.warning))
