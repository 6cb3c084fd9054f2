"""Builds envs in a worker."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import gymnasium

from envherd._runtime.serialization import sharing
from envherd._runtime.worker.identity import worker_info
from envherd._runtime.worker.seeding import ProgramSeeds
from envherd._vector.buffers.layout import Adapt, Description
from envherd._vector.buffers.rewards import vector_space
from envherd._vector.worker import packing
from envherd._vector.worker.bookkeeping import statistics_key
from envherd._vector.worker.isolation import Isolated, Isolation, ProcessState, gl_renderer
from envherd._vector.worker.layers import layers

TURN_BASED_ADVICE = (
    "This game is turn-based: return `envherd.pettingzoo.TurnBased(game)` from the factory, which is a Gymnasium env, "
    "and run it with envherd.VectorEnv or envherd.Collector."
)


def require_gymnasium(env: Any) -> Any:
    """The default `Adapt`."""
    if not isinstance(env, gymnasium.Env):
        hint = " Does the factory lack a `return`?" if env is None else ""
        if callable(env):
            hint = " It returned another factory: pass `make_env(i)`, not `lambda: make_env(i)`."
        elif isinstance(env, getattr(sys.modules.get("pettingzoo"), "AECEnv", ())):
            hint = f" {TURN_BASED_ADVICE}"
        raise TypeError(f"an env factory must return a gymnasium.Env, got {env!r}.{hint}")
    return env


def check_spaces(env: Any) -> None:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise TypeError(f"{env}.{name} must be a Gymnasium space, got {getattr(env, name, None)!r}")


def reward_space(env: Any) -> gymnasium.spaces.Box | None:
    """The outermost that the env or a wrapper declares, if that has more than one entry."""
    declared = (getattr(layer, "reward_space", None) for layer in layers(env))
    return vector_space(next((space for space in declared if space is not None), None))


def same_env_error(first: int, second: int) -> ValueError:
    return ValueError(
        f"env_fns[{first}] and env_fns[{second}] returned the same env object. Each factory must make a new "
        "one: write `lambda: gym.make(...)`, not `lambda: env`."
    )


class Builder:
    """Builds the envs of one process, each as if it were the only one.

    Attributes:
        envs, descriptions: by index.
    """

    def __init__(self, adapt: Adapt, seeds: ProgramSeeds) -> None:
        self._adapt, self._seeds = adapt, seeds
        self.envs: dict[int, Any] = {}
        self.descriptions: dict[int, Description] = {}
        self.isolation = Isolation()
        self._states: dict[int, ProcessState] = {}
        self._identities: dict[int, int] = {}
        self._draws = False

    def build(self, index: int, make: Callable[[], Any], captured: list[tuple[int, Any]], alone: bool) -> Description:
        """`captured` are the envs inside the factory, with their ids in the caller. Code is not read if `alone`."""
        self.isolation.leave()
        self._seeds.apply(1, index)  # so that a successor builds the same world
        env = self._adapt(make())
        check_spaces(env)
        if (other := self._identities.setdefault(id(env.unwrapped), index)) != index:
            raise same_env_error(other, index)
        self.envs[index] = env
        me = worker_info()
        if me is not None and me.restarts:  # but does not repeat its predecessor's episodes
            self._seeds.apply(2, index, me.restarts)
        state = self._states[index] = self.isolation.capture(env)
        found = packing.Hazards() if alone else packing.hazards(env, make, bool(sharing.inherited))
        found.other |= self.isolation.differs(state)
        self._draws |= found.draws
        identity = next((original for original, copy in captured if copy is env.unwrapped), None)
        name = getattr(getattr(env.unwrapped, "spec", None), "id", type(env.unwrapped).__qualname__)
        facts = (
            dict(env.metadata),
            env.render_mode,
            packing.is_packable(env, found),
            identity,
            name,
            statistics_key(env),
            reward_space(env),
        )
        self.descriptions[index] = Description(env.observation_space, env.action_space, *facts)
        return self.descriptions[index]

    def isolated(self, always: bool = False) -> dict[int, Isolated]:
        """What to step in each env's place, if the envs would otherwise show that they share a process."""
        differ = any(self.isolation.differs(state) or gl_renderer(state.env) for state in self._states.values())
        self.isolation.swaps_generators = self._draws
        if not ((self._draws or differ) and (always or len(self.envs) > 1)):
            return {}
        return {index: Isolated(env, self.isolation, self._states[index]) for index, env in self.envs.items()}
