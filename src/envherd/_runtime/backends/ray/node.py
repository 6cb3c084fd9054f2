"""A node's side: carries out batches on a `LocalBackend`, and reports what its workers have done."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any

import ray

from envherd._runtime.backends.local.backend import LocalBackend
from envherd._runtime.backends.local.environment import Imports
from envherd._runtime.backends.ray.wire import NodeReport, NumberedCalls
from envherd._runtime.diagnostics.failure import Death
from envherd._runtime.ipc.channel import DIED, PUSH, READY, REPLY, Payload
from envherd._runtime.ipc.status import DONE
from envherd._runtime.options import Options
from envherd._runtime.system.interface import CALLER_VARIABLE, StackDump, Startup
from envherd.errors import ResourceLimitError

_MAX_OUTPUT = 4 << 20
_REFRESH_EVERY = 0.1  # seconds


class _Backend(LocalBackend):
    """Its workers have no caller on this node."""

    def _variables(self, index: int) -> dict[str, str]:
        return {**super()._variables(index), CALLER_VARIABLE: ""}


@dataclasses.dataclass(eq=False)
class _NodeProcess:
    process_id: int
    process: Any
    ready: bool = False
    done: int = 0
    state: tuple[Any, ...] = ()


class NodeServer:
    """Calls come in on Ray's threads, and take turns."""

    def __init__(
        self,
        path: list[str],
        packages: dict[str, str],
        copies: str,
        threads: int,
        variables: dict[str, str] | None,
        preload: list[str],
        ring_size: int,
        lease: float,
    ) -> None:
        """`variables` is None if they differ from worker to worker. `copies` is the folder of shipped code."""
        self._variables: dict[int, dict[str, str]] = {}
        chosen = self._variables.__getitem__ if variables is None else variables
        self._backend = _Backend(
            Options(threads_per_worker=threads, env_vars=chosen), Startup(preload, ring_size), self._keep_output
        )
        self._backend.imports = Imports(path, packages)  # the caller's, and not the actor's
        self._copies = copies
        self._processes: dict[int, _NodeProcess] = {}
        self._entry_of: dict[object, _NodeProcess] = {}
        self._owed: dict[int, dict[_NodeProcess, None]] = {}
        self._unpublished: dict[int, bytes] = {}  # by version: there is no shared memory before the first worker
        self._kept: list[int] = []
        self._launched = self._pushing = self.closed = False
        self._closer: threading.Thread | None = None
        self._turn = threading.Condition()
        self._next = self._newest = 0
        self._refresh_at = 0.0
        self._output: list[tuple[int, int, bytes]] = []
        self._output_size = 0
        self._output_room = threading.Condition()
        self._report = NodeReport([], [], [], [], {}, False)
        self._lease = lease
        self._contact = time.monotonic()
        for watch in (self._renew_lease, self._end_with_lease):
            threading.Thread(target=watch, daemon=True).start()

    # A node that is cut off ends its workers before the caller starts their successors.

    def _renew_lease(self) -> None:
        """A caller that is silent may only be paused. While the head answers, it can end this actor for us."""
        while True:
            time.sleep(self._lease / 8)
            if time.monotonic() - self._contact > self._lease / 8:
                with contextlib.suppress(Exception):
                    ray.cluster_resources()
                    self._contact = time.monotonic()

    def _end_with_lease(self) -> None:
        while time.monotonic() - self._contact < self._lease:
            time.sleep(min(0.25, self._lease / 8))
        os._exit(1)  # the reaper does the rest

    def _keep_output(self, source: int, stream: int, data: bytes) -> None:
        with self._output_room:
            self._output_room.wait_for(lambda: self._output_size < _MAX_OUTPUT or self._closer)
            self._output.append((source, stream, data))
            self._output_size += len(data)

    def exchange(self, data: bytes, published: Sequence[bytes]) -> bytes:
        batch = NumberedCalls(*pickle.loads(data))
        self._contact = time.monotonic()
        self._newest = max(self._newest, batch.number)
        if batch.number > self._next and self._launched:
            self._backend.wake()
        with self._turn:
            self._turn.wait_for(lambda: self._next == batch.number)
            try:
                if published:
                    self._kept = batch.kept
                    self._unpublished.update(zip(batch.kept[-len(published) :], published, strict=True))
                    self._publish()
                for verb, *arguments in batch.commands:
                    getattr(self, f"do_{verb}")(*arguments)
                if self._launched and self._closer is None:
                    self._wait(batch)
                return pickle.dumps(tuple(self._finish_report()), 5)
            finally:
                self._next += 1
                self._turn.notify_all()

    def _publish(self) -> None:
        waiting = {version: data for version, data in self._unpublished.items() if version in self._kept}
        if self._launched:
            for version, data in waiting.items():
                self._backend.publish([data], self._kept, version)
            waiting = {}
        self._unpublished = waiting

    def _wait(self, batch: NumberedCalls) -> None:
        """Wait for something that the caller can act on. If workers share a request's id, that is their last answer."""
        end = time.monotonic() + batch.hold
        while True:
            lockstep = len(self._owed) == 1 and not self._pushing
            entries = list(next(iter(self._owed.values())) if lockstep else self._processes.values())
            reportable = self._collect(entries) or self._report.answers or self._backend.events
            left = end - time.monotonic()
            if reportable or left <= 0 or self._newest > batch.number:
                break
            if lockstep:  # the last to be asked is likely the last to answer
                entries = list(next(iter(self._owed.values())))[-1:]
            self._backend.block([entry.process for entry in entries], left, True)
        # A node that always has something to report never blocks, and so would not hear that a worker has died.
        if not reportable or self._backend.events or time.monotonic() >= self._refresh_at:
            self._backend.refresh()
            self._refresh_at = time.monotonic() + _REFRESH_EVERY

    def _collect(self, entries: list[_NodeProcess]) -> bool:
        reportable = False
        for entry in entries:
            inbox = entry.process.inbox
            entry.process.drain()
            for request_id, (kind, payload) in inbox.items():
                self._report.messages.append((entry.process_id, request_id, kind, payload))
                if kind == PUSH:
                    reportable = self._pushing = True
                else:
                    entry.done = request_id
                    reportable |= self._mark_answered(entry, request_id) or kind != REPLY
            inbox.clear()
        return reportable

    def _mark_answered(self, entry: _NodeProcess, request_id: int) -> bool:
        """Strike off what a worker owes. True if nobody owes that id any more."""
        owing = self._owed.get(request_id, {})
        owing.pop(entry, None)
        if not owing:
            self._owed.pop(request_id, None)
        return not owing

    def _finish_report(self) -> NodeReport:
        report = self._report
        entries = list(self._processes.values())
        self._collect(entries)
        for entry in entries:
            status = entry.process.status.frozen()
            status.words[DONE] = entry.done  # neither ahead of the answers that the caller has, nor behind
            state = entry.process_id, entry.process.pid, entry.process.fed, bytes(status.memory)
            if state != entry.state:
                entry.state = state
                report.states.append(state)
        while self._closer is None and self._backend.events:
            process, kind, body = self._backend.events.popleft()
            entry = self._entry_of[process]
            entry.ready |= kind == READY
            if isinstance(body, Death):
                body = dataclasses.replace(body, dump=self._with_caller_paths(body.dump))
                del self._processes[entry.process_id], self._entry_of[process]
                for request_id in list(self._owed):
                    self._mark_answered(entry, request_id)
            report.events.append((entry.process_id, kind, body))
        with self._output_room:
            output = self._output
            self._output = []
            self._output_size = 0
            self._output_room.notify()
        self._report = NodeReport([], [], [], [], {}, False)
        active = bool(self._owed or self._pushing or output) or not all(entry.ready for entry in entries)
        return report._replace(output=output, active=active)

    def _with_caller_paths(self, dump: StackDump) -> StackDump:
        """With the paths that shipped files have on the caller's machine."""
        return dataclasses.replace(dump, stack=dump.stack.replace(self._copies, ""))

    # Commands. One for a process that has died is dropped: its death is on the way to the caller.

    def do_spawn(self, process_id: int, index: int, variables: dict[str, str], after: int | None, pause: float) -> None:
        self._variables[index] = variables
        try:
            process = self._backend.spawn(
                index, self._processes[after].process if after in self._processes else None, pause
            )
        except (OSError, ResourceLimitError) as error:
            self._report.events.append((process_id, DIED, Death(None, f"could not be started: {error}")))
            return
        self._processes[process_id] = self._entry_of[process] = _NodeProcess(process_id, process)
        self._launched = True
        self._publish()

    def do_send(self, process_id: int, kind: int, request_id: int, payload: Payload) -> None:
        if entry := self._processes.get(process_id):
            entry.process.send(kind, request_id, payload)
            if request_id > 0:
                self._owed.setdefault(request_id, {})[entry] = None

    def do_send_credit(self, process_id: int, number: int) -> None:
        self._pushing = True
        if entry := self._processes.get(process_id):
            entry.process.send_credit(number)

    def do_describe(self, process_id: int, facts: dict[str, object]) -> None:
        if entry := self._processes.get(process_id):
            self._backend.describe(entry.process, facts)

    def do_stop(self, process_id: int, grace: float) -> None:
        if entry := self._processes.get(process_id):
            self._backend.stop(entry.process, grace)

    def do_ask(self, ticket: int, question: str, *arguments: Any) -> None:
        self._report.answers[ticket] = getattr(self, f"ask_{question}")(*arguments)

    # Questions

    def ask_admit(self, count: int) -> str | None:
        like = next((entry.process for entry in self._processes.values() if entry.ready), None)
        try:
            self._backend.admit(count, like)
        except ResourceLimitError as error:
            return str(error)
        return None

    def ask_diagnose(self, words: str, out_of_memory: bool, count: int) -> str | None:
        limit = self._backend.diagnose(words, out_of_memory, count)
        return None if limit is None else str(limit)

    def ask_stack_dumps(self, process_ids: list[int]) -> dict[int, StackDump]:
        process_ids = [process_id for process_id in process_ids if process_id in self._processes]
        found = (
            self._backend.stack_dumps([self._processes[process_id].process for process_id in process_ids])
            if process_ids
            else []
        )
        return dict(zip(process_ids, map(self._with_caller_paths, found), strict=True))

    def ask_memory(self, descendants: bool) -> dict[int, int | None]:
        return {
            process_id: self._backend.memory(entry.process, descendants)
            for process_id, entry in self._processes.items()
        }

    def ask_output(self) -> None:
        self._backend.flush_output()

    def ask_close(self, grace: float) -> bool:
        """Whether all is closed. That may take a minute, for which the node must not fall silent."""
        if self._closer is None:
            with self._output_room:
                self._closer = threading.Thread(target=self._backend.close, args=(grace,), daemon=True)
                self._output_room.notify()
            self._processes.clear()  # the backend is that thread's from now on
            self._closer.start()
        self._closer.join(0.2)
        self.closed = not self._closer.is_alive()
        return self.closed
