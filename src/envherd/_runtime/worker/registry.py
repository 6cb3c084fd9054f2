"""Carries the caller's Gymnasium registry to workers."""

from __future__ import annotations

import pickle
import re
import warnings
from typing import Any

from gymnasium.envs.registration import EnvSpec, registry

from envherd._runtime.serialization import pickling

_NAMES = ("id", "namespace", "name", "version")
# Compiled as `filterwarnings` does, so that a fork server's workers find it in the cache of `re`.
_REGISTERED_AGAIN = re.compile(".*Overriding environment .* already in registry", re.IGNORECASE)
Shipped = list[tuple[tuple[Any, ...], bytes | str]]


class _PackedSpec(EnvSpec):
    """Becomes the real spec on first use, so that envs which nobody makes import nothing."""

    def __getattribute__(self, name: str) -> Any:
        if name not in _NAMES and name != "__class__":
            state = object.__getattribute__(self, "__dict__")
            if isinstance(state["packed"], str):
                raise pickle.PicklingError(state["packed"])
            spec = pickling.loads_outdated(state["packed"])
            state.clear()
            state.update(vars(spec))
            self.__class__ = type(spec)
        return object.__getattribute__(self, name)


def capture() -> Shipped:
    """Each spec's names, and its pickle or the reason that it has none."""
    shipped: Shipped = []
    for spec in list(registry.values()):
        packed: bytes | str
        try:
            if type(spec) is _PackedSpec:
                packed = object.__getattribute__(spec, "packed")
            else:
                packed = pickling.dumps(spec, f"the registration of {spec.id}")
        except pickle.PicklingError as error:
            packed = str(error)
        shipped.append((tuple(getattr(spec, name) for name in _NAMES), packed))
    return shipped


def install(shipped: Shipped) -> None:
    """Register in a worker all that the caller had registered."""
    for names, packed in shipped:
        spec = object.__new__(_PackedSpec)
        object.__getattribute__(spec, "__dict__").update(zip(_NAMES, names, strict=True), packed=packed)
        registry[names[0]] = spec


def allow_repeats() -> None:
    """A package that registers envs does so again when the worker imports it. That is worth no warning."""
    warnings.filterwarnings("ignore", _REGISTERED_AGAIN.pattern)
