"""The life of a worker: set up, answer requests, close."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import pickle
import selectors
import sys
import threading
import traceback
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NoReturn, Protocol

from envherd._runtime import identity, memory, output, pickling, system
from envherd._runtime.channel import ERROR, RAW, READY, REPLY, START_FAILED, WARNING, Channel, Payload
from envherd._runtime.context import Context
from envherd._runtime.exceptions import Raised
from envherd._runtime.polling import Poller
from envherd._runtime.status import BUSY_NS, DONE, ITEM, Status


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
        self._in_user_code = False

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the channel moves, or for `timeout`. May return early."""
        channel = self.channel
        if self._poller.poll(channel.move if channel.backlog else channel.drain):
            return
        channel.ask_for_bell(True)
        if not channel.move() and self._selector.select(timeout):
            if not channel.silence_bell():
                raise HungUp
            channel.move()
        channel.ask_for_bell(False)
        self._poller.woke()

    def send(self, kind: int, tag: int, payload: Payload) -> None:
        """Send, and return once all of the message is in shared memory."""
        self.channel.send(kind, tag, payload)
        while self.channel.backlog:
            self.wait()

    def send_warning(self, payload: bytes) -> bool:
        if (
            not self._in_user_code
            or self._owner != (os.getpid(), threading.get_ident())
            or self.channel.closed
        ):
            return False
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
        while not channel.inbox:
            self.wait()
        context: Context
        index, restarts, context_data, recipe = pickle.loads(channel.inbox.pop(0)[1])
        identity.become(index, restarts)
        self._in_user_code = True
        try:
            context = pickle.loads(context_data)
            status.stage = "the initializer"
            initializer = context.apply()
            if initializer is not None:
                initializer()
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
        """Answer requests, in order, until the caller hangs up."""
        channel, handle = self.channel, service.handle
        inbox, words = channel.inbox, channel.status.words
        while True:
            while not inbox:
                self.wait()
            if channel.closed:
                return
            began = perf_counter_ns()
            tag = next(iter(inbox))
            kind, request = inbox.pop(tag)
            self._in_user_code = True
            try:
                reply = handle(request) if kind == RAW else _call(service, request)
            except HungUp:
                raise
            except BaseException as error:
                self._in_user_code = False
                self._report(ERROR, tag, error)
            else:
                self._in_user_code = False
                self.send(REPLY, tag, reply)
            words[DONE] = tag
            words[ITEM] = 0
            words[BUSY_NS] += perf_counter_ns() - began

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
    _session = session = Session(
        Channel(ends.memory.map(ends.offset, ends.size), ends.ring_size, ends.bell, None)
    )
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
