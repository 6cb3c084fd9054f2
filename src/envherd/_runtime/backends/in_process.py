"""The back end of `num_workers=0`: services run in the caller, when it waits for them."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import os
import pickle
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from time import perf_counter_ns
from typing import Any

from envherd._runtime.backends.interface import Backend
from envherd._runtime.ipc import channel, status
from envherd._runtime.ipc.broadcast import VersionGone
from envherd._runtime.ipc.memory import Block, LocalBlock
from envherd._runtime.serialization import pickling, sharing
from envherd._runtime.serialization.exceptions import Raised
from envherd._runtime.system import limits
from envherd._runtime.worker import context, identity, serving
from envherd._runtime.worker.randomness.generators import GeneratorState, ProgramGenerators


class _Broadcast:
    """`BroadcastWriter` and `BroadcastReader` in one."""

    def __init__(self) -> None:
        self.version = 0
        self._versions: dict[int, bytes] = {}

    def write(self, parts: Sequence[channel.Buffer], keep: Collection[int]) -> int:
        versions = {number: data for number, data in self._versions.items() if number in keep}
        versions[self.version + 1] = b"".join(parts)
        self._versions = versions
        self.version += 1
        return self.version

    def read(self) -> tuple[int, bytearray]:
        return self.version, self.read_version(self.version)

    def read_version(self, version: int) -> bytearray:
        if version not in self._versions:
            raise VersionGone(version)
        return bytearray(self._versions[version])


class _Process:
    """A service, with as much of a `Process` as the group needs, and of a `Session` as the service does.

    Attributes:
        service: if it has `is_self_contained(request)`, such requests need no generators of their own. If it has
            `pause`, that is called after the others.
    """

    pid = os.getpid()
    fed = 0
    last_sent = 0
    credit = 0
    disconnected = False

    def __init__(self, backend: InProcessBackend) -> None:
        self.broadcast = backend.broadcast
        self._events = backend.events
        self.channel = self
        self.status = status.Status(memoryview(bytearray(status.SIZE)))
        self.inbox: dict[int, tuple[int, channel.Payload]] = {}
        self.service: Any = None
        self.me = identity.Identity(identity.WorkerInfo(0, 0), self.status)
        self._queue: deque[tuple[int, int, channel.Payload]] = deque()
        self._generators = GeneratorState()
        self._callers_generators = ProgramGenerators()
        self._last_error = 0

    def send(self, kind: int, request_id: int, payload: channel.Payload) -> None:
        self._queue.append((kind, request_id, payload))

    def send_credit(self, number: int) -> None:
        self.credit = number

    def wait_until(self, ready: Callable[[], object]) -> None:
        assert ready()

    @contextlib.contextmanager
    def as_worker(self, own_generators: bool = True) -> Iterator[None]:
        """What user code finds in a worker. The caller's own generators are left as they were."""
        session = serving.swap_session(self)
        me = identity.swap(self.me)
        if own_generators:
            self.take_generators()
        try:
            yield
        finally:
            if own_generators:
                self.return_generators()
            serving.swap_session(session)
            identity.swap(me)

    def take_generators(self) -> None:
        self._callers_generators.save()
        self._generators.load()

    def return_generators(self) -> None:
        try:
            if hasattr(self.service, "pause"):
                self.service.pause()
            self._generators.save()
        finally:
            self._callers_generators.load()

    def drain(self) -> bool:
        ran = bool(self._queue)
        while self._queue:
            self.run(*self._queue.popleft())
        return ran

    def run(self, kind: int, request_id: int, payload: channel.Payload) -> None:
        began = perf_counter_ns()
        contained = kind == channel.RAW and getattr(self.service, "is_self_contained", lambda _: False)(payload)
        try:
            with self.as_worker(not contained):
                if kind == channel.SETUP:
                    self._set_up(pickle.loads(payload))
                else:
                    reply = self.service.handle(payload) if kind == channel.RAW else serving.call(self.service, payload)
                    self.inbox[request_id] = channel.REPLY, reply
        except BaseException as error:
            self.fail(request_id, error)
        finally:
            self.status.words[status.DONE] = request_id
            self.status.words[status.BUSY_NS] += perf_counter_ns() - began

    def _set_up(self, setup: serving.Setup) -> None:
        self.pid = os.getpid()
        context.use_seeds(pickle.loads(setup.context), setup.worker, 0)
        initializer, arguments = pickle.loads(setup.initializer)
        if initializer is not None:
            self.status.stage = "the initializer"
            initializer(*arguments)
        build, arguments = pickling.loads(setup.service_spec)
        self.service = build(*arguments)
        self._events.append((self, channel.READY, b""))

    def fail(self, request_id: int, error: BaseException) -> None:
        """Answer with the exception itself, whose traceback a debugger can then walk."""
        sharing.inherited.pop(self._last_error, None)
        sharing.inherited[id(error)] = error
        self._last_error = id(error)
        raised = dataclasses.replace(
            Raised.capture(error, self.status.place()), pickles=[sharing.inherited_reference(id(error))]
        )
        if request_id:
            self.inbox[request_id] = channel.ERROR, pickle.dumps(raised)
        else:
            self._events.append((self, channel.START_FAILED, pickle.dumps(raised)))
        if isinstance(error, KeyboardInterrupt):
            raise error

    def close(self) -> None:
        with self.as_worker(), contextlib.ExitStack() as closers:  # each gets its turn, even if another raises
            for closer in reversed(self.service.closers() if self.service else ()):
                closers.callback(closer)
        self.service = None
        sharing.inherited.pop(self._last_error, None)


