"""What the engine and its workers say to each other.

A request is an operation, the frame to write, and a body. A reply is empty if the frame says it all, and
otherwise a pickled `Extras`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envherd._runtime.memory import Block
from envherd._vector.infos import Tables

STEP_ARRAY = (
    0  # all of the worker's envs; then a dtype's character, padding to 8 bytes, and the actions' bytes
)
STEP = 1  # then a pickle of the envs and their actions
RESET = 2  # then a pickle of the envs and the keyword arguments of each one's `reset`
HEADER_SIZE = 8

# Infos; final infos and {"obs": final observation} of same-step autoresets; pickled leaves by env; and,
# where memory is not shared, the envs and their rows of each array.
Extras = tuple[Tables, Tables, Tables, dict[int, bytes], tuple[list[int], list[bytes]] | None]


@dataclasses.dataclass(frozen=True)
class Description:
    """What the caller learns about an env when it is built."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    packable: bool
    identity: int | None
    """The `id` in the caller, if the factory returned an env that was made there."""


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a worker writes its results, and how it ends episodes."""

    space: spaces.Space[Any]
    num_envs: int
    block: Block | None
    autoreset: AutoresetMode


@dataclasses.dataclass(frozen=True)
class Loss:
    """What a restarted worker must know about an env that was lost."""

    seed: int | None
    observation: Any
    running: bool
    """It had been reset."""
    done: bool
    """Its episode had ended, and no new one had begun."""


# Turns what a factory returned into a Gymnasium env, or raises. Runs in the worker.
Adapt = Callable[[Any], Any]
