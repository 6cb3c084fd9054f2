"""The caller's handle on one worker, which stays the same across restarts."""

from __future__ import annotations

import pickle
import time
from collections import deque
from typing import Any

from envherd._runtime.channel import ERROR, Payload
from envherd._runtime.exceptions import Raised
from envherd._runtime.host import Process
from envherd._runtime.reports import Failure
from envherd._runtime.status import ANSWERING, DONE


class Worker:
    """A front end reads this, and acts through `Group`.

    Attributes:
        label: what the worker holds, for messages: "envs 0-3".
        recipe: the pickled `(build, arguments)` that makes its service.
        requests: the requests whose answers are still wanted, in order, as tag -> (kind, payload).
        inbox: its answers and posts, as tag -> (kind, payload).
        ready: its service is built.
        failure: why its process is lost, if it is. Exceptions from requests are in `inbox` instead.
        cut_short: the tag that was `last_sent` at the last Ctrl-C.
        start_failures: how many starts in a row have failed.
        retries: the tag of the request that last cost a restart, and how many it has cost.
        earlier: steps and nanoseconds at work in its earlier lives.
    """

    process: Process
    inbox: dict[int, tuple[int, Payload]]

    def __init__(self, index: int, label: str, recipe: bytes) -> None:
        self.index, self.label, self.recipe = index, label, recipe
        self.requests: dict[int, tuple[int, Payload]] = {}
        self.last_sent = self.start_tag = self.cut_short = 0
        self.ready = False
        self.failure: Failure | None = None
        self.restarts = 0
        self.restart_times: deque[float] = deque()
        self.start_failures = 0
        self.retries = (0, 0)
        self.created = self.spawned = time.monotonic()
        self.earlier = (0, 0)

    @property
    def starting(self) -> bool:
        """Whether it is in its set-up, or in the call of `Group.resume_start`."""
        return not self.ready or 0 != self.start_tag == self.last_sent

    @property
    def busy(self) -> bool:
        """Whether it has yet to finish something that was sent to it."""
        return self.failure is None and (not self.ready or self.process.status.words[DONE] < self.last_sent)

    @property
    def interrupted(self) -> bool:
        """Whether it has yet to finish something that was sent to it before a Ctrl-C."""
        return self.busy and self.process.status.words[DONE] < self.cut_short

    def take(self, tag: int) -> Payload:
        """Remove the answer to a request, which must have come."""
        payload = self.inbox[tag][1]
        del self.requests[tag], self.inbox[tag]
        return payload

    def abandon(self) -> None:
        """Stop wanting the answers to all requests so far. The worker still carries them out."""
        self.requests.clear()
        self.drop_unwanted()

    def drop_unwanted(self) -> None:
        """Forget the answers to abandoned requests. The last is spared: it may be a pulse's, which is not listed."""
        for tag in [tag for tag in self.inbox if 0 < tag != self.last_sent and tag not in self.requests]:
            del self.inbox[tag]

    def trouble(self, tag: int) -> Failure | None:
        """Why a request has no result and will get none: its exception, or the loss of the process."""
        if tag not in self.inbox:
            return self.failure
        kind, payload = self.inbox[tag]
        return self.exception(payload) if kind == ERROR else None

    def exception(self, payload: Payload) -> Failure:
        raised: Raised = pickle.loads(payload)
        subject = raised.subject or self.label
        return Failure(
            self.index, self.process.pid, subject, raised.summary, raised.stage, self.starting, raised=raised
        )

    def mishap(self, what: str, **details: Any) -> Failure:
        """A failure at the point that the worker's status shows."""
        status = self.process.status
        # DONE is written after the answer has gone, and the caller may have acted on the answer by then.
        owed = self.last_sent in self.requests and self.last_sent not in self.inbox
        at_work = self.busy and (owed or not self.ready or status.words[ANSWERING] < self.last_sent)
        stage, subject = (status.stage, status.subject) if at_work else ("a pause between calls", "")
        return Failure(self.index, self.process.pid, subject or self.label, what, stage, self.starting, **details)