class _Signal:
    """As `LockstepSignal`."""

    def __init__(self, process: _Process) -> None:
        self._process = process
        self._words = process.status.words
        self._requests = [bytes([code]) for code in range(256)]
        self._contained = process.service.is_self_contained(None)
        self.request_id = self.code = 0

    def send(self, request_id: int, code: int) -> None:
        self.request_id = request_id
        self.code = code

    def poll(self) -> Sequence[channel.Payload] | None:
        process = self._process
        began = perf_counter_ns()
        before = identity.swap(process.me)
        if not self._contained:
            process.take_generators()
        try:
            reply = process.service.handle(self._requests[self.code])
        except BaseException as error:
            process.fail(self.request_id, error)
            return None
        finally:
            if not self._contained:
                process.return_generators()
            identity.swap(before)
        self._words[status.BUSY_NS] += perf_counter_ns() - began
        return (reply,) if reply else ()

    def hand_over(self) -> None:
        pass


class InProcessBackend(Backend):
    """No service here can crash or hang without the caller, so there is nothing to watch or to restart."""

    shares_memory = True

    def __init__(self) -> None:
        self.events: deque[Any] = deque()
        self.broadcast = _Broadcast()
        self._processes: list[_Process] = []
        self._blocks: list[mmap.mmap] = []

    def cores(self) -> int:
        return 1

    def spawn(self, index: int, after: Any, pause: float) -> Any:
        self._processes.append(_Process(self))
        return self._processes[-1]

    def stop(self, process: Any, grace: float) -> None:
        self._processes.remove(process)
        process.close()

    def block(self, processes: Sequence[Any], timeout: float, polled: bool) -> None:
        self.refresh()

    def refresh(self) -> None:
        for process in self._processes:
            process.drain()

    def lockstep(self, processes: Sequence[Any], /) -> Any:
        return _Signal(*processes)

    def share(self, size: int, /) -> tuple[Block, mmap.mmap]:
        limits.check_shared_memory(size)
        self._blocks.append(mmap.mmap(-1, max(1, size)))
        return LocalBlock.of(self._blocks[-1]), self._blocks[-1]

    def publish(self, parts: Sequence[channel.Buffer], keep: Collection[int]) -> int:
        return self.broadcast.write(parts, keep)

    def read_published(self, version: int) -> bytearray:
        return self.broadcast.read_version(version)

    def close(self, grace: float) -> None:
        processes = self._processes
        self._processes = []
        self._blocks = []
        for process in processes:
            process.close()
