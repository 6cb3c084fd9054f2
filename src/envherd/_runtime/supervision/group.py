"""A supervised group of workers: what every front end is built on."""

from __future__ import annotations

import contextlib
import functools
import logging
import mmap
import os
import pickle
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from time import monotonic
from types import MethodType
from typing import Any, NoReturn, TypeVar

from envherd._runtime.backends.choice import open_backend
from envherd._runtime.backends.interface import CLOSE_GRACE, CLOSE_PATIENCE, Backend
from envherd._runtime.diagnostics import messages
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.inheriting.arrival import Arrival
from envherd._runtime.ipc.broadcast import Contents
from envherd._runtime.ipc.channel import CALL, SETUP, Buffer
from envherd._runtime.ipc.lockstep import LockstepSignal
from envherd._runtime.ipc.memory import Block
from envherd._runtime.ipc.status import BUSY_NS, STEPS
from envherd._runtime.options import Options, check_wait
from envherd._runtime.serialization import pickling
from envherd._runtime.serialization.sharing import Sharing
from envherd._runtime.serialization.unpicklable import ADVICE
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.inheritance import Inheritance
from envherd._runtime.supervision.limits.memory_limit import MemoryLimit
from envherd._runtime.supervision.limits.restarts import RestartPolicy
from envherd._runtime.supervision.requests import Request, WaitTimedOut
from envherd._runtime.supervision.supervisor import Supervisor
from envherd._runtime.system.interrupts import uninterrupted
from envherd._runtime.worker.serving import INSPECTION, Idle, Setup
from envherd.errors import WorkerError

log = logging.getLogger("envherd")

T = TypeVar("T")

RING_SIZE = 1 << 16
# How long to wait for a worker that is still at a request which the caller has given up on.
_PATIENCE = 3.0
# After one failure, how long to listen for the next, so that they are reported together.
_ECHO_RUNNING, _ECHO_STARTING = 0.02, 2.0
# How long a paced start, or close, waits for a core before it goes on with the next worker all the same.
_START_PACE = 1.0
_CLOSE_PACE = 0.1


def service_spec(build: Callable[..., object], *arguments: object) -> bytes:
    """Describes a worker's service: the worker calls `build(*arguments)` and gets a `serving.Service`."""
    return pickling.dumps((build, arguments), "the worker's set-up")


def _weakly(function: Callable[..., T]) -> Callable[..., T]:
    """A front end that is dropped must be collected at once, so that its workers end. A cycle would delay that."""
    if isinstance(function, MethodType):
        return functools.partial(function.__func__, weakref.proxy(function.__self__))
    return function


