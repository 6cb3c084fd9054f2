"""Steps envs in workers. The Gymnasium, SB3 and PettingZoo classes wrap this."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode
from numpy import ndarray

from envherd._runtime.diagnostics.failure import Failure
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.options import Options, check_count
from envherd._runtime.serialization.arrays import with_numpy
from envherd._runtime.serialization.pickling import PickledCode
from envherd._runtime.supervision.group import WorkerGroup, log
from envherd._runtime.supervision.handle import WorkerHandle
from envherd._runtime.supervision.requests import Request
from envherd._runtime.system import openmp
from envherd._runtime.system.interrupts import uninterrupted
from envherd._vector.buffers.infos import Report
from envherd._vector.buffers.layout import RESET, STEP, Layout
from envherd._vector.buffers.leaves import is_array
from envherd._vector.engine.calls import Calls
from envherd._vector.engine.first_steps import FirstSteps
from envherd._vector.engine.placement import Placement, pack_factories
from envherd._vector.engine.recovery import Recovery
from envherd._vector.engine.transports import open_transport
from envherd._vector.flavours import GYMNASIUM, Flavour
from envherd._vector.service import EnvService, Operation


@dataclasses.dataclass
class _Round:
    """Requests whose results count only once all have come. `envs` is None for every env."""

    name: str
    requests: Sequence[Request] = ()
    envs: Sequence[int] | None = None
    signalled: bool = False


_SIGNALLED = _Round("step", signalled=True)


def _generators(service: EnvService) -> dict[int, Any]:
    found = {}
    for index, player in service.players.items():
        service.slots[index].enter()
        found[index] = player.generators.capture()
    return found


class Engine:
    """`submit` or `submit_reset`, then `collect`. The results are then in `transport.current`.

    Attributes:
        out: the envs that were submitted by their indices, and have not been collected.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        num_workers: int | str,
        options: Options,
        flavour: Flavour = GYMNASIUM,
        groups: int | None = None,
        policy: Sequence[PickledCode] = (),
    ) -> None:
        """Start the workers and build the envs. Look at `descriptions`, then call `attach`.

        `policy` is code that the workers are to run beside the envs, on one of so many `groups` at a time.
        """
        if isinstance(num_workers, str) and num_workers != "auto":
            raise ValueError(f"num_workers must be 'auto' or an integer, got {num_workers!r}")
        count = None if num_workers == "auto" else check_count("num_workers", num_workers, least=0)
        options = options.without_processes() if count == 0 else options
        factories = pack_factories(env_fns, options)
        self.num_envs = len(factories)
        code = [*{id(factory): factory for factory in factories}.values(), *policy]
        self.group = WorkerGroup(options, code, service=EnvService, successor=self._successor, annotate=self._annotate)
        with self.group.closed_on_error():
            self.placement = Placement(
                self.group, factories, flavour.adapt, 1 if count == 0 else count, groups, bool(policy)
            )
        self.descriptions = self.placement.descriptions
        if all(description.packable for description in self.descriptions):
            self.group.pin()  # not other envs: the threads and simulators that they start would inherit the one core
        self.workers = self.group.workers
        self.num_workers = 0 if count == 0 else len(self.workers)
        self.flavour, self.options = flavour, options
        self._first_steps = FirstSteps(self.group, self.num_envs, advise=count is None) if count != 0 else None
        self._round: _Round | None = None
        self._in_flight: dict[Request, list[int]] = {}
        self._ready: list[int] = []
        self._report = Report()
        self.out: set[int] = set()
        self.closed, self._sharing_cores = False, self.num_workers > 0 and options.backend == "local"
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
        logged = options.recover == "replay" or options.record is not None or options.max_worker_memory is not None
        action_space = self.descriptions[0].action_space
        layout = Layout(
            space,
            action_space.shape if is_array(action_space) else None,
            self.num_envs,
            autoreset,
            self.flavour.setters,
            logged,
            reward_space=reward_space,
        )
        self.transport = open_transport(self.group, self.placement, layout, shared)
        self.group.call(self.workers, "attach", self.transport.layout, not self.num_workers)
        self.recovery = Recovery(options, self.placement, self.transport, self.flavour.name, self.group.settings)
        self._log, self._followed = self.recovery.log, self.recovery.follows_steps

    def _successor(self, worker: WorkerHandle) -> bytes:
        return self.recovery.successor(worker)

    def _annotate(self, failure: Failure) -> Failure:
        return self.recovery.annotate(failure)

    def check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("Trying to operate on the vector env, after a call to `close()`.")

    def cancel_pending(self, resetting: bool = False) -> None:
        """Give up on a round that an error, a timeout or Ctrl-C cut short."""
        self.check_open()
        self.transport.signal = None
        if self._round is not None:
            if self._round.name == "step" and not resetting:
                log.warning("envherd: the last step did not finish, so its results are lost. Consider a reset().")
            self.group.requests.cancel(self._round.requests)
            if self._log is not None and self._round.name != "call":
                self._log.cancelled(self._round.envs or range(self.num_envs))
            self._round = None

    # Steps and resets

    def submit(self, envs: Sequence[int] | None, actions: Any, split: Callable[[Any], Sequence[Any]]) -> None:
        """Begin a step of `envs`, or with None a lockstep step of all. `split` makes a batch into one action an env."""
        if self._sharing_cores and not openmp.is_held():
            self.group.share_cores()
        if self.group.memory_limit is not None and not self.closed and self._round is None:
            self.replace_large_workers()
        if type(actions) is not ndarray or actions.dtype.isbuiltin != 1:
            actions = with_numpy(actions)
        if envs is not None:
            self._submit_first_ready(envs, split(actions))
            return
        if self._round is not None or self.closed:
            self.cancel_pending()
        if self._first_steps is not None:
            self._first_steps.begin()
        if type(actions) is not ndarray or actions.shape != self.transport.batch_shape:
            actions = split(actions)
        else:
            self._round = _SIGNALLED
            if self._log is not None:
                self._log.submitted(None, actions)
            if self.transport.signal_step(actions):
                return
            self._round = None
        self._submit_round(STEP, range(self.num_envs), actions)

    def submit_reset(self, envs: Sequence[int], arguments: Sequence[dict[str, Any]]) -> None:
        """Begin a reset of `envs`, each with its keyword arguments. A reset of all drops the steps in flight."""
        self.cancel_pending(resetting=len(envs) == self.num_envs)
        if len(envs) == self.num_envs:
            self.group.requests.cancel(self._in_flight)
            if self._log is not None:
                self._log.cancelled(sorted(self.out))
            self._in_flight, self._ready, self._report, self.out = {}, [], Report(), set()
            self.group.recover(also=lambda failure: failure.starting)
        self._submit_round(RESET, envs, arguments)
        for env, each in zip(envs, arguments, strict=True):
            if each.get("seed") is not None:
                self.recovery.seeds[env] = each["seed"]

    def _submit_round(self, operation: int, envs: Sequence[int], values: Any) -> None:
        requests = [request for request, _ in self.transport.requests(operation, envs, values)]
        self.transport.signal = None
        if self._log is not None:
            self._log.submitted(None if operation == STEP else envs, values, operation == RESET)
        self._round = _Round(
            "step" if operation == STEP else "reset", requests, envs if len(envs) < self.num_envs else None
        )
        for request in requests:
            self.group.requests.submit(request)

    def _submit_first_ready(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        self.cancel_pending()
        requests = self.transport.requests(STEP, envs, actions)
        with uninterrupted():
            self.out.update(envs)
            if self._log is not None:
                self._log.submitted(envs, actions)
            for request, members in requests:
                request.id = self.group.requests.new_id()  # or Ray would answer them together
                request.on_answer = functools.partial(Engine._take_first_ready, self._weak, members)
                self._in_flight[self.group.requests.submit(request)] = members

    def _take_first_ready(self, envs: list[int], answer: Payload) -> None:
        self.transport.receive([answer], self._report)
        self.transport.commit(envs)
        self.recovery.committed(envs, resetting=False)
        self._ready += envs

    def collect(self, timeout: float | None = None) -> Report | None:
        """Wait for the lockstep step or the reset, and return its infos, if it has any."""
        transport, pending = self.transport, self._round
        answers = None
        if pending is _SIGNALLED and transport.signal is not None:
            try:
                answers = transport.signal.poll()
            except KeyboardInterrupt:
                self.group.note_interrupt()
                raise
            if answers == () and self._first_steps is None:  # nearly every step
                report = transport.commit_quiet()
                if self._followed:
                    self.recovery.committed(None, False)
                self._round = None
                return report
            if answers is None:
                pending = self._round = _Round("step", self.group.as_requests(transport.signal), signalled=True)
            elif answers:
                self.group.keep_watch()  # a worker's warnings come with its answer
        assert pending is not None
        if answers is None:
            self.group.wait_or_time_out(f"{pending.name}_wait", pending.requests, None, timeout)
            answers = [request.answer or b"" for request in pending.requests]
        report = transport.receive(answers, None, pending.signalled)
        transport.commit(pending.envs)
        if self._followed:
            self.recovery.committed(pending.envs, pending.name == "reset")
        self._round = None
        if pending.name == "reset":
            self.recovery.running[slice(None) if pending.envs is None else pending.envs] = True
        elif self._first_steps is not None and self._first_steps.note_step():
            self._sharing_cores &= not self._first_steps.brief
            self.group.share_cores(self._sharing_cores)
            self._first_steps = None
        return report

    def collect_first_ready(self, count: int, timeout: float | None, exact: bool = False) -> tuple[list[int], Report]:
        """Wait until `count` of the envs that are out are ready. None can starve: it returns all that are.

        With `exact`, it returns the `count` that have waited longest.
        """
        try:
            waiting = [request for request in self._in_flight if request.pending]
            self.group.wait_or_time_out("recv", waiting, count - len(self._ready), timeout)
        finally:  # a request that has failed is given up on
            for request, envs in self._in_flight.items():
                if self._log is not None and request.answer is None and not request.pending:
                    self._log.cancelled(envs)
            self._in_flight = {request: envs for request, envs in self._in_flight.items() if request.pending}
            self.out = set(self._ready).union(*self._in_flight.values())
        taken = self._ready[:count] if exact else self._ready
        report, rest = self._report.split(set(taken)) if len(taken) < len(self._ready) else (self._report, Report())
        result, out = (sorted(taken), report), self.out.difference(taken)
        self._ready, self._report, self.out = self._ready[len(taken) :], rest, out
        return result

    def await_envs(self, envs: Sequence[int]) -> None:
        """Wait for these of the envs that are out, whichever others are ready."""
        self.group.wait([request for request, members in self._in_flight.items() if members[0] in envs])

    def collect_envs(self, envs: Sequence[int]) -> Report:
        """After `await_envs`."""
        wanted = set(envs)
        self._in_flight = {request: members for request, members in self._in_flight.items() if request.pending}
        report, rest = self._report.split(wanted)
        ready, out = [env for env in self._ready if env not in wanted], self.out - wanted
        self._ready, self._report, self.out = ready, rest, out
        return report

    def replace_large_workers(self, ended: Any = None) -> None:
        """Replace each idle worker that is over `max_worker_memory`, if one of its episodes has just `ended`."""
        buffer, limit = self.transport.current, self.group.memory_limit
        ended = buffer.terminations | buffer.truncations if ended is None else ended
        for worker in self.placement.by_worker(np.flatnonzero(ended).tolist()):
            if limit is not None and not worker.requests and not worker.failure and limit.is_passed(worker):
                self.transport.signal = None
                generators = self.group.call([worker], "extend", _generators)[0]
                with uninterrupted():
                    self.recovery.handed_over = generators
                    try:
                        self.group.renew(worker)
                    finally:
                        self.recovery.handed_over = None

    # Calls

    def submit_calls(self, stage: str, envs: Sequence[int], operations: Sequence[Operation]) -> None:
        """Begin to do an operation to each of `envs`."""
        self.cancel_pending()
        with uninterrupted():
            self._calls = Calls(self.group, self.placement, stage, envs, operations)
            self._round = _Round("call", self._calls.requests)

    def collect_calls(self, timeout: float | None = None) -> list[Any]:
        self.group.wait_or_time_out("call_wait", self._calls.requests, None, timeout)
        calls, self._round = self._calls, None
        del self._calls
        return calls.results()

    def call(self, stage: str, envs: Sequence[int], operation: Operation) -> list[Any]:
        """Do one operation to each of `envs`, and wait for the results."""
        self.submit_calls(stage, envs, [operation] * len(envs))
        return self.collect_calls()

    def extend(self, feature: Callable[..., object], *arguments: object) -> list[Any]:
        """Call `feature(service, *arguments)` in each worker."""
        self.cancel_pending()
        return self.group.call(self.workers, "extend", feature, *arguments)

    def set(self, kind: str, name: str, envs: Sequence[int], values: Sequence[Any]) -> list[Any]:
        """Make a setting of one of the flavour's kinds in each of `envs`, now and after every restart."""
        stage = f"set_attr({name!r})" if kind == "set_attr" else f"the call of {name!r}"
        distinct = {id(value): value for value in values}  # so that each is pickled once
        operations = {key: (self.flavour.setters[kind], name, value) for key, value in distinct.items()}
        self.submit_calls(stage, envs, [operations[id(value)] for value in values])
        packed = {key: self.group.pack(value, f"an argument of {stage}") for key, value in distinct.items()}
        results = self.collect_calls()
        for env, value in zip(envs, values, strict=True):
            self.recovery.set(env, kind, name, packed[id(value)])
        return results

    def close(self, grace: float | None = None) -> None:
        self.closed = True
        self.group.close(grace)
        vars(self).pop("recovery", None)
        self._log = None
        vars(self).pop("transport", None)  # let go of the shared memory. Views that the user holds keep their part.
