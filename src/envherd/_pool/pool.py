"""`envherd.Pool`."""

from __future__ import annotations

import itertools
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from types import TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from envherd._pool.functions import FunctionPickler
from envherd._pool.tasks import TaskService, pack_arguments
from envherd._pool.thread import PoolThread, Task
from envherd._runtime.options import MAX_WORKERS, Options, PoolArgs, check_count, check_wait
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.serialization.sharing import StoredArray
from envherd._runtime.supervision.group import WorkerGroup, service_spec
from envherd._runtime.supervision.stats import Stats

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")

_RING_SIZE = 1 << 20


def _likely_code() -> list[Any]:
    """No task is known yet, so guess from the script, and from the code that makes the pool."""
    maker = sys._getframe(2)
    namespaces = maker.f_globals, maker.f_locals, getattr(sys.modules.get("__main__"), "__dict__", {})
    return [TaskService, *(value for names in namespaces for value in list(names.values()))]


class Pool(Executor):
    """A `concurrent.futures.Executor` in which a crash or a timeout fails only the task that caused it.

    - Tasks and results of any size travel through shared memory. If a task cannot be pickled, its future holds the
      error. A task that raises is never retried.
    - A worker that uses up `max_restarts` is retired, with a logged warning. When none is left, waiting futures and
      `submit` raise an error that is both a `WorkerError` and a `BrokenExecutor`.
    - While tasks take under 50 ms, each worker is sent up to 64 ahead. These count as running, so `cancel()` fails on
      them. They move to another worker if they end up behind a long task.
    - The end of a `with` block calls `shutdown`, and Ctrl-C inside it calls `close`. A program waits for its tasks
      before it exits, unless it ends in an uncaught exception.
    - On Linux, workers share one import of torch and other large packages if the script, or the module that makes the
      pool, has imported them at its top. With an `initializer`, or an import inside the task, each pays for its own.

    Args:
        num_workers: how many processes; by default one for each usable core.
        retries: how often a task is run again after it crashed its worker or passed `timeout`.
        initargs: the arguments of `initializer`.
        max_tasks_per_child: after so many tasks a worker is replaced, in good order.
        **options: those that every envherd class takes. `max_restarts` is 10 unless given.
    """

    def __init__(
        self,
        num_workers: int | None = None,
        retries: int = 0,
        *,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        **options: Unpack[PoolArgs],
    ) -> None:
        if "max_workers" in options:
            raise TypeError("unexpected keyword argument 'max_workers'. Here it is called num_workers.")
        count = None if num_workers is None else check_count("num_workers", num_workers, most=MAX_WORKERS)
        retries = check_count("retries", retries, least=0)
        max_tasks = None if max_tasks_per_child is None else check_count("max_tasks_per_child", max_tasks_per_child)
        if isinstance(initargs, str) or not isinstance(initargs, Iterable):
            raise TypeError(f"initargs must be a tuple of arguments, such as (x,), got {initargs!r}")
        checked = Options.parse(options, PoolArgs, max_restarts=10, initargs=tuple(initargs))
        group = WorkerGroup(checked, [], _RING_SIZE, _likely_code(), TaskService)
        with group.closed_on_error():
            self.num_workers = count or group.cores()
            group.start([service_spec(TaskService)] * self.num_workers)
            self._thread = PoolThread(group, retries, max_tasks)
        self._functions = FunctionPickler(group.pack)
        self._pack = group.pack
        self._last_stored: list[StoredArray] = []
        self._numbers = itertools.count()
        weakref.finalize(self, self._thread.stop).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Have a worker call `fn(*args, **kwargs)`. All three are pickled now, so later changes do not reach it."""
        future: Future[T] = Future()
        try:
            function = fn if isinstance(fn, PickledCode) else self._pickle(fn)
            arguments = pack_arguments(args, kwargs, self._pack)
        except pickle.PicklingError as error:
            self._thread.check_open()
            future.set_exception(error)
        else:
            # Kept, so that the next task that captures the same arrays needs no new copy of them.
            stored = function.sharing.stored + (arguments.sharing.stored if isinstance(arguments, PickledCode) else [])
            self._last_stored = stored or self._last_stored
            self._thread.add(Task(next(self._numbers), future, function, arguments))
        return future

    def _pickle(self, fn: object) -> PickledCode:
        if not callable(fn):
            raise TypeError(f"fn must be a function, got {fn!r}. Write submit(f, x), not submit(f(x)).")
        return self._functions.dumps(fn)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **more: Any,
    ) -> Iterator[T]:
        """As `Executor.map`. `chunksize` changes nothing: short tasks are sent ahead, and each fails alone."""
        check_count("chunksize", chunksize)
        timeout = check_wait(timeout)
        self._thread.check_open()
        pickled: Any = self._pickle(fn)
        return super().map(pickled, *iterables, timeout=timeout, **more)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the workers once the tasks in hand are done."""
        self._thread.cancelling |= cancel_futures
        self._thread.stop()
        if wait:
            self._thread.join()

    def close(self) -> None:
        """End the workers now. Waiting tasks are cancelled, and running ones fail with `WorkerError`."""
        self._thread.stop(abort=True)
        self._thread.join()

    def stats(self) -> Stats:
        """A row for each worker. A step is a task."""
        return self._thread.stats()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.close()
        else:
            self.shutdown()
