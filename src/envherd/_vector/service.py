"""The service that a vector env's worker runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, cast

from envherd._runtime.diagnostics.messages import spans
from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization import pickling
from envherd._runtime.worker import identity, imports
from envherd._runtime.worker.context import program_seeds
from envherd._runtime.worker.serving import current_status
from envherd._vector import flavours  # noqa: F401 - every layout needs it, so the fork server is to import it
from envherd._vector.buffers.layout import RESET, Adapt, Description, InterruptedEpisode, Layout
from envherd._vector.replay.episodes import Episode, Setting
from envherd._vector.replay.player import Player, apply_settings
from envherd._vector.worker import bookkeeping
from envherd._vector.worker.building import Builder
from envherd._vector.worker.endpoint import Endpoint
from envherd._vector.worker.runner import EnvRunner
from envherd._vector.worker.slot import EnvSlot

# What to do to an env: a function of the env and further arguments, all picklable.
Operation = tuple[Any, ...]


class EnvService:
    """Holds a run of envs. It is built in steps, because its layout depends on what all workers have built."""

    handle: Callable[[Payload], Payload]  # from `attach` on

    def __init__(self, first: int, factories: list[bytes], adapt: Adapt, beside_policy: bool, cautious: bool) -> None:
        self._beside_policy = beside_policy
        self.status = current_status()
        self.status.noun = "env"
        self.isolated: dict[int, Any] = {}
        self.replays: dict[int, str | None] = {}
        self.features: dict[str, Any] = {}
        self._builder = Builder(adapt, program_seeds())
        self._envs, self.slots = self._builder.envs, dict[int, EnvSlot]()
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
        start: tuple[int, list[bytes], Adapt, bool],
        layout: Layout,
        number: int,
        lost: dict[int, tuple[InterruptedEpisode, list[Setting]]],
        features: list[Operation],
    ) -> EnvService:
        """The service of a worker's process `number`. It is given each env's settings and interrupted episode."""
        bookkeeping.before_successors()
        service = cls(*start, cautious=False)
        service.attach(layout)
        for index, (episode, settings) in lost.items():
            bookkeeping.after_successor(service._envs[index], number)
            service._take_over(service.slots[index], episode, settings)
        for feature in features:
            service.extend(*feature)
        return service

    def _take_over(self, slot: EnvSlot, episode: InterruptedEpisode, settings: list[Setting]) -> None:
        reason = episode.record
        if isinstance(episode.record, dict):
            reason = self.players[slot.index].play(cast(Episode, episode.record))
        else:
            self.status.item, self.status.stage = slot.index, "the making of its settings"
            apply_settings(slot, self.layout.setters, settings)
        if episode.generators is not None:
            slot.enter()
            self.players[slot.index].generators.restore(episode.generators)
            slot.await_reset()
            return
        if episode.record is not None and episode.running:
            self.replays[slot.index] = reason
        if episode.record is None or reason is not None:
            slot.interrupt(episode)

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

    def describe(self) -> list[Description]:
        return list(self._builder.descriptions.values())

    def attach(self, layout: Layout, in_caller: bool = False) -> None:
        self._builder.descriptions.clear()
        self._has_company = in_caller or self._beside_policy
        self.isolated = isolated = self._builder.isolated(always=self._has_company)
        self.slots = {
            index: EnvSlot(index, env, layout.autoreset, self.status, isolated.get(index))
            for index, env in self._envs.items()
        }
        self.endpoint = Endpoint(EnvRunner(list(self.slots.values()), self.status), layout, self.status)
        self.handle, self.layout = self.endpoint.handle, layout
        self.watch = self._builder.watch()
        if self.watch.is_on:
            self.endpoint.afterwards.append(self.watch.tick)
        attach = self.endpoint.infos.attach
        self.players = {
            index: Player(slot, layout, self.status, attach) for index, slot in self.slots.items() if layout.logged
        }
        if not in_caller:
            identity.set_title(f"env{'s' * (len(self.slots) > 1)} {spans(self.slots)}")

    def is_self_contained(self, request: Payload | None) -> bool:
        """Whether a request, or with None a lockstep step, leaves the process's own state alone."""
        return not self.isolated and (request is None or request[0] >> 1 != RESET)

    def pause(self) -> None:
        """Leave the envs' state, so that other code may run."""
        self._builder.isolation.leave()

    def extend(self, feature: Callable[..., object], *arguments: object) -> object:
        """Let a feature that lives in a module of its own act on this service."""
        self.endpoint.stage = ""
        return feature(self, *arguments)

    def apply(self, stage: str, operations: list[tuple[int, bytes]]) -> list[bytes]:
        """Do a pickled `Operation` to each of some envs. Each result is pickled before the next env runs."""
        self.status.stage, self.endpoint.stage = stage, ""
        results = []
        for index, operation in operations:
            self.status.item = index
            results.append(pickling.dumps(self.slots[index].call(*pickling.loads(operation)), f"the result of {stage}"))
        if not self.isolated:  # a call may have given a stock env a function that draws
            self.isolated = self._builder.isolated(always=self._has_company)
            for index, isolated in self.isolated.items():
                self.slots[index].isolate(isolated)
        return results

    def closers(self) -> list[Callable[[], object]]:
        return [functools.partial(self._close, index) for index in self._envs]

    def _close(self, index: int) -> None:
        self.status.item = index
        if index in self.slots:
            self.slots.pop(index).enter()
        self._envs.pop(index).close()
