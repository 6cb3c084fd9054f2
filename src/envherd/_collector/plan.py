"""What is fixed for a whole `Collector`, and what each group takes from one batch to the next."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from envherd._runtime.ipc.memory import Block
from envherd._vector.buffers.leaves import Leaf, is_array, leaves
from envherd._vector.buffers.step_buffer import Array, aligned


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is the same for every group.

    Attributes:
        infos: the keys that batches hold.
        policy_infos: for each key that the policy gets, what stands in for it where an info lacks it.
        supplied: the keys of those two that the collector gives, because no env's first reset did.
        first_ready: the policy gets whichever envs are ready.
        keep: the names to keep of `act`, where it has them.
        keep_required: those of them that no env has.
        restorable: a group's policy may have to be made again, after a restart or by a load.
        blocks: they take turns to hold a batch's observations, if memory is shared.
    """

    steps: int
    num_envs: int
    observed: spaces.Space[Any]
    acted: spaces.Space[Any]
    infos: tuple[str, ...] = ()
    policy_infos: dict[str, Any] = dataclasses.field(default_factory=dict)
    supplied: tuple[str, ...] = ()
    first_ready: bool = False
    keep: tuple[str, ...] = ()
    keep_required: tuple[str, ...] = ()
    restorable: bool = False
    blocks: tuple[Block, ...] = ()

    @property
    def info_keys(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.infos, *self.policy_infos)))

    @functools.cached_property
    def observed_leaves(self) -> list[Leaf]:
        return leaves(self.observed)

    def _shape(self, space: spaces.Space[Any]) -> tuple[int, ...]:
        return self.steps + 1, self.num_envs, *(space.shape or ())

    def _bytes(self, space: spaces.Space[Any]) -> int:
        return aligned(math.prod(self._shape(space)) * np.dtype(space.dtype).itemsize) if is_array(space) else 0

    @property
    def size(self) -> int:
        """The bytes of a block."""
        return sum(self._bytes(leaf.space) for leaf in self.observed_leaves)

    def observations(self, memory: Any) -> list[Array | None]:
        """For each leaf, its part of a block: `[steps + 1, num_envs, ...]`. None if it is no array."""
        arrays: list[Array | None] = []
        offset = 0
        for leaf in self.observed_leaves:
            shape = self._shape(leaf.space)
            if is_array(leaf.space):
                arrays.append(np.frombuffer(memory, leaf.space.dtype, math.prod(shape), offset).reshape(shape))
            else:
                arrays.append(None)
            offset += self._bytes(leaf.space)
        return arrays


@dataclasses.dataclass(frozen=True)
class PolicyState:
    """What it takes to make a group's `act` again in another process.

    Attributes:
        version: of the weights that it was made from.
        generators: the group's, just before `policy_fn` made it.
        kept: the pickled dict of its kept attributes; empty if it has none.
        forgets: it has a `reset`, and so a memory, of which nothing is kept.
        unkept: its attributes and variables that have changed as it acted, and are not kept.
    """

    version: int
    generators: dict[str, Any]
    kept: bytes
    forgets: bool
    unkept: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class GroupState:
    """Where a group stands between two batches.

    Attributes:
        observations: for each leaf, `[envs, ...]`.
        infos: for each of the plan's keys, each env's value in the info that came with its observation.
        returns, lengths: of each env's episode so far.
        generators: the states of its global generators.
        policy: None before its first batch.
        begun_anew: the envs whose episodes a load did not bring back, if the policy has yet to hear of that.
    """

    observations: list[Array]
    infos: dict[str, list[Any]]
    returns: Array
    lengths: Array
    generators: dict[str, Any]
    policy: PolicyState | None = None
    begun_anew: Array | None = None

    def of_row(self, row: int) -> GroupState:
        """Where one of the envs stands."""
        rows = slice(row, row + 1)
        infos = {key: values[rows] for key, values in self.infos.items()}
        return GroupState([each[rows] for each in self.observations], infos, self.returns[rows], self.lengths[rows], {})


@dataclasses.dataclass
class Group:
    """The envs that one `act` sees."""

    index: int
    envs: range
    state: GroupState

    @classmethod
    def new(cls, index: int, envs: range, generators: dict[str, Any]) -> Group:
        """One whose envs have yet to be reset."""
        return cls(index, envs, GroupState([], {}, np.zeros(len(envs)), np.zeros(len(envs), np.int64), generators))


class Times(NamedTuple):
    """The seconds of collecting, the policy's among them, and its calls and their rows."""

    collecting: float = 0.0
    policy: float = 0.0
    calls: float = 0
    rows: float = 0

    def plus(self, other: Times, factor: float = 1) -> Times:
        return Times(*(ours + factor * theirs for ours, theirs in zip(self, other, strict=True)))
