"""The reaper: one clean process between the caller and its workers.

It starts them, reads their output, reports how they end, and outlives the caller just long enough to
end them and all that they started. It runs no user code and has one thread.

On Linux it is a subreaper, so simulators that left their process group come to it. A variable that they inherit says
which worker they belong to. One that clears its environment is ended only when the group closes. `PR_SET_PDEATHSIG`
alone would not do, for it fires when the starting *thread* ends.

It has its own process group, which keeps the terminal's Ctrl-C away. It does not have its own session: Linux schedules
a session as a unit, and yielding would stop working.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import sched
import selectors
import signal
import socket
import sys
import time
from typing import Any, NamedTuple

assert sys.platform != "win32"

from envherd._runtime.system.interface import (
    STACK_WAIT,
    WORKER_MODULE,
    Ended,
    OpenFile,
    StackDump,
    Started,
    closing_times,
)
from envherd._runtime.system.posix import descendants, job_signals, linux, machine, worker
from envherd._runtime.system.posix.launching import children, fork_server
from envherd._runtime.system.posix.launching.link import Link
from envherd._runtime.system.posix.launching.pipes import Pipes

_FORK_SERVER = -1
_FORKS_AT_ONCE = 4
_GRACE_WITHOUT_CALLER = 1.0
_REMAINS_WAIT = 30.0
_SNAPSHOT_LOST = "could not be started, for the snapshot of your program that workers are forked from was killed,"


@dataclasses.dataclass
class _Child:
    process_id: int
    pipes: Pipes
    channel: tuple[int, int, int] = (0, 0, 0)
    variables: dict[str, str] | None = None
    after: int | None = None  # the process that must be gone before this one starts
    paused: float = 0.0  # the seconds to wait before it starts
    wakeup: int | None = None  # its end of the wakeup socket, which we hold while it waits in the queue
    pid: int | None = None
    doomed: bool = False  # it is to be killed as soon as its pid is known


class _Remains(NamedTuple):
    """What was killed after a worker, and until when to wait for it."""

    pids: list[int]
    deadline: float


class Reaper:
    """The loop. Each of the caller's messages names one of the `do_` methods."""

    def __init__(self, control: Link, relay: Link, memory: int, command: list[str], marker: str, caller: int) -> None:
        self._control = control
        self._relay = relay
        self._memory = memory
        self._command = command
        self._marker = marker
        self._caller = caller
        self._adopts = linux.adopt_orphans()
        self._children: dict[int, _Child] = {}
        self._queue: list[_Child] = []
        self._fork_server: Link | None = None
        self._fork_server_ready = self._snapshot = False
        self._forking: set[int] = set()
        self._closing = False
        self._ended_by = ""
        self._remains: dict[int, _Remains] = {}  # by worker
        self._timers = sched.scheduler(time.monotonic)
        self._selector = selectors.DefaultSelector()
        self._signals = children.Signals()
        self._selector.register(self._signals.socket, selectors.EVENT_READ, self._reap)
        self._selector.register(control.socket, selectors.EVENT_READ, self._hear_caller)

    def start_fork_server(self, preload: list[str]) -> str | None:
        """Returns None in the reaper, and a ticket in each worker that the fork server forks."""
        child = _Child(_FORK_SERVER, Pipes(_FORK_SERVER, self._selector, self._relay))
        child.pipes.open()
        ours, theirs = socket.socketpair()
        try:
            child.pid = os.fork()
        except OSError:
            return None
        if child.pid == 0:
            stdout, stderr, _, stack = child.pipes.writers
            os.dup2(stdout, 1)
            os.dup2(stderr, 2)
            worker.report_stacks(stack)
            worker.own_files.update(map(OpenFile.at, child.pipes.writers))  # its workers will have these too
            self._signals.close()
            for closable in (self._selector, ours, self._control.socket, self._relay.socket):
                closable.close()
            fork_server.prepare(link := Link(theirs), preload)
            return fork_server.run(link, self._memory, self._marker) or os._exit(0)
        theirs.close()
        child.pipes.close_writers()
        self._adopt_fork_server(child, ours)
        return None

    def adopt_snapshot(self, pid: int | None = None, descriptor: int = -1) -> None:
        """Take as the fork server a child that this process forked while it was still a copy of the caller.

        Without one the snapshot has been lost, and no worker can start.
        """
        self._snapshot = True
        if pid is None:
            return
        os.set_inheritable(descriptor, False)
        child = _Child(_FORK_SERVER, Pipes(_FORK_SERVER, self._selector, self._relay), pid=pid)
        self._adopt_fork_server(child, socket.socket(fileno=descriptor))

    def _adopt_fork_server(self, child: _Child, sock: socket.socket) -> None:
        self._children[_FORK_SERVER] = child
        self._fork_server = Link(sock)
        self._selector.register(sock, selectors.EVENT_READ, self._hear_fork_server)

    def run(self) -> None:
        job_signals.follow_caller(lambda number: self._timers.enter(0, 0, self._signalled, (number,)))
        self._watch_caller()
        try:
            while not self._closing or self._workers():
                delay = self._timers.run(blocking=False)
                started = self._start_next()
                unsent = [link for link in (self._control, self._relay) if link.unsent]
                for link in unsent:
                    link.flush()
                for key, _ in self._selector.select(0 if started else 0.002 if unsent else delay):
                    key.data()
        finally:
            self._sweep()

    def _signalled(self, number: int) -> None:
        self._ended_by = f"was ended because envherd's reaper process was sent {signal.Signals(number).name},"
        self.do_close(_GRACE_WITHOUT_CALLER)

    def _workers(self) -> list[_Child]:
        return [child for child in self._children.values() if child.process_id != _FORK_SERVER]

    def _caller_lives(self) -> bool:
        # A reaper that a snapshot has started is no child of the caller.
        return os.getppid() == self._caller or (self._snapshot and descendants.is_running(self._caller))

    def _watch_caller(self) -> None:
        """The control socket closes with the caller, unless a child that C code forked still holds it."""
        if not self._caller_lives():
            self.do_close(_GRACE_WITHOUT_CALLER)
        self._timers.enter(1.0, 0, self._watch_caller)

    def _hear_caller(self) -> None:
        for verb, *arguments in self._control.receive():
            getattr(self, f"do_{verb}")(*arguments)
        if not self._control.open:
            self._selector.unregister(self._control.socket)
            self.do_close(_GRACE_WITHOUT_CALLER)

    # Starting

    def do_start(self, process_id: int, *details: Any) -> None:
        child = _Child(process_id, Pipes(process_id, self._selector, self._relay), *details)
        self._children[process_id] = child
        if not self._control.descriptors:  # the kernel drops those that a process has no room for
            self._ended(child, None, "could not be started: [Errno 24] Too many open files")
            return
        child.wakeup = self._control.descriptors.popleft()
        self._queue.append(child)
        self._timers.enter(child.paused, 0, setattr, (child, "paused", 0.0))

    def _may_start(self, child: _Child) -> bool:
        return child.after not in self._children and child.after not in self._remains and not child.paused

    def _start_next(self) -> bool:
        if self._fork_server is not None and (not self._fork_server_ready or len(self._forking) >= _FORKS_AT_ONCE):
            return False
        child = next((child for child in self._queue if self._may_start(child)), None)
        if child is None:
            return False
        assert child.wakeup is not None
        if self._snapshot and self._fork_server is None:
            self._ended(child, None, _SNAPSHOT_LOST)
            return True
        try:
            child.pipes.open()
            if self._fork_server is not None and (child.variables is None or self._snapshot):
                self._fork_server.send(
                    (child.process_id, child.channel, child.variables), [child.wakeup, *child.pipes.writers]
                )
                self._forking.add(child.process_id)
            else:
                self._started(child, self._exec(child, child.wakeup))
        except OSError as error:
            self._ended(child, None, f"could not be started: {error}")
        self._release(child)
        return True

    def _release(self, child: _Child) -> None:
        child.pipes.close_writers()
        if child.wakeup is not None:
            os.close(child.wakeup)
            child.wakeup = None
            self._queue.remove(child)

    def _exec(self, child: _Child, wakeup: int) -> int:
        stdout, stderr, log, stack = child.pipes.writers
        passed = [self._memory, wakeup, log, stack]
        for descriptor in passed:
            os.set_inheritable(descriptor, True)
        return os.posix_spawn(
            self._command[0],
            [*self._command, WORKER_MODULE, json.dumps([child.channel, passed])],
            {**(child.variables or os.environ), self._marker: str(child.process_id)},
            file_actions=[(os.POSIX_SPAWN_DUP2, stdout, 1), (os.POSIX_SPAWN_DUP2, stderr, 2)],
            setpgroup=0,
        )

    def _started(self, child: _Child, pid: int) -> None:
        child.pid = pid
        self._control.send_soon(Started(child.process_id, pid))
        if child.doomed:
            self._signal(child.process_id, signal.SIGKILL)

    def _hear_fork_server(self) -> None:
        link = self._fork_server
        if link is None:
            return
        for message in link.receive():
            match message:
                case ["ready"]:
                    self._fork_server_ready = True
                case ["hazard", reason]:
                    self._control.send_soon(f"workers are started by exec, not forked: {reason}")
                case ["ended", pid, code]:
                    self._process_ended(pid, code)
                case ["forked", process_id, pid]:
                    self._forking.remove(process_id)
                    self._started(self._children[process_id], pid)
                case ["refused", process_id, reason]:
                    self._forking.remove(process_id)
                    self._ended(self._children[process_id], None, f"could not be started: {reason}")
        if not link.open:
            self._selector.unregister(link.socket)
            link.socket.close()
            self._fork_server = None
            while self._forking:
                self._ended(self._children[self._forking.pop()], None, "was lost with the process that forks workers")

    # Watching

    def _reap(self) -> None:
        ended = self._signals.reap()
        self._hear_fork_server()  # a worker that we adopted from it must be known by its pid first
        for pid, code in ended:
            self._process_ended(pid, code)

    def _process_ended(self, pid: int, code: int) -> None:
        for child in list(self._children.values()):
            if child.pid == pid:
                self._ended(child, code)

    def _ended(self, child: _Child, code: int | None, problem: str = "") -> None:
        del self._children[child.process_id]
        self._release(child)
        child.pipes.close()
        if child.process_id == _FORK_SERVER:
            return
        if self._ended_by:
            code = None
            problem = self._ended_by
        final = problem == _SNAPSHOT_LOST
        self._control.send_soon(Ended(child.process_id, code, *child.pipes.tails.texts(), problem, final))
        if child.pid is not None:
            descendants.signal_group(child.pid, signal.SIGKILL)
            if not self._closing:
                ours = {each.pid for each in self._children.values()}
                mapped = (os.fstat(self._memory).st_ino, child.channel[0]) if self._adopts else None
                killed = descendants.kill_marked(self._marker, child.process_id, self._adopts, mapped, ours)
                self._remains[child.process_id] = _Remains(killed, time.monotonic() + _REMAINS_WAIT)
                self._await_remains(child.process_id)

    def _await_remains(self, process_id: int) -> None:
        """A successor waits until its predecessor's simulators are gone, for it may need their ports or licences."""
        pids, end = self._remains[process_id]
        if any(map(descendants.is_running, pids)) and time.monotonic() < end:
            self._timers.enter(0.005, 0, self._await_remains, (process_id,))
        else:
            del self._remains[process_id]

    def do_stack_dumps(self, ticket: int, process_ids: list[int]) -> None:
        asked: list[_Child | None] = []
        for child in map(self._children.get, process_ids):
            if child is not None and child.pid is None:  # it waits for the fork server's imports
                child = self._children.get(_FORK_SERVER)
            if child is not None and child not in asked:
                child.pipes.read_all()
                child.pipes.tails.stack = b""
                if child.pid is not None:
                    worker.ask_for_stack(child.pid)
            asked.append(child)
        self._await_stacks(ticket, asked, None, time.monotonic() + STACK_WAIT)

    def _await_stacks(self, ticket: int, asked: list[_Child | None], sizes: list[int] | None, end: float) -> None:
        """Answer once every stack has come and has stopped growing."""
        now = [len(child.pipes.tails.stack) for child in asked if child is not None]
        if (now != sizes or not all(now)) and time.monotonic() < end:
            self._timers.enter(0.01, 0, self._await_stacks, (ticket, asked, now, end))
            return
        self._control.send_soon(
            (ticket, [StackDump(*child.pipes.tails.texts()) if child else StackDump() for child in asked])
        )
        for child in filter(None, asked):
            child.pipes.tails.stack = b""

    def do_flush(self, ticket: int) -> None:
        for child in self._children.values():
            child.pipes.read_all()
        self._relay.send_soon(ticket)

    # Ending

    def _signal(self, process_id: int, number: int) -> None:
        child = self._children.get(process_id)
        if child is None:
            return
        if child.pid is None:
            child.doomed |= number == signal.SIGKILL
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(child.pid, number)

    def do_interrupt(self, process_id: int) -> None:
        for number in (signal.SIGCONT, signal.SIGINT):
            self._signal(process_id, number)

    def do_stop(self, process_id: int, grace: float) -> None:
        child = self._children.get(process_id)
        if child in self._queue:
            assert child is not None
            for successor in self._queue:
                if successor.after == process_id:
                    successor.after = child.after
            self._ended(child, None, "was stopped before it started")
        else:
            self._timers.enter(grace, 0, self._signal, (process_id, signal.SIGKILL))

    def do_close(self, grace: float) -> None:
        self._closing = True
        for child in list(self._queue):
            self.do_stop(child.process_id, 0)
        interrupts, last_chance = closing_times(grace)
        plan = [
            (0.0, signal.SIGCONT),
            *((delay, signal.SIGINT) for delay in interrupts),
            (last_chance, signal.SIGTERM),
            (last_chance + 1, signal.SIGKILL),
        ]
        for child in self._workers():
            for delay, number in plan:
                self._timers.enter(delay, 0, functools.partial(self._signal, child.process_id, number))
        self._timers.enter(last_chance + 1.3, 0, self._children.clear)  # some processes even SIGKILL cannot end

    def _sweep(self) -> None:
        """Leave nothing behind, then hand over the last output."""
        spared = None
        if self._snapshot and self._ended_by and _FORK_SERVER in self._children:
            spared = self._children.pop(_FORK_SERVER).pid  # the caller may want a new reaper from it
        for child in self._children.values():
            self._signal(child.process_id, signal.SIGKILL)
            child.pipes.close()
            if child.process_id == _FORK_SERVER and child.pid is not None:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child.pid, 0)
        if not self._adopts:
            descendants.kill_marked(self._marker, None, among_children=False)
        end = time.monotonic() + 0.5
        while children.any_left() and time.monotonic() < end:
            descendants.kill_children(spared)
            time.sleep(0.002)
        self._control.flush()
        self._control.socket.close()
        with contextlib.suppress(OSError):  # for as long as the console takes: the caller kills us if it gives up
            self._relay.socket.settimeout(None if self._caller_lives() else 2)
            self._relay.socket.sendall(self._relay.unsent)


def main(encoded: str) -> None:
    """`encoded` comes from `ReaperPlan.command_line`."""
    settings = json.loads(encoded)
    # A group of our own keeps the terminal's Ctrl-C away. A new session would too, but Linux schedules
    # each session as a unit, and then yielding the core no longer hands it to the caller.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    machine.raise_descriptor_limit()
    linux.set_affinity(0, settings["cores"])
    for descriptor in settings["descriptors"]:
        os.set_inheritable(descriptor, False)
    control, relay, memory = settings["descriptors"]
    reaper = Reaper(
        Link(socket.socket(fileno=control)),
        Link(socket.socket(fileno=relay)),
        memory,
        settings["command"],
        settings["marker"],
        settings["caller"],
    )
    if settings["snapshot"] is not None:
        reaper.adopt_snapshot(*settings["snapshot"])
    elif settings["preload"] is not None:
        ticket = reaper.start_fork_server(settings["preload"])
        if ticket is not None:
            sys.modules[WORKER_MODULE].main(ticket)
    reaper.run()
    os._exit(0)
