"""The `Backend` for workers on a Ray cluster."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import itertools
import os
import queue
import threading
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from time import monotonic
from typing import Any, NoReturn

import ray

from envherd._runtime.backends.interface import CLOSE_GRACE, Backend
from envherd._runtime.backends.ray import connection
from envherd._runtime.backends.ray.reservations import Reservation, Reservations
from envherd._runtime.backends.ray.settings import RayOptions
from envherd._runtime.backends.ray.starting import start_nodes
from envherd._runtime.backends.ray.transport import NodeLink, RayTransport
from envherd._runtime.backends.ray.wire import Command, NodeReport
from envherd._runtime.diagnostics.failure import Death
from envherd._runtime.ipc import status
from envherd._runtime.ipc.channel import DIED, Buffer, Payload
from envherd._runtime.options import Options
from envherd._runtime.system.interface import StackDump, Startup
from envherd._runtime.system.interrupts import uninterrupted
from envherd.errors import ResourceLimitError, WorkerError

_QUESTION_WAIT = 3.0
# From the end of a node's actor until its reaper has killed the last worker.
_REAPER_NEEDS = 3.0


class _RemoteProcess:
    """See `Process`. What it shows is as of its node's last report."""

    pid: int | None = None
    last_sent = fed = fed_there = 0
    disconnected = False

    def __init__(self, backend: RayBackend, process_id: int, link: NodeLink | None) -> None:
        self._backend = backend
        self.process_id = process_id
        self.link = link
        self.inbox: dict[int, tuple[int, Payload]] = {}
        self.status = status.Status(memoryview(bytearray(status.SIZE)))
        self.delay: list[Command] | None = None
        self.gone_at = 0.0

    def tell(self, verb: str, *arguments: object) -> None:
        if self.link is not None:
            self._backend.transport.queue(self.link, (verb, self.process_id, *arguments), self.delay)

    def send(self, kind: int, request_id: int, payload: Payload) -> None:
        self.tell("send", kind, request_id, payload)

    def send_credit(self, number: int) -> None:
        self.tell("send_credit", number)

    def drain(self) -> bool:
        return self._backend.take_reports()


