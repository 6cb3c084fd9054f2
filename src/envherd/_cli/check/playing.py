"""Plays an env with random actions, for the probes to watch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium.vector import AutoresetMode

from envherd._cli.sandbox import doing
from envherd._cli.target import Env, Target
from envherd._env.results import checked_step, wrong_info
from envherd._runtime.ipc.status import PART
from envherd._runtime.worker.serving import current_status
from envherd._vector.worker.slot import EnvSlot

_NAME = "env 0"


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


class RandomAgent:
    """Plays episode after episode, with the seeding and the checks of a vector env's worker.

    Attributes:
        steps: how many it has taken.
        done: the next is a reset.
    """

    def __init__(self, env: Env, seed: int) -> None:
        self._slot = EnvSlot(0, env, AutoresetMode.DISABLED, current_status())
        self._seed = seed
        self._actions = copy.deepcopy(env.action_space)
        self._actions.seed(seed)
        self.steps = 0
        self.done = False

    def begin(self) -> Any:
        """The first observation."""
        return self._reset(self._seed)

    def _reset(self, seed: int | None) -> Any:
        doing("reset")
        observation, info = self._slot.reset({"seed": seed})
        if not isinstance(info, dict):
            raise wrong_info(info, _NAME)
        self.done = False
        return observation

    def action(self) -> Any:
        return self._actions.sample()

    def advance(self, action: Any) -> tuple[Any, Any, bool]:
        """The observation, reward and end of a step; or of a reset, after the end of an episode."""
        self.steps += 1
        current_status().words[PART] = self.steps
        if self.done:
            return self._reset(None), 0.0, False
        doing("step")
        observation, reward, terminated, truncated, info = checked_step(self._slot.step(action), _NAME)
        if not isinstance(info, dict):
            raise wrong_info(info, _NAME)
        self.done = bool(terminated or truncated)
        return observation, reward, self.done
