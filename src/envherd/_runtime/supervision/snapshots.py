"""Readies the program to be forked, when workers need an object that only a fork can give."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from envherd._runtime.options import Options
from envherd._runtime.serialization import classes, pickling, preload, sharing
from envherd._runtime.serialization.importable import is_users
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.system import program_thread
from envherd._runtime.worker import output, processes

# Threads that hold no lock which a worker could need.
_HARMLESS_THREADS = ("envherd", "QueueFeederThread", "TMonitor", "resource_sharer", "_serve")


def prepare_snapshot(code: list[PickledCode], inherited: dict[int, Any], options: Options) -> Callable[[], None]:
    """Returns what the snapshot does before it forks any worker."""
    import threadpoolctl

    import envherd._runtime.worker.serving  # noqa: F401 - no import is safe after the fork

    program_thread.call(_warn_of_risks)
    for each in code:
        each.inherit()
    objects = {**inherited, **{id(each.loaded): each.loaded for each in code}}
    by_value, threads = _classes_by_value(), options.threads_per_worker
    pools = threadpoolctl.ThreadpoolController()

    def prepare() -> None:
        gc.freeze()  # the caller's garbage, such as its temporary folders, is not ours to collect
        processes.forget_caller()
        sharing.inherited.update(objects)
        classes.inherit(by_value)
        sys.stdin = open(os.devnull)  # noqa: SIM115
        # OpenMP's threads did not survive the fork, and it would wait for them.
        pools.limit(limits={"blas": threads, "openmp": 1})
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        if "cv2" in sys.modules:
            sys.modules["cv2"].setNumThreads(0)

    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    return prepare


def _classes_by_value() -> list[type]:
    """The classes that would travel by value. Each is given its token now, so that the snapshot has it too."""
    found, queue = {}, [object]
    for cls in queue:
        for subclass in type.__subclasses__(cls):
            if id(subclass) not in found:
                found[id(subclass)] = subclass
                queue.append(subclass)
    chosen = []
    for cls in found.values():
        home = sys.modules.get(preload.home_of(cls))
        if (
            isinstance(home, ModuleType)
            and is_users(home)
            and (pickling.goes_by_value(home) or "<" in cls.__qualname__)
        ):
            classes.token_of(cls)
            chosen.append(cls)
    return chosen


def _warn_of_risks() -> None:
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    names = [each.name for each in others if not any(map(f"{each.name} {type(each)}".__contains__, _HARMLESS_THREADS))]
    risks = [f"it has other threads ({', '.join(names[:5])}), and a lock that one holds stays held"] * bool(names)
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        risks.append("it has started CUDA, which the workers then cannot use")
    if risks:
        output.warn(
            f"envherd forks your program, so that workers inherit what cannot be pickled. That is risky, for "
            f"{'; and '.join(risks)}. Start the workers earlier, or pass inherit='none' to learn which object it is."
        )
