"""The hot loop: steps and resets envs, and writes down the results. It knows nothing of processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import InvalidAction, ResetNeeded
from gymnasium.spaces import Box
from numpy import ndarray

from envherd._env.results import checked_number, checked_step
from envherd._runtime.diagnostics.actions import fault
from envherd._runtime.ipc.status import ITEM, NO_RESTART, RESETTING, STEPS, Status
from envherd._vector.buffers.rewards import NO_REWARD, RewardWriter
from envherd._vector.buffers.writers import StepWriter
from envherd._vector.worker.slot import EnvSlot

_VECTOR_HINT = (
    ". For a reward with several entries, give every env a `reward_space`: a Box of that shape. "
    "Stable-Baselines3's and PettingZoo's classes take only numbers."
)


class EnvRunner:
    """Runs a run of consecutive envs. Each method takes the writer for their rows, and `envs` to choose among them."""

    def __init__(self, slots: Sequence[EnvSlot], status: Status) -> None:
        self.slots = slots
        self.envs = range(slots[0].index, slots[-1].index + 1)
        self._words = status.words

    def _choose(self, writer: StepWriter, envs: Sequence[int]) -> tuple[list[EnvSlot], list[tuple[int, Any]]]:
        places = [env - self.envs.start for env in envs]
        targets = [writer.targets[place] for place in places]
        for at, _ in targets:
            writer.rewards[at] = NO_REWARD
            writer.flag(at, False, False)
        return [self.slots[place] for place in places], targets

    def reset(self, arguments: Sequence[dict[str, Any]], writer: StepWriter, envs: Sequence[int]) -> None:
        """Reset each of `envs` with its keyword arguments."""
        for slot, each in zip(self._choose(writer, envs)[0], arguments, strict=True):
            self._words[ITEM] = slot.item
            observation, info = slot.reset(each)
            writer.write_observation(slot.index, observation)
            writer.infos.add(slot.index, info)

    def _judge(self, error: BaseException, space: Any, action: Any) -> None:
        """After an exception in a step: a new worker would not help if it comes from the caller's own mistake."""
        if self._words[RESETTING]:
            return
        refused = isinstance(error, AssertionError | InvalidAction) and isinstance(space, Box)
        wrong = type(action) is not dict or not isinstance(space, Box)  # a dict for a Box is PettingZoo's agents'
        wrong = wrong and bool(
            fault(action, space, False) or (refused and not np.all((space.low <= action) & (action <= space.high)))
        )
        if isinstance(error, ResetNeeded) or wrong:
            self._words[NO_RESTART] = 1

    def step(self, actions: Any, writer: StepWriter, envs: Sequence[int] | None = None) -> None:
        """Step each of `envs`, by default all, with its action."""
        slots, targets = (self.slots, writer.targets) if envs is None else self._choose(writer, envs)
        if envs is None and writer.flagged:
            writer.lower_flags()
        words = self._words
        vectors = writer.vectors
        rewards = writer.rewards
        add_info = writer.infos.add
        # Not strict, because an array's iterator ends by raising and catching an exception.
        for slot, (at, row), action in zip(slots, targets, actions):  # noqa: B905
            words[ITEM] = slot.item
            try:
                result = slot.step(action)
                try:
                    observation, rewards[at], terminated, truncated, info = result
                    if terminated or truncated:
                        writer.flag(at, terminated, truncated)
                except (TypeError, ValueError):
                    observation, rewards[at], terminated, truncated, info = _checked(result, slot.index, writer)
                    writer.flag(at, terminated, truncated)
                if terminated or truncated:
                    observation, info = slot.end_episode(observation, info, writer.infos.add_final)
                if vectors:
                    try:
                        row[:] = observation
                    except (TypeError, ValueError, BufferError):
                        writer.write_observation(slot.index, observation)
                elif (
                    type(observation) is ndarray
                    and observation.dtype is writer.dtype
                    and observation.shape == writer.shape
                ):
                    row[...] = observation
                else:
                    writer.write_observation(slot.index, observation)
                if info or type(info) is not dict:
                    add_info(slot.index, info)
            except BaseException as error:
                self._judge(error, slot.env.action_space, action)
                raise
        words[STEPS] += len(slots)


def _checked(result: Any, index: int, writer: StepWriter) -> tuple[Any, ...]:
    """A step's result with plain scalars, or the error that says what is wrong with it."""
    observation, reward, terminated, truncated, info = checked_step(result, f"env {index}")
    if not isinstance(writer.rewards, RewardWriter):  # which has its own checks
        reward = checked_number(reward, f"env {index}'s reward", _VECTOR_HINT)
    return observation, reward, terminated, truncated, info
