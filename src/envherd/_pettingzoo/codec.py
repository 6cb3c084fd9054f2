"""Packs many agents' actions and infos into the forms that the engine moves fastest. Both ends are here."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envherd._vector.buffers.actions import ACTION_DTYPES
from envherd._vector.buffers.leaves import is_array
from envherd._vector.buffers.step_buffer import Array

Agent = Hashable
# The observation's key for an array with a column for each agent, and these rows.
TABLE = "envherd: rewards and flags"
REWARD = 0
TERMINATED = 1
TRUNCATED = 2
ACTS_NEXT = 3
FINAL_STATE = "envherd: final state"
_NOT_AGENTS = "others"
# The engine's own infos, which hold for every agent.
_OF_THE_ENV = ("worker_restarted", "restored")


def last_table(table: Array, lost: bool) -> Array:
    """The table of an episode's last step. An env that was `lost` with its worker has only that of the step before."""
    if not lost:
        return table
    cut = np.zeros_like(table)
    cut[TRUNCATED] = table[ACTS_NEXT]
    return cut


class ActionCodec:
    """An env's actions as one row of bytes: a code for each agent's dtype, then the actions, uncast."""

    def __init__(self, action_spaces: Mapping[Agent, spaces.Space[Any]]) -> None:
        self._agents = list(action_spaces)
        self._shapes = [space.shape if is_array(space) else None for space in action_spaces.values()]
        self._offsets = [-(-len(self._agents) // 8) * 8]
        for shape in self._shapes:
            self._offsets.append(self._offsets[-1] + 8 * math.prod(shape or ()))
        self.space = spaces.Box(0, 255, (self._offsets[-1],), np.uint8)
        self._records: dict[bytes, np.dtype[Any]] = {}
        self._signature: list[Any] | None = None
        self._rows: Array | None = None
        self._fields: list[Array] = []

    def _record(self, codes: bytes) -> np.dtype[Any]:
        layout: Any = {
            "names": [f"f{place}" for place in range(len(codes))],
            "formats": [(ACTION_DTYPES[code], shape) for code, shape in zip(codes, self._shapes, strict=True)],
            "offsets": self._offsets[:-1],
            "itemsize": self._offsets[-1],
        }
        record: np.dtype[Any] = np.dtype(layout)
        self._records[codes] = record
        return record

    def encode(self, batches: Sequence[Any], count: int) -> Array | None:
        """A row for each env, valid until the next call. None unless every batch is a plain array that fits."""
        signature = [type(batch) is np.ndarray and (batch.dtype, batch.shape) for batch in batches]
        if signature != self._signature:
            self._lay_out(signature, count)
        if self._rows is not None:
            for field, batch in zip(self._fields, batches, strict=True):
                field[...] = batch
        return self._rows

    def _lay_out(self, signature: list[Any], count: int) -> None:
        self._signature = self._rows = None
        if all(
            given and shape is not None and given[1] == (count, *shape) and given[0] in ACTION_DTYPES
            for given, shape in zip(signature, self._shapes, strict=True)
        ):
            codes = bytes(ACTION_DTYPES.index(dtype) for dtype, _ in signature)
            self._rows = np.zeros((count, self._offsets[-1]), np.uint8)
            self._rows[:, : len(codes)] = list(codes)
            records = self._rows.view(self._record(codes))[:, 0]
            self._fields = [records[name] for name in records.dtype.names or ()]
        self._signature = signature

    def decode(self, row: Array) -> Any:
        """One env's actions, by each agent's place."""
        codes = row.data[: len(self._agents)].tobytes()
        return np.frombuffer(row, self._records.get(codes) or self._record(codes))[0]


def flatten_infos(infos: Mapping[Any, Any], places: Mapping[Agent, int]) -> dict[str, Any]:
    """One env's infos with the keys "place/key", so that numbers take the engine's columnar path."""
    flat: dict[str, Any] = {}
    for agent, info in infos.items():
        place = places.get(agent)
        if place is None:
            flat.setdefault(_NOT_AGENTS, {})[agent] = info
        elif not isinstance(info, dict):
            raise TypeError(f"the info of agent {agent!r} must be a dict, got {repr(info)[:200]}")
        elif info:
            for key, value in info.items():
                if type(key) is str:
                    flat[f"{place}/{key}"] = value
                else:
                    flat.setdefault(str(place), {})[key] = value
    return flat


def infos_by_place(flat: dict[str, Any], count: int) -> list[dict[Any, Any]]:
    """Each agent's info, from what `flatten_infos` made. What belongs to no agent goes to all."""
    common = {**flat.get(_NOT_AGENTS, {}), **{name: flat[name] for name in _OF_THE_ENV if name in flat}}
    infos = [dict(common) for _ in range(count)]
    for name, value in flat.items():
        place, slash, key = name.partition("/")
        if place.isdigit():
            infos[int(place)].update({key: value} if slash else value)
    return infos


def nest_infos(columns: dict[str, Any], agents: Sequence[Agent]) -> dict[Any, Any]:
    """Each agent's vector info, from the vector info of what `flatten_infos` made."""
    infos: dict[Any, Any] = {agent: {} for agent in agents}
    for name, column in columns.items():
        place, slash, key = name.partition("/")
        if name == _NOT_AGENTS:
            infos.update(column)
        elif slash and place.isdigit():
            infos[agents[int(place)]].update({key: column, f"_{key}": columns[f"_{name}"]})
        elif place.isdigit():
            infos[agents[int(place)]].update(column)
        elif name.removeprefix("_") in _OF_THE_ENV:
            for agent in agents:
                infos[agent][name] = column.copy()
    return infos