class WorkerGroup(Supervisor):
    """Workers that are started, asked, restarted and closed together. For one thread at a time, but see `wake`."""

    def __init__(
        self,
        options: Options,
        code: Iterable[pickling.PickledCode],
        ring_size: int = RING_SIZE,
        likely: Sequence[Any] = (),
        service: type | None = None,
        *,
        successor: Callable[[WorkerHandle], bytes] | None = None,
        annotate: Callable[[Failure], Failure] | None = None,
        repeats: Callable[[Failure], bool] = lambda _: False,
        probing: Inheritance | None = None,
    ) -> None:
        """`code` is what the workers start with, from `inheritance.pack`. `likely` is what they may be sent later.

        The module of `service` is imported once, before the workers are forked. `probing` is for a group that only
        looks at what another group's workers would get.

        The group does not keep alive the object of a bound method among these three:

        - `successor` gives the service spec for a worker's next process. Without it, `wait` restarts nothing.
        - `annotate` adds what only the front end knows to a failure, before that is reported.
        - `repeats` says that the last successor has only led back into the failure before it. The two then count as
          one restart.
        """
        self._inheritance = probing or Inheritance(options, code, ring_size, likely, service)
        self._grace = min(CLOSE_GRACE, max(CLOSE_PATIENCE, options.timeout or CLOSE_GRACE))
        super().__init__(open_backend(options, self._inheritance.startup, is_quiet=probing is not None), options)
        self._is_quiet = probing is not None
        self.policy = RestartPolicy(options)
        self._successor = None if successor is None else _weakly(successor)
        self._annotate = None if annotate is None else _weakly(annotate)
        self._repeats = _weakly(repeats)
        self._constructing = 0
        self._workers_per_core = 1.0

    def _use(self, backend: Backend) -> None:
        super()._use(backend)
        self.shares_memory = backend.shares_memory
        self.cores = backend.cores
        self.share_cores = backend.share_cores
        limit = self.options.max_worker_memory
        self.memory_limit = None if limit is None else MemoryLimit(backend, limit, self.workers)
        self._finalizer = weakref.finalize(self, backend.close, self._grace)

    def share(self, size: int) -> tuple[Block, mmap.mmap]:
        """A zeroed block of memory that every worker can open, and the caller's map of it."""
        return self._backend.share(size)

    def publish(self, parts: Sequence[Buffer], keep: Collection[int] = ()) -> int:
        """Write a value once for all workers, who read it from `Session.broadcast`. Returns its version, from 1.

        Earlier versions are dropped, except for those in `keep`.
        """
        self.check_open()
        with uninterrupted():  # half a publication would name a version that nothing holds
            return self._backend.publish(parts, keep)

    def read_published(self, version: int) -> Contents:
        """For the caller, the bytes of a version that is still kept, as a worker would get them."""
        self.check_open()
        return self._backend.read_published(version)

    # Starting

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """For the rest of a front end's constructor. Inside it, `wait` restarts nothing."""
        self._constructing += 1
        try:
            yield
        except BaseException:
            self.close(1.0 if any(worker.starting for worker in self.workers) else None)
            raise
        finally:
            self._constructing -= 1

    def start(
        self,
        specs: Sequence[bytes],
        labels: Sequence[str] = (),
        remark: str = "",
        given_up: Callable[[], bool] | None = None,
        paced: bool = False,
    ) -> list[WorkerHandle]:
        """Add a worker for each service spec, and wait until all are ready. On any failure the group is closed.

        In a thread that Ctrl-C does not reach, `given_up()` can end the wait. If the start is `paced`, it leaves
        room on the cores for the program's other threads: see `wait_for_a_core`.
        """
        add = functools.partial(self._add, specs, labels, remark, given_up, paced)
        arrival = self._inheritance.arrival
        try:
            with self.closed_on_error():
                added = add() if arrival is None or arrival.is_done else self._start_and_compare(add, arrival)
        except (OSError, RuntimeError) as error:
            ours = type(error) in (OSError, BlockingIOError, RuntimeError) and error.__cause__ is None
            if ours and (limit := self._backend.diagnose(str(error), False, len(specs))):
                raise limit from error
            raise
        self._inheritance.started()
        for worker in added:
            worker.created = monotonic()
        return added

    def _add(
        self,
        specs: Sequence[bytes],
        labels: Sequence[str],
        remark: str,
        given_up: Callable[[], bool] | None,
        paced: bool,
    ) -> list[WorkerHandle]:
        added: list[WorkerHandle] = []
        recent: list[WorkerHandle] = []

        def starting() -> list[WorkerHandle] | None:
            if given_up is not None and given_up():
                raise WorkerError("the workers were closed as they started")
            if any(worker.failure for worker in added):
                self._raise([Request(worker, 0, b"") for worker in added], None, remark)
            return [worker for worker in added if not worker.ready] or None

        self._backend.admit(len(specs), self.workers[0].process if self.workers else None)
        self._workers_per_core = (len(self.workers) + len(specs)) / self.cores()
        for spec, label in zip(specs, labels or [""] * len(specs), strict=True):
            with uninterrupted():
                added.append(WorkerHandle(len(self.workers), label, spec))
                self._spawn(added[-1], None)
                self.workers.append(added[-1])
            if paced:
                recent.append(added[-1])
                self.wait_for_a_core(recent, _START_PACE)
                starting()  # raises if it is no use going on
        self.wait_until(starting, poll=False)
        self._backend.refresh()  # the last pid
        return added

    def _start_and_compare(self, add: Callable[[], list[WorkerHandle]], arrival: Arrival) -> list[WorkerHandle]:
        """`add` the first workers. If they lack something of the program's, start them again from a snapshot."""
        # The program's hash seed is unknown. One unlike the workers' shows which values depend on it.
        control = functools.partial(self._probe, {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "1"})
        try:
            added = add()
        except Exception as error:
            failure = messages.failure_of(error)
            if failure is None or failure.raised is None:
                raise
            # A missing setting may be why. That worker is gone, so another interpreter stands in for it.
            self._end_first_workers()
            found = arrival.compare([], functools.partial(self._probe, self.options.variables_for(0)), control)
            if found is None:
                if remark := arrival.remark():
                    messages.add_note(error, remark)
                raise
        else:
            first = added[:1]
            (classes,) = self._inspect(first, "classes")
            found = arrival.compare(classes, lambda *given: self._inspect(first, "report", *given)[0], control)
            if found is None:
                arrival.report(functools.partial(self._inspect, added, "watch"))
                return added
            self._end_first_workers()
        self.workers.clear()
        self._carried.clear()
        self._inheritance.fall_back(*found)
        self._use(open_backend(self.options, self._inheritance.startup))
        return add()

    def _inspect(self, workers: list[WorkerHandle], method: str, *arguments: object) -> list[Any]:
        """Call a method of each worker's `Inspection`, as part of its start."""
        requests = self.submit_calls(workers, INSPECTION + method, [arguments] * len(workers))
        for request in requests:
            request.worker.start_request = request.id
        self.wait(requests)
        return [pickling.loads(request.answer or b"") for request in requests]

    def _probe(self, variables: dict[str, str], *arguments: object) -> Any:
        """What `Inspection.report` gives in a new interpreter here, with the same settings. None if that fails."""
        options = Options(start_timeout=self.options.start_timeout, warn_after=None, env_vars=variables)
        probe = WorkerGroup(options, [], probing=self._inheritance.for_probe())
        try:
            with contextlib.suppress(Exception):
                return probe._inspect(probe.start([service_spec(Idle)]), "report", *arguments)[0]
        finally:
            probe.close(1.0)
        return None

    def _end_first_workers(self) -> None:
        """Close the back end, but leave the group open for another."""
        self._finalizer.detach()
        self._backend.close(1.0 if any(worker.starting for worker in self.workers) else self._grace)

    def _spawn(self, worker: WorkerHandle, after: Any) -> None:
        worker.process = self._backend.spawn(worker.index, after, self.policy.pause(worker))
        worker.inbox = worker.process.inbox
        worker.ready = False
        worker.failure = None
        worker.cut_short = 0
        worker.spawned = monotonic() + self.policy.pause(worker)
        beat = min([10.0, *(limit / 4 for limit in (self.options.timeout, self.options.warn_after) if limit)])
        given = self._inheritance.context, self._inheritance.initializer.for_worker(), worker.service_spec
        terms = self._workers_per_core, beat, self.options.max_worker_memory is not None
        setup = Setup(worker.index, worker.restarts, worker.processes, worker.label, *terms, *given)
        worker.processes += 1
        self.describe(worker)
        worker.process.send(SETUP, 0, pickle.dumps(setup))

    def describe(self, worker: WorkerHandle) -> None:
        """Call after changing a worker's label, for `envherd top`."""
        failure = worker.last_failure and messages.headline(worker.last_failure)
        self._backend.describe(worker.process, {"label": worker.label, "restarts": worker.restarts, "failure": failure})

    @property
    def settings(self) -> bytes | None:
        """The pickle of what workers were given of the program's modules."""
        return self._inheritance.settings

    # Requests

    def pack(self, value: object, what: str) -> pickling.PickledCode:
        """Pickle something for running workers. What is shared stays shared, or the error names it. Any thread may."""
        self._inheritance.check_sent(value, what)
        rules = Sharing(self.options.backend == "local", self._inheritance.inherited)
        advice = f"{ADVICE} Workers can inherit such an object only as they start, from a factory or `initializer`."
        return pickling.pack(value, what, rules).check(advice)

    def _calls(self, workers: Sequence[WorkerHandle], method: str, arguments: Iterable[Any]) -> list[Request]:
        listed = list(arguments)
        distinct = {id(each): each for each in listed}  # so that each is pickled once
        payloads = {key: pickling.dumps((method, each), "an argument") for key, each in distinct.items()}
        shared_id = self.requests.new_id()
        pairs = zip(workers, listed, strict=True)
        return [Request(worker, shared_id, payloads[id(each)], CALL) for worker, each in pairs]

    def submit_calls(self, workers: Sequence[WorkerHandle], method: str, arguments: Iterable[Any]) -> list[Request]:
        """Have each worker call a method of its service, with its tuple of `arguments`. The answers are pickles."""
        return self.requests.submit_all(self._calls(workers, method, arguments))

    def call_each(self, workers: Sequence[WorkerHandle], method: str, arguments: Iterable[Any]) -> list[Any]:
        """`submit_calls`, and return the results."""
        requests = self._calls(workers, method, arguments)
        try:
            self.wait(self.requests.submit_all(requests))
        except BaseException:  # or a restart, however much later, would send them again
            self.requests.cancel(requests)
            raise
        return [pickling.loads(request.answer or b"") for request in requests]

    def call(self, workers: Sequence[WorkerHandle], method: str, *arguments: object) -> list[Any]:
        """Have each worker make the same call, and return the results."""
        return self.call_each(workers, method, [arguments] * len(workers))

    def lockstep(self) -> LockstepSignal | None:
        """A signal to every worker, if all are idle and well. Drop it after any other request or restart."""
        idle = not any(worker.failure or worker.is_at_work or worker.requests for worker in self.workers)
        if idle and self.shares_memory and self.requests.max_busy is None:
            return self._backend.lockstep([worker.process for worker in self.workers])
        return None

    def as_requests(self, signal: LockstepSignal) -> list[Request]:
        """Enter the last lockstep signal into the table, because its answers are slow or are errors."""
        requests = [Request(worker, signal.request_id, bytes([signal.code])) for worker in self.workers]
        for request in requests:
            request.restart_on_error, request.worker.requests[request.id] = True, request
        signal.hand_over()
        return requests

    def wait(self, requests: Collection[Request], count: int | None = None, deadline: float | None = None) -> bool:
        """Wait until all `requests` have their `answer`, or enough that their weights add up to `count`.

        Returns False at `deadline`; neither that nor Ctrl-C loses an answer. A request that fails is sent again to
        a restarted worker, or else is cancelled and its error raised.
        """

        def awaited() -> list[WorkerHandle] | None:
            unanswered = [each for each in requests if each.answer is None and not self._take_answer(each)]
            for request in unanswered:  # after the answers, so that a restart builds on the newest results
                self.restart_or_raise(request)
            if count is None:  # the last to be asked is likely the last to answer
                return [unanswered[-1].worker] if unanswered else None
            enough = sum(request.weight for request in requests if request.answer is not None) >= count
            return None if enough else [request.worker for request in unanswered]

        return self.wait_until(awaited, deadline)

    def wait_or_time_out(
        self, call: str, requests: Collection[Request], count: int | None, timeout: float | None
    ) -> None:
        """`wait`, with the error that Gymnasium raises when the method named `call` times out."""
        seconds = check_wait(timeout)
        if not self.wait(requests, count, None if seconds is None else monotonic() + seconds):
            raise WaitTimedOut(f"The call to `{call}` has timed out after {timeout} second(s).")

    def _take_answer(self, request: Request) -> bool:
        worker = request.worker
        if request.on_answer is None and len(worker.requests) <= 1:
            return self.requests.take_answer(request)
        worker.process.drain()
        if request.id in worker.inbox:
            self._pass_on_answers(worker, request)
        return request.answer is not None

    def _pass_on_answers(self, worker: WorkerHandle, last: Request | None = None) -> None:
        """Run `on_answer` for each answer that has come, up to that of `last`, which is taken in any case.

        They run in the order of the requests, which is the order in which the worker carried them out. So what a
        front end remembers of a worker does not depend on which answer it happened to wait for.
        """
        with uninterrupted():
            for request in list(worker.requests.values()):
                if request.id in worker.inbox and (request is last or request.on_answer is not None):
                    if not self.requests.take_answer(request):
                        if request.abandoned:
                            self.requests.cancel([request])
                    elif request.on_answer is not None:
                        request.on_answer(request.answer or b"")
                if request is last:
                    break

    # Failures

    def annotate(self, failure: Failure) -> Failure:
        """The failure with what the front end has to add to it."""
        return failure if self._annotate is None or self._constructing else self._annotate(failure)

    def restart_or_raise(self, request: Request) -> None:
        """If a request has failed, restart its worker and send it again, or cancel it and raise."""
        worker, failure = request.worker, request.failure
        if failure is None:
            return
        remark: str | None = ""
        may_restart = self._successor is not None and not self._constructing
        if may_restart and (request.restart_on_error or failure is worker.failure or failure.lost_a_process):
            if request.restarts and self._repeats(failure):
                request.restarts -= 1
                if worker.restart_times:
                    worker.restart_times.pop()
            remark = self.restart(worker, failure, request.restarts)
        if remark is None:
            request.restarts += 1
            return
        try:
            self._raise(
                [each.requests[request.id] for each in self.workers if request.id in each.requests], failure, remark
            )
        except KeyboardInterrupt:
            raise
        except BaseException:
            self.requests.cancel([request])
            raise

    def restart(self, worker: WorkerHandle, failure: Failure, tries: int = 0, counted: bool = True) -> str | None:
        """Restart a worker if the policy allows. If not, return the remark for its error.

        A restart that is not `counted` uses up none of the worker's `max_restarts`: the front end counts it elsewhere.
        """
        with uninterrupted():
            now = monotonic()
            worker.start_failures += failure.starting
            refusal = self.policy.refusal(worker, failure, now, tries)
            if refusal is None:
                failure = self.annotate(failure)
                self.replace(worker, messages.describe(failure), failure)
                if counted:
                    worker.restart_times.append(now)
            return refusal

    def replace(self, worker: WorkerHandle, reason: str, failure: Failure | None = None) -> None:
        """Give a worker a new process, and send its requests again, without waiting or counting against it."""
        with uninterrupted():
            grace = 0.1 if worker.busy else self._grace
            worker.last_failure = failure
            self.renew(worker, grace, restart=True)
            self.notices.begin(worker, failure)
            log.warning("envherd is restarting worker %d (restart %d): %s", worker.index, worker.restarts, reason)

    def replace_large(self, worker: WorkerHandle, spec: bytes | None = None) -> None:
        """`renew` a worker that has passed `max_worker_memory`, and tell the user."""
        with uninterrupted():
            self.renew(worker, spec=spec)
            self.notices.begin(worker, None)
            text = "envherd is replacing worker %d, which has passed max_worker_memory=%d."
            log.warning(text, worker.index, self.options.max_worker_memory)

    def renew(
        self, worker: WorkerHandle, grace: float | None = None, restart: bool = False, spec: bytes | None = None
    ) -> None:
        """Have a worker close, and give it a new process. By default this is in good order, and no restart.

        `spec` is for a service other than the one that `successor` would give.
        """
        with uninterrupted():
            old = worker.process
            if abandoned := [request for request in worker.requests.values() if request.abandoned]:
                old.drain()
                self._pass_on_answers(worker, abandoned[-1])
                self.requests.cancel(abandoned)
            self._backend.stop(old, self._grace if grace is None else grace)
            if spec is not None:
                worker.service_spec = spec
            elif self._successor is not None:
                worker.service_spec = self._successor(worker)
            worker.restarts += restart
            self._spawn(worker, old)
            words = old.status.words
            worker.earlier_steps += words[STEPS]
            worker.earlier_busy_ns += words[BUSY_NS]
            for request in list(worker.requests.values()):
                self.requests.submit(request)

    def recover(self, also: Callable[[Failure], bool] = lambda _: False) -> None:
        """Give a new process to each worker that stays inside a request which the caller gave up waiting for.

        Each that has a failure for which `also` is true gets one too.
        """
        deadline = monotonic() + _PATIENCE
        self.wait_until(lambda: [worker for worker in self.workers if worker.interrupted] or None, deadline)
        for worker in self.workers:
            if worker.interrupted and worker.ready:
                self.replace(worker, "it is still inside the call that Ctrl-C or an error cut short")
            elif worker.failure is not None and also(worker.failure):
                worker.start_failures = 0
                self.replace(worker, messages.headline(worker.failure), worker.failure)

    def _raise(self, requests: Sequence[Request], first: Failure | None, remark: str) -> NoReturn:
        """Raise one error for all of `requests` that have failed, or are about to."""
        starting, failures = first is None, [each for request in requests if (each := request.failure)]

        def another_failure() -> list[WorkerHandle] | None:
            more = sum(request.failure is not None for request in requests) > len(failures)
            return None if more else [request.worker for request in requests if request.worker.busy] or None

        while True:
            self.wait_until(another_failure, monotonic() + (_ECHO_STARTING if starting else _ECHO_RUNNING))
            self._backend.refresh()
            known, failures = len(failures), [each for request in requests if (each := request.failure)]
            if len(failures) <= known:
                break
        # A failure that has been replaced since, as an exception is by a timeout, must still be reported.
        first = next((each for each in failures if first is None or messages.read_alike(each, first)), first)
        assert first is not None
        self._backend.flush_output()
        if starting and self._carried and not first.is_wrong_env:
            remark = "\n  ".join(filter(None, (remark, messages.carried(list(self._carried)))))
        error = messages.as_error(
            self.annotate(first), [each for each in failures if each.worker != first.worker], remark
        )
        if first.starting or starting:
            words = " ".join(f"{messages.what(failure)} {failure.death.dump.output}" for failure in failures)
            out_of_memory = any(failure.death.out_of_memory for failure in failures)
            if limit := self._backend.diagnose(words, out_of_memory, len(self.workers)):
                raise limit from error
        raise error

    def dismiss_idle(self) -> None:
        """Before `close`: have the idle workers begin to close, at the pace of `wait_for_a_core`."""
        recent: list[WorkerHandle] = []
        for worker in self.workers:
            if worker.failure is None and not worker.busy:
                self._backend.stop(worker.process, self._grace)
                recent.append(worker)
                self.wait_for_a_core(recent, _CLOSE_PACE)

    def close(self, grace: float | None = None) -> None:
        """End the workers and all that they started. They get `grace` seconds before any force is used."""
        self._closed_at = self._closed_at or monotonic()
        self._finalizer.detach()
        self._backend.close(self._grace if grace is None else grace)
        self._inheritance.release()
        self.notices.deliver(closing=True)
