"""What the engine and its workers say to each other.

A request's first byte holds the buffer to write, and the operation. A reply is empty if the buffer and the
shared info table say it all, and otherwise a pickled `Extras`.
"""

from __future__ import annotations

import dataclasses
import mmap
from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envherd._runtime.ipc.memory import Block
from envherd._vector.buffers import actions, info_table
from envherd._vector.buffers.actions import ActionBuffer
from envherd._vector.buffers.infos import Tables
from envherd._vector.buffers.step_buffer import StepBuffer, aligned

RESET = 0  # then a pickle of the envs and the keyword arguments of each one's `reset`
STEP = 1  # then a pickle of the envs and their actions
STEP_PARTS = 2  # the actions are in shared memory, and its header says how
STEP_ALL = 3  # and up: the actions are one array in shared memory, with this dtype of ACTION_DTYPES
# As a keyword argument of a reset: what to call with the slot and the status, in place of beginning an episode.
RESTORE = "envherd_restore"
# The kind of setting that a slot keeps for itself.
RESET_OPTIONS = "reset_options"


def first_byte(operation: int, buffer: int) -> int:
    return operation << 1 | buffer


# Infos; final infos and {"obs": final observation} of same-step autoresets; pickled leaves by env;
# where memory is not shared, the envs and their rows of each array; and what features attach, by name and env.
Extras = tuple[
    Tables, Tables, Tables, dict[int, bytes], tuple[list[int], list[bytes]] | None, dict[str, dict[int, Any]]
]

# By the kind of a setting, what makes it: a function of the env, the name and the value.
Setters = dict[str, Callable[[Any, str, Any], object]]


@dataclasses.dataclass(frozen=True)
class EnvDescription:
    """What the caller learns about an env when it is built."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    obstacle: str | None
    """Why `num_workers="auto"` does not pack it; None if it does."""
    identity: int | None
    """The `id` in the caller, if the factory returned an env that was made there."""
    name: str
    statistics_key: str | None
    """Under which key of its last info a wrapper reports each episode, if one does."""
    reward_space: spaces.Box | None
    """The one that it declares, if that has more than one entry."""

    @property
    def packable(self) -> bool:
        return self.obstacle is None


@dataclasses.dataclass(frozen=True)
class Layout:
    """What lies in the shared block, if there is one: two step buffers, the info table, and the action buffer.

    Attributes:
        logged: the caller keeps each env's episode.
        keep: the user's names of attributes that outlive an episode.
        restartable: another env may come to take one's place.
        in_caller: there is no worker process.
        sample_for: unless it is 0, workers measure their first steps, for advice on packing onto so many cores.
        spread_over: unless it is 0, the number of workers, each of which is to keep to a core of its own.
        totals_size: unless it is 0, the numbers in each env's row of `StepBuffer.totals`.
    """

    space: spaces.Space[Any]
    action_space: spaces.Space[Any] | None
    num_envs: int
    autoreset: AutoresetMode
    setters: Setters
    logged: bool = False
    block: Block | None = None
    reward_space: spaces.Box | None = None
    keep: tuple[str, ...] = ()
    restartable: bool = False
    in_caller: bool = False
    sample_for: int = 0
    spread_over: int = 0
    totals_size: int = 0

    @property
    def infos_offset(self) -> int:
        return 2 * StepBuffer.size(self.space, self.num_envs, self.reward_space, self.totals_size)

    @property
    def _actions_offset(self) -> int:
        return self.infos_offset + aligned(info_table.size(self.num_envs))

    @property
    def size(self) -> int:
        return self._actions_offset + (
            0 if self.action_space is None else actions.size(self.action_space, self.num_envs)
        )

    def buffers(self, memory: mmap.mmap) -> list[StepBuffer]:
        offsets = 0, self.infos_offset // 2
        return [
            StepBuffer(self.space, self.num_envs, memory, offset, self.reward_space, self.totals_size)
            for offset in offsets
        ]

    def private_buffer(self, count: int) -> StepBuffer:
        """One like those in the block, with `count` rows, in this process's own memory."""
        return StepBuffer(self.space, count, reward_space=self.reward_space, totals_size=self.totals_size)

    def actions(self, memory: mmap.mmap) -> ActionBuffer:
        assert self.action_space is not None
        return ActionBuffer(self.action_space, self.num_envs, memory, self._actions_offset)


@dataclasses.dataclass(frozen=True)
class InterruptedEpisode:
    """What a restarted worker must know about an env that was lost."""

    seed: int | None
    observation: Any
    running: bool
    """It had been reset."""
    done: bool
    """Its episode had ended, and no new one had begun."""
    totals: tuple[Any, int] | None = None
    """Its return and length so far, as the wrapper that reports episodes had counted them."""


# Turns what a factory returned into a Gymnasium env, or raises. Runs in the worker.
Adapt = Callable[[Any], Any]
