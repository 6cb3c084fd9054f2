"""The service that a vector env's worker runs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from envherd._program import installed
from envherd._runtime import system
from envherd._runtime.diagnostics.messages import spans
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization import pickling
from envherd._runtime.worker import identity, imports
from envherd._runtime.worker.context import program_seeds
from envherd._runtime.worker.randomness import generator_memory
from envherd._runtime.worker.serving import current_status
from envherd._vector import flavours  # noqa: F401 - every layout needs it, so the fork server is to import it
from envherd._vector.buffers.layout import RESET, Adapt, EnvDescription, InterruptedEpisode, Layout
from envherd._vector.replay import attributes
from envherd._vector.replay.episodes import START, EnvState, Snapshot
from envherd._vector.replay.player import Player
from envherd._vector.replay.recorder import Recorder
from envherd._vector.worker import wrappers
from envherd._vector.worker.building import Builder
from envherd._vector.worker.endpoint import Endpoint
from envherd._vector.worker.packing.rule import is_stock
from envherd._vector.worker.runner import EnvRunner
from envherd._vector.worker.sampling import Sampler
from envherd._vector.worker.slot import EnvSlot

# Here, so that the fork server does these once for all workers.
wrappers.adapters()
generator_memory.checked_offset()
installed.homes()

# A function and further arguments, all picklable. The function is given an env, or for `extend` the service.
Operation = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Takeover:
    """What a new env is given in order to take the place of one that is gone.

    Attributes:
        interrupted: how to end the episode, unless it is replayed.
        handover: the old env as it was closed, if that happened in good order and between two episodes.
    """

    state: EnvState
    interrupted: InterruptedEpisode
    handover: Snapshot | None = None


class CallResult(NamedTuple):
    """`value` is a pickle. `changes` are what the call did to the env, as far as the caller remembers such things."""

    value: bytes
    changes: Snapshot | None


def label_of(envs: Collection[int]) -> str:
    """The name of a worker that holds these: "env 3", or "envs 0-3"."""
    return f"env{'s' * (len(envs) > 1)} {spans(envs)}"


class EnvService:
    """Holds a run of envs. It is built in steps, because its layout depends on what all workers have built.

    Attributes:
        replays: for `RestartNotices.finish`.
        features: by name, what the functions given to `extend` keep here.
        unreported: while `LocalEnvs` steps the envs, those that have begun an episode; otherwise None.
    """

    handle: Callable[[Payload], Payload]  # from `lay_out` on

    def __init__(self, first: int, factories: list[bytes], adapt: Adapt, beside_policy: bool, cautious: bool) -> None:
        self._beside_policy = beside_policy
        self.status = current_status()
        self.status.noun = "env"
        self.isolated: dict[int, Any] = {}
        self.slots: dict[int, EnvSlot] = {}
        self.recorders: dict[int, Recorder] = {}
        self.replays: dict[int, str | None] = {}
        self.features: dict[str, Any] = {}
        self.unreported: list[int] | None = None
        self._builder = Builder(adapt, program_seeds())
        self._envs = self._builder.envs
        try:
            self.build(first, factories, cautious)
        except BaseException:
            item = self.status.item
            for close in self.closers():
                with contextlib.suppress(Exception):  # the first error is the one to report
                    close()
            self.status.item = item
            raise

    @classmethod
    def successor(
        cls,
        factories: list[bytes],
        adapt: Adapt,
        beside_policy: bool,
        layout: Layout,
        predecessors: int,
        takeovers: dict[int, Takeover],
        features: list[Operation],
    ) -> EnvService:
        """The service of a worker's later process."""
        with wrappers.rebuilding():
            service = cls(min(takeovers), factories, adapt, beside_policy, cautious=False)
        service.lay_out(dataclasses.replace(layout, sample_for=0))
        for index, takeover in takeovers.items():
            for layer, support in wrappers.supported(service._envs[index]):
                support.take_over(layer, predecessors)
            service._take_over(index, takeover)
        for feature in features:
            service.extend(*feature)
        return service

    def _take_over(self, index: int, takeover: Takeover) -> None:
        slot = self.slots[index]
        state = takeover.state
        outcome = Player(slot, self.recorders.get(index), self.layout, self.status).take_state(state)
        if takeover.handover is not None:
            self.recorders[index].restore(takeover.handover)
            slot.await_reset()
            digests = takeover.handover.digests
            if digests is not None and not self.recorders[index].compare(digests).lost:
                self.replays[index] = None
        elif outcome.obstacle is not None:
            slot.interrupt(takeover.interrupted)
            if takeover.interrupted.running and (state.episode or state.obstacle):
                self.replays[index] = f"was not replayed, so its episode ends in a truncation: {outcome.obstacle}"
        elif outcome.attributes.lost:
            lost = attributes.described(outcome.attributes.lost, outcome.attributes.unknown)
            self.replays[index] = f"was replayed and goes on with its episode, but {lost}"
        else:
            self.replays[index] = None

    def build(self, first: int, factories: list[bytes], cautious: bool) -> None:
        """Build envs. If `cautious`, stop after one that is not known to share a process safely."""
        self.status.stage = "the building of its env"
        imports.listeners.append(self._builder.isolation.sparing_imports)
        try:
            for index, factory in enumerate(factories, first):
                self.status.item = index
                make, captured = pickling.loads(factory)
                description = self._builder.build(index, make, captured)
                if cautious and not description.packable:
                    break
        finally:
            imports.listeners.remove(self._builder.isolation.sparing_imports)

    def describe(self) -> list[EnvDescription]:
        return list(self._builder.descriptions.values())

    def lay_out(self, layout: Layout) -> None:
        """Get ready to step."""
        self.layout = layout
        self._builder.descriptions.clear()
        self.isolated = self._builder.isolated(always=layout.in_caller or self._beside_policy)
        for index, env in self._envs.items():
            if layout.logged or layout.keep or layout.restartable:
                recorder = Recorder(index, env, layout, functools.partial(self._enter, index), self)
                if layout.logged or recorder.kept:
                    self.recorders[index] = recorder
            after_call = functools.partial(self._after_call, index) if is_stock(env) else None
            self.slots[index] = EnvSlot(
                index,
                env,
                layout.autoreset,
                self.status,
                self.isolated.get(index),
                self.recorders.get(index),
                after_call,
            )
        self.endpoint = Endpoint(EnvRunner(list(self.slots.values()), self.status), layout, self.status)
        self.handle = self.endpoint.handle
        self.watch = self._builder.watch()
        if self.watch.is_on:
            self.endpoint.afterwards.append(self.watch.tick)
        if layout.spread_over and (me := identity.worker_info()) is not None:
            go_back = system.machine.way_to_own_core(me.index, layout.spread_over)
            self.endpoint.afterwards += [go_back] if go_back else []
        self.sampler: Sampler | None = None
        if layout.sample_for:
            self.sampler = Sampler(self.endpoint, min(self.slots), self.watch, self._end_sampling)
            self.handle = self.sampler.handle
        if not layout.in_caller:
            identity.set_title(label_of(self.slots))

    def _end_sampling(self) -> None:
        self.sampler = None
        self.handle = self.endpoint.handle

    def _enter(self, index: int) -> None:
        self.slots[index].enter()

    def _after_call(self, index: int) -> None:
        """A call may have given a stock env a function that draws from the global generators."""
        if is_stock(self._envs[index]):
            return
        if index in self.recorders:
            self.recorders[index].include_globals()
        if not self.isolated:
            self.isolated = self._builder.isolated(always=self.layout.in_caller or self._beside_policy)
            for env, isolated in self.isolated.items():
                self.slots[env].isolate(isolated)

    # The recorders' `Outbox`

    def started(self, env: int) -> None:
        if self.unreported is None:
            self.attach(START, env, self.recorders[env].take_start())
        else:
            self.unreported.append(env)

    def attach(self, name: str, env: int, value: object) -> None:
        self.endpoint.infos.attach(name, env, value)

    # For `num_workers=0`

    def is_self_contained(self, request: Payload | None) -> bool:
        """Whether a request, or with None a lockstep step, leaves the process's own state alone."""
        return not self.isolated and (request is None or request[0] >> 1 != RESET)

    def pause(self) -> None:
        """Leave the envs' state, so that other code may run."""
        self._builder.isolation.leave()

    # Calls

    def extend(self, feature: Callable[..., object], *arguments: object) -> object:
        """Let a feature that lives in a module of its own act on this service."""
        self.endpoint.stage = ""
        return feature(self, *arguments)

    def apply(self, stage: str, operations: list[tuple[int, bytes]]) -> list[CallResult]:
        """Do a pickled `Operation` to each of some envs."""
        return self._call_each(stage, operations, lambda slot, operation: slot.call(*operation))

    def make_settings(self, stage: str, values: list[tuple[int, bytes]], kind: str, name: str) -> list[CallResult]:
        """Make a setting in each of some envs, with its pickled value."""
        setters = self.layout.setters
        return self._call_each(stage, values, lambda slot, value: slot.make_setting(setters, kind, name, value))

    def _call_each(
        self, stage: str, pickles: list[tuple[int, bytes]], call: Callable[[EnvSlot, Any], object]
    ) -> list[CallResult]:
        """Each result is pickled before the next env runs."""
        self.status.stage = stage
        self.endpoint.stage = ""
        results = []
        for index, pickled in pickles:
            self.status.item = index
            slot = self.slots[index]
            slot.prepare_call()
            recorder = self.recorders.get(index)
            before = None if recorder is None else recorder.snapshot()
            value = pickling.dumps(call(slot, pickling.loads(pickled)), f"the result of {stage}")
            changes = None if recorder is None or before is None else recorder.changes_since(before)
            results.append(CallResult(value, changes))
        return results

    def closers(self) -> list[Callable[[], object]]:
        return [functools.partial(self._close, index) for index in self._envs]

    def _close(self, index: int) -> None:
        self.status.item = index
        if index in self.slots:
            self.slots.pop(index).enter()
        self._envs.pop(index).close()
