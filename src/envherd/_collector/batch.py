"""What `Collector.collect` returns, and how it is put together from its groups' parts."""

from __future__ import annotations

import dataclasses
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from envherd._collector.infos import Column, InfoJoiner
from envherd._collector.plan import GroupState, Plan, Times
from envherd._runtime.ipc.buffer_pool import ArrayPool
from envherd._runtime.serialization.arrays import is_instance
from envherd._vector.buffers.leaves import is_array, nest
from envherd._vector.buffers.schemas import objects
from envherd._vector.buffers.step_buffer import Array


class _WithEpisodeInfos:
    """A slot keeps the infos, which may hold anything, out of `vars(batch)`. Programs map over that as over arrays."""

    __slots__ = ("episode_infos",)


@dataclasses.dataclass(eq=False)
class Batch(_WithEpisodeInfos):
    """Some rollouts, one in each column. It is yours to keep and to change.

    Arrays have the shape `[steps, columns, ...]`. There is a column for each env, unless `collect` was given
    `rollouts`. For a nested space there is a dict or a tuple of arrays. A part of a space that is no array, such as
    text, gives an array of objects.

    A policy's bfloat16 outputs are stored as float32.

    Attributes:
        observations: what the policy saw at each step.
        actions: what it chose.
        extras: by name, the other arrays that it returned, nested as they were. With `first_ready`, torch tensors
            that were on a GPU are still tensors there.
        rewards: what those actions earned. For an env with a `reward_space`, each is a vector.
        terminations: whether they ended the episode. An env resets in that same step.
        truncations: whether the episode was cut there.
        infos: for each key of `infos=`, its value in each step's own info, and under "_key" where it was given.
        valid: false for a transition that a restart made up.
        last_observations: `[columns, ...]`, what each env's next rollout begins with.
        final_observations: a row for each episode's end, in the order of `np.nonzero(terminations | truncations)`.
        episode_returns: in that order too, over whole episodes.
        episode_lengths: likewise.
        episode_infos: likewise, a list of each episode's last info.
        env_ids: `[columns]`, the env of each. Several rollouts of one env are in the order in which it played them.
        weights_versions: those that chose each action: 0 for the first weights, and 1 more for each `publish`.
        weights_version: the oldest of them.
    """

    observations: Any
    actions: Any
    rewards: Array
    terminations: Array
    truncations: Array
    extras: dict[str, Any]
    valid: Array
    last_observations: Any
    final_observations: Any
    episode_returns: Array
    episode_lengths: Array
    weights_version: int
    weights_versions: Array
    env_ids: Array
    infos: dict[str, Array] = dataclasses.field(default_factory=dict)
    episode_infos: list[dict[str, Any]] = dataclasses.field(default_factory=list)


Batch.__module__ = "envherd"


class Choice(NamedTuple):
    """A copy of what one call of the policy returned. `actions` has an array for each leaf of their space."""

    actions: list[Array]
    extras: dict[str, Any]
    version: int


class End(NamedTuple):
    """An episode's end. `observation` has a value for each leaf, and `info` is from `whole_info`."""

    step: int
    env: int
    observation: list[Any]
    info: bytes
    total: Any = 0.0
    length: int = 0


@dataclasses.dataclass
class BatchPart:
    """Some columns of a batch. Lists of arrays have one for each leaf of a space.

    Attributes:
        observations: `[steps + 1, envs, ...]`; None for a leaf that a worker wrote to shared memory.
        versions: `[steps]`, of the weights.
        seen: the keys of `infos` that some step or reset gave.
        state: where the envs stand afterwards.
        times: what a worker took for it.
    """

    envs: range
    observations: list[Array | None]
    actions: list[Array]
    extras: dict[str, Any]
    versions: Array
    rewards: Array
    terminations: Array
    truncations: Array
    valid: Array
    infos: dict[str, Column]
    seen: set[str]
    ends: list[End]
    state: GroupState
    times: Times = dataclasses.field(default_factory=Times)


def map_extras(function: Callable[..., Any], *extras: Any) -> Any:
    """Apply a function to the arrays at each place in some dicts and tuples that are nested alike."""
    first = extras[0]
    if type(first) is dict:
        return {key: map_extras(function, *[each[key] for each in extras]) for key in first}
    if type(first) is tuple:
        return tuple(map_extras(function, *parts) for parts in zip(*extras, strict=True))
    return function(*extras)


