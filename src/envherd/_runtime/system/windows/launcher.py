"""The `Launcher` on Windows. It needs no reaper: Windows itself ends the jobs of a caller that is gone."""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import socket
import sys
import threading
import time
from collections import deque

from envherd._runtime.system.interface import (
    STACK_WAIT,
    Ended,
    OutputSink,
    StackDump,
    Started,
    Startup,
    closing_times,
)
from envherd._runtime.system.streams import Overflow, await_output
from envherd._runtime.system.windows import child, memory

assert sys.platform == "win32"

# The `select` of Python for Windows takes 512 sockets, and the caller has two besides the wakeup sockets.
MAX_SOCKETS = 512
OTHER_SOCKETS = 2


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets. Here they are TCP on loopback, which would hold single bytes back."""
    pair = socket.socketpair()
    for end in pair:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return pair


class _Output:
    """Feeds the sink from one thread, so that a slow console delays no worker and no report of a death."""

    def __init__(self, sink: OutputSink) -> None:
        self._queue: queue.SimpleQueue[tuple[int, int, bytes] | threading.Event | None] = queue.SimpleQueue()
        self._overflow = Overflow()
        self._lock = threading.RLock()
        self._queued = self._passed = 0
        self._thread = threading.Thread(target=self._pass_on, args=(sink,), name="envherd-output", daemon=True)
        self._thread.start()

    def _pass_on(self, sink: OutputSink) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
            else:
                sink(*item)
                self._passed += len(item[2])

    def write(self, process_id: int, stream: int, data: bytes) -> None:
        with self._lock:
            for kind, piece in self._overflow.admit(stream, data, self._queued - self._passed):
                self._queued += len(piece)
                self._queue.put((process_id, kind, piece))

    def flush(self, seconds: float) -> None:
        reached = threading.Event()
        self._queue.put(reached)
        reached.wait(seconds)

    def close(self) -> None:
        self._queue.put(None)
        await_output(self._thread, lambda: self._passed)


class JobLauncher:
    """See `Launcher`. Each worker is a new interpreter, so nothing can be preloaded."""

    alive = True

    def __init__(
        self,
        command: list[str],
        variables: dict[str, str],
        shared: memory.MemoryFile,
        startup: Startup,
        sink: OutputSink,
    ) -> None:
        self._spec = child.ProcessSpec(command, variables, startup.folder, shared.name)
        self._children: dict[int, child.Child] = {}
        self._events: deque[Started | Ended] = deque()
        with contextlib.ExitStack() as undo:
            self.signal, self._notifier = (undo.enter_context(end) for end in socket_pair())
            self._output = _Output(sink)
            undo.pop_all()
        self.signal.setblocking(False)
        self._notifier.setblocking(False)

    def _report(self, event: Started | Ended) -> None:
        self._events.append(event)
        with contextlib.suppress(OSError):
            self._notifier.send(b"!")

    def start(
        self,
        process_id: int,
        channel: tuple[int, int, int],
        variables: dict[str, str] | None,
        after: int | None,
        pause: float,
    ) -> socket.socket:
        spec = dataclasses.replace(
            self._spec, channel=channel, pause=pause, variables=variables or self._spec.variables
        )
        with contextlib.ExitStack() as undo:
            ours, theirs = (undo.enter_context(end) for end in socket_pair())
            before = None if after is None else self._children.get(after)
            new = child.Child(process_id, spec, theirs, before, self._report, self._output.write)
            new.thread.start()
            undo.pop_all()
        self._children[process_id] = new
        return ours

    def events(self) -> list[Started | Ended]:
        with contextlib.suppress(OSError):
            self.signal.recv(4096)
        events = [self._events.popleft() for _ in range(len(self._events))]
        for event in events:
            if isinstance(event, Ended):
                del self._children[event.process_id]
        return events

    def stop(self, process_id: int, grace: float) -> None:
        if process_id in self._children:
            self._children[process_id].kill(grace)

    def interrupt(self, process_id: int) -> None:
        if process_id in self._children:
            self._children[process_id].interrupt()

    def stack_dumps(self, process_ids: list[int]) -> list[StackDump]:
        asked = {process_id: self._children[process_id] for process_id in process_ids if process_id in self._children}
        with contextlib.ExitStack() as held:
            for each in asked.values():
                held.enter_context(each.writing_stack())
            end = time.monotonic() + STACK_WAIT
            sizes = None
            while time.monotonic() < end:
                time.sleep(0.02)
                for each in asked.values():
                    each.read(everything=True)
                earlier = sizes
                sizes = [len(each.tails.stack) for each in asked.values()]
                if sizes == earlier and all(b"envherd" in each.tails.stack[-300:] for each in asked.values()):
                    break  # each has come down to its outermost frame, which is ours
            return [
                StackDump(*asked[process_id].tails.texts()) if process_id in asked else StackDump()
                for process_id in process_ids
            ]

    def flush_output(self) -> None:
        for each in self._children.values():
            each.read(everything=True)
        self._output.flush(0.25)

    def close(self, grace: float) -> None:
        began = time.monotonic()
        interrupts, last_chance = closing_times(grace)
        children = list(self._children.values())

        def wait_until(moment: float) -> None:
            for each in children:
                # In short waits, because Ctrl-C does not end a wait for a thread here.
                while each.thread is not threading.current_thread() and each.thread.is_alive():
                    if (left := began + moment - time.monotonic()) <= 0:
                        return
                    each.thread.join(min(left, 0.1))

        try:
            for each in children:
                each.kill(last_chance)
            for moment in interrupts:
                wait_until(moment)
                for each in children:
                    each.interrupt()
            wait_until(last_chance + 1.5)
        finally:  # after a second Ctrl-C too: the user will not wait
            for each in children:
                each.kill(0)
            self.signal.close()
            self._notifier.close()
            self._output.close()

    def disown(self) -> None:
        """Nothing forks here."""
