"""The caller's side of the reaper: the `Launcher` on Linux and macOS."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid

assert sys.platform != "win32"

from envherd._program import program_thread
from envherd._runtime.system import streams
from envherd._runtime.system.interface import Ended, OutputSink, StackDump, Started, Startup
from envherd._runtime.system.posix import descendants, linux
from envherd._runtime.system.posix.launching.link import Link
from envherd._runtime.system.posix.launching.snapshot import ForkedReaper, ReaperPlan, start_reaper
from envherd._runtime.system.posix.machine import describe_exit
from envherd._runtime.system.posix.memory import MemoryFile

_log = logging.getLogger("envherd")


class ReaperClient:
    """See `Launcher`. Workers are forked where `startup` allows it and it is safe."""

    def __init__(
        self,
        command: list[str],
        variables: dict[str, str],
        shared: MemoryFile,
        startup: Startup,
        sink: OutputSink,
    ) -> None:
        self._marker = f"ENVHERD_GROUP_{uuid.uuid4().hex[:12]}"
        self._alive: dict[int, int | None] = {}
        self._in_flight: dict[int, socket.socket] = {}
        self._events: list[Started | Ended] = []
        self._answers: dict[int, list[StackDump]] = {}
        self._tickets = itertools.count(1)
        self._flushed = self._passed = 0
        self._progress = threading.Condition()
        self._last_words = ""
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
            control, their_control = socket.socketpair()
            self._control = Link(undo.enter_context(control))
            theirs.enter_context(their_control)
            relay, their_relay = socket.socketpair()
            self._relay = Link(undo.enter_context(relay))
            theirs.enter_context(their_relay)
            plan = ReaperPlan(
                command=command,
                variables=variables,
                control=their_control.fileno(),
                relay=their_relay.fileno(),
                memory=shared.descriptor,
                marker=self._marker,
                caller=os.getpid(),
                cores=linux.affinity(),
            )
            self._process = self._start_reaper(plan, startup)
            undo.enter_context(self._process)
            undo.callback(self._process.kill)
            self._thread = threading.Thread(target=self._pass_output, args=(sink,), name="envherd-output", daemon=True)
            self._thread.start()
            undo.pop_all()
        self.signal = self._control.socket

    @property
    def alive(self) -> bool:
        return self._control.open

    def _start_reaper(self, plan: ReaperPlan, startup: Startup) -> subprocess.Popen[bytes] | ForkedReaper:
        if startup.snapshot is None:
            line = plan.command_line(None, startup.preload if linux.AVAILABLE else None)
        else:
            start = functools.partial(start_reaper, plan, startup.snapshot, self._close_our_ends)
            if forked := program_thread.call(start):  # a fork keeps only the thread that made it
                return forked
            line = plan.command_line(snapshot=[])
        return subprocess.Popen(
            line,
            env=plan.variables,
            cwd=startup.folder,
            pass_fds=plan.passed,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )

    def _close_our_ends(self) -> None:
        """In a snapshot, or else the reaper would not see the caller go."""
        self._control.socket.close()
        self._relay.socket.close()

    def _pass_output(self, sink: OutputSink) -> None:
        while self._relay.open:
            self._relay.wait(None)
            for message in self._relay.receive():
                if isinstance(message, int):
                    with self._progress:
                        self._flushed = message
                        self._progress.notify_all()
                else:
                    sink(*message)
                    self._passed += 1
        self._relay.socket.close()

    def _tell(self, *message: object, descriptors: tuple[int, ...] = ()) -> None:
        if self._control.open:
            try:
                self._control.send(message, descriptors)
            except OSError as error:
                self._last_words += f"The reaper could not be reached: {error}\n"
                self._process.kill()

    def start(
        self,
        process_id: int,
        channel: tuple[int, int, int],
        variables: dict[str, str] | None,
        after: int | None,
        pause: float,
    ) -> socket.socket:
        ours, theirs = socket.socketpair()
        self._alive[process_id] = None
        self._in_flight[process_id] = theirs
        self._tell("start", process_id, channel, variables, after, pause, descriptors=(theirs.fileno(),))
        if linux.AVAILABLE:  # macOS may break a socket whose sender closes it before it has been received
            self._close_sent(process_id)
        return ours

    def _close_sent(self, *process_ids: int) -> None:
        for process_id in process_ids:
            if (theirs := self._in_flight.pop(process_id, None)) is not None:
                theirs.close()

    def _listen(self) -> None:
        for message in self._control.receive():
            if isinstance(message, str):
                _log.info("%s", message)
            elif isinstance(message, tuple):
                ticket, dumps = message
                self._answers[ticket] = dumps
            else:
                self._events.append(message)
                self._close_sent(message.process_id)
                if isinstance(message, Started):
                    self._alive[message.process_id] = message.pid
                else:
                    del self._alive[message.process_id]
        if not self._control.open and self._alive:
            self._take_over()

    def _take_over(self) -> None:
        """The reaper is gone, or stuck: end its workers ourselves."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)
        self._process.kill()
        how = describe_exit(self._process.wait())[0]
        assert self._process.stderr is not None
        os.set_blocking(self._process.stderr.fileno(), False)
        self._last_words += (self._process.stderr.read() or b"").decode(errors="replace")
        problem = f"was lost with envherd's reaper process (pid {self._process.pid}), which {how},"
        descendants.kill_marked(self._marker, None, among_children=False)
        for process_id, pid in self._alive.items():
            if pid is not None:
                descendants.signal_group(pid, signal.SIGKILL)
            self._events.append(Ended(process_id, None, output=self._last_words, problem=problem))
        self._alive.clear()

    def events(self) -> list[Started | Ended]:
        self._listen()
        events = self._events
        self._events = []
        return events

    def stop(self, process_id: int, grace: float) -> None:
        self._tell("stop", process_id, grace)

    def interrupt(self, process_id: int) -> None:
        self._tell("interrupt", process_id)

    def stack_dumps(self, process_ids: list[int]) -> list[StackDump]:
        ticket = next(self._tickets)
        end = time.monotonic() + 0.9
        self._tell("stack_dumps", ticket, process_ids)
        while ticket not in self._answers and self._control.open and self._control.wait(end - time.monotonic()):
            self._listen()
        return self._answers.pop(ticket, [StackDump()] * len(process_ids))

    def flush_output(self) -> None:
        ticket = next(self._tickets)
        self._tell("flush", ticket)
        with self._progress:
            self._progress.wait_for(lambda: self._flushed >= ticket or not self._relay.open, 0.25)

    def close(self, grace: float) -> None:
        self._tell("close", grace)
        end = time.monotonic() + grace * 1.5 + 2
        try:
            while self._control.open and self._control.wait(end - time.monotonic()):
                self._listen()
        except BaseException:  # a second Ctrl-C: the user will not wait
            self._tell("close", 0)
            raise
        finally:
            self.signal.close()
            self._close_sent(*self._in_flight)
        if self._control.open:
            self._take_over()
        try:
            if not streams.await_output(self._thread, lambda: self._passed):
                self._process.kill()
        except BaseException:
            self._process.kill()
            raise
        finally:
            with self._process:  # closes its stderr, and reaps it
                pass

    def disown(self) -> None:
        self._control.open = False
        self._process.returncode = 0  # not this process's child: keep Popen from warning about it
        self._close_sent(*self._in_flight)
        self.signal.close()
        self._relay.socket.close()
