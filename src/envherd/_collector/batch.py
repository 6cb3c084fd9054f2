"""What `Collector.collect` returns, and how it is put together from its groups' parts."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from envherd._collector.infos import Column, InfoJoiner
from envherd._collector.plan import GroupState, Plan
from envherd._vector.buffers.leaves import nest
from envherd._vector.buffers.schemas import objects
from envherd._vector.buffers.step_buffer import Array


class _WithEpisodeInfos:
    """A slot keeps the infos, which may hold anything, out of `vars(batch)`. Programs map over that as over arrays."""

    __slots__ = ("episode_infos",)


@dataclasses.dataclass(eq=False)
class Batch(_WithEpisodeInfos):
    """One rollout of every env. It is yours to keep and to change.

    Arrays have the shape `[steps, num_envs, ...]`. For a nested space there is a dict or a tuple of them. A part of a
    space that is no array, such as text, gives an array of objects.

    A policy's bfloat16 outputs are stored as float32.

    Attributes:
        observations: what the policy saw at each step.
        actions: what it chose.
        extras: by name, the other arrays that it returned.
        rewards: what those actions earned. For an env with a `reward_space`, each is a vector.
        terminations: whether they ended the episode. An env resets in that same step.
        truncations: whether the episode was cut there.
        infos: for each key of `infos=`, its value in each step's own info, and under "_key" where it was given.
        valid: false for a transition that a restart made up.
        last_observations: `[num_envs, ...]`, what the next batch begins with.
        final_observations: a row for each episode's end, in the order of `np.nonzero(terminations | truncations)`.
        episode_returns: in that order too, over whole episodes.
        episode_lengths: likewise.
        episode_infos: likewise, a list of each episode's last info.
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
    infos: dict[str, Array] = dataclasses.field(default_factory=dict)
    episode_infos: list[dict[str, Any]] = dataclasses.field(default_factory=list)


Batch.__module__ = "envherd"


class End(NamedTuple):
    """An episode's end. `observation` has a value for each leaf, and `info` is from `whole_info`."""

    step: int
    env: int
    observation: list[Any]
    info: bytes
    total: Any = 0.0
    length: int = 0


@dataclasses.dataclass
class Part:
    """One group's share of a batch. Lists of arrays have one for each leaf of a space.

    Attributes:
        observations: `[steps + 1, envs, ...]`; None for a leaf that was written to shared memory.
        seen: the keys of `infos` that some step or reset gave.
        state: the group's, after the batch.
    """

    group: int
    observations: list[Array | None]
    actions: list[Array]
    extras: dict[str, Array]
    rewards: Array
    terminations: Array
    truncations: Array
    valid: Array
    infos: dict[str, Column]
    seen: set[str]
    ends: list[End]
    state: GroupState


def _joined(arrays: Iterable[Any]) -> Array:
    return np.concatenate(list(arrays), axis=1)


def _check_alike(parts: Sequence[Part]) -> None:
    firsts, *others = ({name: array.shape[2:] for name, array in part.extras.items()} for part in parts)
    for group, extras in enumerate(others, 1):
        if extras != firsts:
            raise ValueError(f"the policy of group {group} returned the extras {extras}, and that of group 0 {firsts}")
        if (shape := parts[group].rewards.shape[2:]) != (first := parts[0].rewards.shape[2:]):
            raise ValueError(f"the envs of group {group} gave rewards of shape {shape}, and those of group 0 {first}")


def _finals(ends: list[End], leaf: int, like: Array) -> Array:
    values = [end.observation[leaf] for end in ends]
    return objects(values) if like.dtype == object else np.array(values, like.dtype).reshape(len(ends), *like.shape[2:])


def assemble(
    plan: Plan, parts: Sequence[Part], block: Sequence[Array | None] | None, joiner: InfoJoiner, version: int
) -> Batch:
    """`block` is the shared memory into which the parts' observations were written, if they were."""
    _check_alike(parts)
    observations = []
    for leaf in range(len(parts[0].observations)):
        shared = None if block is None else block[leaf]
        observations.append(_joined(part.observations[leaf] for part in parts) if shared is None else shared.copy())
    ends = sorted((end for part in parts for end in part.ends), key=lambda end: (end.step, end.env))
    rewards = _joined(part.rewards for part in parts)
    batch = Batch(
        observations=nest(plan.observed, (each[:-1] for each in observations)),
        actions=nest(plan.acted, map(_joined, zip(*(part.actions for part in parts), strict=True))),
        rewards=rewards,
        terminations=_joined(part.terminations for part in parts),
        truncations=_joined(part.truncations for part in parts),
        extras={name: _joined(part.extras[name] for part in parts) for name in parts[0].extras},
        valid=_joined(part.valid for part in parts),
        last_observations=nest(plan.observed, (each[-1].copy() for each in observations)),
        final_observations=nest(plan.observed, (_finals(ends, *each) for each in enumerate(observations))),
        episode_returns=np.array([end.total for end in ends], np.float64).reshape(len(ends), *rewards.shape[2:]),
        episode_lengths=np.array([end.length for end in ends], np.int64),
        episode_infos=[pickle.loads(end.info) if end.info else {} for end in ends],
        weights_version=version,
    )
    if plan.infos:
        for key in plan.infos:
            batch.infos.update(joiner.join(key, [part.infos[key] for part in parts], plan.steps))
        joiner.note_batch(set().union(*(part.seen for part in parts)), batch.terminations | batch.truncations)
    return batch
