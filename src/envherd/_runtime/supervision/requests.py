"""The table of requests whose answers are still wanted."""

from __future__ import annotations

import dataclasses
import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence

from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import ERROR, RAW, REPLY, Payload
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.system.interrupts import uninterrupted


class WaitTimedOut(TimeoutError, multiprocessing.TimeoutError):
    """A wait ran out, and nothing was lost. It is Python's own error and Gymnasium's, so either `except` catches it."""


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    """One thing that one worker is asked. Requests to different workers may share an id, which Ray answers together.

    Attributes:
        restart_on_error: an exception leaves the worker's service unfit for use, as a crash would.
        weight: what its answer adds to the count of `WorkerGroup.wait`.
        on_answer: takes the answer as soon as it is seen. Ctrl-C is held back meanwhile, so it runs no user code.
        restarts: how many it has cost.
        abandoned: nobody waits for it, but `on_answer` is to run if it succeeds. A restart does not send it again.
    """

    worker: WorkerHandle
    id: int
    payload: Payload
    kind: int = RAW
    restart_on_error: bool = False
    weight: int = 1
    on_answer: Callable[[Payload], None] | None = None
    restarts: int = 0
    abandoned: bool = False
    answer: Payload | None = None

    @property
    def pending(self) -> bool:
        return self.id in self.worker.requests

    @property
    def failure(self) -> Failure | None:
        """Why it has no result and will get none: its exception, or the loss of the process."""
        if self.id not in self.worker.inbox:
            return self.worker.failure if self.answer is None else None
        kind, payload = self.worker.inbox[self.id]
        return self.worker.exception(payload) if kind == ERROR else None


class PendingRequests:
    """Sends requests, and keeps each until it is answered or cancelled, so that a restart can send it again.

    Ctrl-C is held back from a send until it is recorded. Otherwise a worker at work could pass for idle, or be sent
    its request twice.

    Attributes:
        max_busy: if it is set, requests are held back, in order, while so many workers owe an answer.
    """

    def __init__(self, workers: Sequence[WorkerHandle]) -> None:
        self.new_id = itertools.count(1).__next__
        self.max_busy: int | None = None
        self._workers = workers
        self._held: dict[Request, None] = {}

    def submit(self, request: Request) -> Request:
        """Never blocks."""
        with uninterrupted():
            request.worker.requests[request.id] = request
            if self.max_busy is None:
                self._send(request)
            else:
                self._held[request] = None
                self._send_held(self.max_busy)
        return request

    def submit_all(self, requests: list[Request]) -> list[Request]:
        """After Ctrl-C, all of them have been submitted, or none."""
        with uninterrupted():
            return [self.submit(request) for request in requests]

    def _send(self, request: Request) -> None:
        process = request.worker.process
        process.send(request.kind, request.id, request.payload)
        process.last_sent = request.id

    def release(self) -> list[WorkerHandle]:
        """Send what was held back and may go. Returns the workers whose answers would let more go."""
        if self.max_busy is None:
            return []
        with uninterrupted():
            return self._send_held(self.max_busy)

    def _send_held(self, max_busy: int) -> list[WorkerHandle]:
        owing = [worker for worker in self._workers if worker.failure is None and worker.owes_answer]
        for request in list(self._held):
            if request.pending:
                if request.worker not in owing:
                    if len(owing) >= max_busy:
                        continue
                    owing.append(request.worker)
                self._send(request)
            del self._held[request]
        return owing

    def take_answer(self, request: Request) -> bool:
        """Move a result that has come into `request.answer`, and the request out of the table."""
        worker = request.worker
        if request.id not in worker.inbox:
            worker.process.drain()
        kind, payload = worker.inbox.get(request.id) or (None, b"")
        if kind == REPLY:
            request.answer = payload
            del worker.requests[request.id], worker.inbox[request.id]
        return kind == REPLY

    def take_in_order(self, worker: WorkerHandle) -> Iterator[tuple[int, Payload]]:
        """The kind and body of each answer in a worker's inbox, oldest first. Their requests leave the table."""
        for request_id in list(worker.requests):
            if request_id not in worker.inbox:
                return
            del worker.requests[request_id]
            yield worker.inbox.pop(request_id)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Stop wanting these answers. The workers still carry the requests out."""
        for request in list(requests):
            request.worker.requests.pop(request.id, None)

    def drop_unwanted(self) -> None:
        """Forget the answers to cancelled requests. The last is spared: it may be a lockstep signal's."""
        for worker in self._workers:
            for each in [each for each in worker.inbox if 0 < each != worker.process.last_sent]:
                if each not in worker.requests:
                    del worker.inbox[each]
