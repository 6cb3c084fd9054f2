"""The `Host` for workers on a Ray cluster."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import itertools
import os
import queue
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, NoReturn

import ray

from envherd._runtime import status
from envherd._runtime.channel import DIED, Buffer, Payload
from envherd._runtime.cluster import connection
from envherd._runtime.cluster.courier import Courier, Link
from envherd._runtime.cluster.seats import Seat, Seats
from envherd._runtime.cluster.settings import RayOptions
from envherd._runtime.cluster.starting import start_nodes
from envherd._runtime.cluster.wire import Command, Report
from envherd._runtime.host import CLOSE_GRACE, Death
from envherd._runtime.interrupts import uninterrupted
from envherd._runtime.options import Options
from envherd._runtime.system.interface import Snapshot
from envherd.errors import ResourceLimitError, WorkerError

_QUESTION_WAIT = 3.0
# From the end of a node's actor until its keeper has killed the last worker.
_KEEPER_NEEDS = 3.0


class _RemoteProcess:
    """See `Process`. What it shows is as of its node's last report."""

    pid: int | None = None
    awaited_pulse = fed = fed_there = 0
    severed = False

    def __init__(self, host: RayHost, serial: int, link: Link | None) -> None:
        self._host, self.serial, self.link = host, serial, link
        self.inbox: dict[int, tuple[int, Payload]] = {}
        self.status = status.Status(memoryview(bytearray(status.SIZE)))
        self.delay: list[Command] | None = None
        self.gone_at = 0.0

    def tell(self, verb: str, *arguments: object) -> None:
        if self.link is not None:
            self._host.courier.queue(self.link, (verb, self.serial, *arguments), self.delay)

    def send(self, kind: int, tag: int, payload: Payload) -> None:
        self.tell("send", kind, tag, payload)

    def grant(self, number: int) -> None:
        self.tell("grant", number)

    def drain(self) -> bool:
        return self._host.take_reports()