class RayBackend(Backend):
    """Inboxes and events change only on the caller's thread, in `take_reports`."""

    shares_memory = False

    def __init__(self, options: Options, startup: Startup) -> None:
        self._options = options
        self._settings = RayOptions.parse(options.ray_options)
        alike = not callable(options.env_vars) and not self._settings.num_gpus
        self._lease = self._settings.node_timeout / 2
        variables = options.variables_for(0) if alike else None
        self._node_arguments = options.threads_per_worker, variables, startup.preload, startup.ring_size, self._lease
        self.events: deque[Any] = deque()
        self._processes: dict[int, _RemoteProcess] = {}
        self._reservation_of: dict[int, Reservation] = {}
        self._admitted: deque[Reservation] = deque()
        self._process_ids = itertools.count(1)
        self._answers: dict[int, Any] = {}
        self._memory: dict[int, int | None] = {}
        self._memory_at = 0.0
        self._woken = self._closed = False
        self._owner = os.getpid()
        with contextlib.ExitStack() as undo:
            private = undo.enter_context(connection.connected())
            self._here = ray.get_runtime_context().get_node_id()
            self._reservations = Reservations(self._settings, options.threads_per_worker, private)
            undo.callback(self._reservations.release)
            # The watchdog must see a slow worker's progress about as often as it looks.
            hold = max(0.01, min([0.1, *(limit / 10 for limit in (options.timeout, options.warn_after) if limit)]))
            self.transport = RayTransport(hold, self._settings.node_timeout)
            undo.callback(self._end_actors)
            atexit.register(self._close_at_exit)  # after Ray's own handler, and so run before it
            undo.callback(atexit.unregister, self._close_at_exit)
            self._resources = undo.pop_all()

    # Starting

    def cores(self) -> int:
        return self._reservations.size()

    def _reach(self, reservations: Sequence[Reservation]) -> None:
        if nodes := [
            node
            for node in dict.fromkeys(reservation.node for reservation in reservations)
            if node not in self.transport.links
        ]:
            for link in start_nodes(nodes, self._settings, self._options.start_timeout, self._node_arguments):
                self.transport.add(link)

    def admit(self, count: int, like: Any) -> None:
        reservations = self._reservations.take(count)
        self._reach(reservations)
        self._admitted = deque(reservations)
        shares = Counter(reservation.node for reservation in reservations)
        links = self.transport.links
        if limit := self._limit("admit", {links[node]: (shares[node],) for node in shares if node in links}):
            raise limit

    def diagnose(self, words: str, out_of_memory: bool, count: int) -> ResourceLimitError | None:
        return self._limit("diagnose", dict.fromkeys(self.transport.links.values(), (words, out_of_memory, count)))

    def _limit(self, question: str, arguments: Mapping[NodeLink, tuple[Any, ...]]) -> ResourceLimitError | None:
        for link, words in self._ask(question, arguments).items():
            if words is not None:
                return ResourceLimitError(f"on Ray node {link.name}, {words}")
        return None

    def _place(self, index: int) -> NodeLink:
        """The node for a worker: the one that it had, if that remains."""
        if index not in self._reservation_of:
            self._reservation_of[index] = self._admitted.popleft()
        while (link := self.transport.links.get(self._reservation_of[index].node)) is None:
            self.take_reports()
            if not ray.is_initialized():
                raise WorkerError("ray.shutdown() was called while the workers were open.")
            reservation = self._reservation_of[index] = self._reservations.take_another()
            try:
                self._reach([reservation])
            except WorkerError:
                self._reservations.lose(reservation.node)
        return link

    def spawn(self, index: int, after: Any, pause: float) -> _RemoteProcess:
        variables = self._options.variables_for(index)
        process_id = next(self._process_ids)
        try:
            link = self._place(index)
        except WorkerError as error:
            process = _RemoteProcess(self, process_id, None)
            cause = f"Its node was lost, and no other can take it: {error}"
            self.events.append((process, DIED, Death(None, "could not be started again", cause)))
            return process
        process = self._processes[process_id] = _RemoteProcess(self, process_id, link)
        if (gpus := self._reservation_of[index].gpus) is not None:
            variables = {"CUDA_VISIBLE_DEVICES": gpus, **variables}
        command = "spawn", process_id, index, variables, after and after.process_id, pause
        process.gone_at = after.gone_at if after else 0.0
        if process.gone_at > monotonic():
            process.delay = self.transport.delay(link, command, process.gone_at)
        else:
            self.transport.queue(link, command)
        return process

    # Hearing from nodes

    def take_reports(self) -> bool:
        arrived = self.transport.arrived
        if not arrived:
            return False
        with uninterrupted():
            while arrived:
                link, report = arrived.popleft()
                if report is None:
                    self._fail_node(link)
                else:
                    self._take(link, report)
        return True

    def _take(self, link: NodeLink, report: NodeReport) -> None:
        processes = self._processes
        for process_id, request_id, kind, payload in report.messages:
            processes[process_id].inbox[request_id] = kind, payload
        for process_id, pid, fed, state in report.states:
            process = processes[process_id]
            process.status.memory[:] = state
            process.pid = pid
            process.fed += fed - process.fed_there
            process.fed_there = fed
        for process_id, kind, body in report.events:
            process = processes[process_id]
            if isinstance(body, Death):
                del processes[process_id]
                process.link = None
                if link.node != self._here:
                    body = dataclasses.replace(body, node=link.name)
            self.events.append((process, kind, body))
        self._answers.update(report.answers)

    def _fail_node(self, link: NodeLink) -> None:
        """Every worker of a lost node dies. If the node is only cut off, it ends them itself when its lease does."""
        if ray.is_initialized():
            ray.kill(link.actor)
        self._reservations.lose(link.node)
        gone_at = monotonic() - link.silence + 1 + self._lease + _REAPER_NEEDS
        death = Death(None, f"was lost with Ray node {link.name}", link.lost or "")
        for process in [process for process in self._processes.values() if process.link is link]:
            del self._processes[process.process_id]
            process.link = None
            process.disconnected = True
            process.gone_at = gone_at
            self.events.append((process, DIED, death))

    def _await_report(self, timeout: float) -> None:
        wakeup = self.transport.wakeup
        with contextlib.suppress(queue.Empty):
            if not self.transport.arrived:
                wakeup.get(timeout=max(0.0, timeout))
            while not wakeup.empty():
                wakeup.get_nowait()
        self.take_reports()

    def _ask(
        self, question: str, arguments: Mapping[NodeLink, tuple[Any, ...]], timeout: float = _QUESTION_WAIT
    ) -> dict[NodeLink, Any]:
        """The answers of the nodes that give one in time."""
        tickets = {link: next(self._process_ids) for link in arguments}
        for link, ticket in tickets.items():
            self.transport.queue(link, ("ask", ticket, question, *arguments[link]))
        self.transport.flush()
        end = monotonic() + timeout
        while monotonic() < end and any(tickets[link] not in self._answers and not link.lost for link in tickets):
            self._await_report(min(0.1, end - monotonic()))
        answers = self._answers
        self._answers = {}
        return {link: answers[ticket] for link, ticket in tickets.items() if ticket in answers}

    def _ask_all(self, question: str, *arguments: object, timeout: float = _QUESTION_WAIT) -> dict[NodeLink, Any]:
        return self._ask(question, dict.fromkeys(self.transport.links.values(), arguments), timeout)

    def block(self, processes: Sequence[Any], timeout: float, polled: bool) -> None:
        self.transport.flush({process.link for process in processes if process.link is not None})
        self._await_report(0 if self._woken or self.events else timeout)
        self._woken = False

    def refresh(self) -> None:
        self.transport.flush()
        self.take_reports()

    def wake(self) -> None:
        self._woken = True
        self.transport.wakeup.put(None)

    def stack_dumps(self, processes: Sequence[Any]) -> list[StackDump]:
        process_ids: dict[NodeLink, list[int]] = {}
        for process in processes:
            if process.link is not None:
                process_ids.setdefault(process.link, []).append(process.process_id)
        answers = self._ask("stack_dumps", {link: (each,) for link, each in process_ids.items()})
        for process in processes:
            process.fed += process.link not in answers  # a silent node is no stall of its workers
        return [answers.get(process.link, {}).get(process.process_id, StackDump()) for process in processes]

    def memory(self, process: Any, descendants: bool = False) -> int | None:
        if self._closed or process.link is None:
            return None
        if process.process_id not in self._memory or monotonic() > self._memory_at + 0.1:  # one call for all rows
            self._memory = dict.fromkeys(self._processes)
            for sizes in self._ask_all("memory", descendants).values():
                self._memory.update(sizes)
            self._memory_at = monotonic()
        return self._memory.pop(process.process_id, None)

    def describe(self, process: Any, facts: dict[str, object]) -> None:
        process.tell("describe", facts)

    def flush_output(self) -> None:
        self._ask_all("output")
        self.transport.print_output()

    # Telling nodes

    def publish(self, parts: Sequence[Buffer], keep: Collection[int]) -> int:
        return self.transport.publish(b"".join(parts), keep)

    def read_published(self, version: int) -> bytearray:
        return bytearray(self.transport.published(version))

    def stop(self, process: Any, grace: float) -> None:
        process.tell("stop", grace)

    def share(self, _: object, /) -> NoReturn:
        raise TypeError("nodes share no memory with the caller")

    lockstep = share

    # Ending

    def close(self, grace: float) -> None:
        if self._closed or os.getpid() != self._owner:
            return
        self._closed = True
        if threading.get_ident() in self.transport.threads:  # the garbage collector runs on any thread
            threading.Thread(target=self._close, args=(grace,), name="envherd-close", daemon=False).start()
        else:
            self._close(grace)

    def _close(self, grace: float) -> None:
        with self._resources:
            end = monotonic() + grace + 10
            while not all(self._ask_all("close", grace).values() or [not self.transport.links]) and monotonic() < end:
                pass

    def _close_at_exit(self) -> None:
        self.close(CLOSE_GRACE)

    def _end_actors(self) -> None:
        self.transport.stop()
        if ray.is_initialized():
            for link in self.transport.links.values():
                ray.kill(link.actor)
        self.transport.links = {}
