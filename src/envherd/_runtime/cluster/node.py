"""A node's side: carries out batches on a `LocalHost`, and reports what its workers have done."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pickle
import threading
import time
from typing import Any

import ray

from envherd._runtime import boot
from envherd._runtime.channel import DIED, POST, READY, REPLY, SETUP, Payload
from envherd._runtime.cluster.wire import Batch, Report
from envherd._runtime.host import Death
from envherd._runtime.local import LocalHost
from envherd._runtime.options import Options
from envherd._runtime.status import DONE
from envherd._runtime.system.interface import Snapshot
from envherd.errors import ResourceLimitError

_MOST_OUTPUT = 4 << 20


class _Host(LocalHost):
    """Its workers import from the caller's path, and not from the actor's."""

    imports: str

    def _variables(self, index: int) -> dict[str, str]:
        return {**super()._variables(index), boot.VARIABLE: self.imports}


@dataclasses.dataclass(eq=False)
class _Life:
    serial: int
    process: Any
    ready: bool = False
    done: int = 0
    state: tuple[Any, ...] = ()


class Node:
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
        self._host = _Host(Options(threads_per_worker=threads, env_vars=chosen), preload, ring_size, self._keep_output)
        self._host.imports = json.dumps([path, packages])
        self._copies = copies
        self._lives: dict[int, _Life] = {}
        self._life_of: dict[object, _Life] = {}
        self._owed: dict[int, dict[_Life, None]] = {}
        self._board: tuple[bytes, int] | None = None
        self._launched = self._posting = self.closed = False
        self._turn = threading.Condition()
        self._next = self._newest = 0
        self._output: list[tuple[int, int, bytes]] = []
        self._output_size = 0
        self._output_room = threading.Condition()
        self._report = Report([], [], [], [], {}, False)
        self._lease, self._contact = lease, time.monotonic()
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
        os._exit(1)  # the keeper does the rest

    def _keep_output(self, source: int, stream: int, data: bytes) -> None:
        with self._output_room:
            self._output_room.wait_for(lambda: self._output_size < _MOST_OUTPUT or self.closed)
            self._output.append((source, stream, data))
            self._output_size += len(data)

    def exchange(self, data: bytes, board: bytes | None) -> bytes:
        batch = Batch(*pickle.loads(data))
        self._contact = time.monotonic()
        self._newest = max(self._newest, batch.number)
        if batch.number > self._next and self._launched:
            self._host.wake()
        with self._turn:
            self._turn.wait_for(lambda: self._next == batch.number)
            try:
                if board is not None:
                    self._board = board, batch.version
                    self._publish()
                for verb, *arguments in batch.commands:
                    getattr(self, f"do_{verb}")(*arguments)
                if self._launched and not self.closed:
                    self._wait(batch)
                return pickle.dumps(tuple(self._finish_report()), 5)
            finally:
                self._next += 1
                self._turn.notify_all()

    def _publish(self) -> None:
        if self._launched and self._board is not None:
            self._host.publish([self._board[0]], self._board[1])
            self._board = None

    def _wait(self, batch: Batch) -> None:
        """Wait for something that the caller can act on. Of a tag that workers share, that is the last answer."""
        end = time.monotonic() + batch.hold
        while True:
            lockstep = len(self._owed) == 1 and not self._posting
            lives = list(next(iter(self._owed.values())) if lockstep else self._lives.values())
            ripe = self._collect(lives) or self._report.answers or self._host.news
            left = end - time.monotonic()
            if ripe or left <= 0 or self._newest > batch.number:
                break
            if lockstep:  # the last to be asked is likely the last to answer
                lives = list(next(iter(self._owed.values())))[-1:]
            self._host.block([life.process for life in lives], left, True)
        if not ripe or self._host.news:
            self._host.refresh()

    def _collect(self, lives: list[_Life]) -> bool:
        ripe = False
        for life in lives:
            inbox = life.process.inbox
            life.process.drain()
            for tag, (kind, payload) in inbox.items():
                self._report.messages.append((life.serial, tag, kind, payload))
                if kind == POST:
                    ripe = self._posting = True
                else:
                    life.done = tag
                    ripe |= self._settle(life, tag) or kind != REPLY
            inbox.clear()
        return ripe

    def _settle(self, life: _Life, tag: int) -> bool:
        """Strike off what a worker owes. True if nobody owes that tag any more."""
        owing = self._owed.get(tag, {})
        owing.pop(life, None)
        if not owing:
            self._owed.pop(tag, None)
        return not owing

    def _finish_report(self) -> Report:
        report, lives = self._report, list(self._lives.values())
        self._collect(lives)
        for life in lives:
            status = life.process.status.frozen()
            status.words[DONE] = life.done  # neither ahead of the answers that the caller has, nor behind
            state = life.serial, life.process.pid, life.process.fed, bytes(status.memory)
            if state != life.state:
                life.state = state
                report.states.append(state)
        while self._host.news:
            process, kind, body = self._host.news.popleft()
            life = self._life_of[process]
            life.ready |= kind == READY
            if isinstance(body, Death):
                body = dataclasses.replace(body, snapshot=self._at_home(body.snapshot))
                del self._lives[life.serial], self._life_of[process]
                for tag in list(self._owed):
                    self._settle(life, tag)
            report.news.append((life.serial, kind, body))
        with self._output_room:
            output, self._output, self._output_size = self._output, [], 0
            self._output_room.notify()
        self._report = Report([], [], [], [], {}, False)
        active = bool(self._owed or self._posting or output) or not all(life.ready for life in lives)
        return report._replace(output=output, active=active)

    def _at_home(self, snapshot: Snapshot) -> Snapshot:
        """With the paths that shipped files have on the caller's machine."""
        return dataclasses.replace(snapshot, stack=snapshot.stack.replace(self._copies, ""))

    # Commands. One for a process that has died is dropped: its death is on the way to the caller.

    def do_spawn(self, serial: int, index: int, variables: dict[str, str], after: int | None) -> None:
        self._variables[index] = variables
        try:
            process = self._host.spawn(index, self._lives[after].process if after in self._lives else None)
        except (OSError, ResourceLimitError) as error:
            self._report.news.append((serial, DIED, Death(f"could not be started: {error}", "", Snapshot())))
            return
        self._lives[serial] = self._life_of[process] = _Life(serial, process)
        self._launched = True
        self._publish()

    def do_send(self, serial: int, kind: int, tag: int, payload: Payload) -> None:
        if life := self._lives.get(serial):
            life.process.send(kind, tag, payload)
            if kind != SETUP:
                self._owed.setdefault(tag, {})[life] = None

    def do_grant(self, serial: int, number: int) -> None:
        self._posting = True
        if life := self._lives.get(serial):
            life.process.grant(number)

    def do_stop(self, serial: int, grace: float) -> None:
        if life := self._lives.get(serial):
            self._host.stop(life.process, grace)

    def do_ask(self, ticket: int, question: str, *arguments: Any) -> None:
        self._report.answers[ticket] = getattr(self, f"ask_{question}")(*arguments)

    # Questions

    def ask_admit(self, count: int) -> str | None:
        like = next((life.process for life in self._lives.values() if life.ready), None)
        try:
            self._host.admit(count, like)
        except ResourceLimitError as error:
            return str(error)
        return None

    def ask_diagnose(self, words: str, out_of_memory: bool, count: int) -> str | None:
        limit = self._host.diagnose(words, out_of_memory, count)
        return None if limit is None else str(limit)

    def ask_snapshots(self, serials: list[int]) -> dict[int, Snapshot]:
        serials = [serial for serial in serials if serial in self._lives]
        found = self._host.snapshots([self._lives[serial].process for serial in serials]) if serials else []
        return dict(zip(serials, map(self._at_home, found), strict=True))

    def ask_memory(self) -> dict[int, int | None]:
        return {serial: self._host.memory(life.process) for serial, life in self._lives.items()}

    def ask_output(self) -> None:
        self._host.flush_output()

    def ask_close(self, grace: float) -> None:
        with self._output_room:
            self.closed = True
            self._output_room.notify()
        self._host.close(grace)
