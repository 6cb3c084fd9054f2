"""The caller's side of a vector env, whichever library's interface lies on top."""

from __future__ import annotations

import dataclasses
import multiprocessing
import pickle
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode
from numpy import ndarray

from envherd._runtime import pickling
from envherd._runtime.channel import Payload
from envherd._runtime.group import Group, log, recipe
from envherd._runtime.host import CLOSE_GRACE
from envherd._runtime.options import Options, check_count
from envherd._runtime.pulse import Pulser
from envherd._runtime.worker import Worker
from envherd._vector import infos, protocol
from envherd._vector.advice import PackingAdvice
from envherd._vector.building import require_gymnasium
from envherd._vector.frame import Array, Frame
from envherd._vector.infos import Report
from envherd._vector.leaves import is_array
from envherd._vector.placement import Lane, Placement, pack_factories
from envherd._vector.protocol import Adapt, Layout, Loss
from envherd._vector.service import EnvService, Operation
from envherd._vector.sheet import SheetReader


class Engine:
    """Steps envs in workers. Each operation is a `begin_` method, then `finish` or `finish_calls`.

    There are two frames. `frame` holds the last results that were complete, and workers write into the
    other, so a worker that dies mid-step cannot spoil the last good observation.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        num_workers: int | str,
        options: Options,
        adapt: Adapt = require_gymnasium,
    ) -> None:
        """Start the workers and build the envs. Look at `descriptions`, then call `attach`."""
        if isinstance(num_workers, str) and num_workers != "auto":
            raise ValueError(f"num_workers must be 'auto' or an integer, got {num_workers!r}")
        count = None if num_workers == "auto" else check_count("num_workers", num_workers)
        parcels = pack_factories(env_fns)
        self.num_envs = len(parcels)
        self.group = Group(options, {id(parcel): parcel for parcel in parcels}.values())
        try:
            self._placement = Placement(self.group, parcels, adapt, count)
        except BaseException:
            self.group.close()
            raise
        self.descriptions = self._placement.descriptions
        if all(description.packable for description in self.descriptions):
            self.group.pin()  # not other envs: the threads and simulators that they start would inherit the one core
        self.lanes = self._placement.lanes
        self.lane_of = [lane for lane in self.lanes for _ in lane.envs]
        self.workers = [lane.worker for lane in self.lanes]
        self._adapt = adapt
        self._advice = PackingAdvice(self.group, self.num_envs) if count is None else None
        self._seeds: list[int | None] = [None] * self.num_envs
        self._running = np.zeros(self.num_envs, bool)
        self._settings: dict[tuple[int, str], bytes] = {}
        self._inlets: dict[np.dtype[Any], tuple[Array, int]] = {}
        self._habit: tuple[Any, Any, int] = None, None, 0  # for `step`: the last actions' dtype, inlet and code
        self._pulser: Pulser | None = None  # set while nothing but pulses has been sent
        # The operation in hand: its tag (0 for none), its workers, and its envs unless it has them all.
        self._tag = 0
        self._asked: list[Worker] = []
        self._envs: Sequence[int] | None = None
        self._stepping = self._pulsed = self.closed = False

    def attach(self, space: spaces.Space[Any], autoreset: AutoresetMode, shared: bool = True) -> None:
        """Lay out the frames for one env's observation space."""
        action_space = self.descriptions[0].action_space
        layout = Layout(space, action_space.shape if is_array(action_space) else None, self.num_envs, autoreset)
        if shared and self.group.shares_memory:
            block, memory = self.group.share(layout.size)
            layout = dataclasses.replace(layout, block=block)
            self.frames = layout.frames(memory)
            self._sheet = SheetReader(memory, layout.sheet_offset, self.num_envs)
            for operation, inlet in enumerate(layout.actions(memory), protocol.STEP_ALL):
                self._inlets.setdefault(inlet.dtype, (inlet, protocol.first_byte(operation, 0)))
        else:
            self.frames = [Frame(space, self.num_envs) for _ in range(2)]
        self.frame, self.spare, self._layout = self.frames[0], 1, layout
        self._batch_shape = None if layout.action_shape is None else (self.num_envs, *layout.action_shape)
        tag = self.group.send_calls(self.workers, "attach", [(self._layout, {})] * len(self.workers))
        self.group.gather(self.workers, tag)

    def check_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("Trying to operate on the vector env, after a call to `close()`.")

    def settle(self, resetting: bool = False) -> None:
        """Give up on an operation that an error, a timeout or Ctrl-C cut short."""
        self.check_open()
        self._pulser = None
        if self._tag:
            if self._stepping and not resetting:
                log.warning("envherd: the last step did not finish, so its results are lost. Consider a reset().")
            for worker in self.workers:
                worker.requests.pop(self._tag, None)
            self._tag = 0
        if resetting:
            self.group.recover(self.revive)

    # Steps and resets

    def begin_step(self, actions: Any, split: Callable[[Any], Sequence[Any]]) -> None:
        """Step every env. `split` makes one action an env of a batch that is not a plain array."""
        if self._tag or self.closed:
            self.settle()
        if self._advice is not None:
            self._advice.begin()
        if type(actions) is not ndarray or actions.shape != self._batch_shape:
            actions = split(actions)
        elif actions.dtype in self._inlets and (pulser := self._pulser or self.group.pulser()):
            inlet, code = self._inlets[actions.dtype]
            if self._advice is None:
                self._habit = actions.dtype, inlet, code
            inlet[...] = actions
            tag = self.group.new_tag()
            self._tag, self._envs, self._pulser = tag, None, pulser
            self._stepping = self._pulsed = True
            pulser.send(tag, code | self.spare)
            return
        self._begin(protocol.STEP, range(self.num_envs), actions)

    def step(self, actions: Any, split: Callable[[Any], Sequence[Any]]) -> Report | None:
        """`begin_step` and `finish`, by a short cut for a pulse that is like the last one and gets no reply."""
        pulser, (dtype, inlet, code) = self._pulser, self._habit
        if (
            pulser is None
            or self._tag
            or type(actions) is not ndarray
            or actions.dtype is not dtype
            or actions.shape != self._batch_shape
        ):
            self.begin_step(actions, split)
            return self.finish()
        inlet[...] = actions
        self._tag = tag = self.group.new_tag()
        spare = self.spare
        try:
            pulser.send(tag, code | spare)
            quiet = pulser.poll()
        except KeyboardInterrupt:
            self.group.note_interrupt()
            raise
        if not quiet:
            return self.finish()
        self.frame, self.spare, self._tag = self.frames[spare], 1 - spare, 0
        return self._sheet.read() if self._sheet.listed else None

    def begin_reset(self, envs: Sequence[int], arguments: Sequence[dict[str, Any]]) -> None:
        """Reset `envs`, each with its keyword arguments."""
        self.settle(resetting=len(envs) == self.num_envs)
        self._begin(protocol.RESET, envs, arguments)
        for env, each in zip(envs, arguments, strict=True):
            if each.get("seed") is not None:
                self._seeds[env] = each["seed"]

    def requests(
        self, operation: int, envs: Sequence[int], values: Sequence[Any]
    ) -> list[tuple[Lane, list[int], bytes]]:
        """The request for each lane that holds some of `envs`."""
        what = "the actions" if operation == protocol.STEP else "the reset options"
        start = bytes([protocol.first_byte(operation, self.spare)])
        if isinstance(values, ndarray):  # one array pickles much faster than its rows
            shares = [(lane, members, values[rows]) for lane, members, rows in self._by_lane(envs, range(len(envs)))]
        else:
            shares = list(self._by_lane(envs, values))
        return [(lane, members, start + pickling.dumps((members, share), what)) for lane, members, share in shares]

    def _by_lane(self, envs: Iterable[int], values: Iterable[Any]) -> Iterable[tuple[Lane, list[int], list[Any]]]:
        shares: dict[Worker, tuple[Lane, list[int], list[Any]]] = {}
        for env, value in zip(envs, values, strict=True):
            lane = self.lane_of[env]
            share = shares.setdefault(lane.worker, (lane, [], []))
            share[1].append(env)
            share[2].append(value)
        return shares.values()

    def _begin(self, operation: int, envs: Sequence[int], values: Sequence[Any]) -> None:
        requests = self.requests(operation, envs, values)
        self._asked, self._pulser = [lane.worker for lane, _, _ in requests], None
        self._envs = None if len(envs) == self.num_envs else envs
        self._stepping, self._pulsed = operation == protocol.STEP, False
        self._tag = tag = self.group.new_tag()
        for lane, _, request in requests:
            self.group.send(lane.worker, tag, request)

    def _gather(self, timeout: float | None, name: str, fragile: bool) -> list[Payload]:
        deadline = None if timeout is None else monotonic() + timeout
        try:
            if self._pulser is not None:
                answers = self.group.gather_pulse(self._pulser, deadline, self.revive)
            else:
                answers = self.group.gather(self._asked, self._tag, deadline, self.revive, fragile)
        except KeyboardInterrupt:
            self.group.note_interrupt()
            raise
        if answers is None:
            raise multiprocessing.TimeoutError(f"The call to `{name}` has timed out after {timeout} second(s).")
        return answers

    def finish(self, timeout: float | None = None) -> Report | None:
        """Wait for the step or reset. Its results are then in `frame`, and its infos, if any, are returned."""
        answers = self._gather(timeout, "step_wait" if self._stepping else "reset_wait", True)
        report = self._sheet.read() if self._pulsed and self._sheet.listed else None
        if any(answers):
            report, on_sheet = Report(), report
            for answer in answers:
                self.unpack(answer, report)
            if self._pulsed:
                self._sheet.learn(report.infos)
            if on_sheet is not None:
                infos.join(report.infos, on_sheet.infos)
        if self._envs is None:
            self.frame, self.spare = self.frames[self.spare], 1 - self.spare
        else:
            self.frame.copy_rows(self.frames[self.spare], self._envs)
        self._tag = 0
        if not self._stepping:
            self._running[slice(None) if self._envs is None else self._envs] = True
        elif self._advice is not None and self._advice.note_step():
            self._advice = None
        return report

    def unpack(self, answer: Payload, report: Report) -> None:
        """Add a reply's infos to `report`, and the rest of it to the spare frame."""
        if not answer:
            return
        extras: protocol.Extras = pickle.loads(answer)
        tables, final_infos, final_observations, pickles, rows = extras
        infos.join(report.infos, tables)
        if final_observations:
            infos.join(report.final_infos, final_infos)
            infos.join(report.final_observations, final_observations)
        if pickles or rows:
            frame = self.frames[self.spare]
            for env, data in pickles.items():
                frame.pickles[env] = data
            for array, data in zip(frame.arrays, rows[1], strict=True) if rows else ():
                assert rows is not None
                array[rows[0]] = np.frombuffer(data, array.dtype).reshape(len(rows[0]), *array.shape[1:])

    # Calls

    def begin_calls(self, stage: str, envs: Sequence[int], operations: Sequence[Operation]) -> list[bytes]:
        """Do an operation to each of `envs`. Returns the operations, pickled."""
        self.settle()
        distinct = {id(each): each for each in operations}
        pickles = {key: pickling.dumps(each, f"an argument of {stage}") for key, each in distinct.items()}
        pickled = [pickles[id(each)] for each in operations]
        shares = list(self._by_lane(envs, enumerate(pickled)))
        self._asked, self._stepping = [lane.worker for lane, _, _ in shares], False
        self._places = [place for _, _, items in shares for place, _ in items]
        arguments = [(stage, [(env, item[1]) for env, item in zip(*share[1:], strict=True)]) for share in shares]
        self._tag = self.group.send_calls(self._asked, "apply", arguments)
        return pickled

    def finish_calls(self, timeout: float | None = None) -> list[Any]:
        """Wait for the operations' results, in the order in which they were given."""
        answers = self._gather(timeout, "call_wait", False)
        self._tag = 0
        results = dict(zip(self._places, (each for answer in answers for each in pickling.loads(answer)), strict=True))
        return [pickling.loads(results[place]) for place in range(len(results))]

    def call(self, stage: str, envs: Sequence[int], operation: Operation) -> list[Any]:
        """Do one operation to each of `envs`, and wait for the results."""
        self.begin_calls(stage, envs, [operation] * len(envs))
        return self.finish_calls()

    def set_attr(self, assign: Callable[..., None], name: str, envs: Sequence[int], values: Sequence[Any]) -> None:
        """Call `assign(env, name, value)` for each of `envs`, now and after every restart."""
        distinct = {id(value): (assign, name, value) for value in values}  # so that each is pickled once
        operations = [distinct[id(value)] for value in values]
        pickled = self.begin_calls(f"set_attr({name!r})", envs, operations)
        self.finish_calls()
        for env, operation in zip(envs, pickled, strict=True):
            self._settings.pop((env, name), None)  # so that they are applied again in the same order
            self._settings[env, name] = operation

    # Restarts

    def revive(self, worker: Worker) -> bytes:
        """The recipe for a lost worker's successor, which answers the next step of each env with a truncation."""
        if self._pulser is not None:
            self._asked, self._pulser = self.workers, None
        envs = self.lanes[self.workers.index(worker)].envs
        ended = self.frame.terminations | self.frame.truncations
        losses = {}
        for env in envs:
            seed = self._seeds[env]
            if seed is not None:
                seed = int(np.random.SeedSequence([seed, env, worker.restarts + 1]).generate_state(1)[0])
            done = bool(ended[env]) and self._layout.autoreset is not AutoresetMode.SAME_STEP
            losses[env] = Loss(seed, self.frame.observation(env), bool(self._running[env]), done)
        settings = [(env, operation) for (env, _), operation in self._settings.items() if env in envs]
        factories = self._placement.factories(envs)
        return recipe(EnvService.revived, envs.start, factories, self._adapt, self._layout, losses, settings)

    def close(self, grace: float = CLOSE_GRACE) -> None:
        self.closed, self._pulser, self._habit = True, None, (None, None, 0)
        self.group.close(grace)
        # Let go of the shared memory. Views that the user holds keep their part of it.
        self._inlets.clear()
        for name in ("frames", "frame", "_sheet"):
            vars(self).pop(name, None)
