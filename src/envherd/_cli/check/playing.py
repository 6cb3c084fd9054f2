"""Plays an env with random actions, for the probes to watch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from envherd._cli.sandbox import doing
from envherd._cli.target import Env, Target
from envherd._runtime.ipc.status import PART
from envherd._runtime.worker.seeding import seed_globals
from envherd._runtime.worker.serving import current_status


def build(target: Target) -> Env:
    doing("the building of the env")
    return target()


def close(env: Env) -> None:
    doing("close")
    env.close()


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The parts of a nested value, each with the subscripts that lead to it."""
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(part, f"{path}[{key!r}]")
    else:
        yield path, value


class Player:
    """Resets with a seed as a vector env's worker does, and then plays episode after episode.

    Attributes:
        steps: how many it has taken.
        done: the next is a reset.
    """

    def __init__(self, env: Env, seed: int) -> None:
        self._env = env
        self._seed = seed
        self._actions = copy.deepcopy(env.action_space)
        self._actions.seed(seed)
        self.steps = 0
        self.done = False

    def begin(self) -> Any:
        """The first observation."""
        seed_globals(self._seed)
        return self._reset(self._seed)

    def _reset(self, seed: int | None) -> Any:
        doing("reset")
        result = self._env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError(f"reset must return (observation, info), got {repr(result)[:100]}")
        self.done = False
        return result[0]

    def action(self) -> Any:
        return self._actions.sample()

    def advance(self, action: Any) -> tuple[Any, Any, bool]:
        """The observation, reward and end of a step; or of a reset, after the end of an episode."""
        self.steps += 1
        current_status().words[PART] = self.steps
        if self.done:
            return self._reset(None), 0.0, False
        doing("step")
        result = self._env.step(action)
        if not (isinstance(result, tuple) and len(result) == 5):
            got = f"{len(result)} values" if isinstance(result, tuple) else repr(result)[:100]
            raise TypeError(f"step must return (observation, reward, terminated, truncated, info), got {got}")
        self.done = bool(result[2] or result[3])
        return result[0], result[1], self.done
