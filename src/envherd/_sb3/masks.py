"""Action masks that come with each step's results, so that `MaskablePPO` needs no round trip for them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from envherd._vector.engine.engine import Engine
from envherd._vector.service import EnvService

METHOD = "action_masks"


class _Sender:
    """In a worker. A mask that fails, or is no plain array or list, is left to a real call."""

    def __init__(self, service: EnvService) -> None:
        self._service = service

    def __call__(self, envs: Sequence[int]) -> None:
        slots = self._service.slots
        attach = self._service.attach
        for env in envs:
            with contextlib.suppress(Exception):
                slots[env].enter()
                mask = slots[env].env.get_wrapper_attr(METHOD)()
                if type(mask) is np.ndarray and mask.dtype.kind in "biuf":
                    attach(METHOD, env, (mask.shape, mask.dtype.str, bytearray(mask.tobytes())))
                elif type(mask) is list and _FLAGS.issuperset(map(type, mask)):
                    attach(METHOD, env, mask.copy())


_FLAGS = frozenset({bool, int, np.bool_})


def _switch(service: EnvService, on: bool) -> None:
    others = [each for each in service.endpoint.afterwards if not isinstance(each, _Sender)]
    service.endpoint.afterwards[:] = [*others, _Sender(service)] if on else others


class Masks:
    """In the caller. Workers send masks from the first time that they are asked for, until one goes unused."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._arrived: dict[int, Any] = {}
        engine.on_attachment(METHOD, self._arrived.update)

    def take(self) -> list[Any] | None:
        """Each env's mask since its last step, if all have come."""
        arrived = [self._arrived.pop(env, None) for env in range(self._engine.num_envs)]
        if None not in arrived:
            return [np.ndarray(*each) if type(each) is tuple else each for each in arrived]
        return None

    def start(self) -> None:
        self._engine.extend(lambda envs: (_switch, True))

    def drop(self) -> None:
        """Before anything that may change the envs."""
        self._arrived.clear()

    def before_step(self) -> None:
        if self._arrived:
            self._arrived.clear()
            self._engine.extend(lambda envs: (_switch, False))
