"""The calls to nodes: when a batch leaves, and when a node counts as lost.

A batch leaves when the caller begins to wait. If the caller goes off to other work instead, a thread sends it
once nothing has been added for a millisecond. The same thread fetches what workers send unasked.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import queue
import threading
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future
from time import monotonic
from typing import Any, NamedTuple

import ray

from envherd._runtime.backends.ray.wire import Command, NodeReport
from envherd._runtime.ipc.broadcast import VersionGone
from envherd._runtime.system.interrupts import uninterrupted
from envherd._runtime.worker.output import Relay

# A call that the node is holding, and the next one, which ends that wait.
MAX_CALLS = 2
_QUIET = 0.001
_MAX_DELAY = 0.01
_FETCH_ACTIVE = 0.004
_FETCH_IDLE = 0.25
_BY_REFERENCE = 100_000


class _Published(NamedTuple):
    """A version of the broadcast. `argument` goes with a call: it is `data`, or Ray's reference to a copy."""

    data: bytes
    argument: Any


class NodeLink:
    """One node.

    Attributes:
        heard: when it last answered.
        silence: how long it has owed an answer, less the time for which this process was itself suspended.
        lost: why it is lost, if it is.
    """

    def __init__(self, node: str, name: str, actor: Any) -> None:
        self.node = node
        self.name = name
        self.actor = actor
        self.commands: list[Command] = []
        self.sent = self.received = self.version = 0
        self.early: dict[int, NodeReport] = {}
        self.heard = monotonic()
        self.silence = 0.0
        self.active = False
        self.lost: str | None = None
        self.relay = Relay()


