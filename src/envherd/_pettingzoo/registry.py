"""Carries the caller's PettingZoo registries to workers, so that factories may call `pettingzoo.make`."""

from __future__ import annotations

import functools
import pickle
import warnings
from typing import Any

from envherd._pettingzoo.joint_env import JointEnv
from envherd._runtime.serialization import pickling
from envherd._vector.buffers.layout import Adapt

# The kind of registry, the id, `max_cycles`, and the rest of the spec as a pickle or the reason that it has none.
_Shipped = list[tuple[Any, str, int | None, bytes | str]]


def _make(packed: bytes | str, name: str, /, **kwargs: Any) -> Any:
    """A spec is unpickled on first use, so that envs which nobody makes import nothing."""
    import pettingzoo

    if isinstance(packed, str):
        raise pickle.PicklingError(packed)
    return pettingzoo.EnvSpec(name, *pickling.loads(packed)).make(**kwargs)


def _install(shipped: _Shipped, final_state: bool = False) -> Adapt:
    import pettingzoo

    # A package that registers envs does so again when the worker imports it.
    warnings.filterwarnings("ignore", "Overriding environment .* registry")
    for kind, name, max_cycles, packed in shipped:
        pettingzoo.register(kind, name, functools.partial(_make, packed, name), max_cycles=max_cycles)
    return functools.partial(JointEnv, final_state=final_state)


class RegisteringAdapter:
    """An `Adapt` that unpickles as `JointEnv`, and fills the registries as it does: that is before any factory runs."""

    def __init__(self, final_state: bool = False) -> None:
        import pettingzoo

        self._final_state = final_state
        self._shipped: _Shipped = []
        for kind in ("aec", "parallel"):
            for spec in getattr(pettingzoo, f"{kind}_registry", {}).values():  # older releases have none
                packed: bytes | str
                try:
                    packed = pickling.dumps((spec.entry_point, spec.kwargs), f"the registration of {spec.id}")
                except pickle.PicklingError as error:
                    packed = str(error)
                self._shipped.append((kind, spec.id, spec.max_cycles, packed))

    def __call__(self, env: Any) -> JointEnv:
        return JointEnv(env, self._final_state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self._shipped, self._final_state)
