"""The life of a worker: set up, answer requests, close."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import io
import os
import pickle
import selectors
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any, NoReturn, Protocol

from envherd._runtime import identity, memory, output, pickling, system
from envherd._runtime.board import BoardReader
from envherd._runtime.channel import (
    ERROR,
    GRANT,
    HEAD,
    POST,
    PULSE,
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
from envherd._runtime.context import Context
from envherd._runtime.exceptions import Raised
from envherd._runtime.polling import Poller
from envherd._runtime.status import ANSWERING, BEAT, BUSY_NS, DONE, DONE_AT_NS, Status


class Service(Protocol):
    """A front end's worker side. `Worker.call` reaches its other methods by name."""

    def handle(self, request: Payload) -> Payload:
        """Answer a `Worker.send`."""

    def closers(self) -> list[Callable[[], object]]:
        """What to call when the worker ends. Each gets its turn, even if another raises or hangs."""


class HungUp(BaseException):
    """The caller has closed the channel or is gone: raised to unwind whatever the worker is doing."""


class Session:
    """The worker's end of the channel."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._poller = Poller()
        self._selector = selectors.DefaultSelector()
        self._selector.register(channel.bell, selectors.EVENT_READ)
        self._owner = os.getpid(), threading.get_ident()
        self._in_user_code = self._warned = False
        self._beat = 1.0
        self._posts = 0

    def _block(self, ready: Callable[[], object], timeout: float | None) -> None:
        """Block until the bell rings, unless the channel moves or `ready()` once the bell is asked for."""
        channel = self.channel
        self._poller.blocking()
        channel.ask_for_bell(True)
        if not channel.move() and not ready() and self._selector.select(timeout):
            if not channel.silence_bell():
                raise HungUp
            channel.move()
        channel.ask_for_bell(False)
        self._poller.woke()

    def wait_until(self, ready: Callable[[], object]) -> None:
        """Wait for the caller to read, grant or publish something. This wait does not count as a stall."""
        channel = self.channel
        while not ready():
            channel.status.words[BEAT] += 1
            if not self._poller.poll(lambda: channel.move() or bool(ready())):
                self._block(ready, self._beat)
                channel.status.words[BEAT] += 1

    def send(self, kind: int, tag: int, payload: Payload) -> None:
        """Send, and return once all of the message is in shared memory."""
        self.channel.status.words[ANSWERING] = tag
        self.channel.send(kind, tag, payload)
        if self.channel.backlog:
            self.wait_until(lambda: not self.channel.backlog)

    def post(self, parts: Sequence[Buffer]) -> None:
        """Send a message unasked. Once this returns it will arrive, whatever becomes of this process."""
        self._posts += 1
        if sum(map(len, parts)) < SMALL:
            self.channel.send(POST, -self._posts, b"".join(parts))
        else:
            self.channel.send_parts(POST, -self._posts, parts)
        if self.channel.backlog:
            self.wait_until(lambda: not self.channel.backlog)

    @property
    def granted(self) -> int:
        """What the caller last passed to `Process.grant`."""
        return self.channel.inward[GRANT]

    @functools.cached_property
    def board(self) -> BoardReader:
        """What the caller passes to `Group.publish`."""
        return BoardReader()

    def send_warning(self, payload: bytes) -> bool:
        if not self._in_user_code or self._owner != (os.getpid(), threading.get_ident()) or self.channel.closed:
            return False
        self._warned = True
        self.channel.send(WARNING, 0, payload)
        return True

    def on_interrupt(self) -> None:
        """An interrupt means nothing while the caller is there; afterwards it unsticks the worker."""
        if self._owner[0] != os.getpid():
            raise KeyboardInterrupt
        if self._in_user_code and (self.channel.closed or not self.channel.silence_bell()):
            raise HungUp

    def _report(self, kind: int, tag: int, error: BaseException) -> None:
        if self._owner[0] != os.getpid():  # a child that user code forked must not answer for us
            sys.exit(error.code if isinstance(error, SystemExit) else 1)
        self.send(kind, tag, pickle.dumps(Raised.capture(error, self.channel.status)))

    def set_up(self) -> Service | None:
        """Build the service that the first message describes."""
        channel, status = self.channel, self.channel.status
        self.wait_until(lambda: channel.inbox)
        context: Context
        index, restarts, crowd, self._beat, context_data, recipe = pickle.loads(channel.inbox.pop(0)[1])
        identity.become(index, restarts)
        self._poller.crowd(crowd)
        self._in_user_code = True
        try:
            context = pickle.loads(context_data)
            status.stage = "the initializer"
            context.apply()
            status.stage = "the loading of its code"
            build, arguments = pickling.loads(recipe)
            service: Service = build(*arguments)
        except HungUp:
            raise
        except BaseException as error:
            self._report(START_FAILED, 0, error)
            return None
        finally:
            self._in_user_code = False
        status.item = None
        self.send(READY, 0, b"")
        return service

    def serve(self, service: Service) -> None:
        """Answer requests, in order, until the caller hangs up. For pulses, every line here counts."""
        channel, poller, yield_core = self.channel, self._poller, system.yield_core
        inbox, inward, outward, words = channel.inbox, channel.inward, channel.outward, channel.status.words
        codes = [bytes([code]) for code in range(256)]
        last_pulse, unheard, now, too_long = 0, False, perf_counter_ns(), int(poller.too_long * 1e9)
        request: Payload
        while True:
            pulse = inward[PULSE]
            if pulse == last_pulse and not inbox:
                for _ in poller.turns:
                    yield_core()
                    pulse, before, now = inward[PULSE], now, perf_counter_ns()
                    if now - before > too_long:
                        poller.starved(before / 1e9)
                        break
                    if pulse != last_pulse or (inward[HEAD] != inward[TAIL] and channel.drain()):
                        break
                    if unheard:
                        unheard = False
                        channel.rouse()
                else:
                    if unheard:
                        unheard = False
                        channel.rouse()
                    self._block(lambda: inward[PULSE] >> 8 > words[DONE], None)
                    now = perf_counter_ns()
                if pulse == last_pulse:
                    continue
            if pulse != last_pulse:  # a pulse is older than any request that waits beside it
                last_pulse, tag, kind, request, quiet = pulse, pulse >> 8, RAW, codes[pulse & 255], True
                if WEAK_ORDER:
                    fence(threading.Lock())
            elif channel.closed:
                return
            else:
                tag, quiet = next(iter(inbox)), False
                kind, request = inbox.pop(tag)
            self._in_user_code = True
            try:
                reply = service.handle(request) if kind == RAW else _call(service, request)
            except HungUp:
                raise
            except BaseException as error:
                self._in_user_code = False
                self._report(ERROR, tag, error)
            else:
                self._in_user_code = False
                began, now = now, perf_counter_ns()
                words[BUSY_NS] += now - began
                words[DONE_AT_NS] = now
                if quiet and not reply and not self._warned:
                    if WEAK_ORDER:
                        fence(threading.Lock())
                    words[DONE] = tag
                    # With no barrier, this can miss a caller that falls asleep just now. So the wait looks again.
                    unheard = not outward[READER_ASLEEP]
                    if not unheard:
                        channel.ring()
                    continue
                self._warned = False  # only a reply makes the caller look into the channel
                self.send(REPLY, tag, reply)
            words[DONE], now = tag, perf_counter_ns()

    def close(self, service: Service) -> None:
        self.channel.status.stage = "close"
        for closer in service.closers():
            try:
                self._in_user_code = True
                closer()
                self._in_user_code = False
            except BaseException as error:
                self._in_user_code = False
                what = "took too long to close" if isinstance(error, HungUp) else "failed to close"
                print(f"envherd: {self.channel.status.subject or 'a worker'} {what}:", file=sys.stderr)
                traceback.print_exc()


_session: Session | None = None


def current_session() -> Session:
    """This worker's session."""
    assert _session is not None
    return _session


