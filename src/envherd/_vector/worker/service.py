"""The service that a vector env's worker runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from envherd._runtime.ipc.channel import Payload
from envherd._runtime.serialization import pickling, sharing
from envherd._runtime.worker import imports
from envherd._runtime.worker.context import program_seeds
from envherd._runtime.worker.serving import current_status
from envherd._vector.buffers.layout import RESET, Adapt, Description, InterruptedEpisode, Layout
from envherd._vector.worker.building import Builder
from envherd._vector.worker.endpoint import Endpoint
from envherd._vector.worker.runner import EnvRunner
from envherd._vector.worker.slot import EnvSlot

# What to do to an env: a function of the env and further arguments, all picklable.
Operation = tuple[Any, ...]


class EnvService:
    """Holds a run of envs. It is built in steps, because its layout depends on what all workers have built."""

    handle: Callable[[Payload], Payload]  # from `attach` on

    def __init__(self, first: int, factories: list[bytes], adapt: Adapt, cautious: bool) -> None:
        self._status = current_status()
        self._status.noun = "env"
        self._builder = Builder(adapt, program_seeds())
        self._envs, self.slots = self._builder.envs, dict[int, EnvSlot]()
        try:
            self.build(first, factories, cautious)
        except BaseException:
            item = self._status.item
            for close in self.closers():
                with contextlib.suppress(Exception):  # the first error is the one to report
                    close()
            self._status.item = item
            raise

    @classmethod
    def restarted(
        cls,
        first: int,
        factories: list[bytes],
        adapt: Adapt,
        layout: Layout,
        interrupted: dict[int, InterruptedEpisode],
        settings: list[tuple[int, bytes]],
    ) -> EnvService:
        """The successor of a service that was lost."""
        service = cls(first, factories, adapt, cautious=False)
        service.attach(layout)
        service.apply("set_attr", settings)
        for index, episode in interrupted.items():
            service.slots[index].interrupt(episode)
        return service

    def build(self, first: int, factories: list[bytes], cautious: bool) -> None:
        """Build envs. If `cautious`, stop after one that is not known to share a process safely."""
        self._status.stage = "the building of its env"
        imports.listeners.append(self._builder.isolation.sparing_imports)
        try:
            for index, factory in enumerate(factories, first):
                self._status.item = index
                make, captured = pickling.loads(factory)
                description = self._builder.build(
                    index, make, captured, len(factories) == 1 and not cautious and not sharing.inherited
                )
                if cautious and not description.packable:
                    break
        finally:
            imports.listeners.remove(self._builder.isolation.sparing_imports)

    def describe(self) -> list[Description]:
        return list(self._builder.descriptions.values())

    def attach(self, layout: Layout, in_caller: bool = False) -> None:
        self._builder.descriptions.clear()
        self._isolated = isolated = self._builder.isolated(always=in_caller)
        self.slots = {
            index: EnvSlot(index, env, layout.autoreset, self._status, isolated.get(index))
            for index, env in self._envs.items()
        }
        self.endpoint = Endpoint(EnvRunner(list(self.slots.values()), self._status), layout, self._status)
        self.handle = self.endpoint.handle

    def is_self_contained(self, request: Payload | None) -> bool:
        """Whether a request, or with None a lockstep step, leaves the process's own state alone."""
        return not self._isolated and (request is None or request[0] >> 1 != RESET)

    def pause(self) -> None:
        self._builder.isolation.leave()

    def extend(self, feature: Callable[..., object], *arguments: object) -> object:
        """Let a feature that lives in a module of its own act on this service."""
        return feature(self, *arguments)

    def apply(self, stage: str, operations: list[tuple[int, bytes]]) -> list[bytes]:
        """Do a pickled `Operation` to each of some envs. Each result is pickled before the next env runs."""
        self._status.stage, self.endpoint.stage = stage, ""
        results = []
        for index, operation in operations:
            self._status.item = index
            results.append(pickling.dumps(self.slots[index].call(*pickling.loads(operation)), f"the result of {stage}"))
        return results

    def closers(self) -> list[Callable[[], object]]:
        return [functools.partial(self._close, index) for index in self._envs]

    def _close(self, index: int) -> None:
        self._status.item = index
        if index in self.slots:
            self.slots.pop(index).enter()
        self._envs.pop(index).close()
