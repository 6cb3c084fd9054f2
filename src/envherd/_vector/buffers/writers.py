"""What an `EnvRunner` writes to: rows of a step buffer, and the infos beside them."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from gymnasium import spaces
from numpy import ndarray

from envherd._runtime.serialization import pickling
from envherd._vector.buffers.info_table import SharedInfoWriter
from envherd._vector.buffers.infos import Packer
from envherd._vector.buffers.leaves import is_array, leaves
from envherd._vector.buffers.rewards import RewardWriter
from envherd._vector.buffers.step_buffer import StepBuffer

_TEXT = frozenset({str})


class InfoWriter:
    """Collects all of a step that is no array: in the shared table where it can, and otherwise for the reply.

    Attributes:
        add: takes an env's index and its info. `begin` chooses it.
        idle: a lockstep step has begun, and nothing is to go into its reply. The next needs no `begin`.
        pickles: by env, the leaves of its observation that are no arrays.
    """

    def __init__(self, table: SharedInfoWriter | None = None) -> None:
        self._table = table
        self._infos = Packer()
        self._final_infos = Packer()
        self._final_observations = Packer()
        self._add_in_lockstep: Callable[[int, Any], None] = self._add_row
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
        self.add = self._add_in_lockstep if lockstep else self._infos.add
        self.idle = lockstep

    def _add_row(self, env: int, info: Any) -> None:
        if (made := self._infos.make_row(env, info)) is None:
            return
        schema, row = made
        table = self._table
        if table is None or not schema or (writer := table.writer_for(schema, info, self._add_row)) is None:
            self.idle = False
            self._infos.add_row(env, schema, row)
            return
        table.write(env, schema, row)
        self.add = self._add_in_lockstep = writer  # the next infos are probably like this one

    def add_final(self, env: int, observation: Any, info: Any) -> None:
        self.idle = False
        self._final_observations.add(env, {"obs": observation})
        self._final_infos.add(env, info)

    def finish(self, rows: tuple[list[int], list[bytes]] | None = None) -> bytes:
        """Take all that is to go into the reply: see `Extras`."""
        if not (self._infos.tables or self._final_observations.tables or self.pickles or rows or self._attachments):
            return b""
        tables = self._infos.take(), self._final_infos.take(), self._final_observations.take()
        extras = *tables, self.pickles, rows, self._attachments
        self.pickles = {}
        self._attachments = {}
        return pickle.dumps(extras, 5)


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
        self.buffer = buffer
        self.infos = infos
        self.dtype = buffer.observed[0].dtype if is_array(space) else None
        self.shape = space.shape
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
        self._terminations[at] = terminated
        self._truncations[at] = truncated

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
            if _TEXT.issuperset(map(type, values)):  # the same bytes, in a fifth of the time
                self.infos.pickles[env] = pickle.dumps(values, 5)
            else:
                self.infos.pickles[env] = pickling.dumps(values, f"the observation of env {env}")
