"""The private names of the standard library and of cloudpickle that the runtime relies on."""

import atexit
import concurrent.futures.process
import concurrent.futures.thread
import multiprocessing.resource_tracker
import multiprocessing.util
import threading
import weakref

import cloudpickle
import pytest


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (atexit, "_clear _run_exitfuncs"),
        (threading, "_shutdown"),
        (threading.Thread(), "_target"),
        (concurrent.futures.thread, "_threads_queues"),
        (concurrent.futures.process, "_threads_wakeups"),
        (weakref.finalize, "_registry _registered_with_atexit"),
        (multiprocessing.util, "_run_after_forkers _finalizer_registry _exit_function"),
        (multiprocessing.resource_tracker._resource_tracker, "_fd _pid"),
        (multiprocessing.process, "_children"),
        (multiprocessing.current_process(), "_identity"),
        (cloudpickle.Pickler, "_dynamic_function_reduce"),
    ],
)
def test_they_are_still_there(owner, names):
    assert [name for name in names.split() if not hasattr(owner, name)] == []
