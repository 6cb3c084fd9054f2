"""What an `EnvRunner` writes to: rows of a step buffer, and the infos beside them."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from numpy import ndarray

from envherd._runtime.serialization import pickling
from envherd._vector.buffers.info_table import SharedInfoWriter
from envherd._vector.buffers.infos import SCALARS, Packer
from envherd._vector.buffers.leaves import is_array, leaves
from envherd._vector.buffers.rewards import RewardWriter
from envherd._vector.buffers.step_buffer import StepBuffer


class InfoWriter:
    """Collects all of a step that is no array: in the shared table where it can, and otherwise for the reply.

    Attributes:
        add: takes an env's index and its info. `begin` chooses it.
        idle: nothing has been added since a lockstep step began, so the next needs neither `finish` nor `begin`.
        pickles: by env, the leaves of its observation that are no arrays.
    """

    def __init__(self, table: SharedInfoWriter | None = None) -> None:
        self._table = table
        self._infos, self._final_infos, self._final_observations = Packer(), Packer(), Packer()
        self._held: dict[int, Any] = {}
        self._adders = self._pack, self._hold
        self.add: Callable[[int, Any], None] = self._infos.add
        self.pickles: dict[int, bytes] = {}
        self._attachments: dict[str, dict[int, Any]] = {}
        self.idle = False

    def attach(self, name: str, env: int, value: object) -> None:
        """Send a plain value with this step's reply, to the caller's `Transport.listeners[name]`."""
        self.idle = False
        self._attachments.setdefault(name, {})[env] = value

    def begin(self, lockstep: bool) -> None:
        """Only a step of every env may use the shared table."""
        table = self._table if lockstep else None
        steady = table is not None and table.steady
        self.add, self._infos.table = self._adders[steady], None if steady else table
        if table is not None and table.marked and not steady:
            table.clear()
        self.idle = lockstep and not steady

    def _pack(self, env: int, info: Any) -> None:
        self.idle = False
        self._infos.add(env, info)

    def _hold(self, env: int, info: Any) -> None:
        if type(info) is dict and SCALARS.issuperset(map(type, info.values())):
            self._held[env] = info.copy()
        else:
            self._infos.add(env, info)

    def add_final(self, env: int, observation: Any, info: Any) -> None:
        self.idle = False
        self._final_observations.add(env, {"obs": observation})
        self._final_infos.add(env, info)

    def finish(self, rows: tuple[list[int], list[bytes]] | None = None) -> bytes:
        """Take all that is to go into the reply: see `Extras`."""
        table, infos = self._table, self._infos
        if table is not None and self.add is self._adders[1]:
            held, self._held = self._held, {}
            if not table.write_all(held.values()):
                table.clear()
                infos.table = table
                for env, info in held.items():
                    infos.add(env, info)
        if infos.table is not None and infos.table.marked:
            infos.table.review()
        if not (infos.tables or self._final_observations.tables or self.pickles or rows or self._attachments):
            return b""
        pickles, attached, self.pickles, self._attachments = self.pickles, self._attachments, {}, {}
        return pickle.dumps(
            (infos.take(), self._final_infos.take(), self._final_observations.take(), pickles, rows, attached), 5
        )


class StepWriter:
    """The fastest ways to write some envs' rows of a buffer, whose first row belongs to env `first_env`.

    Attributes:
        targets: for each env, in order, its row's number and its row of the first array leaf.
        vectors: the space is a flat array, and those rows are memoryviews, which check dtype and shape fastest.
        dtype, shape: for a space that is one array, what an observation is when it needs no second look.
        flagged: the rows whose flags may be set. A step stores no flags in the others.
    """

    def __init__(self, buffer: StepBuffer, envs: range, first_env: int, infos: InfoWriter) -> None:
        space: spaces.Space[Any] = buffer.space
        self.buffer, self.infos = buffer, infos
        self.dtype, self.shape = buffer.observed[0].dtype if is_array(space) else None, space.shape
        self.vectors = self.dtype is not None and len(self.shape or ()) == 1 and self.dtype.isnative
        self._rows = {env: [array[env - first_env, ...] for array in buffer.observed] for env in envs}
        firsts = [rows[0].data if self.vectors else next(iter(rows), None) for rows in self._rows.values()]
        self.targets: list[tuple[int, Any]] = [(env - first_env, row) for env, row in zip(envs, firsts, strict=True)]
        self.rewards: Any = buffer.rewards.data if buffer.reward_vectors is None else RewardWriter(buffer, first_env)
        self._terminations = buffer.terminations.data
        self._truncations = buffer.truncations.data
        self.flagged = {at for at, _ in self.targets}
        self._array_leaves = [leaf for leaf in leaves(space) if is_array(leaf.space)]
        self._other_leaves = [leaf for leaf in leaves(space) if not is_array(leaf.space)]

    def flag(self, at: int, terminated: Any, truncated: Any) -> None:
        self.flagged.add(at)
        self._terminations[at], self._truncations[at] = terminated, truncated

    def lower_flags(self) -> None:
        while self.flagged:
            at = self.flagged.pop()
            self._terminations[at] = self._truncations[at] = False

    def write_observation(self, env: int, observation: Any) -> None:
        """The way that takes any observation, or says what is wrong with it."""
        for leaf, row in zip(self._array_leaves, self._rows[env], strict=True):
            value = leaf.pick(observation, env)
            exact = type(value) is ndarray and value.dtype == row.dtype and value.shape == row.shape
            row[...] = value if exact else leaf.fit(value, env)
        if self._other_leaves:
            values = [leaf.pick(observation, env) for leaf in self._other_leaves]
            self.infos.idle = False
            self.infos.pickles[env] = pickling.dumps(values, f"the observation of env {env}")
