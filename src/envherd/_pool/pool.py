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
from envherd._pool.manager import Manager, Task
from envherd._pool.tasks import TaskService, pack_arguments
from envherd._runtime.options import OptionArgs, Options, check_count
from envherd._runtime.serialization import pickling
from envherd._runtime.supervision.group import WorkerGroup, service_spec
from envherd._runtime.supervision.stats import Stats

if TYPE_CHECKING:
    from typing_extensions import Unpack

P = ParamSpec("P")
T = TypeVar("T")

_RING_SIZE = 1 << 20


class _Pickled(bytes):
    """A function that `map` has pickled once for all its tasks."""


def _likely_code() -> pickling.PickledCode:
    """No task is known yet, so guess their modules from those of the script and of the code that makes the pool."""
    namespaces = sys._getframe(2).f_globals, getattr(sys.modules.get("__main__"), "__dict__", {})
    return pickling.PickledCode(b"", [TaskService, *(value for names in namespaces for value in list(names.values()))])


class Pool(Executor):
    """A `concurrent.futures.Executor` in which a crash or a timeout fails only the task that caused it.

    Args:
        num_workers: how many processes; by default one for each usable core.
        retries: how often a task is run again after it crashed its worker or passed `timeout`.
        **options: those that every envherd class takes. `max_restarts` is 10 unless given.
    """

    def __init__(self, num_workers: int | None = None, retries: int = 0, **options: Unpack[OptionArgs]) -> None:
        if "max_workers" in options:
            raise TypeError("unexpected keyword argument 'max_workers'. Here it is called num_workers.")
        count = None if num_workers is None else check_count("num_workers", num_workers)
        retries = check_count("retries", retries, least=0)
        group = WorkerGroup(Options.parse(options, max_restarts=10), [_likely_code()], _RING_SIZE)
        with group.closed_on_error():
            self.num_workers = count or group.cores()
            group.start([service_spec(TaskService)] * self.num_workers)
            self._manager = Manager(group, retries)
        self._functions = FunctionPickler()
        self._numbers = itertools.count()
        weakref.finalize(self, self._manager.stop).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Have a worker call `fn(*args, **kwargs)`. All three are pickled now, so later changes do not reach it."""
        future: Future[T] = Future()
        try:
            function = fn if type(fn) is _Pickled else self._pickle(fn)  # type: ignore[comparison-overlap]
            arguments = pack_arguments(args, kwargs)
        except pickle.PicklingError as error:
            self._manager.check_open()
            future.set_exception(error)
        else:
            self._manager.add(Task(next(self._numbers), future, function, arguments))
        return future

    def _pickle(self, fn: object) -> bytes:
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
        self._manager.check_open()
        pickled: Any = _Pickled(self._pickle(fn))
        return super().map(pickled, *iterables, timeout=timeout, **more)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and end the workers once the tasks in hand are done."""
        self._manager.stop(cancel=cancel_futures)
        if wait:
            self._manager.join()

    def close(self) -> None:
        """End the workers now. Waiting tasks are cancelled, and running ones fail with `WorkerError`."""
        self._manager.stop(abort=True)
        self._manager.join()

    def stats(self) -> Stats:
        """A row for each worker. A step is a task."""
        return self._manager.stats()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.close()
        else:
            self.shutdown()
