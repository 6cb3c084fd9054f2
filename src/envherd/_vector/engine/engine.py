"""Steps envs in workers. Every vector env, and `Collector`, is a front end on this."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import mmap
import pickle
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import psutil
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode
from numpy import ndarray

from envherd._runtime import system
from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.broadcast import Contents
from envherd._runtime.ipc.channel import Buffer, Payload
from envherd._runtime.ipc.memory import Block
from envherd._runtime.options import Options, check_count
from envherd._runtime.serialization.arrays import with_numpy
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.supervision.group import WorkerGroup, log
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import Request
from envherd._runtime.supervision.stats import Stats
from envherd._runtime.system.interrupts import uninterrupted
from envherd._vector.buffers.infos import StepInfos
from envherd._vector.buffers.layout import RESET, STEP, Layout
from envherd._vector.buffers.step_buffer import StepBuffer
from envherd._vector.engine.branches import Branches
from envherd._vector.engine.calls import Calls
from envherd._vector.engine.features import advice, kept_names, own_cores
from envherd._vector.engine.features.core_sharing import CoreSharing
from envherd._vector.engine.features.memory_limit import MemoryReplacement
from envherd._vector.engine.history import History
from envherd._vector.engine.listeners import Listeners
from envherd._vector.engine.placement import Placement, pack_factories, split
from envherd._vector.engine.recovery import Companion, Recovery
from envherd._vector.engine.transports import open_transport
from envherd._vector.flavours import GYMNASIUM, Flavour
from envherd._vector.service import EnvService, Operation
from envherd._vector.worker import totals

__all__ = ["Arguments", "Companion", "Engine", "split"]

# The positional and the keyword arguments of a call.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class _Round:
    """Requests whose results count only once all have come.

    Attributes:
        name: "step", "reset" or "call".
        envs: None for every env.
        signalled: it is a lockstep step, which was sent by a signal and not by requests.
        calls: of a round that is a "call".
    """

    name: str
    requests: Sequence[Request] = ()
    envs: Sequence[int] | None = None
    signalled: bool = False
    calls: Calls | None = None


_SIGNALLED = _Round("step", signalled=True)


class Engine:
    """`submit` or `submit_reset`, then `collect`. The results are then in `results`.

    Attributes:
        descriptions: one for each env.
        shards: for each of `workers`, the envs that it holds. They are in the order of the envs.
        out: the envs that were submitted by their indices, and have not been collected.
        group, placement, transport, listeners, history, recovery: for this folder alone.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        num_workers: int | str,
        options: Options,
        flavour: Flavour = GYMNASIUM,
        groups: Sequence[range] | None = None,
        policy: Sequence[PickledCode] = (),
        companion: Companion | None = None,
    ) -> None:
        """Start the workers and build the envs. Look at `descriptions`, then call `attach`.

        `policy` is code that the workers are to run beside the envs, on one of the `groups` at a time.
        """
        if isinstance(num_workers, str) and num_workers != "auto":
            raise ValueError(f"num_workers must be 'auto' or an integer, got {num_workers!r}")
        count = None if num_workers == "auto" else check_count("num_workers", num_workers, least=0)
        self.options = options.without_processes() if count == 0 else options
        self.flavour = flavour
        factories = pack_factories(env_fns, self.options)
        self.num_envs = len(factories)
        code = [*{id(factory): factory for factory in factories}.values(), *policy]
        self.group = WorkerGroup(
            self.options,
            code,
            service=EnvService,
            successor=self._successor,
            annotate=self._annotate,
            repeats=self._repeats,
        )
        with self.group.closed_on_error():
            self.placement = Placement(
                self.group, factories, flavour.adapt, 1 if count == 0 else count, groups, bool(policy)
            )
        self.descriptions = self.placement.descriptions
        if own_cores.may_pin(self.descriptions):
            self.group.pin()
        self.workers = self.placement.workers
        self.shards = [worker.envs for worker in self.workers]
        self.num_workers = 0 if count == 0 else len(self.workers)
        self.out: set[int] = set()
        self.closed = False
        self.listeners = Listeners()
        self._may_advise = count is None and groups is None
        self._companion = companion
        self._new_id = self.group.requests.new_id
        self._round: _Round | None = None
        self._failed_round: _Round | None = None
        # Of the envs that are out: those still at work, by request; and those that have answered, oldest first.
        self._in_flight: dict[Request, list[int]] = {}
        self._ready: list[int] = []
        self._report = StepInfos()
        self._weak = weakref.proxy(self)  # the group must not keep its owner from being collected

    def attach(
        self,
        space: spaces.Space[Any],
        autoreset: AutoresetMode,
        shared: bool = True,
        reward_space: spaces.Box | None = None,
    ) -> None:
        """Lay out the buffers for one env's observation space."""
        options = self.options
        reports_cuts = options.max_restarts and any(description.statistics_key for description in self.descriptions)
        layout = Layout(
            space,
            self.descriptions[0].action_space,
            self.num_envs,
            autoreset,
            self.flavour.setters,
            logged=options.recover == "replay" or options.record is not None or options.max_worker_memory is not None,
            reward_space=reward_space,
            keep=options.keep,
            restartable=options.max_restarts > 0,
            in_caller=not self.num_workers,
            sample_for=self._cores_to_advise(),
            spread_over=own_cores.workers_to_spread(options, self.descriptions, self.num_workers),
            totals_size=totals.row_size(() if reward_space is None else reward_space.shape) if reports_cuts else 0,
        )
        self.transport = open_transport(self.group, self.placement, layout, shared)
        self.group.call(self.workers, "lay_out", self.transport.layout)
        self._add_features()

    def _cores_to_advise(self) -> int:
        if not self._may_advise or self.options.backend != "local":
            return 0
        cores = self.group.cores()
        return cores if advice.could_help(self.descriptions, self.num_workers, cores) else 0

    def _add_features(self) -> None:
        options = self.options
        self.history = History(self.transport, self.listeners)
        self.recovery = Recovery(
            options,
            self.placement,
            self.transport,
            self.history,
            self._companion,
            self.flavour.name,
            self.group.settings,
        )
        self._branches = Branches(self.group, self.placement, self.listeners)
        if options.max_worker_memory is not None:
            MemoryReplacement(self.group, self.placement, self.transport, self.history, self.recovery, self.listeners)
        if options.keep and self._companion is None:
            kept_names.KeptNames(self.group, self.listeners)
        if self.num_workers and options.backend == "local":
            CoreSharing(self.group, self.listeners)
        if self.transport.layout.sample_for:
            advice.PackingAdvice(self.group, self.transport, self.listeners)

    def _successor(self, worker: WorkerHandle) -> bytes:
        return self.recovery.after_failure(worker)

    def _repeats(self, failure: Failure) -> bool:
        return self.recovery.repeats(failure)

    def _annotate(self, failure: Failure) -> Failure:
        return self.recovery.annotate(failure)

    @property
    def results(self) -> StepBuffer:
        """The last complete results of each env. Later steps reuse the buffer."""
        return self.transport.current

    def factory(self, env: int) -> Any:
        """The user's own."""
        return self.placement.factory(env)

    def limit_concurrency(self, most: int) -> None:
        """Let at most so many workers work at once."""
        self.group.requests.max_busy = most

    def busy_seconds(self, env: int) -> float:
        """How long an env's worker has been at work so far. Any thread may ask."""
        return self.placement.worker_of[env].busy_seconds

    def seconds_per_core(self) -> float:
        """The processor time so far of this process, and of local workers and their simulators, for each core."""
        seconds = time.process_time()
        for pid in filter(None, (worker.process.pid for worker in self.workers)):
            with contextlib.suppress(psutil.Error):
                for each in pid, *system.machine.descendants(pid):
                    seconds += sum(psutil.Process(each).cpu_times()[:4])  # its own, and its ended children's
        return seconds / self.group.cores()

    def stats(self, from_other_thread: bool) -> Stats:
        """For a thread other than the one that is stepping, Ray's nodes cannot be asked for the workers' memory."""
        if not from_other_thread:
            return self.group.stats()
        return self.group.stats_with(self.group.resident_memory() if self.options.backend == "local" else {})

    def check_owner(self) -> None:
        """Raise in a forked child, which has none of the program's other threads."""
        self.group.check_open()

    def check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("Trying to operate on the vector env, after a call to `close()`.")

    def cancel_pending(self, resetting: bool = False) -> None:
        """Give up on a round that an error, a timeout or Ctrl-C cut short."""
        self.check_open()
        self.transport.signal = None
        if self._round is None:
            return
        with uninterrupted():
            # A round that is still open here, and did not fail, was cut short by Ctrl-C.
            if self._round is not self._failed_round:
                self.group.note_interrupt()
            if self._round.calls is not None:
                self._round.calls.abandon()
            else:
                if self._round.name == "step" and not resetting:
                    log.warning("envherd: the last step did not finish, so its results are lost. Consider a reset().")
                self.group.requests.cancel(self._round.requests)
                self._cancelled(self._round.envs or range(self.num_envs))
            self._round = None

    def _cancelled(self, envs: Sequence[int]) -> None:
        for listener in self.listeners.cancelled:
            listener(envs)

    # Steps and resets

    def submit(
        self, envs: Sequence[int] | None, actions: Any, each: Callable[[Any], Sequence[Any]], nested: bool = False
    ) -> None:
        """Begin a step of `envs`, or with None a lockstep step of all.

        `each` makes a batch into one action an env. With `nested`, it takes Dict and Tuple batches as Gymnasium does.
        """
        if self._round is not None or self.closed:
            self.cancel_pending()
        for before_step in self.listeners.before_step:
            before_step()
        if type(actions) is not ndarray or actions.dtype.isbuiltin != 1:
            actions = with_numpy(actions)
        if envs is not None:
            self._submit_first_ready(envs, each(actions))
            return
        transport = self.transport
        is_whole = type(actions) is ndarray and actions.shape == transport.batch_shape
        code = transport.write_actions(actions, is_whole, nested)
        if code is None:
            self._submit_round(STEP, range(self.num_envs), actions if is_whole else each(actions))
            return
        self._round = _SIGNALLED  # first, so that a Ctrl-C below leaves a round to cancel
        for submitted in self.listeners.submitted:
            submitted(None, actions if is_whole else each(actions), False)
        transport.signal.send(self._new_id(), code)  # type: ignore[union-attr]

    def submit_reset(self, envs: Sequence[int], arguments: Sequence[dict[str, Any]]) -> None:
        """Begin a reset of `envs`, each with its keyword arguments. A reset of all drops the steps in flight."""
        self.cancel_pending(resetting=len(envs) == self.num_envs)
        if len(envs) == self.num_envs:
            self.group.requests.cancel(self._in_flight)
            self._cancelled(sorted(self.out))
            self._in_flight = {}
            self._ready = []
            self._report = StepInfos()
            self.out = set()
            self.group.recover(also=lambda failure: failure.starting)
        for listener in self.listeners.before_reset:
            listener(envs, arguments)
        self._submit_round(RESET, envs, arguments)

    def _submit_round(self, operation: int, envs: Sequence[int], values: Any) -> None:
        requests = [request for request, _ in self.transport.requests(operation, envs, values)]
        self.transport.signal = None
        name = "step" if operation == STEP else "reset"
        self._round = _Round(name, requests, envs if len(envs) < self.num_envs else None)
        for listener in self.listeners.submitted:
            listener(None if operation == STEP else envs, values, operation == RESET)
        self.group.requests.submit_all(requests)

    def _submit_first_ready(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        self.transport.signal = None
        requests = self.transport.requests(STEP, envs, actions)
        with uninterrupted():
            self.out.update(envs)
            for listener in self.listeners.submitted:
                listener(envs, actions, False)
            for request, members in requests:
                request.id = self.group.requests.new_id()  # or Ray would answer them together
                request.on_answer = functools.partial(Engine._take_first_ready, self._weak, members)
                self._in_flight[self.group.requests.submit(request)] = members

    def _take_first_ready(self, envs: list[int], answer: Payload) -> None:
        self.transport.receive([answer], self._report)
        self.transport.commit(envs)
        self._ready += envs
        for listener in self.listeners.committed:
            listener(envs, False)

    def collect(self, timeout: float | None = None) -> StepInfos | None:
        """Wait for the lockstep step or the reset, and return its infos, if it has any."""
        transport = self.transport
        pending = self._round
        answers = None
        if pending is _SIGNALLED and transport.signal is not None:
            answers = transport.signal.poll()
            if answers == ():  # nearly every step
                report = transport.commit_quiet()
                for committed in self.listeners.committed:
                    committed(None, False)
                self._round = None
                return report
            if answers is None:
                with uninterrupted():  # a request that is in no round is never cancelled, and a restart would repeat it
                    pending = self._round = _Round("step", self.group.as_requests(transport.signal), signalled=True)
            else:
                self.group.keep_watch()  # a worker's warnings come with its answer
        assert pending is not None
        if answers is None:
            self._await_round(pending, timeout)
            answers = [request.answer or b"" for request in pending.requests]
        report = transport.receive(answers, None, pending.signalled)
        transport.commit(pending.envs)
        for committed in self.listeners.committed:
            committed(pending.envs, pending.name == "reset")
        self._round = None
        if pending.name == "reset":
            for after_reset in self.listeners.after_reset:
                after_reset(pending.envs or range(self.num_envs))
        return report

    def _await_round(self, pending: _Round, timeout: float | None) -> None:
        try:
            self.group.wait_or_time_out(f"{pending.name}_wait", pending.requests, None, timeout)
        except Exception:
            self._failed_round = pending
            raise

    def collect_first_ready(
        self, count: int, timeout: float | None, exact: bool = False
    ) -> tuple[list[int], StepInfos]:
        """Wait until `count` of the envs that are out are ready. None can starve: it returns all that are.

        With `exact`, it returns the `count` that have waited longest.
        """
        try:
            waiting = [request for request in self._in_flight if request.pending]
            self.group.wait_or_time_out("recv", waiting, count - len(self._ready), timeout)
        finally:  # a request that has failed is given up on
            for request, envs in self._in_flight.items():
                if request.answer is None and not request.pending:
                    self._cancelled(envs)
            self._in_flight = {request: envs for request, envs in self._in_flight.items() if request.pending}
            self.out = set(self._ready).union(*self._in_flight.values())
        taken = sorted(self._ready[:count] if exact else self._ready)
        return taken, self._take_ready(taken)

    def await_first_ready(self, deadline: float) -> None:
        """Wait until one more of the envs that are out is ready, but not past `deadline`."""
        self.group.wait([request for request in self._in_flight if request.pending], 1, deadline)

    def await_envs(self, envs: Sequence[int]) -> None:
        """Wait for these of the envs that are out, whichever others are ready."""
        self.group.wait([request for request, members in self._in_flight.items() if members[0] in envs])

    def collect_envs(self, envs: Sequence[int]) -> StepInfos:
        """After `await_envs`."""
        self._in_flight = {request: members for request, members in self._in_flight.items() if request.pending}
        return self._take_ready(envs)

    def _take_ready(self, envs: Sequence[int]) -> StepInfos:
        wanted = set(envs)
        report, rest = self._report.split(wanted) if len(wanted) < len(self._ready) else (self._report, StepInfos())
        ready = [env for env in self._ready if env not in wanted]
        out = self.out - wanted
        # No call comes between these three, so Ctrl-C cannot either.
        self._ready = ready
        self._report = rest
        self.out = out
        return report

    # Calls

    def submit_method(self, name: str, envs: Sequence[int], arguments: Sequence[Arguments]) -> None:
        """Begin a call of the user's to a method of each of `envs`. A new worker does not get it."""
        operations = {id(each): (self.flavour.call, name, each) for each in arguments}
        self._submit_calls(f"the call of {name!r}", envs, [operations[id(each)] for each in arguments], None)
        if any(args or kwargs for args, kwargs in arguments):
            self.history.note_lost_call(envs, name)

    def _submit_calls(
        self, stage: str, envs: Sequence[int], values: Sequence[Any], setting: tuple[str, str] | None
    ) -> None:
        self.cancel_pending()
        with uninterrupted():
            calls = Calls(self.group, self.placement, self.history, stage, envs, values, setting)
            self._round = _Round("call", calls.requests, calls=calls)

    def collect_calls(self, timeout: float | None = None) -> list[Any]:
        """The results of the calls that were begun last."""
        pending = self._round
        assert pending is not None and pending.calls is not None
        self._await_round(pending, timeout)
        self._round = None
        return pending.calls.results()

    def call_method(self, name: str, envs: Sequence[int], arguments: Sequence[Arguments]) -> list[Any]:
        self.submit_method(name, envs, arguments)
        return self.collect_calls()

    def apply(self, stage: str, envs: Sequence[int], operations: Sequence[Operation]) -> list[Any]:
        """Do an operation of a front end's own to each of `envs`, such as to read an attribute."""
        self._submit_calls(stage, envs, operations, None)
        return self.collect_calls()

    def set(self, kind: str, name: str, envs: Sequence[int], values: Sequence[Any]) -> list[Any]:
        """Make a `Setting` in each of `envs`, now and after every restart."""
        stages = {"set_attr": f"set_attr({name!r})", "configure": f"the call of {name!r}"}
        self._submit_calls(stages.get(kind, "set_reset_options"), envs, values, (kind, name))
        return self.collect_calls()

    def branch(self, fn: Callable[[Any, Any], Any], plans: Iterable[Any], env: int, seeds: Any) -> list[Any]:
        """See `VectorEnv.branch`."""
        if not self.num_workers:
            raise RuntimeError(
                "branch copies an env by forking its worker, and with num_workers=0 there is none: a fork of your own "
                "program would share its threads, files and devices. Pass num_workers=1."
            )
        self.cancel_pending()
        return self._branches.run(fn, plans, env, seeds)

    # For a front end that runs code of its own in the workers

    def extend(self, feature: Callable[[range], Operation]) -> list[Any]:
        """Have each worker pass to its `EnvService.extend` what `feature` gives for its envs."""
        self.cancel_pending()
        return self.group.call_each(self.workers, "extend", [feature(shard) for shard in self.shards])

    def on_attachment(self, name: str, take: Callable[[dict[int, Any]], None]) -> None:
        """Have `take` be given, by env, what workers attach to their replies under this name."""
        self.transport.listeners[name] = take

    def unknown_kept_names(self) -> list[str]:
        """For a `Companion`, which may have them itself: the names of `keep` that no env has after a reset."""
        return kept_names.unknown_names(self.group) if self.options.keep else []

    def prepare_task(self) -> None:
        """Call before `submit_task`. It may wait for workers."""
        self.cancel_pending()
        for before_step in self.listeners.before_step:
            before_step()

    def submit_task(self, task: Operation, on_result: Callable[[Any], None]) -> list[Request]:
        """Have each worker step its envs by itself, through `LocalEnvs`. After a restart the task is run again.

        The task is given the service, and returns a result and a list of `Progress`.
        """
        requests = self.group.submit_calls(self.workers, "extend", [task] * len(self.workers))
        for request in requests:
            request.restart_on_error = True
            request.on_answer = functools.partial(Engine._take_task, self._weak, on_result)
        return requests

    def _take_task(self, on_result: Callable[[Any], None], answer: Payload) -> None:
        result, progresses = pickle.loads(answer)
        buffer = self.transport.current
        for progress in progresses:
            rows = slice(progress.envs.start, progress.envs.stop)
            for array, last in zip(buffer.all_arrays, progress.arrays, strict=True):
                array[rows] = last
            buffer.pickles[rows] = progress.pickles
            for listener in self.listeners.advanced:
                listener(progress)
        on_result(result)

    def await_task(self, requests: Collection[Request]) -> None:
        self.group.share_cores()
        self.group.wait(requests)

    def share(self, size: int) -> tuple[Block, mmap.mmap] | None:
        """A block of memory that every worker can open, if the back end has such a thing."""
        return self.group.share(size) if self.group.shares_memory else None

    def publish(self, parts: Sequence[Buffer], keep: Collection[int]) -> int:
        """See `WorkerGroup.publish`."""
        return self.group.publish(parts, keep)

    def read_published(self, number: int) -> Contents:
        return self.group.read_published(number)

    def close(self, grace: float | None = None) -> None:
        self.closed = True
        self.group.close(grace)
        # Let go of the shared memory. Views that the user holds keep their part.
        self.listeners = Listeners()
        for name in ("transport", "history", "recovery"):
            vars(self).pop(name, None)
        self._round = self._failed_round = None