class RayHost:
    """See `Host`. Inboxes and news change only on the caller's thread, in `take_reports`."""

    shares_memory = False

    def __init__(self, options: Options, preload: list[str], ring_size: int) -> None:
        self._options, self._settings = options, RayOptions.parse(options.ray_options)
        alike = not callable(options.env_vars) and not self._settings.num_gpus
        self._lease = self._settings.node_timeout / 2
        variables = options.variables_for(0) if alike else None
        self._node_arguments = options.threads_per_worker, variables, preload, ring_size, self._lease
        self.news: deque[Any] = deque()
        self._processes: dict[int, _RemoteProcess] = {}
        self._seat_of: dict[int, Seat] = {}
        self._admitted: deque[Seat] = deque()
        self._serials = itertools.count(1)
        self._answers: dict[int, Any] = {}
        self._memory: dict[int, int | None] = {}
        self._memory_at = 0.0
        self._woken = self._closed = False
        self._owner = os.getpid()
        with contextlib.ExitStack() as undo:
            private = undo.enter_context(connection.connected())
            self._here = ray.get_runtime_context().get_node_id()
            self._seats = Seats(self._settings, options.threads_per_worker, private)
            undo.callback(self._seats.release)
            # The watchdog must see a slow worker's progress about as often as it looks.
            hold = max(0.01, min([0.1, *(limit / 10 for limit in (options.timeout, options.warn_after) if limit)]))
            self.courier = Courier(hold, self._settings.node_timeout)
            undo.callback(self._end_actors)
            atexit.register(self._close_at_exit)  # after Ray's own handler, and so run before it
            undo.callback(atexit.unregister, self._close_at_exit)
            self._resources = undo.pop_all()

    # Starting

    def cores(self) -> int:
        return self._seats.size()

    def _reach(self, seats: Sequence[Seat]) -> None:
        if nodes := [node for node in dict.fromkeys(seat.node for seat in seats) if node not in self.courier.links]:
            for link in start_nodes(nodes, self._settings, self._options.start_timeout, self._node_arguments):
                self.courier.add(link)

    def admit(self, count: int, like: Any) -> None:
        seats = self._seats.take(count)
        self._reach(seats)
        self._admitted = deque(seats)
        shares, links = Counter(seat.node for seat in seats), self.courier.links
        if limit := self._limit("admit", {links[node]: (shares[node],) for node in shares if node in links}):
            raise limit

    def diagnose(self, words: str, out_of_memory: bool, count: int) -> ResourceLimitError | None:
        return self._limit("diagnose", dict.fromkeys(self.courier.links.values(), (words, out_of_memory, count)))

    def _limit(self, question: str, arguments: Mapping[Link, tuple[Any, ...]]) -> ResourceLimitError | None:
        for link, words in self._ask(question, arguments).items():
            if words is not None:
                return ResourceLimitError(f"on Ray node {link.name}, {words}")
        return None

    def _place(self, index: int) -> Link:
        """The node for a worker: the one that it had, if that remains."""
        if index not in self._seat_of:
            self._seat_of[index] = self._admitted.popleft()
        while (link := self.courier.links.get(self._seat_of[index].node)) is None:
            self.take_reports()
            if not ray.is_initialized():
                raise WorkerError("ray.shutdown() was called while the workers were open.")
            seat = self._seat_of[index] = self._seats.take_another()
            try:
                self._reach([seat])
            except WorkerError:
                self._seats.lose(seat.node)
        return link

    def spawn(self, index: int, after: Any) -> _RemoteProcess:
        variables, serial = self._options.variables_for(index), next(self._serials)
        try:
            link = self._place(index)
        except WorkerError as error:
            process = _RemoteProcess(self, serial, None)
            cause = f"Its node was lost, and no other can take it: {error}"
            self.news.append((process, DIED, Death("could not be started again", cause, Snapshot())))
            return process
        process = self._processes[serial] = _RemoteProcess(self, serial, link)
        if (gpus := self._seat_of[index].gpus) is not None:
            variables = {"CUDA_VISIBLE_DEVICES": gpus, **variables}
        command = "spawn", serial, index, variables, after and after.serial
        process.gone_at = after.gone_at if after else 0.0
        if process.gone_at > monotonic():
            process.delay = self.courier.delay(link, command, process.gone_at)
        else:
            self.courier.queue(link, command)
        return process

    # Hearing from nodes

    def take_reports(self) -> bool:
        arrived = self.courier.arrived
        if not arrived:
            return False
        with uninterrupted():
            while arrived:
                link, report = arrived.popleft()
                if report is None:
                    self._bury(link)
                else:
                    self._take(link, report)
        return True

    def _take(self, link: Link, report: Report) -> None:
        processes = self._processes
        for serial, tag, kind, payload in report.messages:
            processes[serial].inbox[tag] = kind, payload
        for serial, pid, fed, state in report.states:
            process = processes[serial]
            process.status.memory[:] = state
            process.pid, process.fed, process.fed_there = pid, process.fed + fed - process.fed_there, fed
        for serial, kind, body in report.news:
            process = processes[serial]
            if isinstance(body, Death):
                del processes[serial]
                process.link = None
                if link.node != self._here:
                    body = dataclasses.replace(body, cause=f"It ran on Ray node {link.name}. {body.cause}")
            self.news.append((process, kind, body))
        self._answers.update(report.answers)

    def _bury(self, link: Link) -> None:
        """Every worker of a lost node dies. If the node is only cut off, it ends them itself when its lease does."""
        if ray.is_initialized():
            ray.kill(link.actor)
        self._seats.lose(link.node)
        gone_at = monotonic() - link.silence + 1 + self._lease + _KEEPER_NEEDS
        death = Death(f"was lost with Ray node {link.name}", link.lost or "", Snapshot())
        for process in [process for process in self._processes.values() if process.link is link]:
            del self._processes[process.serial]
            process.link, process.severed, process.gone_at = None, True, gone_at
            self.news.append((process, DIED, death))

    def _await_report(self, timeout: float) -> None:
        bell = self.courier.bell
        with contextlib.suppress(queue.Empty):
            if not self.courier.arrived:
                bell.get(timeout=max(0.0, timeout))
            while not bell.empty():
                bell.get_nowait()
        self.take_reports()

    def _ask(
        self, question: str, arguments: Mapping[Link, tuple[Any, ...]], timeout: float = _QUESTION_WAIT
    ) -> dict[Link, Any]:
        """The answers of the nodes that give one in time."""
        tickets = {link: next(self._serials) for link in arguments}
        for link, ticket in tickets.items():
            self.courier.queue(link, ("ask", ticket, question, *arguments[link]))
        self.courier.flush()
        end = monotonic() + timeout
        while monotonic() < end and any(tickets[link] not in self._answers and not link.lost for link in tickets):
            self._await_report(min(0.1, end - monotonic()))
        answers, self._answers = self._answers, {}
        return {link: answers[ticket] for link, ticket in tickets.items() if ticket in answers}

    def _ask_all(self, question: str, *arguments: object, timeout: float = _QUESTION_WAIT) -> dict[Link, Any]:
        return self._ask(question, dict.fromkeys(self.courier.links.values(), arguments), timeout)

    def poll(self, process: Any) -> bool:
        self.courier.flush()
        return self.take_reports()

    def block(self, processes: Sequence[Any], timeout: float, polled: bool) -> None:
        self.courier.flush({process.link for process in processes if process.link is not None})
        self._await_report(0 if self._woken or self.news else timeout)
        self._woken = False

    def refresh(self) -> None:
        self.courier.flush()
        self.take_reports()

    def wake(self) -> None:
        self._woken = True
        self.courier.bell.put(None)

    def snapshots(self, processes: Sequence[Any]) -> list[Snapshot]:
        serials: dict[Link, list[int]] = {}
        for process in processes:
            if process.link is not None:
                serials.setdefault(process.link, []).append(process.serial)
        answers = self._ask("snapshots", {link: (each,) for link, each in serials.items()})
        for process in processes:
            process.fed += process.link not in answers  # a silent node is no stall of its workers
        return [answers.get(process.link, {}).get(process.serial, Snapshot()) for process in processes]

    def memory(self, process: Any) -> int | None:
        if self._closed or process.link is None:
            return None
        if process.serial not in self._memory or monotonic() > self._memory_at + 0.1:  # one call for all rows
            self._memory = dict.fromkeys(self._processes)
            for sizes in self._ask_all("memory").values():
                self._memory.update(sizes)
            self._memory_at = monotonic()
        return self._memory.pop(process.serial, None)

    def flush_output(self) -> None:
        self._ask_all("output")
        self.courier.print_output()

    # Telling nodes

    def publish(self, parts: Sequence[Buffer]) -> int:
        return self.courier.publish(b"".join(parts))

    def stop(self, process: Any, grace: float) -> None:
        process.tell("stop", grace)

    def pin(self, process: Any, place: int, count: int) -> None:
        """Ray reserves a number of CPUs and not which ones, so other jobs may be on any of them."""

    def share(self, size: int) -> NoReturn:
        raise TypeError("nodes share no memory with the caller")

    def pulser(self, workers: object) -> NoReturn:
        raise TypeError("nodes share no memory with the caller")

    # Ending

    def close(self, grace: float) -> None:
        if self._closed or os.getpid() != self._owner:
            return
        self._closed = True
        if threading.get_ident() in self.courier.threads:  # the garbage collector runs on any thread
            threading.Thread(target=self._close, args=(grace,), name="envherd-close", daemon=False).start()
        else:
            self._close(grace)

    def _close(self, grace: float) -> None:
        with self._resources:
            self._ask_all("close", grace, timeout=grace * 1.5 + 2)

    def _close_at_exit(self) -> None:
        self.close(CLOSE_GRACE)

    def _end_actors(self) -> None:
        self.courier.stop()
        if ray.is_initialized():
            for link in self.courier.links.values():
                ray.kill(link.actor)
        self.courier.links = {}