def current_status() -> Status:
    """Where this worker's service records what it is doing."""
    return current_session().channel.status


def _call(service: Service, request: Payload) -> bytes:
    method, arguments = pickling.loads(request)
    return pickling.dumps(getattr(service, method)(*arguments), "the result")


def _exit() -> NoReturn:
    """End without waiting for the user's threads or tearing modules down, but lose no buffered data."""
    with contextlib.suppress(BaseException):
        gc.collect()
        atexit._run_exitfuncs()
    item: Any
    for item in (*gc.get_objects(), sys.stdout, sys.stderr):
        if issubclass(type(item), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(Exception):
                item.flush()
    os._exit(0)


def main(ticket: str) -> NoReturn:
    """Run a worker. `ticket` is what the launcher gave this process to find its channel by."""
    global _session
    ends = system.attach(ticket)
    memory.inherit(ends.memory)
    _session = session = Session(Channel(ends.memory.map(ends.offset, ends.size), ends.ring_size, ends.bell, None))
    system.on_interrupt(session.on_interrupt)
    output.forward(ends.log_descriptor, session.send_warning)
    service = None
    with contextlib.suppress(HungUp):
        service = session.set_up()
        if service is not None:
            session.serve(service)
    if service is not None:
        session.close(service)
    del service
    _exit()