def joined(arrays: Iterable[Any], axis: int = 1) -> Any:
    """Tensors end up on the device of the last one. Earlier ones may be elsewhere, if they come from a saved state."""
    arrays = list(arrays)
    tensors = [each for each in arrays if type(each) is not np.ndarray and is_instance(each, "torch", "Tensor")]
    if not tensors:
        return np.concatenate(arrays, axis=axis)
    torch = sys.modules["torch"]
    return torch.cat([torch.as_tensor(each, device=tensors[-1].device) for each in arrays], axis)


def _check_alike(parts: Sequence[BatchPart]) -> None:
    first = parts[0]
    expected, *others = (map_extras(lambda array: tuple(array.shape[2:]), part.extras) for part in parts)
    for part, extras in zip(parts[1:], others, strict=True):
        env = part.envs.start
        if extras != expected:
            raise ValueError(f"the policy returned the extras {extras} for env {env}, and {expected} for the first")
        if (shape := part.rewards.shape[2:]) != first.rewards.shape[2:]:
            raise ValueError(f"env {env} gave rewards of shape {shape}, and the first env {first.rewards.shape[2:]}")


def _finals(ends: list[End], leaf: int, like: Array) -> Array:
    values = [end.observation[leaf] for end in ends]
    return objects(values) if like.dtype == object else np.array(values, like.dtype).reshape(len(ends), *like.shape[2:])


class BatchMemory:
    """Gives the arrays for a batch's observations. Those of a batch that the program has let go of are used again."""

    def __init__(self, plan: Plan) -> None:
        self._steps = plan.steps
        self._spaces = [leaf.space for leaf in plan.observed_leaves]
        self._pools = [ArrayPool(space.dtype) for space in self._spaces]

    def empty(self, columns: int) -> list[Array | None]:
        """For each leaf, `[steps + 1, columns, ...]`. None if it is no array."""
        return [
            pool.take((self._steps + 1, columns, *(space.shape or ()))) if is_array(space) else None
            for space, pool in zip(self._spaces, self._pools, strict=True)
        ]

    def side_by_side(self, parts: Sequence[Sequence[Array | None]], columns: int) -> list[Array | None]:
        """A copy of some parts' observations, which have so many columns in all."""
        block = self.empty(columns)
        for whole, *arrays in zip(block, *parts, strict=True):
            if whole is not None:
                np.concatenate(cast("list[Array]", arrays), axis=1, out=whole)
        return block


def assemble(plan: Plan, parts: Sequence[BatchPart], block: Sequence[Array | None] | None, joiner: InfoJoiner) -> Batch:
    """`block` has the parts' observations side by side, if they were written so. The batch keeps it."""
    _check_alike(parts)
    observations = []
    for leaf in range(len(parts[0].observations)):
        whole = None if block is None else block[leaf]
        observations.append(joined(part.observations[leaf] for part in parts) if whole is None else whole)
    placed = sorted((end.step, place, end.env, end) for place, part in enumerate(parts) for end in part.ends)
    ends = [end for *_, end in placed]
    rewards = joined(part.rewards for part in parts)
    versions = joined(part.versions[:, None].repeat(len(part.envs), axis=1) for part in parts)
    batch = Batch(
        observations=nest(plan.observed, (each[:-1] for each in observations)),
        actions=nest(plan.acted, map(joined, zip(*(part.actions for part in parts), strict=True))),
        rewards=rewards,
        terminations=joined(part.terminations for part in parts),
        truncations=joined(part.truncations for part in parts),
        extras=map_extras(lambda *arrays: joined(arrays), *(part.extras for part in parts)),
        valid=joined(part.valid for part in parts),
        last_observations=nest(plan.observed, (each[-1].copy() for each in observations)),
        final_observations=nest(plan.observed, (_finals(ends, *each) for each in enumerate(observations))),
        episode_returns=np.array([end.total for end in ends], np.float64).reshape(len(ends), *rewards.shape[2:]),
        episode_lengths=np.array([end.length for end in ends], np.int64),
        episode_infos=[pickle.loads(end.info) if end.info else {} for end in ends],
        env_ids=np.array([env for part in parts for env in part.envs], np.int64),
        weights_versions=versions,
        weights_version=int(versions.min()),
    )
    if plan.infos:
        for key in plan.infos:
            batch.infos.update(joiner.join(key, [part.infos[key] for part in parts], plan.steps))
        joiner.note_batch(set().union(*(part.seen for part in parts)), [end.env for end in ends])
    return batch