class RayTransport:
    """Everything here may run on any thread.

    Attributes:
        arrived: reports in order, for the caller's thread; None in place of one says that the node is lost.
        wakeup: gets an item when something has arrived.
        threads: the threads that deliver, which therefore cannot wait for a delivery.
    """

    def __init__(self, hold: float, node_timeout: float) -> None:
        self._hold = hold
        self._node_timeout = node_timeout
        self.links: dict[str, NodeLink] = {}
        self.arrived: deque[tuple[NodeLink, NodeReport | None]] = deque()
        self.wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.version = 0
        self._published: dict[int, _Published] = {}  # by version, oldest first
        self._lock = threading.RLock()
        self._printing = threading.RLock()
        self._output: deque[tuple[NodeLink, list[tuple[int, int, bytes]]]] = deque()
        self._delayed: deque[tuple[float, NodeLink, list[Command]]] = deque()
        self._first_queued = self._last_queued = 0.0
        self._nudge: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="envherd-ray", daemon=True)
        self._thread.start()
        self.threads = {self._thread.ident}

    def add(self, link: NodeLink) -> None:
        with self._lock:
            self.links = {**self.links, link.node: link}

    def queue(self, link: NodeLink, command: Command, delay: list[Command] | None = None) -> None:
        """Add to a node's next batch, or to a list from `delay` that has not yet left."""
        with self._lock:
            (delay or link.commands).append(command)
            self._last_queued = monotonic()
            if not self._first_queued:
                self._first_queued = self._last_queued
                self._nudge.put(None)

    def delay(self, link: NodeLink, command: Command, until: float) -> list[Command]:
        """Begin a list of commands that joins a batch at `until`, and is empty from then on."""
        commands = [command]
        with self._lock:
            self._delayed.append((until, link, commands))
        return commands

    def publish(self, data: bytes, keep: Collection[int]) -> int:
        """Each node gets the versions that it lacks with its next batch. Ray spreads a large one from node to node."""
        argument = ray.put(data) if len(data) > _BY_REFERENCE and ray.is_initialized() else data
        with uninterrupted(), self._lock:
            self.version += 1
            self._published = {version: each for version, each in self._published.items() if version in keep}
            self._published[self.version] = _Published(data, argument)
            self._send_batches()
            return self.version

    def published(self, version: int) -> bytes:
        with self._lock:
            if version not in self._published:
                raise VersionGone(version)
            return self._published[version].data

    def flush(self, awaited: set[NodeLink] | None = None) -> None:
        """Send the batches now, and see that each of the `awaited` nodes has a call to answer."""
        idle = [link for link in awaited or () if link.sent == link.received]
        if self._first_queued or idle:
            with uninterrupted(), self._lock:
                self._send_batches()
                for link in idle:
                    if link.sent == link.received and not self.arrived:
                        self._call(link, self._hold)

    def _send_batches(self) -> None:
        self._first_queued = 0.0
        for link in self.links.values():
            if (link.commands or link.version != self.version) and link.sent - link.received < MAX_CALLS:
                self._call(link, self._hold)

    def _call(self, link: NodeLink, hold: float) -> None:
        if link.lost is not None or self._stopped:
            return
        if not ray.is_initialized():  # a call would start a new Ray
            self.lose(link, "ray.shutdown() was called while the workers were open.")
            return
        number = link.sent
        commands = link.commands
        link.commands = []
        lacking = [each.argument for version, each in self._published.items() if version > link.version]
        link.sent = number + 1
        link.version = self.version
        try:
            future = link.actor.exchange.remote(
                pickle.dumps((number, commands, hold, list(self._published)), 5), *lacking
            ).future()
        except Exception as error:
            self.lose(link, f"Ray refused a call: {error}")
        else:
            future.add_done_callback(functools.partial(self._receive, link, number))

    def _receive(self, link: NodeLink, number: int, future: Future[bytes]) -> None:
        if threading.current_thread() is not threading.main_thread():
            self.threads.add(threading.get_ident())
        try:
            report = NodeReport(*pickle.loads(future.result()))
        except Exception as error:
            self.lose(link, f"Ray says: {' '.join(str(error).split())[-600:]}")
            return
        with self._lock:
            link.heard = monotonic()
            link.silence = 0.0
            link.early[number] = report
            while link.received in link.early and link.lost is None:
                report = link.early.pop(link.received)
                if report.output:
                    self._output.append((link, report.output))
                self.arrived.append((link, report))
                link.received = link.received + 1
                link.active = report.active
            if link.active or link.commands or self._output or link.version != self.version:
                self._nudge.put(None)
        self.wakeup.put(None)

    def lose(self, link: NodeLink, why: str) -> None:
        with self._lock:
            if link.lost is None:
                link.lost = why
                link.commands = []
                # Ray might look for a shared copy on that node, and wait.
                self._published = {version: _Published(data, data) for version, (data, _) in self._published.items()}
                self.links = {node: other for node, other in self.links.items() if other is not link}
                self.arrived.append((link, None))
                self.wakeup.put(None)

    def print_output(self) -> None:
        with self._printing:
            while self._output:
                link, pieces = self._output.popleft()
                for piece in pieces:
                    link.relay(*piece)

    def _run(self) -> None:
        before = monotonic()
        while not self._stopped:
            self.print_output()
            with self._lock:
                now = monotonic()
                pause = self._tend(now, min(now - before, 2 * _FETCH_IDLE))
            before = now
            with contextlib.suppress(queue.Empty):
                self._nudge.get(timeout=pause)

    def _tend(self, now: float, elapsed: float) -> float:
        """Do what is due. Returns the seconds until more may be."""
        while self._delayed and self._delayed[0][0] <= now:
            _, link, commands = self._delayed.popleft()
            link.commands += commands
            commands.clear()
        if self._first_queued and now < min(self._last_queued + _QUIET, self._first_queued + _MAX_DELAY):
            return _QUIET
        self._send_batches()
        pause = _FETCH_IDLE
        for link in self.links.values():
            if link.sent > link.received:
                link.silence += elapsed
                if link.silence > self._node_timeout:
                    self.lose(
                        link, f"It did not answer for ray_options['node_timeout']={self._node_timeout:g} seconds."
                    )
                continue
            due = link.heard + (_FETCH_ACTIVE if link.active else _FETCH_IDLE) - now
            if due <= 0:
                self._call(link, self._hold if link.active else 0.0)
            else:
                pause = min(pause, due)
        return pause

    def stop(self) -> None:
        self._stopped = True
        self._published = {}
        self._nudge.put(None)
        self._thread.join(1)
        self.print_output()
