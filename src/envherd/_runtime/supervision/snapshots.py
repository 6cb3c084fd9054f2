"""Readies the program to be forked, when workers need an object that only a fork can give."""

from __future__ import annotations

import atexit
import functools
import gc
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from envherd._runtime.options import Options
from envherd._runtime.serialization import classes, pickling, preload, sharing
from envherd._runtime.serialization.importable import is_users
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.snapshot import files, runtimes
from envherd._runtime.snapshot.reachable import Reachable
from envherd._runtime.system import omp_runtimes, program_thread
from envherd._runtime.system.interface import Snapshot
from envherd._runtime.worker import output, processes

# Threads that hold no lock which a worker could need.
_HARMLESS_THREADS = ("envherd", "QueueFeederThread", "TMonitor", "resource_sharer", "_serve")


def prepare_snapshot(
    code: list[PickledCode], inherited: dict[int, Any], options: Options, likely: Sequence[Any] = ()
) -> Snapshot:
    """`code` and `inherited` are what the workers start with, and `likely` is what they may be sent later."""
    import envherd._runtime.worker.serving  # noqa: F401 - no import is safe after the fork

    if runtimes.debugger_is_attached():
        _refuse(code, options, "a debugger (debugpy or PyCharm) is attached", "To debug, pass num_workers=0.")
    started = runtimes.started()
    open_files = files.Files()
    unused = []
    is_unasked = options.inherit != "all"
    if is_unasked:  # so it must cost the user nothing else
        roots = [*(each.loaded for each in code), *inherited.values()]
        if used := _used_by(roots, started):
            remedy = f"Make the workers before you first use {used}. If they never call it, pass inherit='all'."
            _refuse(code, options, f"it has started {used}, which the workers' code uses", remedy)
        unused = open_files.out_of_reach([*roots, *_referred_to_later(likely)])
    program_thread.call(functools.partial(_warn_of_risks, started))
    for each in code:
        each.inherit()
    objects = {**inherited, **{id(each.loaded): each.loaded for each in code}}
    by_value = _classes_by_value()
    started_with = Reachable(objects.values()).objects
    pools = omp_runtimes.thread_pools()
    writers = open_files.writers(without=unused)

    def prepare() -> None:
        gc.freeze()  # the caller's garbage, such as its temporary folders, is not ours to collect
        processes.forget_caller()
        atexit.register(files.flush, writers)  # a worker does not find frozen objects by itself
        sharing.inherited.update(objects)
        for cls in by_value:
            classes.inherit(cls, pickling.digest if id(cls) in started_with else None)
        sys.stdin = open(os.devnull)  # noqa: SIM115
        # OpenMP's threads did not survive the fork, and it would wait for them.
        pools.limit(limits={"blas": options.threads_per_worker, "openmp": 1})
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        if "cv2" in sys.modules:
            sys.modules["cv2"].setNumThreads(0)

    files.flush([*writers, sys.stdout, sys.stderr])  # or each worker would write what is buffered once more
    return Snapshot(prepare, unused, functools.partial(_check_sent, started if is_unasked else []))


def _used_by(roots: list[Any], started: list[runtimes.Runtime]) -> str:
    """The names of the runtimes that this code would call."""
    if not started:
        return ""
    reachable = Reachable(roots)
    return " and ".join(runtime.name for runtime in started if runtime.is_used(reachable))


def _referred_to_later(likely: Sequence[Any]) -> list[Any]:
    """What a later pickle may name and not copy: the user's modules, and the classes of the script."""
    if not likely:
        return []
    modules = [each for name, each in list(sys.modules.items()) if name != "__main__" and is_users(each)]
    return [*modules, *(each for each in likely if issubclass(type(each), type))]


def _check_sent(started: list[runtimes.Runtime], value: object, what: str) -> None:
    if used := _used_by([value], started):
        raise pickle.PicklingError(
            f"{what} uses {used}, and would hang or fail: the workers were forked from your program after it had "
            f"started {used}. Make the workers before you first use {used}. If it is never called, pass inherit='all'."
        )


def _refuse(code: list[PickledCode], options: Options, reason: str, remedy: str) -> NoReturn:
    problem = f"a fork of your program would hang or fail, for {reason}. {remedy}"
    if options.inherit == "all":
        raise ValueError(f"inherit='all' cannot be had: {problem}")
    for each in code:
        each.check(f"Workers could only inherit it, and {problem}")  # names the object
    raise pickle.PicklingError(
        f"The workers need an object that they can only inherit, such as a multiprocessing queue or lock in one of "
        f"your modules, and {problem} To start them without it, pass inherit='none'."
    )


def _classes_by_value() -> list[type]:
    """The classes that would travel by value. Each is given its token now, so that the snapshot has it too."""
    found = {}
    queue = [object]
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


def _is_harmless(thread: threading.Thread) -> bool:
    description = f"{thread.name} {type(thread)}"
    return thread is threading.current_thread() or any(word in description for word in _HARMLESS_THREADS)


def _warn_of_risks(started: list[runtimes.Runtime]) -> None:
    risks = [f"it has started {runtime.name}, which the workers then cannot use" for runtime in started]
    if names := [thread.name for thread in threading.enumerate() if not _is_harmless(thread)]:
        risks.append(f"it has other threads ({', '.join(names[:5])}), and a lock that one holds stays held")
    if risks:
        output.warn(
            f"envherd forks your program, so that workers inherit what cannot be pickled. That is risky, for "
            f"{'; and '.join(risks)}. Start the workers earlier, or pass inherit='none' to learn which object it is."
        )
