"""The service that a vector env's worker runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from envherd._runtime import pickling
from envherd._runtime.channel import Payload
from envherd._runtime.serving import current_status
from envherd._vector import building
from envherd._vector.protocol import Adapt, Description, Layout, Loss
from envherd._vector.stepping import Stepper

# What to do to an env: a function of the env and further arguments, all picklable.
Operation = tuple[Any, ...]


class EnvService:
    """Holds a run of envs. It is built in steps, because its layout depends on what all workers have built."""

    handle: Callable[[Payload], Payload]  # from `attach` on

    def __init__(self, first: int, factories: list[bytes], adapt: Adapt, cautious: bool) -> None:
        self._status = current_status()
        self._status.noun = "env"
        self._adapt = adapt
        self._envs: dict[int, Any] = {}
        self._identities: dict[int, int] = {}
        self._descriptions: list[Description] = []
        self._stepper: Stepper | None = None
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
    def revived(
        cls,
        first: int,
        factories: list[bytes],
        adapt: Adapt,
        layout: Layout,
        losses: dict[int, Loss],
        settings: list[tuple[int, bytes]],
    ) -> EnvService:
        """The successor of a service that was lost."""
        service = cls(first, factories, adapt, cautious=False)
        for index, operation in settings:
            service.apply("set_attr", [(index, operation)])
        service.attach(layout, losses)
        return service

    def build(self, first: int, factories: list[bytes], cautious: bool) -> None:
        """Build envs. If `cautious`, stop after one that is not known to share a process safely."""
        self._status.stage = "the building of its env"
        for index, factory in enumerate(factories, first):
            self._status.item = index
            env, description = building.build(factory, self._adapt)
            if (other := self._identities.setdefault(id(env.unwrapped), index)) != index:
                raise building.same_env_error(other, index)
            self._envs[index] = env
            self._descriptions.append(description)
            if cautious and not description.packable:
                break

    def describe(self) -> list[Description]:
        return self._descriptions

    def attach(self, layout: Layout, losses: dict[int, Loss]) -> None:
        self._descriptions = []
        self._stepper = Stepper(self._envs, layout, losses, self._status)
        self.handle = self._stepper.handle

    def apply(self, stage: str, operations: list[tuple[int, bytes]]) -> list[bytes]:
        """Do a pickled `Operation` to each of some envs. Each result is pickled before the next env runs."""
        self._status.stage = stage
        results = []
        for index, operation in operations:
            self._status.item = index
            if self._stepper is not None:
                self._stepper.prepare_for_call(index)
            function, *arguments = pickling.loads(operation)
            results.append(pickling.dumps(function(self._envs[index], *arguments), f"the result of {stage}"))
        return results

    def closers(self) -> list[Callable[[], object]]:
        return [functools.partial(self._close, index) for index in self._envs]

    def _close(self, index: int) -> None:
        self._status.item = index
        self._envs.pop(index).close()
