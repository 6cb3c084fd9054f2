"""The life of a worker: set up, answer requests, close."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import pickle
import selectors
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any, NamedTuple, NoReturn, Protocol

from envherd._runtime import system
from envherd._runtime.ipc import memory
from envherd._runtime.ipc.broadcast import BroadcastReader
from envherd._runtime.ipc.channel import (
    CARRIED,
    CREDIT,
    DEBUG,
    ERROR,
    HEAD,
    LOCKSTEP,
    OFFERED,
    PUSH,
    RAW,
    READER_ASLEEP,
    READY,
    REPLY,
    SMALL,
    START_FAILED,
    TAIL,
    WARNING,
    WEAK_ORDER,
    Buffer,
    Channel,
    Payload,
    fence,
)
from envherd._runtime.ipc.group_wakeup import Listener
from envherd._runtime.ipc.polling import Poller
from envherd._runtime.ipc.status import (
    ANSWERING,
    BEAT,
    BEGAN_AT_NS,
    BUSY_NS,
    CLOSING,
    DONE,
    DONE_AT_NS,
    NO_RESTART,
    RESET_NS,
    Status,
)
from envherd._runtime.serialization import classes, pickling
from envherd._runtime.serialization.exceptions import Raised
from envherd._runtime.worker import debugger, identity, output, processes
from envherd._runtime.worker.context import Context
from envherd._runtime.worker.inherit.inspection import Inspection

# A call whose name begins so goes to an `Inspection` of the worker, and not to its service.
INSPECTION = "inspection."


class Service(Protocol):
    """A front end's worker side. `WorkerGroup.submit_calls` reaches its other methods by name.

    If it has `replays`, that goes to `RestartNotices.finish` once it is built.
    """

    def handle(self, request: Payload) -> Payload:
        """Answer a `WorkerGroup.submit`."""

    def closers(self) -> list[Callable[[], object]]:
        """What to call when the worker ends. Each gets its turn, even if another raises or hangs."""


class Idle:
    """The service of a worker that is only inspected."""

    def closers(self) -> list[Callable[[], object]]:
        return []


class Setup(NamedTuple):
    """A worker's first message.

    Attributes:
        number: how many processes this worker has had before, restarts and orderly replacements together.
        beat: the most seconds for which it may wait without showing progress.
    """

    worker: int
    restarts: int
    number: int
    label: str
    workers_per_core: float
    beat: float
    memory_is_limited: bool
    context: bytes
    initializer: bytes
    service_spec: bytes


class ChannelClosed(BaseException):
    """The caller has closed the channel or is gone: raised to unwind whatever the worker is doing."""


class Session:
    """The worker's end of the channel.

    Attributes:
        while_idle: a service's own way to wait for its next request. It returns once the socket is readable, or sooner.
    """

    def __init__(self, channel: Channel, log_descriptor: int) -> None:
        self.channel = channel
        self.while_idle: Callable[[socket.socket], None] | None = None
        self._log_descriptor = log_descriptor
        self._poller = Poller()
        self._listener = Listener(channel)
        self._selector = selectors.DefaultSelector()
        self._selector.register(channel.wakeup, selectors.EVENT_READ)
        self._pid = os.getpid()
        self._thread = threading.get_ident()
        self._in_user_code = self._warned = False
        self._beat = 1.0
        self._pushes = 0
        # An inspection that wants a second look at the worker's settings, after the first step or failure.
        self._watching: Inspection | None = None
        self._ready = False

    def never_poll(self) -> None:
        """For a service whose requests never follow closely on its answers: block at once between them."""
        self._poller.turn_off()

    def _block(self, ready: Callable[[], object], timeout: float | None) -> None:
        """Block until woken, unless the channel moves or `ready()` once a wakeup is asked for."""
        channel = self.channel
        self._poller.blocking()
        channel.ask_for_wakeup(True)
        must_wait = not channel.move() and not ready()
        if must_wait and timeout is None and self.while_idle is not None:
            self.while_idle(channel.wakeup)
        if must_wait and self._selector.select(timeout):
            if not self._listener.clear_wakeup():
                raise ChannelClosed
            channel.move()
        channel.ask_for_wakeup(False)
        self._poller.woke()

    def wait_until(self, ready: Callable[[], object]) -> None:
        """Wait for the caller to read, send credit or publish something. This wait does not count as a stall."""
        channel = self.channel
        while not ready():
            channel.status.words[BEAT] += 1
            if not self._poller.poll(lambda: channel.move() or bool(ready())):
                self._block(ready, self._beat)
                channel.status.words[BEAT] += 1

    def is_awaited(self) -> bool:
        """Whether the caller still waits for the present request. Any further message, or a hang-up, says no.

        To ask counts as progress for the watchdog.
        """
        channel = self.channel
        channel.status.words[BEAT] += 1
        channel.move()
        return not (channel.inbox or channel.closed)

    def send(self, kind: int, request_id: int, payload: Payload) -> None:
        """Send, and return once all of the message is in shared memory."""
        self.channel.status.words[ANSWERING] = request_id
        self.channel.send(kind, request_id, payload)
        if self.channel.backlog:
            self.wait_until(lambda: not self.channel.backlog)

    def push(self, parts: Sequence[Buffer]) -> None:
        """Send a message unasked. Once this returns it will arrive, whatever becomes of this process."""
        self._pushes += 1
        if self._watching is not None:
            self._look_again()
        if sum(map(len, parts)) < SMALL:
            self.channel.send(PUSH, -self._pushes, b"".join(parts))
        else:
            self.channel.send_parts(PUSH, -self._pushes, parts)
        if self.channel.backlog:
            self.wait_until(lambda: not self.channel.backlog)

    @property
    def credit(self) -> int:
        """What the caller last passed to `Process.send_credit`."""
        return self.channel.inward[CREDIT]

    @functools.cached_property
    def broadcast(self) -> BroadcastReader:
        """What the caller passes to `WorkerGroup.publish`."""
        return BroadcastReader()

    def send_warning(self, payload: bytes) -> bool:
        if not self._in_user_code or not self._is_serving_thread or self.channel.closed:
            return False
        self._warned = True
        self.channel.send(WARNING, 0, payload)
        return True

    def on_carry(self, labels: list[str]) -> None:
        """Tell the caller what is being carried, in case the start fails."""
        if labels and not self._ready and self._is_serving_thread:
            self.channel.send(CARRIED, 0, pickle.dumps(labels))
            self.wait_until(lambda: not self.channel.backlog)

    def watch(self, inspection: Inspection) -> None:
        self._watching = inspection
        self._warned = True  # so that the next answer leaves the quick path, which does not look

    def _look_again(self) -> None:
        assert self._watching is not None
        inspection = self._watching
        self._watching = None
        in_user_code = self._in_user_code
        self._in_user_code = True  # only then is a warning sent
        inspection.look_again()
        self._in_user_code = in_user_code

    def _ask_caller(self, payload: bytes, answered: bool) -> Any:
        """For the debugger: send a notice, and perhaps wait for its answer."""
        if not self._is_serving_thread:
            raise RuntimeError(
                "breakpoint() works only in a worker's main thread. To debug others, pass num_workers=0."
            )
        self.channel.send(DEBUG, 0, payload)
        self.wait_until(lambda: not self.channel.backlog and (not answered or debugger.ANSWER in self.channel.inbox))
        return pickle.loads(self.channel.inbox.pop(debugger.ANSWER)[1]) if answered else None

    @property
    def is_child(self) -> bool:
        return self._pid != os.getpid()

    @property
    def _is_serving_thread(self) -> bool:
        """Only that thread may send, for the channel has no lock."""
        return not self.is_child and self._thread == threading.get_ident()

    def on_interrupt(self) -> None:
        """An interrupt means nothing while the caller is there; afterwards it unsticks the worker."""
        if self.is_child:
            raise KeyboardInterrupt
        if self._in_user_code and (self.channel.closed or not self.channel.clear_wakeup()):
            raise ChannelClosed

    def _report(self, kind: int, request_id: int, error: BaseException) -> None:
        if self.is_child:  # a child that user code forked must not answer for us
            leaving = (each for each in (error, error.__context__) if isinstance(each, SystemExit))
            code = next((each.code or 0 for each in leaving), 1)
            _exit(code if isinstance(code, int) else 1)
        if self._watching is not None:  # what was left behind may be why
            self._look_again()
        self.send(kind, request_id, pickle.dumps(Raised.capture(error, self.channel.status.place())))
        self.channel.status.words[NO_RESTART] = 0

    def set_up(self) -> Service | None:
        """Build the service that the first message describes."""
        channel = self.channel
        status = self.channel.status
        self.wait_until(lambda: channel.inbox)
        setup: Setup = pickle.loads(channel.inbox.pop(0)[1])
        identity.swap(identity.Identity(identity.WorkerInfo(setup.worker, setup.restarts), status))
        self._poller.adapt(setup.workers_per_core)
        self._beat = setup.beat
        identity.memory_is_limited = setup.memory_is_limited
        status.words[BEGAN_AT_NS] = perf_counter_ns()
        identity.set_title(setup.label)
        debugger.install(self._ask_caller)
        self._in_user_code = True
        try:
            context: Context = pickle.loads(setup.context)
            status.stage = "the initializer"
            with classes.starting():
                context.apply(setup.worker, setup.number, self._log_descriptor, setup.initializer, self.on_carry)
                status.stage = "the loading of its code"
                build, arguments = pickling.loads(setup.service_spec)
                service: Service = build(*arguments)
        except ChannelClosed:
            raise
        except BaseException as error:
            self._report(START_FAILED, 0, error)
            return None
        finally:
            self._in_user_code = False
        self._ready = True
        status.item = None
        status.words[DONE_AT_NS] = perf_counter_ns()
        self.send(READY, 0, pickle.dumps(getattr(service, "replays", {})))
        return service

    def serve(self, service: Service) -> None:
        """Answer requests, in order, until the caller hangs up. In lockstep, every line here counts."""
        channel = self.channel
        poller = self._poller
        listener = self._listener
        yield_core = system.machine.yield_core
        inbox = channel.inbox
        inward = channel.inward
        outward = channel.outward
        words = channel.status.words
        note_step = channel.status.note_step
        codes = [bytes([code]) for code in range(256)]
        last_signal = 0
        unheard = False  # the caller may have fallen asleep without seeing the last empty answer
        now = perf_counter_ns()
        too_long = int(poller.too_long * 1e9)
        request: Payload
        while True:
            signal = inward[LOCKSTEP]
            if signal == last_signal and not inbox and listener.sleep is not None:
                if not listener.sleep():
                    raise ChannelClosed
                signal = inward[LOCKSTEP]
                now = perf_counter_ns()
                if signal == last_signal and not inbox:
                    continue
            elif signal == last_signal and not inbox:
                if inward[OFFERED]:
                    listener.clear_wakeup()
                    continue
                for _ in poller.turns:
                    yield_core()
                    signal = inward[LOCKSTEP]
                    before = now
                    now = perf_counter_ns()
                    if now - before > too_long:
                        poller.starved(before / 1e9)
                        break
                    if signal != last_signal or (inward[HEAD] != inward[TAIL] and channel.drain()):
                        break
                    if unheard:
                        unheard = False
                        channel.wake_if_asleep()
                else:
                    if unheard:
                        unheard = False
                        channel.wake_if_asleep()
                    self._block(lambda: inward[LOCKSTEP] >> 8 > words[DONE], None)
                    now = perf_counter_ns()
                if signal == last_signal:
                    continue
            if signal != last_signal:  # a signal is older than any request that waits beside it
                last_signal = signal
                request_id = signal >> 8
                kind = RAW
                request = codes[signal & 255]
                quiet = True
                if WEAK_ORDER:
                    fence()
            elif channel.closed:
                return
            else:
                request_id = next(iter(inbox))
                quiet = False
                kind, request = inbox.pop(request_id)
            self._in_user_code = True
            words[BEGAN_AT_NS] = now
            try:
                reply = service.handle(request) if kind == RAW else call(service, request)
            except ChannelClosed:
                raise
            except BaseException as error:
                self._in_user_code = False
                self._report(ERROR, request_id, error)
            else:
                self._in_user_code = False
                began = now
                now = perf_counter_ns()
                words[BUSY_NS] += now - began
                words[DONE_AT_NS] = now
                if kind == RAW:
                    note_step(now - began, now)
                else:
                    words[RESET_NS] = 0
                if quiet and not reply and not self._warned:
                    if WEAK_ORDER:
                        fence()
                    words[DONE] = request_id
                    # With no barrier, this can miss a caller that falls asleep just now. So the wait looks again.
                    unheard = listener.sleep is not None or not outward[READER_ASLEEP]
                    if not unheard:
                        channel.wake()
                    continue
                if self._watching is not None and kind == RAW and channel.status.stage != "reset":
                    self._look_again()
                self._warned = self._watching is not None  # only a reply makes the caller look into the channel
                self.send(REPLY, request_id, reply)
            now = perf_counter_ns()
            words[DONE] = request_id
            words[DONE_AT_NS] = now

    def close(self, service: Service | None) -> None:
        """Close what the service holds, wait for the user's threads, and run the exit handlers."""
        status = self.channel.status
        status.words[CLOSING] = 1
        steps = [("close", closer) for closer in (service.closers() if service else ())]
        steps += [
            ("the wait for its threads", processes.join_threads),
            ("its exit handlers", processes.run_exit_functions),
        ]
        for place, (status.stage, step) in enumerate(steps):
            if place == len(steps) - 2:
                status.item = None
            try:
                self._in_user_code = True
                step()
                self._in_user_code = False
            except BaseException as error:
                self._in_user_code = False
                what = "took too long to close" if isinstance(error, ChannelClosed) else "failed to close"
                print(f"envherd: {status.place().subject or 'a worker'} {what}:", file=sys.stderr)
                traceback.print_exc()

    def disown(self) -> None:
        """In a child that user code has forked: only the worker itself may answer, or write results.

        If the child returns into envherd, its first touch of the channel raises, and it exits.
        """
        if not self.channel.closed:
            self._mapping = self.channel.mapping  # by which the reaper knows whose child this is
            memory.make_private()
            self.channel.detach()
            me = identity.swap(None)
            identity.swap(me and me._replace(status=self.channel.status))


