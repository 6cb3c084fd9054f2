"""What `Collector.collect` returns, and how it is put together from its groups' parts."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envherd._vector.buffers.leaves import nest
from envherd._vector.buffers.step_buffer import Array


@dataclasses.dataclass(eq=False)
class Batch:
    """One rollout of every env. It is yours to keep and to change.

    Arrays have the shape `[steps, num_envs, ...]`. For a nested space there is a dict or a tuple of them.

    Attributes:
        observations: what the policy saw at each step.
        actions: what it chose.
        extras: by name, the other arrays that it returned.
        rewards: what those actions earned.
        terminations: whether they ended the episode. An env resets in that same step.
        truncations: whether the episode was cut there.
        valid: false for a transition that a restart made up.
        last_observations: `[num_envs, ...]`, what the next batch begins with.
        final_observations: a row for each episode's end, in the order of `np.nonzero(terminations | truncations)`.
        episode_returns: in that order too, over whole episodes.
        episode_lengths: likewise.
        weights_version: 0 for the first weights, and 1 more for each `publish`.
    """

    observations: Any
    actions: Any
    rewards: Array
    terminations: Array
    truncations: Array
    extras: dict[str, Array]
    valid: Array
    last_observations: Any
    final_observations: Any
    episode_returns: Array
    episode_lengths: Array
    weights_version: int


@dataclasses.dataclass
class GroupState:
    """What a group takes from one batch to the next: its generators, and each env's return and length so far."""

    generators: dict[str, Any] | None
    returns: Array
    lengths: Array


@dataclasses.dataclass
class Part:
    """One group's share of a batch. Lists of arrays have one for each leaf of a space.

    Attributes:
        observations: `[steps + 1, envs, ...]`; empty if they were written to shared memory.
        ends: for each episode's end, its step, its env, its final observation, its return and its length.
        starts: by env, the step at which its last episode began, and what its `Player` reported.
    """

    envs: range
    observations: list[Array]
    actions: list[Array]
    extras: dict[str, Array]
    rewards: Array
    terminations: Array
    truncations: Array
    valid: Array
    ends: list[tuple[int, int, list[Array], float, int]]
    starts: dict[int, tuple[int, Any]]
    state: GroupState


def assemble(
    parts: Sequence[Part],
    observations: list[Array],
    observed: spaces.Space[Any],
    acted: spaces.Space[Any],
    version: int,
) -> Batch:
    """`observations` are those of all envs, and become the batch's."""
    for group, part in enumerate(parts):
        ours, firsts = ({name: each.shape[2:] for name, each in one.extras.items()} for one in (part, parts[0]))
        if ours != firsts:
            raise ValueError(f"the policy of group {group} returned the extras {ours}, and that of group 0 {firsts}")

    def joined(arrays: Any) -> Array:
        return np.concatenate(list(arrays), axis=1)

    ends = sorted((end for part in parts for end in part.ends), key=lambda end: end[:2])
    finals = (
        np.array([end[2][leaf] for end in ends], each.dtype).reshape(len(ends), *each.shape[2:])
        for leaf, each in enumerate(observations)
    )
    return Batch(
        observations=nest(observed, (each[:-1] for each in observations)),
        actions=nest(acted, map(joined, zip(*(part.actions for part in parts), strict=True))),
        **{
            name: joined(getattr(part, name) for part in parts)
            for name in ("rewards", "terminations", "truncations", "valid")
        },
        extras={name: joined(part.extras[name] for part in parts) for name in parts[0].extras},
        last_observations=nest(observed, (each[-1].copy() for each in observations)),
        final_observations=nest(observed, finals),
        episode_returns=np.array([end[3] for end in ends], np.float64),
        episode_lengths=np.array([end[4] for end in ends], np.int64),
        weights_version=version,
    )
