"""The caller's handle on one worker, which stays the same across restarts."""

from __future__ import annotations

import pickle
from collections import deque
from typing import Any

from envherd._runtime.backends.interface import Process
from envherd._runtime.diagnostics.failure import Failure, Kind
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.ipc.status import ANSWERING, BUSY_NS, DONE
from envherd._runtime.serialization.exceptions import Place, Raised


class WorkerHandle:
    """A front end reads this, and acts through `WorkerGroup`.

    Attributes:
        envs: the indices of the envs that it holds, if it holds a vector env's.
        label: what the worker holds, for messages: "envs 0-3".
        service_spec: the pickled `(build, arguments)` that makes its service.
        requests: its row of `PendingRequests`, by id, in order.
        inbox: its answers and pushes, as id -> (kind, payload).
        ready: its service is built.
        failure: why its process is lost, if it is. Exceptions from requests are in `inbox` instead.
        last_failure: what it was last restarted for.
        start_request: the id of a request that counts as part of its start.
        cut_short: the id of the last request that it had been sent when the caller gave up waiting.
        start_failures: how many starts in a row have failed.
        earlier_steps, earlier_busy_ns: its STEPS and BUSY_NS, summed over its earlier processes.
    """

    process: Process
    inbox: dict[int, tuple[int, Payload]]

    def __init__(self, index: int, label: str, service_spec: bytes) -> None:
        self.index = index
        self.label = label
        self.service_spec = service_spec
        self.requests: dict[int, Any] = {}
        self.start_request = 0
        self.cut_short = 0
        self.restarts = 0
        self.processes = 0
        self.start_failures = 0
        self.ready = False
        self.envs = range(0)
        self.failure: Failure | None = None
        self.last_failure: Failure | None = None
        self.restart_times: deque[float] = deque()
        self.created = self.spawned = 0.0
        self.earlier_steps = 0
        self.earlier_busy_ns = 0

    @property
    def starting(self) -> bool:
        return not self.ready or (self.start_request != 0 and self.start_request == self.process.last_sent)

    @property
    def is_at_work(self) -> bool:
        """Unlike `busy`, this is false as soon as its last answer is on its way, which may be before DONE is set."""
        return self.busy and not (self.ready and self.process.status.words[ANSWERING] == self.process.last_sent)

    @property
    def busy(self) -> bool:
        """Whether it has yet to finish something that was sent to it."""
        return self.failure is None and (not self.ready or self.process.status.words[DONE] < self.process.last_sent)

    @property
    def busy_seconds(self) -> float:
        """Over all its processes. Any thread may read it."""
        try:
            busy_ns = self.process.status.words[BUSY_NS]
        except ValueError:  # the supervising thread has just let go of that status, and put a copy in its place
            busy_ns = self.process.status.words[BUSY_NS]
        return (self.earlier_busy_ns + busy_ns) / 1e9

    @property
    def owes_answer(self) -> bool:
        return self.process.last_sent in self.requests and self.process.last_sent not in self.inbox

    @property
    def interrupted(self) -> bool:
        """Whether it has yet to finish something that the caller gave up waiting for."""
        return self.busy and self.process.status.words[DONE] < self.cut_short

    def exception(self, payload: Payload) -> Failure:
        raised: Raised = pickle.loads(payload)
        return Failure(Kind.RAISED, self.index, self.process.pid, self.label, raised.place, self.starting, raised)

    def failure_now(self, kind: Kind, **details: Any) -> Failure:
        """A failure at the point that the worker's status shows."""
        status = self.process.status
        # DONE is written after the answer has gone, and the caller may have acted on the answer by then.
        at_work = self.busy and (self.owes_answer or not self.ready or status.words[ANSWERING] < self.process.last_sent)
        place = status.place()._replace(restart_helps=True) if at_work else Place("a pause between calls")
        return Failure(kind, self.index, self.process.pid, self.label, place, self.starting, **details)