_session: Session | None = None


def current_session() -> Session:
    """This worker's session."""
    assert _session is not None
    return _session


def swap_session(session: Any) -> Any:
    """For services that run in the caller. Returns the session that there was."""
    global _session
    before = _session
    _session = session
    return before


def current_status() -> Status:
    """Where this worker's service records what it is doing."""
    return current_session().channel.status


def call(service: Service, request: Payload) -> bytes:
    method, arguments = pickling.loads(request)
    target = Inspection(service, current_session().watch) if method.startswith(INSPECTION) else service
    return pickling.dumps(getattr(target, method.removeprefix(INSPECTION))(*arguments), "the result")


def _exit(code: int = 0) -> NoReturn:
    """End without tearing modules down, but lose no buffered data."""
    with contextlib.suppress(BaseException):
        gc.collect()
    item: Any
    for item in (*(() if current_session().is_child else gc.get_objects()), sys.stdout, sys.stderr):
        if issubclass(type(item), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(Exception):
                item.flush()
    os._exit(code)


def main(ticket: str) -> NoReturn:
    """Run a worker. `ticket` is what the launcher gave this process to find its channel by."""
    global _session
    ends = system.worker.attach(ticket)
    memory.inherit(ends.memory)
    channel = Channel(ends.memory.map(ends.offset, ends.size), ends.ring_size, ends.wakeup, None)
    _session = session = Session(channel, ends.log_descriptor)
    system.worker.on_interrupt(session.on_interrupt)
    system.worker.on_fork(session.disown)
    system.worker.follow_caller(lambda: channel.closed)
    output.forward(session.send_warning)
    service = None
    try:
        with contextlib.suppress(ChannelClosed):
            service = session.set_up()
            if service is not None:
                session.serve(service)
    finally:
        if session.is_child:
            _exit(1)
    session.close(service)
    del service
    _exit()
