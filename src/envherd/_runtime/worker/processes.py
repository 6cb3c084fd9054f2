"""Makes a worker begin and end as a child of `multiprocessing` does.

This is the one place that uses private names of the standard library. `tests/runtime/worker` fails if they change.
"""

from __future__ import annotations

import atexit
import multiprocessing.process
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from envherd._runtime.worker import imports, segments

_process: Any = multiprocessing.process
# The finalizers that a fork has forgotten. If what they hold were collected, it might clean up the parent's things.
_kept: list[object] = []
# In a snapshot: what each worker does first.
at_start: list[Callable[[], object]] = []


def become_worker(index: int, authkey: bytes) -> None:
    """With the caller's key, the worker can reach the caller's managers."""
    me: Any = multiprocessing.current_process()
    me.name = f"EnvherdWorker-{index}"
    me.authkey = authkey
    me.daemon = False
    me._identity = (index + 1,)
    if util := sys.modules.get("multiprocessing.util"):
        util._run_after_forkers()  # inherited queues and locks start afresh
    for action in at_start:
        action()
    if not _has_callers_tracker():
        imports.when_imported("multiprocessing.shared_memory", segments.track_only_own)


def _has_callers_tracker() -> bool:
    """It does in a snapshot of a program that had started its resource tracker."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    return module is not None and module._resource_tracker._fd is not None


def tracker() -> list[tuple[str, int]]:
    """The process that removes leaked shared memory, and the way to it, each as an `Outside`'s kind and number."""
    module = sys.modules.get("multiprocessing.resource_tracker")
    if module is None:
        return []
    return [("child process", module._resource_tracker._pid), ("connection", module._resource_tracker._fd)]


def forget_caller() -> None:
    """In a fork: what its parent is to do at its exit must not be done at this one's."""
    atexit._clear()
    # The hooks that stop executors were registered by an import, and stay. They must only forget the caller's.
    for module, table in ("thread", "_threads_queues"), ("process", "_threads_wakeups"):
        getattr(sys.modules.get(f"concurrent.futures.{module}"), table, {}).clear()
    _process._children.clear()
    finalize: Any = weakref.finalize
    _kept.append(dict(finalize._registry))
    finalize._registry.clear()
    finalize._registered_with_atexit = False
    if util := sys.modules.get("multiprocessing.util"):
        _kept.append(dict(util._finalizer_registry))
        util._finalizer_registry.clear()
        atexit.register(util._exit_function)


def join_threads() -> None:
    """Wait for the threads that are no daemons, as the interpreter does at its exit."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_functions() -> None:
    atexit._run_exitfuncs()
