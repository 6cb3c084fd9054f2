"""The `Backend` for workers on this machine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import mmap
import os
import selectors
import weakref
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import psutil

from envherd._program import modules
from envherd._runtime import system
from envherd._runtime.backends.interface import Backend
from envherd._runtime.backends.local import environment
from envherd._runtime.backends.local.closing import await_closing
from envherd._runtime.backends.local.directory import Directory
from envherd._runtime.diagnostics.failure import Death
from envherd._runtime.ipc import channel, group_wakeup
from envherd._runtime.ipc.broadcast import BroadcastWriter, Contents
from envherd._runtime.ipc.lockstep import CrowdedSignal, LockstepSignal
from envherd._runtime.ipc.memory import Allocator, Block
from envherd._runtime.ipc.polling import Poller
from envherd._runtime.ipc.status import DONE, STEPS
from envherd._runtime.options import Options
from envherd._runtime.system import limits, openmp
from envherd._runtime.system.interface import NO_SIGPIPE, Ended, Launcher, OutputSink, StackDump, Startup
from envherd._runtime.system.interrupts import uninterrupted
from envherd._runtime.worker.output import Relay
from envherd.errors import ResourceLimitError

_backends: weakref.WeakSet[LocalBackend] = weakref.WeakSet()


class _LocalProcess(channel.Channel):
    pid: int | None = None
    process_id: int
    index: int
    block: Block

    awaited_signal = last_sent = fed = 0
    disconnected = False
    has_group_wakeup = False

    def drain(self) -> bool:
        """Also turns the empty answer to a lockstep signal that took long into an ordinary one."""
        answered = 0 < self.awaited_signal <= self.status.words[DONE]
        if answered and channel.WEAK_ORDER:  # or the results could be read before DONE
            channel.fence()
        drained = super().drain()
        if answered:
            self.inbox.setdefault(self.awaited_signal, (channel.REPLY, b""))
            self.awaited_signal = 0
        return drained or answered

    def retire(self) -> None:
        """Keep what the worker left, and let go of the shared memory."""
        self.hang_up()
        self.detach()


class LocalBackend(Backend):
    shares_memory = True

    def __init__(self, options: Options, startup: Startup, sink: OutputSink | None = None) -> None:
        self._options = options
        self._ring_size = startup.ring_size
        self._sink = sink or Relay()
        # Variables may be read by any import, so workers whose variables differ cannot share imports.
        self._startup = dataclasses.replace(startup, preload=None) if callable(options.env_vars) else startup
        self._launcher: Launcher | None = None
        self._processes: dict[int, _LocalProcess] = {}
        self._process_ids = itertools.count()
        self._poller = Poller()
        self._group_wakeup: group_wakeup.GroupWakeup | None = None
        self._oom_kills = 0
        self._checked: set[int] = set()
        self._closed = False
        self.events: deque[Any] = deque()

    def cores(self) -> int:
        return system.machine.usable_cores()

    def admit(self, count: int, like: Any) -> None:
        size = channel.memory_size(self._ring_size)
        limits.check_start(count, self._launcher is None, self._startup.preload is not None, size)
        if like is not None:
            with contextlib.suppress(psutil.Error, OSError):
                # Not the memory that maps files, which the workers will have in common.
                info = psutil.Process(like.pid).memory_full_info()
                limits.check_growth(count, max(0, info.uss - getattr(info, "shared", info.uss // 2)))

    def diagnose(self, words: str, out_of_memory: bool, count: int) -> ResourceLimitError | None:
        return limits.diagnose(words, out_of_memory, count)

    @functools.cached_property
    def imports(self) -> environment.Imports:
        """Where the workers find their modules. It is fixed when the first one starts."""
        return environment.Imports(modules.search_path(), modules.stray_packages())

    def _variables(self, index: int) -> dict[str, str]:
        chosen = self._options.variables_for(index)
        if self._startup.snapshot is not None and index not in self._checked:
            environment.check_snapshot(chosen, self.imports)
            self._checked.add(index)  # what the program imports later is not in the snapshot
        return environment.variables(self._options.threads_per_worker, chosen, self.imports)

    def _launch(self, variables: dict[str, str]) -> Launcher:
        with contextlib.ExitStack() as undo:
            self._allocator = Allocator()
            undo.callback(self._allocator.file.close)
            self._broadcast = BroadcastWriter(self._allocator)
            self._selector = undo.enter_context(selectors.DefaultSelector())
            self._waker, self._woken = (undo.enter_context(end) for end in system.socket_pair())
            self._waker.setblocking(False)
            self._oom_kills = system.machine.out_of_memory_kills()
            self._directory = undo.enter_context(contextlib.closing(Directory(self._allocator.file)))
            self._selector.register(self._woken, selectors.EVENT_READ)
            self._first_variables = variables
            if self._startup.snapshot is not None:
                undo.callback(self._startup.snapshot.close)
            launcher = self._start_launcher()
            self._resources = undo.pop_all()
        _backends.add(self)
        return launcher

    def _start_launcher(self) -> Launcher:
        file = self._allocator.file
        launcher = system.launch(environment.command(), self._first_variables, file, self._startup, self._sink)
        self._selector.register(launcher.signal, selectors.EVENT_READ)
        return launcher

    def spawn(self, index: int, after: Any, pause: float = 0.0) -> _LocalProcess:
        own = self._variables(index) if callable(self._options.env_vars) or self._startup.snapshot else None
        if self._launcher is None:
            self._launcher = self._launch(own or self._variables(index))
        elif not self._launcher.alive:  # its workers have been reported as lost
            self._hear_launcher()
            self._ignore(self._launcher.signal)
            self._launcher.close(0)
            self._launcher = self._start_launcher()
        process_id = next(self._process_ids)
        block, memory = self._allocator.allocate(channel.memory_size(self._ring_size))
        place = block.offset, block.size, self._ring_size
        wakeup = self._launcher.start(process_id, place, own, after and after.process_id, pause)
        process = self._processes[process_id] = _LocalProcess(memory, self._ring_size, wakeup, self.events)
        process.process_id = process_id
        process.index = index
        process.block = block
        self._selector.register(wakeup, selectors.EVENT_READ, process)
        return process

    def block(self, processes: Sequence[Any], timeout: float, polled: bool) -> None:
        def moved() -> bool:
            any_moved = False
            for process in processes:
                # With a hundred workers, to call `move` for each would be a third of the cost of a wait.
                if (
                    process.inward[channel.HEAD] != process.inward[channel.TAIL]
                    or process.backlog
                    or process.awaited_signal
                ):
                    any_moved |= process.move()
            return any_moved

        # A worker's death comes by a socket, and polling its memory alone would go on for milliseconds after it.
        if not polled and self._poller.poll(moved, self._select):
            return
        self._poller.blocking()
        channel.ask_all_for_wakeup(processes, True)
        if not moved() and not self.events:
            with self.while_asleep:
                readable = self._selector.select(timeout)
            self._hear(readable)
        channel.ask_all_for_wakeup(processes, False)
        self._poller.woke()

    def _select(self, timeout: float = 0) -> bool:
        """Take what the sockets have, and return whether they had anything."""
        readable = self._selector.select(timeout)
        self._hear(readable)
        return bool(readable)

    def _hear(self, readable: list[tuple[selectors.SelectorKey, int]]) -> None:
        for key, _ in readable:
            if key.data is not None:
                if not key.data.clear_wakeup():
                    self._ignore(key.fileobj)  # its death comes from the launcher, with the reason
                key.data.move()
            elif key.fileobj is self._woken:
                self._woken.recv(4096)
            else:
                self._hear_launcher()

    def _ignore(self, sock: Any) -> None:
        with contextlib.suppress(KeyError, ValueError), uninterrupted():
            self._selector.unregister(sock)

    def _hear_launcher(self) -> None:
        assert self._launcher is not None
        with uninterrupted():
            for event in self._launcher.events():
                if not isinstance(event, Ended):
                    process = self._processes[event.process_id]
                    process.pid = event.pid
                    self._directory.update(process.index, {"pid": event.pid, "offset": process.block.offset})
                    continue
                process = self._processes.pop(event.process_id)
                process.drain()
                self._ignore(process.wakeup)
                memory = process.mapping
                process.retire()
                self._allocator.free(process.block, memory)
                self.events.append((process, channel.DIED, self._death(event)))
            if not self._launcher.alive:
                self._ignore(self._launcher.signal)

    def _death(self, event: Ended) -> Death:
        dump = StackDump(event.stack, event.output)
        out_of_memory = event.code == -9 and system.machine.out_of_memory_kills() > self._oom_kills
        self._oom_kills += out_of_memory
        return Death(event.code, event.problem, dump=dump, out_of_memory=out_of_memory, final=event.final)

    def refresh(self) -> None:
        if self._launcher is None:
            return
        self._select(0)
        self._hear_launcher()
        for process in self._processes.values():
            process.drain()
            process.fed += process.flush()  # also wakes a worker that Ctrl-C kept a sender from waking

    def lockstep(self, processes: Sequence[Any]) -> LockstepSignal:
        if len(processes) <= self._most_polling or not group_wakeup.AVAILABLE:
            return LockstepSignal(processes, self._poller)
        if self._group_wakeup is None:
            self._group_wakeup = self._resources.enter_context(contextlib.closing(group_wakeup.GroupWakeup()))
        for process in processes:
            if not process.has_group_wakeup:
                process.has_group_wakeup = True
                self._group_wakeup.offer(process)
        return CrowdedSignal(processes, self._poller, self._group_wakeup)

    @functools.cached_property
    def _most_polling(self) -> int:
        return group_wakeup.MOST_POLLING_PER_CORE * self.cores()

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"!", NO_SIGPIPE)

    def share(self, size: int) -> tuple[Block, mmap.mmap]:
        return self._allocator.allocate(size)

    def publish(self, parts: Sequence[channel.Buffer], keep: Collection[int], version: int = 0) -> int:
        version = self._broadcast.write(parts, keep, version)
        for process in list(self._processes.values()):
            process.wake_if_asleep()
        return version

    def read_published(self, version: int) -> Contents:
        return self._broadcast.read(version)

    def pin(self, process: Any, place: int, count: int) -> None:
        if process.pid is not None and process.process_id in self._processes:
            system.machine.pin(process.pid, place, count)

    def share_cores(self, wanted: bool = True) -> None:
        if wanted and not self._closed:
            openmp.hold(self, self._activity)
        else:
            openmp.release(self)

    def _activity(self) -> object:
        with contextlib.suppress(ValueError):  # one has just been retired
            return [(each.last_sent, each.status.words[STEPS]) for each in list(self._processes.values())]
        return None

    def stop(self, process: Any, grace: float) -> None:
        assert self._launcher is not None
        self._ignore(process.wakeup)
        process.hang_up()
        self._launcher.stop(process.process_id, grace)

    def stack_dumps(self, processes: Sequence[Any]) -> list[StackDump]:
        assert self._launcher is not None
        stopped = set()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                if process.pid and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED:
                    stopped.add(process.process_id)
        running = [process.process_id for process in processes if process.process_id not in stopped]
        with uninterrupted():
            found = dict(zip(running, self._launcher.stack_dumps(running), strict=True))
            self._hear_launcher()
        return [found.get(process.process_id, StackDump(stopped=True)) for process in processes]

    def memory(self, process: Any, descendants: bool = False) -> int | None:
        with contextlib.suppress(psutil.Error):
            if process.pid is not None and process.process_id in self._processes:
                pids = [process.pid, *(system.machine.descendants(process.pid) if descendants else ())]
                return sum(psutil.Process(pid).memory_info().rss for pid in pids)
        return None

    def is_computing(self, process: Any) -> bool:
        return process.process_id in self._processes and (
            process.pid is None or system.machine.is_runnable(process.pid)
        )

    def describe(self, process: Any, facts: dict[str, object]) -> None:
        self._directory.update(process.index, facts)

    def flush_output(self) -> None:
        if self._launcher is not None:
            with uninterrupted():
                self._launcher.flush_output()

    def close(self, grace: float) -> None:
        openmp.release(self)
        if self._closed or self._launcher is None:
            self._closed = True
            return
        self._closed = True
        with self._resources:
            try:
                for process in self._processes.values():
                    self._ignore(process.wakeup)
                    process.hang_up()
                left = 0.0  # after Ctrl-C
                try:
                    left = await_closing(self._processes.values(), self._select, self._launcher, self._sink, grace)
                finally:
                    self._launcher.close(left)
            finally:
                del self._broadcast
                while self._processes:
                    _, process = self._processes.popitem()
                    process.retire()

    def disown(self) -> None:
        """In a forked child: drop the copies of our descriptors, so that the workers still end with the caller."""
        if not self._closed and self._launcher is not None:
            self._closed = True
            self._launcher.disown()
            for process in self._processes.values():
                process.wakeup.close()
                process.detach()
            self._resources.close()


def _disown_all() -> None:
    for backend in list(_backends):
        backend.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
