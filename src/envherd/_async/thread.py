"""The thread behind `AsyncEnvs`: it starts the workers, takes orders, and settles every future that it is given."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections import deque
from time import monotonic
from typing import TYPE_CHECKING, Any

from envherd._async.gil import GilPauses
from envherd._async.loops import LoopThread, is_ordinary, settle
from envherd._async.orders import EnvCall, Lease, MakeError, Order, Release, StartOrder
from envherd._runtime.options import Options
from envherd._runtime.supervision.thread import SupervisingThread
from envherd.errors import WorkerError

if TYPE_CHECKING:
    from envherd._async.leases import Leases
    from envherd._async.shortcut import Shortcut
    from envherd._runtime.supervision.handle import WorkerHandle
    from envherd._runtime.supervision.stats import Stats

_RING_SIZE = 1 << 17
# In seconds: how long `stats` may hold the loop for new figures of memory, and how old they get without it.
_WAIT_FOR_MEMORY = 0.004
_MEASURE_EVERY = 10.0


def _closed() -> BaseException:
    return WorkerError("the envs have been closed")


def _caused_by(cause: BaseException, what: str) -> BaseException:
    headline = str(cause).partition("\n")[0]
    error = WorkerError(f"{what}: {type(cause).__name__}: {headline}")
    error.__cause__ = cause
    return error


class EnvsThread(SupervisingThread):
    """Event loops call `post`, `close` and `stats`. The first order launches the thread.

    Attributes:
        num_envs: as given; if that is None, the number of cores once the workers have started.
    """

    def __init__(self, env_fn: object, num_envs: int | None, options: Options) -> None:
        super().__init__("envherd-async")
        self.num_envs = num_envs
        self._env_fn = env_fn
        self._options = options
        self._program: LoopThread | None = None
        self._adopted = False
        self._leases: Leases | None = None
        self._shortcut: Shortcut | None = None
        self._memory: dict[object, int | None] = {}
        self._measure_at = 0.0
        self._measured = threading.Event()
        self._pauses = GilPauses()
        # Under the lock: no order is added once `_refusal` is set, and nobody waits for the end once it has come.
        self._lock = threading.RLock()
        self._orders: deque[Order] = deque()
        self._refusal: MakeError | None = None
        self._awaiting_end: list[asyncio.Future[None]] | None = []

    # For event loops

    def post(self, order: Order) -> None:
        """Never waits. The order's future is settled sooner or later, whatever happens."""
        if self.is_forked_copy:
            if not isinstance(order, Release):
                raise WorkerError(f"these envs belong to process {self._owner}: a forked child must start its own")
            return
        shortcut = self._shortcut
        if isinstance(order, EnvCall) and shortcut is not None and self._refusal is None and shortcut.send(order):
            return
        self._queue(order)

    def _queue(self, order: Order) -> None:
        with self._lock:
            if self._refusal is not None:
                self._refuse(order, self._refusal)
                return
            if self._program is None:
                program = LoopThread()
                self._program = program
                try:
                    self.launch()
                except RuntimeError:  # there is no room for a thread
                    self._program = None
                    raise
            self._orders.append(order)
        self.nudge()

    def close(self, ended: asyncio.Future[None]) -> None:
        """`ended` is set once no worker is left."""
        if self.is_forked_copy:
            settle(ended)
            return
        with self._lock:
            self._refusal = self._refusal or _closed
            if self._program is None or self._awaiting_end is None:
                settle(ended)
            else:
                self._awaiting_end.append(ended)
        self.stop()

    def stats(self) -> Stats:
        from envherd._runtime.supervision.stats import Stats

        if not self._adopted:
            return Stats()
        if self._leases is not None and self._refusal is None:
            self._measured.clear()
            self._measure_at = 0.0
            self.nudge()
            self._measured.wait(_WAIT_FOR_MEMORY)
        return self.group.stats_with(self._memory)

    def _refuse(self, order: Order, refusal: MakeError) -> None:
        if isinstance(order, EnvCall) and order.lease.loss is not None:
            refusal = order.lease.loss
        if not isinstance(order, Release):
            settle(order.future, error=refusal())

    # The thread

    def prepare(self) -> None:
        """These imports bring in NumPy and Gymnasium, which is why they are made here."""
        from envherd._async.calls import CallCodec
        from envherd._async.leases import Leases
        from envherd._async.service import AsyncEnvService
        from envherd._async.shortcut import Shortcut
        from envherd._program import program_thread
        from envherd._runtime.supervision import inheritance
        from envherd._runtime.supervision.group import WorkerGroup, service_spec

        def spec(index: int) -> bytes:
            return service_spec(AsyncEnvService, code.for_worker(), index)

        def successor(worker: WorkerHandle) -> bytes:
            worker.envs = range(worker.index, worker.index + 1)  # for `on_restart`
            return spec(worker.index)

        assert self._program is not None
        with program_thread.on_behalf_of(self._program):
            code = inheritance.pack(self._env_fn, "env_fn", self._options)
            group = WorkerGroup(self._options, [code], _RING_SIZE, service=AsyncEnvService, successor=successor)
            self.adopt(group)
            self._adopted = True
            self.num_envs = self.num_envs or group.cores()
            indices = range(self.num_envs)
            labels = [f"env {index}" for index in indices]
            group.start([spec(index) for index in indices], labels, given_up=lambda: self.stopping, paced=True)
        self._leases = Leases(group, CallCodec(self._queue))
        self._shortcut = Shortcut(self._leases, self.nudge)

    def run(self) -> None:
        """It does not poll, for that would take the GIL from the event loop."""
        assert self._shortcut is not None
        with self.group.sleeping_inside(self._shortcut):
            self.group.wait_until(self._take_turn, poll=False)

    def _take_turn(self) -> list[WorkerHandle] | None:
        leases = self._leases
        assert leases is not None
        self._pauses.pause_if_busy()
        self.listen()
        leases.collect()
        if self.stopping or leases.exhausted is not None:
            return None
        if monotonic() >= self._measure_at:
            self._measure_at = monotonic() + _MEASURE_EVERY
            self._memory = self.group.resident_memory()
            self._measured.set()
        # Only those that are there now, so that a stream of orders cannot keep answers waiting.
        for _ in range(len(self._orders)):
            self._carry_out(self._orders[0], leases)
            self._orders.popleft()  # only now, so that `end` answers an order that has raised
        leases.hand_out()
        return leases.awaited()

    def _carry_out(self, order: Order, leases: Leases) -> None:
        match order:
            case EnvCall():
                leases.call(order)
            case Lease():
                leases.acquire(order)
            case Release():
                leases.release(order.lease)
            case StartOrder():
                settle(order.future)

    def _why_it_ends(self, error: BaseException | None) -> MakeError:
        if self._leases is not None and self._leases.exhausted is not None:
            return self._leases.exhausted
        if error is None or self.stopping:
            return _closed
        what = (
            "the envs could not be started" if self._leases is None else "the thread that watches the envs has failed"
        )
        return functools.partial(_caused_by, error, what)

    def _close_group(self) -> None:
        try:
            if self._leases is not None:  # otherwise the failed start has closed it
                with contextlib.suppress(Warning):  # a worker's, which a filter made an error: it is too late to raise
                    self.group.dismiss_idle()
        finally:
            self.group.close()

    def end(self, error: BaseException | None) -> None:
        with self._lock:
            refusal = self._refusal = self._why_it_ends(error)
        unanswered: list[Any] = [] if self._leases is None else self._leases.unanswered()
        starts: list[StartOrder] = []
        for order in (*unanswered, *self._orders):
            if isinstance(order, StartOrder):
                starts.append(order)
            else:
                self._refuse(order, refusal)
        self._orders.clear()
        try:
            if self._adopted:
                self._close_group()
        finally:
            if self._leases is not None:
                self._leases.codec.close()
            self._leases = self._shortcut = None
            self._memory = {}
            # `start` fails as a constructor would: with the original error, and only once no worker is left.
            for start in starts:
                settle(start.future, error=error if is_ordinary(error) and refusal is not _closed else refusal())
            with self._lock:
                for ended in self._awaiting_end or ():
                    settle(ended)
                self._awaiting_end = None
