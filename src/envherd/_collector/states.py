"""Turns a `Collector`'s state into the plain data that users store, and checks it on the way back."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from envherd._collector.batch import Batch
from envherd._collector.plan import Group, GroupState, PolicyState
from envherd._runtime.worker.randomness.generators import seeded_states, validate_globals
from envherd._vector.replay import formats
from envherd._vector.replay.episodes import Checkpoint
from envherd._vector.replay.formats import count, field, reading, require

_SEQUENCES = (list, tuple)


@dataclasses.dataclass
class CollectorState:
    """A loaded one's groups have neither observations nor infos: those come from the envs.

    Attributes:
        rollouts: with `first_ready`, what `Recording.dump` gave for each that no batch has been given.
        lacks_policies: it has format 1, which says nothing of the policies that had acted.
    """

    steps: int
    weights_version: int
    envs: Checkpoint
    groups: list[Group]
    batches: list[Batch]
    rollouts: Sequence[Any] = ()
    lacks_policies: bool = False


def _dump_group(group: Group) -> dict[str, Any]:
    state = group.state
    policy = None
    if state.policy is not None:
        policy = {
            "weights_version": state.policy.version,
            "generators": copy.deepcopy(state.policy.generators),
            "kept": formats.dump_kept(state.policy.kept),
            "forgets": state.policy.forgets,
            "unkept": list(state.policy.unkept),
        }
    return {
        "size": len(group.envs),
        "generators": copy.deepcopy(state.generators),
        "returns": state.returns.copy(),
        "lengths": state.lengths.copy(),
        "policy": policy,
        "begun_anew": copy.copy(state.begun_anew),
    }


def dump(state: CollectorState) -> dict[str, Any]:
    return {
        "format": formats.FORMAT,
        "kind": "collector",
        "steps": state.steps,
        "weights_version": state.weights_version,
        "envs": formats.dump_checkpoint(state.envs),
        "groups": [_dump_group(group) for group in state.groups],
        "batches": [copy.deepcopy({**vars(batch), "episode_infos": batch.episode_infos}) for batch in state.batches],
        "rollouts": list(state.rollouts),
    }


def _load_generators(row: Any, optional: bool) -> Any:
    states = field(row, "generators", Mapping, optional)
    if states is not None:
        validate_globals(states)
    return copy.deepcopy(states)


def _load_rows(row: Any, key: str, size: int, kinds: str) -> Any:
    array = np.array(field(row, key, (np.ndarray, *_SEQUENCES)))
    require(array.shape[:1] == (size,) and array.dtype.kind in kinds, f"{key!r} has no number for each of {size} envs")
    return array


def _load_group_state(row: Any, size: int, version: int) -> GroupState:
    returns = _load_rows(row, "returns", size, "iuf")
    lengths = _load_rows(row, "lengths", size, "iu")
    generators = _load_generators(row, optional=version < 3)
    if generators is None:  # before its first batch, a group had only a seed
        seed = count(row, "seed")
        generators = seeded_states(seed, seed, seed)
    state = GroupState([], {}, returns, lengths, generators)
    if version > 1 and (stored := field(row, "policy", Mapping, optional=True)) is not None:
        policy = PolicyState(
            version=count(stored, "weights_version"),
            generators=_load_generators(stored, optional=False),
            kept=formats.load_kept(stored),
            forgets=field(stored, "forgets", bool),
            unkept=tuple(map(str, field(stored, "unkept", _SEQUENCES))) if version > 2 else (),
        )
        begun_anew = None if row["begun_anew"] is None else _load_rows(row, "begun_anew", size, "b")
        state = dataclasses.replace(state, policy=policy, begun_anew=begun_anew)
    return state


def _load_batch(stored: Any, steps: int, num_envs: int, version: int) -> Batch:
    for key in ("rewards", "terminations", "truncations", "valid"):
        require(field(stored, key, np.ndarray).shape[:2] == (steps, num_envs), f"{key!r} has the wrong shape")
    weights_version = count(stored, "weights_version")
    fields = copy.deepcopy(dict(stored))
    if version < 3:
        fields["env_ids"] = np.arange(num_envs, dtype=np.int64)
        fields["weights_versions"] = np.full((steps, num_envs), weights_version, np.int64)
    batch = Batch(**fields)
    if version == 1:
        batch.episode_infos = [{} for _ in batch.episode_lengths]
    return batch


def load(stored: Any) -> CollectorState:
    version = formats.check_format(stored, "collector")
    with reading("its first level"):
        steps = count(stored, "steps")
        weights_version = count(stored, "weights_version")
        stored_envs = field(stored, "envs", Mapping)
        rows = field(stored, "groups", _SEQUENCES)
        stored_batches = field(stored, "batches", _SEQUENCES)
        rollouts = field(stored, "rollouts", _SEQUENCES) if version > 2 else ()
    envs = formats.load_checkpoint(stored_envs, "gymnasium")
    with reading("the groups"):
        edges = [0, *itertools.accumulate(count(row, "size") for row in rows)]
        require(edges[-1] == len(envs.envs) and len(set(edges)) == len(edges), "their sizes do not fit the envs")
    groups = []
    for index, (row, (first, stop)) in enumerate(zip(rows, itertools.pairwise(edges), strict=True)):
        with reading(f"the entry of group {index}"):
            state = _load_group_state(row, stop - first, version)
            groups.append(Group(index, range(first, stop), state))
    with reading("a batch in flight"):
        batches = [_load_batch(each, steps, len(envs.envs), version) for each in stored_batches]
    lacks_policies = version == 1 and any(row["generators"] is not None for row in rows)
    return CollectorState(steps, weights_version, envs, groups, batches, rollouts, lacks_policies)
